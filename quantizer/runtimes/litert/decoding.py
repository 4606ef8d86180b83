"""A hybrid model as a GPU runs it, with its weights decoded. XNNPACK would keep such layers out of float16."""

import numpy as np

from quantizer.formats.tflite.layers import Layers
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.numerics import Array
from tflite_schema.enums import Op
from tflite_schema.graph import Model

_PRODUCTS = (Op.FULLY_CONNECTED, Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.TRANSPOSE_CONV, Op.BATCH_MATMUL)


def with_decoded_weights(layers: Layers) -> Model:
    draft, decoded = Draft(layers.graph, layers.constants), dict[object, Array]()
    for layer, place in layers.places.items():
        for use in place.uses if layer.encoding.scheme == "hybrid" and place.operator.code in _PRODUCTS else ():
            if (key := (use.weight, use.tensor.shape)) not in decoded:
                decoded[key] = np.asarray(use.constant.values(), np.float32).reshape(use.tensor.shape)
            draft.twin(place.operator).inputs[use.position] = draft.constant(place.graph, "decoded", decoded[key])
    return draft.finish()
