"""Constants, including those that a few operators compute from a stored one."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.numerics import Array
from quantizer.numerics.ranges import QParams
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import FormatError, Model, Operator, Tensor
from tflite_schema.values import real_values, stored_values

_RESHAPES = (Op.RESHAPE, Op.SQUEEZE, Op.EXPAND_DIMS)
FAKE_QUANTIZERS = (Op.QUANTIZE, Op.FAKE_QUANT)
_CONVERSIONS = (Op.DEQUANTIZE, Op.DENSIFY, Op.CAST, *FAKE_QUANTIZERS)
_FOLDED = frozenset({Op.TRANSPOSE, *_RESHAPES, *_CONVERSIONS})
_FLOATS = (TensorType.FLOAT32, TensorType.FLOAT16, TensorType.BFLOAT16)
_MAX_STEPS = 8
_WIDTHS: dict[int, int] = {TensorType.INT8: 8, TensorType.INT16: 16}
#: These take a tensor of any type, since they read only its shape.
READS_NO_VALUES = (Op.SHAPE, Op.RANK)


@dataclass(frozen=True, slots=True)
class Constant:
    """A stored tensor, and the way from it to the tensor that an operator reads."""

    root: Tensor
    moves: tuple[tuple[bool, tuple[int, ...]], ...] = ()  # (True, permutation) or (False, new shape)
    steps: tuple[Operator, ...] = ()

    @property
    def is_fake_quantized(self) -> bool:
        return any(step.code in FAKE_QUANTIZERS for step in self.steps)

    @property
    def is_plain(self) -> bool:
        """Whether `values` can be read, and gives just what its operator reads."""
        return self.root.data is not None and not self.is_fake_quantized

    def values(self) -> Array:
        """Return the real values, without fake quantization. Stored floats are a view of the file."""
        try:
            values = real_values(self.root)
        except FormatError as error:
            raise ModelError(f"the model is damaged: {error}") from error
        for is_transpose, axes in self.moves:
            values = values.transpose(axes) if is_transpose else values.reshape(axes)
        return values


def is_activation(tensor: Tensor | None, constants: Mapping[Tensor, Constant]) -> bool:
    return tensor is not None and tensor.type == TensorType.FLOAT32 and tensor not in constants


def plain_values(tensor: Tensor | None, constants: Mapping[Tensor, Constant]) -> Array | None:
    constant = constants.get(tensor) if tensor else None
    return constant.values() if constant and constant.is_plain else None


def stored_qparams(tensor: Tensor | None) -> QParams | None:
    """Return the parameters of a tensor that the model already holds as signed codes."""
    found = tensor.quantization if tensor and tensor.type in _WIDTHS else None
    if tensor is None or found is None or len(found.scale) != 1 or not found.scale[0] > 0:
        return None
    qparams = QParams(float(found.scale[0]), int(found.zero_point[:1].sum()), _WIDTHS[tensor.type])
    return None if qparams.bits == 16 and qparams.zero_point else qparams


def find_constants(model: Model) -> dict[Tensor, Constant]:
    constants: dict[Tensor, Constant] = {}
    for graph in model.subgraphs:
        inputs = set(graph.inputs)
        for tensor in graph.tensors:
            if tensor.data is not None and not tensor.is_variable and tensor.producer is None and tensor not in inputs:
                constants[tensor] = Constant(tensor)
        for operator in graph.operators:
            is_constant = operator.code in _FOLDED and all(tensor in constants for tensor in operator.inputs)
            if is_constant and len(operator.outputs) == 1 and (constant := _through(operator, constants)):
                constants[operator.outputs[0]] = constant
    return constants


def _through(operator: Operator, constants: dict[Tensor, Constant]) -> Constant | None:
    source, result = operator.input(0), operator.outputs[0]
    if source is None or result.producer is not operator or len(constants[source].steps) >= _MAX_STEPS:
        return None
    before = constants[source]
    moves = before.moves
    if operator.code == Op.TRANSPOSE:
        order = _permutation(operator, len(source.shape))
        if order is None or tuple(source.shape[axis] for axis in order) != result.shape:
            return None
        moves += ((True, order),)
    elif operator.code in _RESHAPES and result.size == source.size and min(result.shape, default=0) >= 0:
        moves += ((False, result.shape),)
    elif result.shape != source.shape or not _keeps_values(operator, source, result):
        return None
    return Constant(before.root, moves, (*before.steps, operator))


def _keeps_values(operator: Operator, source: Tensor, result: Tensor) -> bool:
    return operator.code != Op.CAST or (source.type in _FLOATS and result.type == TensorType.FLOAT32)


def _permutation(operator: Operator, rank: int) -> tuple[int, ...] | None:
    axes = operator.input(1)
    if axes is None or axes.data is None or axes.shape != (rank,) or axes.type != TensorType.INT32 or not rank:
        return None
    try:
        order = tuple(np.mod(stored_values(axes), rank).tolist())
    except FormatError:
        return None
    return order if sorted(order) == list(range(rank)) else None
