"""MatMul and Gemm on integer weights."""

import numpy as np

from quantizer.onnx.coded import INT8_ACTIVATIONS
from quantizer.onnx.draft import Draft, Edit
from quantizer.onnx.operators import BIAS
from quantizer.onnx.protos import MICROSOFT, Type
from quantizer.onnx.sites import Use
from quantizer.onnx.storage import MIDDLE, Plain, Rows

_AXES_INPUT_SINCE = 18
_SMALLEST_STEP = np.float32(2.0**-120)  # for a row of zeros


class Products:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._quantized: dict[object, tuple[str, str]] = {}

    def in_integers(self, edit: Edit, use: Use, weight: Plain) -> None:
        """MatMulInteger, with a scale for each row of activations, so that no row depends on its batch."""
        key = (use.node.graph, use.node.inputs[1 - use.position], use.position, _flips(use)[1 - use.position])
        if key not in self._quantized:  # a query, a key and a value share their input
            self._quantized[key] = self._quantize(edit, _activations(edit, use), -1 if use.position else -2)
        codes, steps = self._quantized[key]
        weights = weight.codes(use.order[::-1] if _flips(use)[use.position] else use.order)
        bias, zero = _bias(edit), self._draft.constant(np.uint8(MIDDLE))
        edit.become("MatMulInteger", *((codes, weights) if use.position else (weights, codes)), zero, zero)
        result = edit.after.cast(edit.divert(), Type.INT32, Type.FLOAT)
        # Not by the product of the scales: the runtime would fuse that into a kernel that takes one for all rows.
        result = edit.after.add("Mul", result, weight.scales(1 - use.position))
        self._finish(edit, use, edit.after.add("Mul", result, steps), bias)

    def in_blocks(self, edit: Edit, use: Use, weight: Rows, is_hybrid: bool) -> None:
        bias = _bias(edit)
        edit.become(
            "MatMulNBits",
            _activations(edit, use),
            weight.codes,
            weight.kernel_scales,
            domain=MICROSOFT,
            K=weight.columns,
            N=weight.channels,
            bits=weight.encoded.bits,
            block_size=weight.block,
            accuracy_level=INT8_ACTIVATIONS if is_hybrid else 0,
        )
        if bias or use.constant.type != Type.FLOAT or use.node.attribute("alpha", 1.0) != 1:
            self._finish(edit, use, edit.divert(), bias)

    def _quantize(self, edit: Edit, x: str, axis: int) -> tuple[str, str]:
        add, constant = edit.before.add, self._draft.constant
        if self._draft.model.opset < _AXES_INPUT_SINCE:
            peaks = add("ReduceMax", add("Abs", x), axes=[axis])
        else:
            peaks = add("ReduceMax", add("Abs", x), self._draft.integers([axis]))
        steps = add("Max", add("Div", peaks, constant(np.float32(MIDDLE - 1))), constant(_SMALLEST_STEP))
        return add("QuantizeLinear", add("Div", x, steps), constant(np.float32(1)), constant(np.uint8(MIDDLE))), steps

    def _finish(self, edit: Edit, use: Use, result: str, bias: str) -> None:
        """The rest of a Gemm, and the way back to the model's own type."""
        after, kind = edit.after, use.constant.type
        alpha, beta = use.node.attribute("alpha", 1.0), use.node.attribute("beta", 1.0)
        if alpha != 1:
            result = after.add("Mul", result, self._draft.constant(np.float32(alpha)))
        if bias and beta:
            bias = edit.before.cast(bias, kind, Type.FLOAT)
            bias = bias if beta == 1 else edit.before.add("Mul", bias, self._draft.constant(np.float32(beta)))
            result = after.add("Add", result, bias)
        after.cast(result, Type.FLOAT, kind)
        if not after.nodes:
            after.add("Identity", result)


def _flips(use: Use) -> tuple[int, int]:
    return use.node.attribute("transA", 0), use.node.attribute("transB", 0)


def _activations(edit: Edit, use: Use) -> str:
    name = edit.before.cast(edit.core.input[1 - use.position], use.constant.type, Type.FLOAT)
    return edit.before.transpose(name, (1, 0)) if _flips(use)[1 - use.position] else name


def _bias(edit: Edit) -> str:
    return edit.core.input[BIAS] if len(edit.core.input) > BIAS else ""
