"""Which operators Vela 5.2 puts on an Ethos-U55 or U65, and which stop it. The U85 takes more."""

import math
from collections.abc import Callable

import numpy as np

from quantizer.targets.tflite.operators import is_plain_lstm
from tflite_schema.enums import Op, Padding, TensorType
from tflite_schema.graph import Model, Operator, Tensor
from tflite_schema.values import stored_values

_BOTH = """ABS ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D EXP EXPAND_DIMS FULLY_CONNECTED LEAKY_RELU
    LOG LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG PACK PAD PADV2 PRELU QUANTIZE REDUCE_MAX
    REDUCE_MIN RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR RSQRT SLICE SOFTMAX
    SPLIT SPLIT_V SQUARE SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM TANH TILE TRANSPOSE TRANSPOSE_CONV
    UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK"""  # SQUARE is written as a MUL
_INT32 = "ADD EXPAND_DIMS MIRROR_PAD MUL NEG RESHAPE SQUEEZE SUB SUM TRANSPOSE"
#: The widths of the activations that the NPU takes. docs/operators.md is checked against this table.
WIDTHS: dict[int, tuple[int, ...]] = {
    **{Op[name]: (8, 16, 32) if name in _INT32.split() else (8, 16) for name in _BOTH.split()},
    **dict.fromkeys((Op.ARG_MAX, Op.BATCH_MATMUL, Op.ELU, Op.GELU, Op.HARD_SWISH), (8,)),
}
_TYPES: dict[int, int] = {TensorType.INT8: 8, TensorType.UINT8: 8, TensorType.INT16: 16, TensorType.INT32: 32}
_RESIZES = (Op.RESIZE_BILINEAR, Op.RESIZE_NEAREST_NEIGHBOR)
#: The inputs that have to be constants.
_STORED: dict[int, tuple[int, ...]] = {
    **dict.fromkeys((Op.ARG_MAX, Op.MEAN, Op.MIRROR_PAD, Op.PAD, Op.TILE, Op.TRANSPOSE, *_RESIZES), (1,)),
    **dict.fromkeys((Op.PADV2, Op.SLICE), (1, 2)),
    Op.STRIDED_SLICE: (1, 2, 3),
}
_LONGEST_STRIDE, _LONGEST_AXIS = 3, 1 << 16
_PADDED_WINDOW, _TALLEST_WINDOW = 8, 256
_ARG_MAX_DEPTH, _MEAN_AXIS = 127, 4096
_WEIGHT_SUM = 127 << 16  # of one channel's magnitudes
_LARGEST_BIAS = 1 << 40


def would_take(operator: Operator, width: int) -> bool:
    """Tell whether an operator's shapes and options suit the NPU, were its activations integers of that width."""
    if width not in WIDTHS.get(operator.code, ()) or not (operator.inputs and operator.outputs):
        return False
    if any(tensor.data is None for tensor in filter(None, map(operator.input, _STORED.get(operator.code, ())))):
        return False
    if any(not tensor.shape or min((tensor.shape_signature or ())[1:], default=0) < 0 for tensor in _live(operator)):
        return False
    rule, source = _RULES.get(operator.code), operator.input(2 * (operator.code == Op.TRANSPOSE_CONV))
    return source is not None and (rule is None or rule(operator, source, operator.outputs[0]))


def takes(operator: Operator) -> bool:
    """Tell whether the NPU takes an operator of a finished model."""
    live = [tensor for tensor in _live(operator) if operator.code != Op.ARG_MAX or tensor not in operator.outputs]
    widths = {_TYPES.get(t.type, 0) if t.quantization or t.type == TensorType.INT32 else 0 for t in live}
    return bool(widths) and all(would_take(operator, width) for width in widths) and _sums_fit(operator)


