"""Attention masks. Before a SOFTMAX, -1e9 means "leave this out", and a far smaller number means the same."""

from dataclasses import dataclass, field, replace

import numpy as np

from quantizer.numerics.encoded import Array
from quantizer.numerics.ranges import MASK_LEVEL, Distribution
from quantizer.tflite.integer.graph import Graph
from tflite_schema.enums import Op
from tflite_schema.graph import Operator, Tensor

_MARGIN = 12  # a score this far below the others gets 6e-6 of their weight
_ARITHMETIC = (Op.ADD, Op.SUB, Op.MUL, Op.DIV)
_MAX_STEPS = 32  # from a mask's source to its SOFTMAX


@dataclass(slots=True)
class Masks:
    #: What takes the place of a masked tensor's distribution.
    distributions: dict[Tensor, Distribution] = field(default_factory=dict)
    #: The magnitude that stands in for a mask among an operator's constants.
    depths: dict[Operator, float] = field(default_factory=dict)

    def soften(self, operator: Operator, values: Array) -> Array:
        if operator not in self.depths:
            return values
        return np.where(np.abs(values) >= -MASK_LEVEL, np.copysign(self.depths[operator], values), values)


def find_masks(graph: Graph) -> Masks:
    masks = Masks()
    softmaxes = [operator for operator in graph.subgraph.operators if operator.code == Op.SOFTMAX]
    carriers = _carriers(graph) if softmaxes else set()
    depths: dict[Tensor, float] = {}
    floors: dict[Tensor, float] = {}
    for softmax in softmaxes:
        for scores in carriers.intersection(graph.sources(softmax)):
            plain = _ordinary(graph.seen(scores))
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


def _carriers(graph: Graph) -> set[Tensor]:
    """The tensors that hold a mask, or would if a sample had anything to leave out."""
    steps = {tensor: 0 for tensor in graph.subgraph.inputs if _shows_mask(graph, tensor)}
    for operator in graph.subgraph.operators:
        is_simple = operator.code in _ARITHMETIC or graph.shares_grid(operator)
        before = min((steps[tensor] for tensor in graph.sources(operator) if tensor in steps), default=_MAX_STEPS)
        if is_simple and any(_holds_mask(graph.constants[t].values()) for t in _stored(graph, operator)):
            before = 0
        for tensor in graph.results(operator):
            if _shows_mask(graph, tensor):
                steps[tensor] = 0
            elif is_simple and before < _MAX_STEPS and tensor.label in graph.distributions:
                seen = graph.seen(tensor)
                if seen.peak < -MASK_LEVEL or _holds_mask(np.append(seen.values, seen.has_infinity * -MASK_LEVEL)):
                    steps[tensor] = before + 1
    return set(steps)


def _stored(graph: Graph, operator: Operator) -> list[Tensor]:
    tables = (Op.GATHER, Op.EMBEDDING_LOOKUP)
    constants = [] if operator.code in tables else graph.real_constants(operator)
    return [tensor for tensor in constants if graph.constants[tensor].root.data is not None]


def _shows_mask(graph: Graph, tensor: Tensor) -> bool:
    return tensor.label in graph.distributions and graph.seen(tensor).is_masked


def _holds_mask(values: Array) -> bool:
    sizes = np.abs(values)
    return bool((sizes >= -MASK_LEVEL).any() and not ((sizes < -MASK_LEVEL) & (sizes > -MASK_LEVEL / 5)).any())


def _factor(graph: Graph, operator: Operator) -> float:
    """What the operator multiplies a mask by, at the least."""
    constants = _stored(graph, operator) if operator.code in (Op.MUL, Op.DIV) else []
    sizes = np.abs(graph.constants[constants[0]].values()) if constants else np.ones(1)
    if not (sizes > 0).all() or not np.isfinite(sizes).all() or not sizes.size:
        return 1.0
    return float(sizes.min() if operator.code == Op.MUL else 1 / sizes.max())


def _ordinary(seen: Distribution) -> Distribution:
    plain = seen.unmasked()
    kept = plain.values < -MASK_LEVEL
    high = plain.high if kept.all() else float(plain.values[kept].max(initial=0))
    return replace(plain, values=plain.values[kept], counts=plain.counts[kept], low=min(plain.low, high), high=high)


def _softened(seen: Distribution, floor: float) -> Distribution:
    """Two ends that no search clips. A mask of zeros alone does not show its sign, and gets room for both."""
    plain = _ordinary(seen)
    may_be_positive = seen.high >= -MASK_LEVEL or (seen.low > MASK_LEVEL and plain.peak == 0)
    return Distribution.of(np.array([min(floor, plain.low), max(-floor * may_be_positive, plain.high)])).whole_range()
