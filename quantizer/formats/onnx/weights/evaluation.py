"""Computes constants with the `onnx` package's own evaluator, so that no result depends on an installed runtime."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
from onnx import defs, helper, numpy_helper, shape_inference

from quantizer.formats.onnx.file.protos import BITS, FLOATS, TYPES
from quantizer.formats.onnx.graph import Node, Value
from quantizer.formats.onnx.weights.constants import Constants
from quantizer.graph.computed_weights import Computation, computations
from quantizer.numerics import Array
from tflite_schema.pages import release

#: The evaluator is wrong for some operators in old opsets. These mean the same in all of them.
OPERATORS = frozenset({
    "Abs", "Add", "Cast", "CastLike", "Ceil", "Clip", "Concat", "Constant", "ConstantOfShape", "Cos", "Div", "Einsum",
    "Equal", "Exp", "Expand", "Flatten", "Floor", "Gather", "Gemm", "Greater", "Identity", "Less", "Log", "MatMul",
    "Max", "Min", "Mul", "Neg", "Not", "Pad", "Pow", "Reciprocal", "ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean",
    "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare", "Relu", "Reshape", "Round", "Shape", "Sigmoid", "Sign",
    "Sin", "Slice", "Softplus", "Split", "Sqrt", "Squeeze", "Sub", "Sum", "Tanh", "Tile", "Transpose", "Unsqueeze",
    "Where",
})  # fmt: skip
_SHAPE_ELEMENTS = 1024  # an input of at most this many elements may decide the shape of a result


def computed(wanted: Iterable[Value], constants: Constants, opset: int) -> Iterator[tuple[Value, Array]]:
    """Yield those of the wanted float constants that can be computed within the limits, each with its values."""
    outputs = {value for value in constants if value.is_output}
    for each in computations(wanted, partial(_stored_elements, constants), _can_run, outputs):
        try:
            with np.errstate(all="ignore"):
                values = _run(each, constants, opset)
        except Exception:  # the evaluator and shape inference raise many kinds, and the runtime will report the cause
            continue
        if sum(x.size for x in values) <= each.room and all(TYPES.get(x.dtype) in FLOATS for x in values):
            yield from zip(each.results, values, strict=True)


def _can_run(node: Node) -> bool:
    return node.operator in OPERATORS


def _stored_elements(constants: Constants, value: Value) -> float | None:
    """Return a stored tensor's size. Codes count for what they take in the file, so that they do not become floats."""
    constant = constants.get(value) if value.tensor is not None else None
    return constant.size * (1 if constant.type in FLOATS else BITS[constant.type] / 32) if constant else None


def _run(computation: Computation, constants: Constants, opset: int) -> list[Array]:
    from onnx.reference import ReferenceEvaluator

    stored = {value: constant.load() for value in computation.sources if (constant := constants[value])}
    known = dict(stored)
    readings = Counter([*computation.results, *(value for node in computation.operators for value in node.reads)])
    for node in computation.operators:
        feeds = {value.name: known[value] for value in node.reads}
        if _result_elements(node, feeds, opset) > computation.most_elements:
            raise OverflowError
        inputs, outputs = (
            [helper.make_empty_tensor_value_info(x) for x in side] for side in (feeds, node.proto.output)
        )
        graph = helper.make_graph([node.proto], "constant", inputs, outputs)
        results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, feeds)
        known.update(zip(node.outputs, map(np.asarray, results), strict=True))
        for value in node.reads:
            readings[value] -= 1
            if not readings[value]:
                del known[value]
    for values in stored.values():
        release(values)
    return [known[value] for value in computation.results]


def _result_elements(node: Node, feeds: dict[str, Array], opset: int) -> float:
    """Return the size of a node's results before it runs, so that a small file cannot ask for all the memory."""
    types = {name: helper.make_tensor_type_proto(TYPES[x.dtype], x.shape) for name, x in feeds.items()}
    data = {name: numpy_helper.from_array(x) for name, x in feeds.items() if x.size <= _SHAPE_ELEMENTS}
    found = shape_inference.infer_node_outputs(
        defs.get_schema(node.operator, opset), node.proto, types, data, opset_imports=[helper.make_opsetid("", opset)]
    )
    tensors = [found[value.name].tensor_type for value in node.outputs]
    if not all(x.HasField("shape") and all(dim.HasField("dim_value") for dim in x.shape.dim) for x in tensors):
        return math.inf
    return sum(math.prod(dim.dim_value for dim in x.shape.dim) for x in tensors)