def fatal(operator: Operator) -> str:
    """Return why Vela would stop with an error, rather than leave the operator to the CPU."""
    source = operator.input(0)
    if any(tensor and tensor.type == TensorType.INT4 for tensor in operator.inputs):
        return "has int4 weights"
    if source and operator.code in (Op.HARD_SWISH, Op.ARG_MAX) and _TYPES.get(source.type) != 8:
        return f"has to be int8, not {source.type_name}"
    if source and operator.code == Op.UNIDIRECTIONAL_SEQUENCE_LSTM and source.type == TensorType.FLOAT32:
        return "has to be int8, not float32"
    if operator.code == Op.STRIDED_SLICE and operator.option("offset"):
        return "has its end as an offset"
    if source and math.prod(source.shape[:-3]) > 1 and takes(operator):
        is_enlarged = operator.code in _RESIZES and source.shape[1:3] not in ((1, 1), operator.outputs[0].shape[1:3])
        return "needs a batch of 1" if is_enlarged or operator.code == Op.ARG_MAX else ""
    return ""


def fatal_ports(model: Model) -> list[Tensor]:
    """Return the boolean inputs and outputs, which Vela converts with an operator that only the U85 has."""
    ends = (tensor for graph in model.subgraphs for tensor in (*graph.inputs, *graph.outputs))
    return [tensor for tensor in ends if tensor.type == TensorType.BOOL and tensor.shape]


def _live(operator: Operator) -> list[Tensor]:
    return [t for t in (*operator.inputs, *operator.outputs) if t and t.data is None and not t.is_variable]


def _sums_fit(operator: Operator) -> bool:
    weights = operator.input(1)
    if operator.code not in (Op.CONV_2D, Op.FULLY_CONNECTED, Op.TRANSPOSE_CONV, Op.DEPTHWISE_CONV_2D) or not weights:
        return True
    bias = operator.input(2 + (operator.code == Op.TRANSPOSE_CONV))
    if bias and (bias.data is None or stored_values(bias).max(initial=0) >= _LARGEST_BIAS):
        return False
    if weights.data is None or operator.code == Op.DEPTHWISE_CONV_2D or math.prod(weights.shape[1:]) <= _LONGEST_AXIS:
        return True
    rows = stored_values(weights).reshape(weights.shape[0], -1)
    return all(np.abs(row, dtype=np.int64).sum() <= _WEIGHT_SUM for row in rows)


def _pair(operator: Operator, *names: str) -> tuple[int, ...]:
    return tuple(operator.option(name, 1) for name in names)


def _strides(operator: Operator) -> tuple[int, ...]:
    return _pair(operator, "stride_h", "stride_w")


def _is_padded(operator: Operator, source: Tensor, result: Tensor, window: tuple[int, ...]) -> bool:
    axes = zip(source.shape[1:3], result.shape[1:3], _strides(operator), window, strict=False)
    return any((count - 1) * stride + size > length for length, count, stride, size in axes)


def _strides_fit(operator: Operator, source: Tensor, result: Tensor, window: tuple[int, ...]) -> bool:
    """Tell whether the NPU takes these strides. A longer one is unrolled, which works only on plain windows."""
    steps = zip(_strides(operator), result.shape[1:3], strict=False)
    is_plain = _pair(operator, "dilation_h_factor", "dilation_w_factor") == (1, 1)
    return all(stride <= _LONGEST_STRIDE or count == 1 for stride, count in steps) or (
        is_plain and not _is_padded(operator, source, result, window)
    )


def _convolution(operator: Operator, source: Tensor, result: Tensor) -> bool:
    weights = operator.input(1)
    return weights is not None and _strides_fit(operator, source, result, weights.shape[1:3])


def _pool(operator: Operator, source: Tensor, result: Tensor) -> bool:
    window = _pair(operator, "filter_height", "filter_width")
    if operator.code == Op.AVERAGE_POOL_2D and _is_padded(operator, source, result, window):
        fits = max(window) <= _PADDED_WINDOW
    else:
        fits = window[0] <= _TALLEST_WINDOW and math.prod(window) <= _LONGEST_AXIS
    return fits and _strides_fit(operator, source, result, window)


