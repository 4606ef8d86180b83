"""A layer's unfolded input, times its weights' matrix view, is what LiteRT computes."""

import re

import numpy as np
import pytest

from quantizer.formats.opening import open_model
from support import litert
from support.layers import LAYERS, layer_model
from tflite_schema.values import real_values

KINDS = ("dense", "conv", "dilated", "grouped", "depthwise", "transpose", "batch")


@pytest.mark.parametrize(
    "name", [name for name in LAYERS if name.startswith(KINDS) and not re.search("batches|computed", name)]
)
def test_unfolding_reproduces_the_layer(name):
    model = layer_model(name)
    document = open_model(model)
    ((layer, node),) = document.view.places.items()
    (weight,), (x,) = layer.weights, litert.random_inputs(model)
    rows = layer.operand.unfold(x)
    matrix = weight.matrix().reshape(layer.operand.groups, -1, rows.shape[2])
    product = np.einsum("gpc,grc->pgr", rows, matrix).reshape(-1, weight.channels)
    if layer.operand.corrects_bias:
        product += real_values(node.operator.inputs[node.facts.bias])
    if "relu" in name:
        product = product.clip(0, 6 if "relu6" in name else None)
    assert litert.snr(litert.run(model, [x])[0].reshape(product.shape), product) > 100
