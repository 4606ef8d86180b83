"""Finds and computes the weights and biases that a .tflite graph makes from other constants."""

from collections.abc import Iterable, Iterator

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.core.graph import Evaluate
from quantizer.core.layers import Layer
from quantizer.formats.tflite import affine
from quantizer.formats.tflite.layers import Layers, Place
from quantizer.formats.tflite.passes.prepare.arguments import CALLS
from quantizer.graph.computed_weights import Computation, computations
from quantizer.numerics import Array
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import BITS, Model, Operator, Subgraph, Tensor

_OPERATORS = frozenset({
    Op.ABS, Op.ADD, Op.ADD_N, Op.BATCH_MATMUL, Op.BROADCAST_TO, Op.CAST, Op.CEIL, Op.CONCATENATION, Op.COS,
    Op.DEQUANTIZE, Op.DIV, Op.EQUAL, Op.EXP, Op.EXPAND_DIMS, Op.FILL, Op.FLOOR, Op.FULLY_CONNECTED, Op.GATHER,
    Op.GREATER, Op.L2_NORMALIZATION, Op.LESS, Op.LOG, Op.LOGISTIC, Op.MAXIMUM, Op.MEAN, Op.MINIMUM, Op.MUL, Op.NEG,
    Op.PACK, Op.PAD, Op.PADV2, Op.POW, Op.REDUCE_MAX, Op.REDUCE_MIN, Op.REDUCE_PROD, Op.RELU, Op.RESHAPE,
    Op.REVERSE_V2, Op.ROUND, Op.RSQRT, Op.SELECT, Op.SELECT_V2, Op.SHAPE, Op.SIGN, Op.SIN, Op.SLICE, Op.SOFTMAX,
    Op.SPLIT, Op.SPLIT_V, Op.SQRT, Op.SQUARE, Op.SQUARED_DIFFERENCE, Op.SQUEEZE, Op.STRIDED_SLICE, Op.SUB, Op.SUM,
    Op.TANH, Op.TILE, Op.TRANSPOSE, Op.UNPACK,
})  # fmt: skip
#: A weight is found through these, so only what comes before them has to be stored.
_SEEN_THROUGH = (Op.TRANSPOSE, Op.QUANTIZE, Op.DEQUANTIZE, Op.FAKE_QUANT)
_FLOATS = (TensorType.FLOAT32, TensorType.FLOAT16, TensorType.BFLOAT16)


def computed_operands(layers: Layers) -> Iterator[tuple[Layer, Tensor]]:
    known = _computable(layers)
    for layer, place in layers.places.items() if known else ():
        if known.isdisjoint(place.operator.outputs):
            for tensor in map(_before_conversions, _operands(place)):
                if tensor in known and tensor.type == TensorType.FLOAT32:
                    yield layer, tensor


def compute(layers: Layers, wanted: Iterable[Tensor], evaluate: Evaluate) -> Iterator[tuple[Tensor, Array]]:
    def stored_elements(tensor: Tensor) -> float | None:
        """Return a stored tensor's size. Codes count for what they take in the file, so that they stay codes."""
        if tensor not in layers.constants or tensor.data is None or tensor.sparsity is not None:
            return None
        return tensor.size * (1 if tensor.type in _FLOATS else BITS.get(tensor.type, 0) / 32)

    for each in computations(wanted, stored_elements, lambda x: x.code in _OPERATORS, layers.outputs):
        if values := _evaluated(each, evaluate):
            yield from zip(each.results, values, strict=True)


def _computable(layers: Layers) -> set[Tensor]:
    """Return the tensors that depend on constants alone, but are not among the model's `constants`."""
    found, constants = set[Tensor](), layers.constants
    for operator in layers.graph.operators():
        if operator.code in _OPERATORS and all(x is None or x in constants or x in found for x in operator.inputs):
            found.update(tensor for tensor in operator.outputs if tensor not in constants)
    return found


def _operands(place: Place) -> list[Tensor]:
    """Return the inputs where a constant would be a weight, a bias, or something to fold into them."""
    operator, facts = place.operator, place.facts
    makers = (tensor.producer for tensor in operator.inputs if tensor)
    follows = operator.code in affine.ARITHMETIC and any(
        maker and maker.code in (*affine.LAYERS, *affine.ARITHMETIC) for maker in makers
    )
    if operator.code in CALLS or follows:
        return [tensor for tensor in operator.inputs if tensor]
    positions = (*facts.inputs, facts.bias) if facts else ()
    return [tensor for position in positions if position is not None and (tensor := operator.input(position))]


def _before_conversions(tensor: Tensor) -> Tensor:
    for _ in _SEEN_THROUGH:
        if tensor.producer and tensor.producer.code in _SEEN_THROUGH:
            tensor = tensor.producer.input(0) or tensor
    return tensor


def _evaluated(computation: Computation, evaluate: Evaluate) -> list[Array]:
    """Return the computation's results, or nothing if they are too large or cannot be computed."""
    operators: list[Operator] = computation.operators
    made = [tensor for operator in operators for tensor in operator.outputs]
    is_bounded = all(tensor.size <= computation.most_elements for tensor in made)
    if not is_bounded or sum(tensor.size for tensor in computation.results) > computation.room:
        return []
    if any(tensor.blocks for tensor in computation.sources):
        return []
    part = Model([Subgraph([*computation.sources, *made], [], computation.results, operators)]).copy()[0].link()
    try:
        values = evaluate(part)
    except ModelError:  # the runtime will report the cause
        return []
    fits = all(x.shape == tensor.shape for x, tensor in zip(values, computation.results, strict=True))
    return [np.asarray(x, np.float32) for x in values] if fits else []
