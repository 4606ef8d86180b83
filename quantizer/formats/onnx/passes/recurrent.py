"""Rewrites an LSTM as ONNX Runtime's DynamicQuantizeLSTM, which multiplies its weights' codes in integers."""

from collections.abc import Mapping

import numpy as np

from quantizer.formats.onnx.file.protos import MICROSOFT, Type
from quantizer.formats.onnx.passes.draft import Edit
from quantizer.formats.onnx.passes.storage import MIDDLE, PackedRows, Plain
from quantizer.formats.onnx.weights.sites import Use

_INPUTS = 8  # of an LSTM. The scales and zero points follow them


def in_integers(edit: Edit, weights: Mapping[Use, Plain | PackedRows]) -> None:
    """The kernel takes each direction's matrix transposed, and a scale and a zero point for each direction."""
    draft, core = edit.before.draft, edit.core
    core.input.extend([""] * (_INPUTS - len(core.input)))
    for use, weight in weights.items():
        assert isinstance(weight, Plain) and weight.encoded.scales is not None
        core.input[use.position] = weight.codes((use.order[0], use.order[2], use.order[1]))
        scales = np.tile(weight.encoded.scales, (use.shape[0], 1))
        scales = scales if scales.shape[1] > 1 else scales[:, 0]
        zero = np.uint8(MIDDLE) if weight.type == Type.UINT8 else np.int8(0)
        core.input.extend([draft.constant(scales), draft.constant(np.full(scales.shape, zero))])
    core.op_type, core.domain = "DynamicQuantizeLSTM", MICROSOFT
    for attribute in [each for each in core.attribute if each.name == "layout"]:
        core.attribute.remove(attribute)