def _transposed(operator: Operator, source: Tensor, result: Tensor) -> bool:
    weights, strides = operator.input(1), _strides(operator)
    if weights is None or max(strides) > 2:
        return False
    axes = list(zip(source.shape[1:3], result.shape[1:3], strides, weights.shape[1:3], strict=False))
    if strides[0] != strides[1] and not any(length == stride == size == 1 for length, _, stride, size in axes):
        return False
    is_valid = operator.option("padding") == Padding.VALID
    return all(count == length * stride + is_valid * max(size - stride, 0) for length, count, stride, size in axes)


def _resize(operator: Operator, source: Tensor, result: Tensor) -> bool:
    before, after = source.shape[1:3], result.shape[1:3]
    is_centred = operator.code == Op.RESIZE_BILINEAR and operator.option("half_pixel_centers")
    if before in ((1, 1), after):
        return before == (1, 1) or not is_centred
    end = int(operator.option("align_corners"))
    axes = [(old, new) for old, new in zip(before, after, strict=True) if is_centred or (old, new) != (1, 1)]
    factors = (2,) if is_centred else (2, 4, 8)
    return any(all(new - end == factor * (old - end) and new > 1 for old, new in axes) for factor in factors)


def _mean(operator: Operator, source: Tensor, result: Tensor) -> bool:
    axes, shape = {int(axis) % len(source.shape) for axis in _values(operator, 1)}, (1, 1, 1, *source.shape)
    is_over_depth = len(source.shape) - 1 in axes
    fits = all(source.shape[axis] <= _MEAN_AXIS for axis in axes)
    return fits and math.prod(shape[:-3]) == 1 and (not is_over_depth or 1 in shape[-3:])


def _arg_max(operator: Operator, source: Tensor, result: Tensor) -> bool:
    return source.shape[-1] <= _ARG_MAX_DEPTH and _values(operator, 1)[0] in (-1, len(source.shape) - 1)


def _strided_slice(operator: Operator, source: Tensor, result: Tensor) -> bool:
    """Tell whether the NPU takes a slice. Only the height and the width may have a stride, and only forwards."""
    strides = [1, 1, 1, *_values(operator, 3)]
    strides += [1] * (len(source.shape) + 3 - len(strides))
    return min(strides) > 0 and max(*strides[:-3], strides[-1]) == 1


def _transpose(operator: Operator, source: Tensor, result: Tensor) -> bool:
    shape = sorted(source.shape)
    if source.type == TensorType.INT32:
        return len(shape) <= 2
    return shape[-1] <= _LONGEST_AXIS and math.prod(shape[2:]) <= _LONGEST_AXIS


def _values(operator: Operator, position: int) -> list[int]:
    tensor = operator.inputs[position]
    assert tensor is not None
    return [int(value) for value in stored_values(tensor).reshape(-1)]


_RULES: dict[int, Callable[[Operator, Tensor, Tensor], bool]] = {
    Op.CONV_2D: _convolution,
    Op.DEPTHWISE_CONV_2D: lambda operator, _, __: max(_strides(operator)) <= _LONGEST_STRIDE,
    Op.TRANSPOSE_CONV: _transposed,
    Op.AVERAGE_POOL_2D: _pool,
    Op.MAX_POOL_2D: _pool,
    Op.RESIZE_BILINEAR: _resize,
    Op.RESIZE_NEAREST_NEIGHBOR: _resize,
    Op.MEAN: _mean,
    Op.ARG_MAX: _arg_max,
    Op.STRIDED_SLICE: _strided_slice,
    Op.TRANSPOSE: _transpose,
    Op.SOFTMAX: lambda _, source, __: math.prod(source.shape[-3:-1]) <= _LONGEST_AXIS,
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: lambda operator, _, __: is_plain_lstm(operator),
}
