"""Accuracy and placement on LiteRT's GPU accelerator, beside the same file's accuracy on the CPU.

uv run python benchmarks/gpu.py WORK_DIR [MODEL...]

Without a GPU, set VK_ICD_FILENAMES as docs/architecture.md says.
It prints no times, since software Vulkan's mean nothing.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import corpus
import numpy as np
from ai_edge_litert.interpreter import Interpreter
from harness import HERE, Workshop, print_table
from numpy.typing import NDArray

RELEASES = ("2.3.0", "2.4.1")
#: How many samples each model gets. Software Vulkan takes seconds for one run of the last two.
MODELS = {"resnet8": 32, "vww": 16, "face_landmark": 8, "resnet18": 1, "minilm": 1}
COLUMNS = ("", "--target gpu", "--target gpu --bits 4")
Arrays = Sequence[NDArray[Any]]


def on_cpu(model: Path, inputs: Arrays) -> Arrays:
    interpreter, results = Interpreter(str(model)), []
    interpreter.allocate_tensors()
    for sample in zip(*inputs, strict=True):
        for port, value in zip(interpreter.get_input_details(), sample, strict=True):
            interpreter.set_tensor(port["index"], value)
        interpreter.invoke()
        results.append([interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()])
    return [np.stack(column) for column in zip(*results, strict=True)]


def snr(expected: Arrays, actual: Arrays) -> str:
    ratios = (np.sum(x**2.0) / np.sum((x - y.reshape(x.shape)) ** 2.0) for x, y in zip(expected, actual, strict=True))
    return f"{10 * np.log10(min(ratios)):.1f}"


def on_gpu(python: Path, model: Path, expected: Arrays) -> str:
    """The child reads the samples that lie beside the model."""
    child = HERE.parent / "tests" / "support" / "gpu_child.py"
    if subprocess.run([python, "-P", child, model.parent, "f32", model.stem], capture_output=True).returncode:
        return "fails"
    is_whole, *outputs = np.load(model.with_suffix(".out.npz")).values()
    return snr(expected, outputs) + ("" if is_whole else " (part)")


def cells(shop: Workshop, pythons: Sequence[Path], name: str) -> Iterator[str]:
    source, inputs = shop.model(name), [values[: MODELS[name]] for values in np.load(shop.samples(name)).values()]
    np.savez(shop.out.with_suffix(".npz"), *inputs)
    expected = on_cpu(source, inputs)
    shutil.copyfile(source, shop.out)
    yield " / ".join(on_gpu(python, shop.out, expected) for python in pythons)
    for options in COLUMNS:
        command = [str(shop.ours / "quantize-model"), str(source), "-o", str(shop.out), *options.split()]
        subprocess.run(command, check=True, capture_output=True)
        cpu = snr(expected, on_cpu(shop.out, inputs))
        yield " / ".join([cpu, *(on_gpu(python, shop.out, expected) for python in pythons)])


def main(folder: str, *names: str) -> None:
    shop = Workshop(Path(folder))
    pythons = [shop.install(f"litert-{x}", f"ai-edge-litert=={x}") / "python" for x in RELEASES]
    header = ["model", "float", *(f"`{options}`" if options else "default" for options in COLUMNS)]
    print_table(header, corpus.rows(names or MODELS, partial(cells, shop, pythons)))


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
