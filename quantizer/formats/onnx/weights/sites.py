"""Where a model's weights are stored, and every place that reads them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from quantizer.core import layers
from quantizer.core.layers import REPORTED_ELEMENTS, Weight
from quantizer.formats.onnx.file.protos import FLOATS, Damaged, Type
from quantizer.formats.onnx.graph import ModelGraph, Node
from quantizer.formats.onnx.operators import WEIGHTS
from quantizer.formats.onnx.weights.coded import Coded
from quantizer.formats.onnx.weights.constants import Constant, Constants, ConstantSource
from quantizer.numerics import Array
from quantizer.targets.onnxruntime import CONVOLUTIONS
from tflite_schema.pages import release

Order = tuple[int, ...]
_RIVALS = 8  # a weight is compared with at most this many others that have its fingerprint
_TILE = 512


@dataclass(slots=True, eq=False, kw_only=True)
class Use(layers.Use):
    node: Node
    constant: Constant
    weight: "Site" = field(init=False)

    @classmethod
    def of(cls, node: Node, position: int, constant: Constant, axis: int) -> "Use":
        return cls(node.operator, position, constant.shape, axis % len(constant.shape), node=node, constant=constant)

    @property
    def is_lookup(self) -> bool:
        """Whether it gathers rows that have their own scales, and so can decode just those in each run.

        That takes many times as long as copying them, so a stack of whole matrices is decoded once instead.
        """
        return self.operator == "Gather" and self.channel_axis == self.node.attribute("axis", 0) % len(self.shape)

    @property
    def decoded_bytes(self) -> int:
        """The size of the largest tensor that decoding the whole weight for this operator computes."""
        return self.constant.size * (8 if self.constant.type == Type.DOUBLE else 4)


@dataclass(slots=True, eq=False, kw_only=True)
class Site(Weight):
    """A weight and the tensors that store it. It keeps their layout, so that it streams from the file."""

    uses: list[Use] = field(repr=False)
    copies: dict[ConstantSource, Order]  # each tensor that holds it, with the weight's axes as that tensor has them


def find_uses(model: ModelGraph, constants: Constants, coded: Mapping[Node, Coded]) -> dict[Node, list[Use]]:
    by_node, by_source = {}, defaultdict(list)
    for node in model.nodes:
        if node.outputs and node.outputs[0] not in constants and (uses := list(_uses(node, constants, coded))):
            by_node[node] = uses
            for use in uses:
                source = use.constant.source
                by_source[source.origin if source.bits else source].append(use)

    alike: dict[object, list[Site]] = defaultdict(list)
    # A table leads, since gathering rows is quick only in the layout that is stored.
    for uses in sorted(by_source.values(), key=lambda uses: all(use.node.operator != "Gather" for use in uses)):
        source = uses[0].constant.source
        rivals = alike[_fingerprint(source)]
        site, order = next(((s, o) for s in rivals[:_RIVALS] if (o := _order_as_copy(source, s))), (None, None))
        if site is None or order is None:
            site, order = _site(source, uses), tuple(range(len(source.shape)))
            rivals.append(site)
        site.copies[source] = order
        site.stored_bytes += source.stored_bytes
        site.uses += uses
        for use in uses:
            use.weight, use.order = site, use.constant.order
            if not source.bits:
                use.order = tuple(order[axis] for axis in use.order)
            use.is_direct = use.order[use.channel_axis] == site.channel_axis
    return by_node


def _uses(node: Node, constants: Constants, coded: Mapping[Node, Coded]) -> Iterator[Use]:
    if node in coded:
        for position, real, axis in coded[node].weights:
            if real.shape:
                yield Use.of(node, position, real, axis)
        return
    if node.operator not in WEIGHTS and "." not in node.operator:
        return
    positions, axis_of = WEIGHTS.get(node.operator, (None, None))
    needed = (0, min(positions) or 1) if positions else ()
    if positions and not (all(map(node.input, needed)) and (node.proto.output[0] or len(positions) > 1)):
        raise Damaged(f"a {node.operator} node lacks an input or its output")
    for position, value in enumerate(node.inputs):
        constant = constants.get(value) if value and (positions is None or position in positions) else None
        if constant and constant.type in FLOATS and len(constant.shape) > 1 and constant.size and not constant.is_codes:
            if node.operator == "Gemm" and len(constant.shape) > 2:
                raise Damaged(f"a Gemm node has weights of shape {list(constant.shape)}, which is not a matrix")
            channels = axis_of(node, position, constant.shape) if axis_of else 0
            if channels is not None and (axis_of or constant.size >= REPORTED_ELEMENTS):
                yield Use.of(node, position, constant, channels)


def _site(source: ConstantSource, uses: list[Use]) -> Site:
    # A product's channels matter more than a table's rows, which cost nothing to decode along any axis.
    first = uses[0] if source.bits else min(uses, key=lambda use: use.node.operator == "Gather")
    order = first.constant.order
    kernel_axes = tuple(sorted(order[2:])) if first.node.operator in CONVOLUTIONS else ()
    load = (lambda: source.load().astype(np.float32)) if source.type == Type.DOUBLE else source.load
    scales = None if source.scales is None else source.scales.reshape(-1)
    weight = source.origin.label, source.shape, order[first.channel_axis], 0, load, kernel_axes, scales
    return Site(*weight, uses=[], copies={})


def _fingerprint(source: ConstantSource) -> object:
    """Return a key that is equal for copies, and for a matrix and its transpose, as tied output layers are stored."""
    if source.bits or not source.is_replaceable or source.type not in (Type.FLOAT, Type.FLOAT16):
        return source
    values = source.load()
    diagonal = values[tuple(np.arange(8) * (size - 1) // 7 for size in values.shape)]
    release(values)
    return source.type, diagonal.tobytes(), tuple(sorted(source.shape))


def _order_as_copy(source: ConstantSource, weight: Weight) -> Order | None:
    ours, theirs = source.load(), weight.load()
    if ours.shape == theirs.shape and _equal(ours.reshape(len(ours), -1), theirs.reshape(len(ours), -1)):
        return tuple(range(ours.ndim))
    return (1, 0) if ours.ndim == 2 and ours.shape == theirs.T.shape and _equal(ours, theirs.T) else None


def _equal(first: Array, second: Array) -> bool:
    """Compare matrices in tiles whose pages are given back, since either may be transposed and larger than memory."""
    for row in range(0, len(first), _TILE):
        for column in range(0, first.shape[1], _TILE):
            tiles = [side[row : row + _TILE, column : column + _TILE] for side in (first, second)]
            is_same = np.array_equal(tiles[0], tiles[1])
            for tile in tiles:
                release(tile)
            if not is_same:
                return False
    return True
