"""Storing the codes that a QuantizeLinear makes of float weights."""

from collections import defaultdict

import numpy as np

from quantizer.core.model import Preparing
from quantizer.core.plan import TRAINED_WEIGHTS
from quantizer.formats.onnx.file.protos import BITS, DTYPES, FLOATS
from quantizer.formats.onnx.graph import Value
from quantizer.formats.onnx.layers import Layers
from quantizer.formats.onnx.passes.draft import Draft
from quantizer.formats.onnx.weights.constants import Constant, Constants
from quantizer.numerics import Array
from quantizer.numerics.codecs import CODECS

NAME = TRAINED_WEIGHTS


def apply(layers: Layers, preparing: Preparing) -> tuple[Draft, list[str]] | None:
    constants, readers = layers.constants, defaultdict(list)
    for layer, place in layers.places.items():
        for use in place.uses:
            if use.constant.source.bits and (value := _codes(use.constant.source.value, constants)):
                readers[value].append(layer.name)
    chosen = {
        x: found
        for x, names in readers.items()
        if (found := constants[x]) and not any(name in preparing.kept for name in names)
    }
    if not chosen:
        return None
    draft = Draft(layers.model)
    for (value, constant), data in zip(chosen.items(), preparing.set_aside(map(_data, chosen.values())), strict=True):
        draft.define(value, data, constant.type, constant.shape)
    return draft, [name for value in chosen for name in readers[value]]


def _codes(value: Value, constants: Constants) -> Value | None:
    """What a weight is dequantized from, if the graph makes that from stored floats."""
    while (maker := value.producer) and maker.reads:
        value, codes = maker.reads[0], constants.get(maker.reads[0])
        if maker.operator.endswith("DequantizeLinear") and codes and codes.is_codes and codes.type not in FLOATS:
            stored = codes.source.origin.tensor
            return value if stored and stored.data_type in FLOATS and value.producer else None
    return None


def _data(constant: Constant) -> Array:
    codes = constant.load()
    return CODECS[4].pack(codes.astype(np.int8)) if BITS[constant.type] == 4 else codes.astype(DTYPES[constant.type])
