"""Fuzzing the readers: whatever the bytes, the outcome is a result or a QuantizerError.

    uv run --with atheris python tests/support/fuzz.py tflite|recipe|samples CORPUS_DIR [libFuzzer options]

The folder is seeded with files that the tests build. tests/fuzzing runs the same targets on quick mutations.
"""

import contextlib
import importlib
import io
import json
import pkgutil
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

import numpy as np

TESTS = Path(__file__).parents[1]


def read_tflite(data):
    import quantizer

    # The length picks the options, so that every rewrite is reached.
    options = [{}, {"scheme": "weight-only"}, {"scheme": "float16"}, {"bits": 4, "granularity": "block"}]
    try:
        quantizer.inspect(data)
        written = quantizer.quantize(data, min_elements=0, threads=1, **options[len(data) // 16 % 4]).to_bytes()
    except quantizer.QuantizerError:
        return
    quantizer.inspect(written)  # what was written must be readable


def read_recipe(data):
    import quantizer
    from quantizer.recipe.files import parse_recipe

    with contextlib.suppress(quantizer.QuantizerError):
        parse_recipe(data, "recipe").with_options({}, ())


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
    quantized = [quantizer.quantize(model, bits=4, granularity="block").to_bytes() for model in models]
    return [*models, *quantized, zipped.getvalue(), lay_out(read_model(tied), max_inline_bytes=0).to_bytes()]


def recipe_seeds():
    text = (TESTS / "recipes" / "version_1.toml").read_text()
    custom = "[[custom_operators]]\nname = 'Mix'\nweight_inputs = [1]\nchannel_axis = -1\nhybrid = true\n"
    tensor = {"num_bits": 8, "symmetric": True, "granularity": "BLOCKWISE_32", "dtype": "INT"}
    config = {
        "weight_tensor_config": tensor,
        "activation_tensor_config": {"num_bits": 16},
        "compute_precision": "INTEGER",
    }
    theirs = [{"regex": "a.*", "operation": "CONV_2D", "algorithm_key": "OCTAV", "op_config": config}]
    return [each.encode() for each in (text, custom, json.dumps(tomllib.loads(text + custom)), json.dumps(theirs))]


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
    "tflite": (read_tflite, tflite_seeds),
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
