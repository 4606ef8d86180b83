"""Rewrites MatMul and Gemm to use integer weights."""

from collections.abc import Mapping

import numpy as np

from quantizer.core.layers import Layer
from quantizer.formats.onnx.file.protos import MICROSOFT, Type
from quantizer.formats.onnx.operators import BIAS
from quantizer.formats.onnx.passes.draft import Draft, Edit, Steps
from quantizer.formats.onnx.passes.float.rotation import literal_zeros
from quantizer.formats.onnx.passes.storage import MIDDLE, PackedRows, Plain
from quantizer.formats.onnx.weights.coded import INT8_ACTIVATIONS
from quantizer.formats.onnx.weights.sites import Use
from quantizer.graph.float_passes import Schedule
from quantizer.targets.onnxruntime import BYTE_MAX_SINCE, OnnxRuntime, is_dense

_AXES_INPUT_SINCE = 18
_MOST_AXES = 16
_SMALLEST_STEP = np.float32(2.0**-120)  # for a row of zeros


class Products:
    def __init__(self, draft: Draft, schedule: Schedule, layers: Mapping[Use, Layer], target: OnnxRuntime) -> None:
        self._draft, self._schedule, self._layers, self._target = draft, schedule, layers, target
        self._quantized: dict[object, tuple[str, str, str]] = {}

    def in_integers(self, edit: Edit, use: Use, weight: Plain) -> None:
        """Write a MatMulInteger, with a scale for each row of activations, so that no row depends on its batch."""
        draft, after = self._draft, edit.after
        # A zero point for each row gives finer steps. It costs two more passes over the result, so it
        # is done only where the result is no wider than the input.
        has_offset = is_dense(use) and use.weight.channels**2 <= use.weight.size
        other = 1 - use.position
        key = (use.node.graph, use.node.inputs[other], other, _flips(use)[other], has_offset, weight.encoded.basis)
        if key not in self._quantized:  # a query, a key and a value share their input
            x = self._activations(edit, use)
            if len(draft.model.nodes) >= self._target.fewest_nodes_unshaped:
                x = _without_known_shape(edit.before, x)
            self._quantized[key] = quantize_rows(edit.before, x, -1 if use.position else -2, has_offset)
        self._schedule.discard(self._layers[use])
        codes, steps, offsets = self._quantized[key]
        weights = weight.codes(use.order[::-1] if _flips(use)[use.position] else use.order)
        zero = draft.constant(np.uint8(0 if has_offset else MIDDLE))
        weights_zero = draft.constant(np.uint8(MIDDLE) if weight.type == Type.UINT8 else np.int8(0))
        operands = (codes, weights, zero, weights_zero) if use.position else (weights, codes, weights_zero, zero)
        bias, scales = _bias(edit), weight.scales(1 - use.position)
        edit.become("MatMulInteger", *operands)
        # Not by the product of the scales: the runtime would fuse that into a kernel that then misplaces the bias.
        result = after.add("Mul", after.add("Mul", after.cast(edit.divert(), Type.INT32, Type.FLOAT), scales), steps)
        if has_offset:
            shared, ones = draft.shared, np.ones(use.weight.columns, np.uint8)
            sums = shared.add("MatMulInteger", draft.constant(ones), *operands[1:])
            sums = shared.add("Mul", shared.cast(sums, Type.INT32, Type.FLOAT), scales)
            result = after.add("Sub", result, edit.before.add("Mul", offsets, sums))
        self._finish(edit, use, result, bias)

    def in_blocks(self, edit: Edit, use: Use, weight: PackedRows, is_hybrid: bool) -> None:
        bias = _bias(edit)
        edit.become(
            "MatMulNBits",
            self._activations(edit, use),
            weight.hybrid_codes(not self._target.is_before(BYTE_MAX_SINCE)) if is_hybrid else weight.codes,
            weight.kernel_scales,
            domain=MICROSOFT,
            K=weight.columns,
            N=weight.channels,
            bits=weight.encoded.bits,
            block_size=weight.block,
            accuracy_level=INT8_ACTIVATIONS if is_hybrid else 0,
        )
        self._finish(edit, use, edit.divert(), bias)

    def in_parts(self, edit: Edit, use: Use, weight: Plain | PackedRows) -> None:
        """Write a float product as several, each with few enough output channels that its weights are folded."""
        bias, x, channels = _bias(edit), self._activations(edit, use), use.shape[use.channel_axis]
        step = max(self._target.max_folded_bytes // (4 * use.columns), 1)
        order = use.order[::-1] if _flips(use)[1] else use.order
        parts = (range(start, min(start + step, channels)) for start in range(0, channels, step))
        first, *others = (weight.real(order, Type.FLOAT, part) for part in parts)
        edit.become("MatMul", x, first)
        results = edit.divert(), *(edit.before.add("MatMul", x, each) for each in others)
        self._finish(edit, use, edit.after.add("Concat", *results, axis=-1), bias)

    def _activations(self, edit: Edit, use: Use) -> str:
        """Return the other operand in float32, not transposed, and after the layer's float passes."""
        other, inputs = 1 - use.position, edit.core.input
        name = edit.before.cast(inputs[other], use.constant.type, Type.FLOAT)
        inputs[other] = edit.before.transpose(name, (1, 0)) if _flips(use)[other] else name
        self._schedule.apply(self._layers[use])
        return str(inputs[other])

    def _finish(self, edit: Edit, use: Use, result: str, bias: str) -> None:
        """Add the rest of a Gemm, and the way back to the model's own type."""
        after, kind = edit.after, use.constant.type
        alpha, beta = use.node.attribute("alpha", 1.0), use.node.attribute("beta", 1.0)
        if alpha != 1:
            result = after.add("Mul", result, self._draft.constant(np.float32(alpha)))
        if bias and beta:
            bias = edit.before.cast(bias, kind, Type.FLOAT)
            bias = bias if beta == 1 else edit.before.add("Mul", bias, self._draft.constant(np.float32(beta)))
            result = after.add("Add", result, bias)
        after.cast(result, Type.FLOAT, kind)


def quantize_rows(nodes: Steps, x: str, axis: int, has_offset: bool) -> tuple[str, str, str]:
    """Quantize activations, and return the names of their codes and of each row's step and any offset."""
    add, constant = nodes.add, nodes.draft.constant

    def reduced(operator: str, values: str) -> str:
        if nodes.draft.model.opset < _AXES_INPUT_SINCE:
            return add(operator, values, axes=[axis])
        return add(operator, values, nodes.draft.integers([axis]))

    if has_offset:
        nought = constant(np.float32(0))
        lows = add("Min", reduced("ReduceMin", x), nought)
        spans, levels = add("Sub", add("Max", reduced("ReduceMax", x), nought), lows), 255
    else:
        spans, levels = reduced("ReduceMax", add("Abs", x)), 127
    steps = add("Max", add("Div", spans, constant(np.float32(levels))), constant(_SMALLEST_STEP))
    qparams = constant(np.float32(1)), constant(np.uint8(0 if has_offset else MIDDLE))
    x, offsets = add("Mul", x, add("Reciprocal", steps)), ""
    if has_offset:
        # Zero must have a code of its own. After a GELU or a ReLU most values are zero, and one error that they
        # all shared would add up instead of cancelling: by 27 dB in one layer of ViT-Base.
        zeros = add("QuantizeLinear", add("Div", add("Neg", lows), steps), *qparams)
        zeros = nodes.cast(zeros, Type.UINT8, Type.FLOAT)
        x, offsets = add("Add", x, zeros), add("Mul", zeros, steps)
    return add("QuantizeLinear", x, *qparams), steps, offsets


def _without_known_shape(nodes: Steps, x: str) -> str:
    """Return the same tensor, with a shape that the runtime cannot infer as it loads the model.

    Its memory planner compares each tensor that has a shape with all the earlier ones that it could not reuse, and it
    never reuses one with an open length. On wasm, the tensors that quantize SmolLM2's activations added 18 s to that.
    """
    lengths = nodes.add("Compress", nodes.add("Shape", x), nodes.draft.constant(np.ones(_MOST_AXES, bool)))
    return nodes.add("Reshape", x, lengths, **literal_zeros(nodes.draft))


def _flips(use: Use) -> tuple[int, int]:
    return use.node.attribute("transA", 0), use.node.attribute("transB", 0)


def _bias(edit: Edit) -> str:
    return edit.core.input[BIAS] if len(edit.core.input) > BIAS else ""
