"""Attention masks. Before a SOFTMAX, -1e9 means "leave this out", and a far smaller number means the same."""

from dataclasses import dataclass, field, replace

import numpy as np

from quantizer.formats.tflite.constants import Constant
from quantizer.formats.tflite.passes.integer.subgraph import IntegerSubgraph
from quantizer.numerics import Array
from quantizer.numerics.ranges import MASK_LEVEL, Distribution
from tflite_schema.enums import Op
from tflite_schema.graph import Operator, Tensor

_MARGIN = 12  # a score this far below the others gets 6e-6 of their weight
_ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.DIV)
_GAP, _LARGE = 8, 64  # a mask is this many times larger than any score, and than this
_BIN_SLACK = 1.02  # from the middle of a histogram's bin to its edge
_TINY = 1e-30


@dataclass(slots=True)
class Masks:
    #: What takes the place of a masked tensor's distribution.
    distributions: dict[Tensor, Distribution] = field(default_factory=dict)
    #: The magnitude that stands in for a mask among an operator's constants.
    depths: dict[Operator, float] = field(default_factory=dict)


def softened_values(constant: Constant, depth: float | None) -> Array:
    """Return a constant's values, with any mask among them brought to that magnitude."""
    values = constant.values().astype(np.float32)
    return values if depth is None else np.where(np.abs(values) >= -MASK_LEVEL, np.copysign(depth, values), values)


def find_masks(graph: IntegerSubgraph) -> Masks:
    masks = Masks()
    softmaxes = [operator for operator in graph.subgraph.operators if operator.code == Op.SOFTMAX]
    carriers = _carriers(graph) if softmaxes else set()
    depths: dict[Tensor, float] = {}
    floors: dict[Tensor, float] = {}
    for softmax in softmaxes:
        for scores in carriers.intersection(graph.sources(softmax)):
            plain = _ordinary(graph.seen(scores))
            if not plain.values.size:  # all of them are large, so none is a mask
                continue
            floors[scores] = min(plain.low, 0) - _MARGIN / max(abs(softmax.option("beta", 1.0)), 1e-3)
            depths[scores] = 1.5 * (max(plain.high, 0) - floors[scores])
    for operator in reversed(graph.subgraph.operators):
        for result in (tensor for tensor in operator.outputs if tensor in depths):
            masks.depths[operator] = depths[result]
            for source in carriers.intersection(graph.sources(operator)):
                depths[source] = max(depths.get(source, 0), depths[result] / _factor(graph, operator))
            if operator.code == Op.MUL and not carriers.intersection(operator.inputs):
                masks.depths[operator] /= max((graph.seen(t).peak for t in graph.sources(operator)), default=0) or 1
    for tensor, depth in depths.items():
        is_scores = tensor in floors and graph.only_reader(tensor) is not None
        masks.distributions[tensor] = _softened(graph.seen(tensor), floors[tensor] if is_scores else -depth)
    return masks


def stray_mask_readers(graph: IntegerSubgraph, masks: Masks) -> list[Operator]:
    """Return the integer operators that meet a mask which neither a SOFTMAX nor a choice of the largest values ends."""

    def is_masked(tensor: Tensor) -> bool:
        return _shows_mask(graph, tensor) and tensor not in masks.distributions

    dropped: set[Tensor] = set()  # whose masked values can saturate, since a later operator passes them over
    for operator in reversed(graph.subgraph.operators):
        if graph.rule(operator) == "selects" and all(t in dropped or not is_masked(t) for t in graph.results(operator)):
            dropped.update(tensor for tensor in graph.sources(operator) if graph.only_reader(tensor))
    stray = []
    for operator in graph.integer_operators():
        masked = set(filter(is_masked, (*graph.sources(operator), *graph.results(operator))))
        if masked and not (graph.rule(operator) == "selects" and masked <= dropped):
            stray.append(operator)
    return stray


def _carriers(graph: IntegerSubgraph) -> set[Tensor]:
    """Return the tensors that hold a mask, or would if a sample had anything to leave out."""
    found = {tensor for tensor in graph.subgraph.inputs if _shows_mask(graph, tensor)}
    for operator in graph.subgraph.operators:
        is_simple = operator.code in _ARITHMETIC or graph.shares_qparams(operator)
        for tensor in (tensor for tensor in graph.results(operator) if tensor.label in graph.distributions):
            seen = graph.seen(tensor)
            is_passed = is_simple and (found.intersection(operator.inputs) or _brings_mask(graph, operator, seen))
            if _shows_mask(graph, tensor) or (is_passed and _ordinary(seen).peak < -MASK_LEVEL):
                found.add(tensor)
    return found


def _brings_mask(graph: IntegerSubgraph, operator: Operator, result: Distribution) -> bool:
    if operator.code == Op.DIV or (operator.code == Op.MUL and _ordinary(result).peak > _TINY):
        return False  # a large factor on ordinary values
    return any(_holds_mask(graph.constants[tensor].values()) for tensor in _stored(graph, operator))


def _stored(graph: IntegerSubgraph, operator: Operator) -> list[Tensor]:
    tables = (Op.GATHER, Op.EMBEDDING_LOOKUP)
    constants = [] if operator.code in tables else graph.real_constants(operator)
    return [tensor for tensor in constants if graph.constants[tensor].root.data is not None]


def _shows_mask(graph: IntegerSubgraph, tensor: Tensor) -> bool:
    return tensor.label in graph.distributions and graph.seen(tensor).is_masked


def _holds_mask(values: Array) -> bool:
    sizes = np.abs(values)
    return bool((sizes >= -MASK_LEVEL).any() and not ((sizes < -MASK_LEVEL) & (sizes > -MASK_LEVEL / 5)).any())


def _factor(graph: IntegerSubgraph, operator: Operator) -> float:
    """Return what the operator multiplies a mask by, at the least."""
    constants = _stored(graph, operator) if operator.code in (Op.MUL, Op.DIV) else []
    sizes = np.abs(graph.constants[constants[0]].values()) if constants else np.ones(1)
    if not (sizes > 0).all() or not np.isfinite(sizes).all() or not sizes.size:
        return 1.0
    return float(sizes.min() if operator.code == Op.MUL else 1 / sizes.max())


def _ordinary(seen: Distribution) -> Distribution:
    """Return the values below the first wide gap in their magnitudes. Scaling may have brought a mask nearer."""
    sizes = np.sort(np.abs(seen.values))
    gaps = sizes > _GAP * np.maximum(np.append(0, sizes[:-1]), _LARGE)
    if not gaps.any():
        return seen
    kept = np.abs(seen.values) < sizes[gaps][0]
    values = seen.values[kept]
    low, high = (_BIN_SLACK * float(end) for end in (values.min(initial=0), values.max(initial=0)))
    return replace(seen, values=values, counts=seen.counts[kept], low=low, high=high)


def _softened(seen: Distribution, floor: float) -> Distribution:
    """Return a masked tensor's range, never to be clipped.

    A mask that the samples left at 0 gets room for either sign.
    """
    plain = _ordinary(seen)
    may_be_positive = seen.high > max(plain.high, _LARGE) or (seen.peak == 0 and not seen.has_infinity)
    return Distribution.of(np.array([min(floor, plain.low), max(-floor * may_be_positive, plain.high)])).whole_range()
