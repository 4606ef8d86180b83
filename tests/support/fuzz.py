"""Fuzzing the readers: whatever the bytes, the outcome is a result or a QuantizerError.

    uv run --with atheris python tests/support/fuzz.py tflite|onnx|bundle|recipe|samples CORPUS_DIR [libFuzzer options]

The folder is seeded with files that the tests build. test_mutations.py runs the same targets quickly.
"""

import contextlib
import importlib
import io
import json
import math
import pkgutil
import sys
import tempfile
import tomllib
import zipfile
import zlib
from pathlib import Path

import numpy as np

TESTS = Path(__file__).parents[1]


WEIGHT_OPTIONS = [{}, {"scheme": "weight-only"}, {"scheme": "float16"}, {"bits": 4, "granularity": "block"}]
INTEGER_OPTIONS = {
    "tflite": [{"scheme": "int8"}, {"scheme": "int16x8"}, {"scheme": "int8", "target": "micro", "input_type": "int8"}],
    "onnx": [{"scheme": "int8"}, {"scheme": "int8", "granularity": "tensor"}],
}
LARGEST_INPUT = 1 << 14  # a damaged shape can ask for gigabytes


def samples_for(inputs):
    """Two samples of whatever the model now says that it takes, or None if that cannot be made."""
    rng, arrays = np.random.default_rng(0), {}
    for port in inputs:
        shape = [size if isinstance(size, int) and size >= 0 else 1 for size in port["shape"] or ()]
        if math.prod(size or 1 for size in shape) > LARGEST_INPUT or len(shape) > 8:
            return None
        is_float = port["type"].startswith("float")
        arrays[port["name"]] = rng.standard_normal((2, *shape)) if is_float else rng.integers(0, 2, (2, *shape))
    return arrays


def quantize_model(data):
    """Returns the schemes of the layers that were written, so that a test can tell how far its inputs got."""
    import quantizer

    try:
        described = quantizer.inspect(data)
        # The bytes pick the options, so that each seed reaches every rewrite and a failure repeats from its file.
        choices = WEIGHT_OPTIONS + INTEGER_OPTIONS[described["format"]]
        options = choices[zlib.crc32(data) % len(choices)]
        if options not in WEIGHT_OPTIONS:
            samples = samples_for(described["inputs"])
            options = options | {"data": samples, "eval_data": samples}
        check = not options and described["format"] == "tflite"  # for ONNX it starts a process, which is slow
        result = quantizer.quantize(data, min_elements=0, threads=1, check=check, **options)
        written = result.to_bytes()
    except quantizer.QuantizerError:
        return set()
    quantizer.inspect(written)  # what was written must be readable
    return {layer.encoding.scheme for layer in result.plan}


def quantize_bundle(data):
    import quantizer
    from quantizer.formats.metadata import read_tokenizer
    from quantizer.formats.opening import open_model

    with contextlib.suppress(quantizer.QuantizerError):
        read_tokenizer(open_model(data))
    return quantize_model(data)


def read_recipe(data):
    import quantizer
    from quantizer.recipe.files import parse_recipe

    with contextlib.suppress(quantizer.QuantizerError):
        return parse_recipe(data, "recipe").with_options({}, ())


def read_samples(data):
    import quantizer
    from support.samples import samples_for

    port = quantizer.Port("image", "image", (1, 4, 4, 3), (False,) * 4, np.dtype(np.float32))
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(quantizer.QuantizerError):
        is_array = data.startswith((b"PK", b"\x93"))
        path = Path(folder, "samples.npz" if is_array else "picture.png")
        path.write_bytes(data)
        for sample in samples_for(path if is_array else folder, [port]):
            assert sample.feeds["image"].shape == port.shape
        return True


