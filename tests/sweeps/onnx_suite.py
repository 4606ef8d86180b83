"""Every model of the `onnx` package's backend tests through every scheme: python onnx_suite.py [PART ...]

The parts are `operators`, each operator's tests in their own opset; `old`, the same in opsets 9 to 12; `networks`, the
whole models; and `constants`, the operators that weights are folded through, in all those opsets. It prints each
refusal, wrong result and traceback, and exits with status 1 after either of the last two.
"""

import itertools
import math
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tables import print_table

from support import onnx_sweep as sweep

Case = tuple[str, onnx.ModelProto, dict[str, Any]]
DATA = Path(onnx.__file__).parent / "backend/test/data"


def operators() -> Iterator[Case]:
    for name, model, feeds in sweep.operator_cases():
        yield name, *sweep.with_layers(model, feeds, as_weights=True)


def old() -> Iterator[Case]:
    """At most three tests of an operator in each opset, and none of those that only spell out a function."""
    seen = Counter[object]()
    for (name, model, feeds), opset in itertools.product(sweep.operator_cases(), sweep.OLD_OPSETS):
        key = model.graph.node[0].op_type, opset
        if "expanded" not in name and seen[key] < 3:
            built, fed = sweep.with_layers(model, feeds, as_weights=bool(seen[key] % 2 == 0))
            if sweep.outputs_if_valid(older := sweep.in_opset(built, opset), fed) is not None:
                seen[key] += 1
                yield f"{name} in opset {opset}", older, fed


def networks() -> Iterator[Case]:
    for folder in sorted((DATA / "simple").iterdir()):
        model = onnx.load(folder / "model.onnx")
        files = sorted(folder.glob("test_data_set_0/input_*.pb"))
        feeds = {
            x.name: numpy_helper.to_array(onnx.load_tensor(file))
            for x, file in zip(model.graph.input, files, strict=False)
        }
        yield folder.name, *sweep.with_layers(model, feeds, as_weights=False)
    for path in sorted((DATA / "light").glob("*.onnx")):
        model = with_weights(onnx.load(path))
        stored = {tensor.name for tensor in model.graph.initializer}
        (image,) = (each for each in model.graph.input if each.name not in stored)
        yield path.stem, model, {image.name: sweep.normal(1, 3, 224, 224)}


def constants() -> Iterator[Case]:
    for name, model, feeds in sweep.operator_cases():
        is_foldable = all(node.op_type in sweep.evaluation.OPERATORS for node in model.graph.node)
        if is_foldable and all(isinstance(values, np.ndarray) for values in feeds.values()):
            yield name, model, feeds
            yield from ((f"{name} in opset {n}", sweep.in_opset(model, n), feeds) for n in sweep.OLD_OPSETS)


def with_weights(model: onnx.ModelProto) -> onnx.ModelProto:
    """The package's networks fill their weights with one number. This stores random ones, and ends at the logits."""
    graph, rng = model.graph, np.random.default_rng(0)
    shapes = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = tuple(shapes[node.input[0]].tolist())
        row = math.prod(shape[1:])
        values = rng.standard_normal(shape, np.float32) * row**-0.5 if row > 1 else rng.uniform(0.5, 1, shape)
        graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), node.output[0]))
        graph.input.append(sweep.info(node.output[0], shape))
        graph.node.remove(node)
    if graph.node[-1].op_type == "Softmax":
        graph.node[-1].op_type = "Identity"
    return model


def main() -> None:
    parts, rows = {part.__name__: part for part in (operators, old, networks, constants)}, []
    if not set(sys.argv[1:]) <= set(parts):
        sys.exit(__doc__)
    for part in sys.argv[1:] or parts:
        counts = Counter[str]()
        for name, model, feeds in parts[part]():
            expected = sweep.outputs_if_valid(model, feeds)
            counts["models" if expected is not None else "skipped"] += 1
            schemes = ["folding"] if part == "constants" else sweep.SCHEMES
            for scheme in schemes if expected is not None else ():
                try:
                    if scheme == "folding":
                        message = None if sweep.folds_alike(model, feeds) else "not folded"
                    elif message := sweep.refusal(model, feeds, expected, scheme):
                        print(f"{name}, {scheme}: refused: {message}", flush=True)
                    counts["refused" if message else "right"] += 1
                except Exception as error:
                    counts["wrong"] += 1
                    print(f"{name}, {scheme}: {type(error).__name__}: {' '.join(str(error).split())[:200]}", flush=True)
        rows.append([part, *(counts[key] for key in ("models", "skipped", "right", "refused", "wrong"))])
    print_table(["part", "models", "that ONNX Runtime does not run", "results right", "refused", "wrong"], rows)
    sys.exit(any(row[-1] for row in rows))


if __name__ == "__main__":
    main()
