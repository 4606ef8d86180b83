"""The tests' model of each operator, and the sample network, with every encoding that applies to each."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from quantizer.targets.tflite.operators import facts_for
from support import litert
from support.builder import Builder
from support.integer_cases import CASES
from support.layers import LAYERS, layer_model
from support.networks import FASHION_MODEL, FASHION_SAMPLES, perceptron, vectors
from tflite_schema.enums import Op

MIXED = "int8 and int16 mixed"
_HYBRID = {"recipe": {"rules": [{"match": "*", "scheme": "hybrid"}]}}
WEIGHT_ENCODINGS = {
    "float16": {"scheme": "float16"},
    "weight-only, per tensor": {"scheme": "weight-only", "granularity": "tensor"},
    "weight-only": {"scheme": "weight-only"},
    "hybrid, per tensor": {**_HYBRID, "granularity": "tensor"},
    "hybrid": _HYBRID,
    "int4 weight-only": {"bits": 4, "scheme": "weight-only"},
    "int4 hybrid": {"bits": 4},
    "int4 in blocks": {"bits": 4, "granularity": "block"},
    "rotated": {"rotation": "hadamard"},
    "int2 weight-only": {"bits": 2, "scheme": "weight-only"},
    "int2 hybrid": {"bits": 2},
    "int2 in blocks": {"bits": 2, "granularity": "block"},
}
INTEGER_ENCODINGS = {
    # With float inputs, the operators that XNNPACK does not take would stay float.
    "int8, per tensor, integer inputs": {"scheme": "int8", "granularity": "tensor", "input_type": "int8"},
    "int8": {"scheme": "int8"},
    "int8, int4 weights, per tensor": {"scheme": "int8", "bits": 4, "granularity": "tensor"},
    "int8, int4 weights": {"scheme": "int8", "bits": 4},
    "int8, int2 weights": {"scheme": "int8", "bits": 2},
    "int16x8, per tensor": {"scheme": "int16x8", "granularity": "tensor"},
    "int16x8": {"scheme": "int16x8"},
}


@dataclass(frozen=True)
class Case:
    encoding: str
    name: str
    model: bytes
    inputs: list[np.ndarray]
    options: dict


def _calibrated(encoding: str, name: str, model: bytes, inputs: list[np.ndarray], **options) -> Case:
    return Case(encoding, name, model, inputs, {**options, "data": [inputs], "rounding": "nearest", "check": False})


def _mixes() -> Iterator[Case]:
    model, inputs = perceptron(), [vectors(1)[0]]
    for usual, other in (("int8", "int16x8"), ("int16x8", "int8")):
        for layer in ("first", "second", "third"):
            options = {"scheme": usual, "granularity": "tensor", "rules": [{"match": layer, "scheme": other}]}
            yield _calibrated(MIXED, f"{usual}, {layer} {other}", model, inputs, recipe=options)
        for end in ("int8", "uint8", "int16"):
            for side in ("input_type", "output_type"):
                encoding = MIXED if (end == "int16") != (usual == "int16x8") else usual
                options = {"scheme": usual, "granularity": "tensor", side: end}
                yield _calibrated(encoding, f"{usual}, {side} {end}", model, inputs, **options)


def _other_shapes() -> dict[str, bytes]:
    """The tests' models are too small for the kernels that take whole tiles, and none has only one channel."""
    models = {}
    for rows, columns, channels in ((1, 256, 200), (33, 384, 200), (16, 672, 1), (16, 672, 2)):
        b = Builder()
        models[f"dense, {rows} x {columns} x {channels}"] = b.build(b.dense(b.input((rows, columns)), channels))
    for adj_y in (False, True):
        b = Builder()
        inputs = [b.input((1, 4, 32, 32)), b.input((1, 4, 32, 32))]
        models[f"attention, adj_y {adj_y}"] = b.build(
            b.op(Op.BATCH_MATMUL, inputs, (1, 4, 32, 32), "BatchMatMul", adj_y=adj_y)
        )
    return models


def cases() -> Iterator[Case]:
    image = [np.load(FASHION_SAMPLES)["image"][0].astype(np.float32).reshape(1, 28, 28, 1)]
    models = {name: layer_model(name) for name in LAYERS} | _other_shapes()
    layers = {name: (model, litert.random_inputs(model)) for name, model in models.items()}
    layers["fashion_cnn"] = FASHION_MODEL.read_bytes(), image
    for encoding, options in WEIGHT_ENCODINGS.items():
        yield from (Case(encoding, name, *given, {**options, "check": False}) for name, given in layers.items())
    operators = {
        f"{case} {index}": (case.model([output.shape for output in case.expected()]), case.feeds)
        for index, case in enumerate(CASES)
        if facts_for(case.code).integer and case.feeds
    }
    for encoding, options in INTEGER_ENCODINGS.items():
        yield from (_calibrated(encoding, name, *given, **options) for name, given in (layers | operators).items())
    yield from _mixes()