def unprepared_tflite():
    """A variable that is passed to a subgraph, which computes weights from it; fake quantization; and a factor."""
    from support.builder import Builder, quantization
    from tflite_schema.enums import Op, TensorType

    b, square = Builder(), (4, 4)
    start, branch = b.subgraph(), b.subgraph()
    handles = [x.op(Op.VAR_HANDLE, [], (), "VarHandle", dtype=TensorType.RESOURCE, shared_name="w") for x in (start, b)]
    start.op(Op.ASSIGN_VARIABLE, [handles[0], start.random(square)], [], "AssignVariable")
    x, weights = branch.input(square), branch.op(Op.TANH, [branch.input(square)], square)
    branch.finish(branch.op(Op.MUL, [branch.dense(x, weights), branch.random((4,))], square, "Mul"))
    b.op(Op.CALL_ONCE, [], [], "CallOnce", init_subgraph_index=start.index)
    fake = {"min": -3.0, "max": 3.0, "num_bits": 8}
    codes = b.op(Op.QUANTIZE, [b.random(square)], b.tensor(square, np.int8, quantization=quantization([0.1] * 4)))
    x = b.dense(
        b.op(Op.FAKE_QUANT, [b.input(square)], square, "FakeQuant", **fake), b.op(Op.DEQUANTIZE, [codes], square)
    )
    x = b.dense(x, b.op(Op.FAKE_QUANT, [b.random(square)], square, "FakeQuant", **fake))
    arguments = [np.array([True]), x, b.op(Op.READ_VARIABLE, handles[1:], square, "ReadVariable")]
    return b.build(b.op(Op.IF, arguments, square, "If", then_subgraph_index=2, else_subgraph_index=2))


def unprepared_onnx():
    """Computed weights, normalization, a factor and fake quantization."""
    from support.onnx_graphs import model, node, normal

    def pair(source, result):
        return node("QuantizeLinear", [source, "s", "z"], [source + "q"]), node(
            "DequantizeLinear", [source + "q", "s", "z"], [result]
        )

    nodes = [
        node("Split", ["v"], ["p", "q"]), node("Mul", ["p", "q"], ["w"]), node("ConvTranspose", ["x", "w", "b"], ["c"]),
        node("BatchNormalization", ["c", *"bbbb"], ["n"]), node("MatMul", ["n", "m"], ["h"]),
        node("Div", ["h", "b"], ["d"]), *pair("d", "a"), *pair("k", "r"), node("Conv", ["a", "r"], ["y"]),
    ]  # fmt: skip
    stored = {"v": normal(4, 2, 1), "b": normal(2) ** 2, "m": normal(2, 2), "k": normal(2, 2, 1)}
    return model(nodes, {"x": normal(1, 2, 2)}, s=np.float32(0.1), z=np.int8(0), **stored).SerializeToString()


