"""Recognizes the operators that a rewrite added for a weight's basis, so that they count as part of its layer."""

from collections.abc import Mapping
from dataclasses import dataclass

from quantizer.formats.tflite.constants import Constant
from quantizer.graph.float_passes import ROTATION, SMOOTHING
from quantizer.numerics.rotation import PLAIN, Basis
from tflite_schema.enums import Op
from tflite_schema.graph import Model, Operator, Tensor

#: Names the rows of a rotated table, before they are rotated back.
LOOKED_UP = "rotated rows"


@dataclass(frozen=True, slots=True)
class Rotation:
    source: Tensor
    result: Tensor
    group: int
    operators: tuple[Operator, ...]


def find_rotations(model: Model, constants: Mapping[Tensor, Constant]) -> dict[Tensor, Rotation]:
    """Return the rotations, each by the tensor that its layer has: a lookup's rows, or what a product reads."""
    found = {}
    for product in (operator for operator in model.operators() if operator.code == Op.FULLY_CONNECTED):
        groups, matrix = product.input(0), product.input(1)
        if groups and matrix and _is_added(matrix, ROTATION, constants) and product.outputs:
            cut, readers = groups.producer, product.outputs[0].consumers
            if cut and len(readers) == 1 and cut.code == readers[0].code == Op.RESHAPE and readers[0].outputs:
                source, result, group = cut.input(0), readers[0].outputs[0], matrix.shape[0]
                if source and matrix.shape == (group, group) and group.bit_count() == 1:
                    rotation = Rotation(source, result, group, (cut, product, readers[0]))
                    found[source if source.name.startswith(f"{LOOKED_UP}:") else result] = rotation
    return found


def basis_of(source: Tensor | None, group: int, columns: int, constants: Mapping[Tensor, Constant]) -> Basis:
    """Return the basis of a weight whose layer reads `source`, rotated in such groups if they are not 0."""
    factors = source.producer.input(1) if source and source.producer and source.producer.code == Op.MUL else None
    group = group if group and columns % group == 0 else 0
    if factors and _is_added(factors, SMOOTHING, constants) and factors.shape == (columns,):
        return Basis(constants[factors].values(), group)
    return Basis(group=group) if group else PLAIN


def _is_added(tensor: Tensor, name: str, constants: Mapping[Tensor, Constant]) -> bool:
    return tensor.name.startswith(f"{name}:") and tensor.data is not None and bool(tensor.shape) and tensor in constants
