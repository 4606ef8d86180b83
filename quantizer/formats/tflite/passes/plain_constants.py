"""Storing constants as plain float32, for a target that cannot decode them."""

from collections.abc import Mapping

import numpy as np

from quantizer.core.encoding import UNCHANGED, Encoding
from quantizer.core.layers import Layer
from quantizer.formats.tflite.constants import Constant
from quantizer.formats.tflite.layers import Node
from quantizer.formats.tflite.passes.draft import Draft
from tflite_schema.enums import TensorType
from tflite_schema.graph import Tensor


def store_constants(
    draft: Draft, nodes: Mapping[Layer, Node], constants: Mapping[Tensor, Constant], encodings: Mapping[Layer, Encoding]
) -> None:
    """Give float layers plain float32 in place of float16, sparse and hybrid constants."""
    stored: dict[Tensor, Tensor] = {}
    for layer, node in nodes.items():
        twin = draft.twin(node.operator)
        is_hybrid = layer.encoding.scheme == "hybrid" and not encodings.get(layer, UNCHANGED).is_full_integer
        hybrid = [use.tensor for use in node.uses if is_hybrid]
        for position, tensor in enumerate(node.operator.inputs):
            if tensor is None or tensor not in constants or twin.inputs[position] is not draft.twin(tensor):
                continue
            constant = constants[tensor]
            is_plain = not constant.steps and constant.root.sparsity is None
            is_kept = constant.root.data is None or constant.is_fake_quantized
            if (tensor in hybrid or (tensor.type == TensorType.FLOAT32 and not is_plain)) and not is_kept:
                if tensor not in stored:
                    values = Tensor.constant(constant.root.name, constant.values().astype(np.float32))
                    stored[tensor] = draft.succeed(draft.twin(tensor), values)
                twin.inputs[position] = stored[tensor]