def tflite_seeds():
    import quantizer
    from support.builder import Builder
    from support.layers import LAYERS, layer_model
    from tflite_schema.enums import Op
    from tflite_schema.reader import read_model
    from tflite_schema.writer import lay_out

    b = Builder()
    half = b.op(Op.DEQUANTIZE, [b.constant(b.rng.standard_normal((32, 32)).astype(np.float16))], (32, 32))
    rows = b.op(Op.GATHER, [half, b.input((2,), np.int32)], (2, 32), "Gather")
    tied = b.build(b.dense(rows, b.op(Op.TRANSPOSE, [half, [1, 0]], (32, 32))), signature="main")
    zipped = io.BytesIO(tied)
    with zipfile.ZipFile(zipped, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("labels.txt", "cat\n" * 9)
    models = [tied, *(layer_model(name) for name in LAYERS if "with" not in name and "bidirectional" not in name)]
    quantized = [quantizer.quantize(model, bits=4, granularity="block", check=False).to_bytes() for model in models]
    return [
        *models,
        *quantized,
        unprepared_tflite(),
        zipped.getvalue(),
        lay_out(read_model(tied), max_inline_bytes=0).to_bytes(),
    ]


def onnx_seeds():
    import quantizer
    from support.onnx_graphs import dense, model, node, normal

    nodes = [
        node("Conv", ["x", "w", "b"], ["c"], "conv", pads=[1] * 4),
        node("Relu", ["c"], ["r"]),
        node("Add", ["r", "x"], ["sum"]),
        node("MaxPool", ["sum"], ["p"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Flatten", ["p"], ["flat"]),
        node("Gemm", ["flat", "head"], ["y"], "gemm", transB=1),
    ]
    weights = {"w": normal(4, 4, 3, 3), "b": normal(4), "head": normal(8, 16)}
    lookup = [node("Gather", ["table", "ids"], ["rows"], "lookup"), node("MatMul", ["rows", "w"], ["y"], "dense")]
    models = [
        dense(32, 8)[0],
        *(model(nodes, {"x": normal(1, 4, 4, 4)}, opset=opset, **weights) for opset in (11, 21)),
        model(lookup, {"ids": np.zeros((1, 3), np.int64)}, table=normal(4, 32), w=normal(32, 8)),
    ]
    models = [each.SerializeToString() for each in models]
    return [*models, unprepared_onnx(), quantizer.quantize(models[-1], min_elements=0, check=False).to_bytes()]


def bundle_seeds():
    from support import bundles
    from support.networks import perceptron

    model = perceptron(("only",))
    bare, weights = bundles.with_external_weights(model)
    start = {"start_token": {"token_ids": {"ids": [1]}}}
    return [
        bundles.litertlm({"embedder": model, "prefill_decode": model}, tokenizer=b"{}", **start),
        bundles.litertlm({"prefill_decode": bare}, {"prefill_decode": weights}, sentencepiece=b"pieces"),
        bundles.task({"inner.task": bundles.task({"a.tflite": model}, padding=2), "b.tflite": model, "c": b"c"}),
        bundles.task({"METADATA": b"\x20\2", "TF_LITE_PREFILL_DECODE": model, "TOKENIZER_MODEL": b"pieces"}),
    ]


def recipe_seeds():
    text = (TESTS / "recipe" / "version_1.toml").read_text()
    custom = "[[custom_operators]]\nname = 'Mix'\nweight_inputs = [1]\nchannel_axis = -1\nhybrid = true\n"
    tensor = {"num_bits": 8, "symmetric": True, "granularity": "BLOCKWISE_32", "dtype": "INT"}
    config = {
        "weight_tensor_config": tensor,
        "activation_tensor_config": {"num_bits": 16},
        "compute_precision": "INTEGER",
    }
    theirs = [{"regex": "a.*", "operation": "CONV_2D", "algorithm_key": "OCTAV", "op_config": config}]
    member = "[[generated_members]]\nmember = 'a'\ngenerated_samples = 8\n"
    contents = tomllib.loads(text + custom), theirs, {"tf_lite_embedder": theirs, "default": "dynamic_wi2c_afp32"}
    return [each.encode() for each in (text, custom + member, *map(json.dumps, contents))]


def samples_seeds():
    from PIL import Image

    images = np.random.default_rng(0).integers(0, 255, (3, 4, 4, 3), np.uint8)
    writers = [
        lambda file: np.save(file, images.astype(np.float64)),
        lambda file: np.save(file, np.asfortranarray(images)),
        lambda file: np.savez(file, image=images, labels=np.arange(3)),
        lambda file: np.savez_compressed(file, image=images[:, None].astype(np.float32)),
        *(lambda file, kind=kind: Image.fromarray(images[0]).save(file, kind) for kind in ("PNG", "JPEG", "BMP")),
    ]
    files = [io.BytesIO() for _ in writers]
    for write, file in zip(writers, files, strict=True):
        write(file)
    return [file.getvalue() for file in files]


TARGETS = {
    "tflite": (quantize_model, tflite_seeds),
    "onnx": (quantize_model, onnx_seeds),
    "bundle": (quantize_bundle, bundle_seeds),
    "recipe": (read_recipe, recipe_seeds),
    "samples": (read_samples, samples_seeds),
}


def main(name, folder, *options):
    import atheris

    sys.path[0] = str(TESTS)
    with atheris.instrument_imports(include=["quantizer", "tflite_schema"]):
        for module in pkgutil.walk_packages(importlib.import_module("quantizer").__path__, "quantizer."):
            importlib.import_module(module.name)

    target, seeds = TARGETS[name]
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(seeds()):
        Path(folder, f"seed-{index}").write_bytes(seed)
    atheris.Setup(
        [sys.argv[0], folder, "-timeout=10", "-rss_limit_mb=2048", f"-artifact_prefix={folder}-", *options], target
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
