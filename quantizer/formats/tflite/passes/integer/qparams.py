"""Each integer tensor's scale and zero point."""

from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from quantizer.formats.tflite.constants import stored_qparams
from quantizer.formats.tflite.passes.integer import lstm, svdf
from quantizer.formats.tflite.passes.integer.masks import Masks, softened_values
from quantizer.formats.tflite.passes.integer.subgraph import IntegerSubgraph, integer_facts
from quantizer.numerics import Array
from quantizer.numerics.ranges import Distribution, QParams
from quantizer.targets.tflite.operators import facts_for
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Operator, Tensor

#: No output step is more than this much finer than the steps that it is computed from. A finer one would only
#: resolve their rounding, and kernels refuse it or overflow: the strictest from 128 on.
_MAX_GAIN = 64
#: A tensor with other readers joins a concatenation's scale if no step grows by more than this. Otherwise it is
#: requantized for it.
_MAX_COARSENING = 2
#: Inside a network a clipped peak is still a peak, and later layers often saturate on it, while rounding blurs every
#: quiet channel. So clipping counts for less there than at an output.
_INNER_CLIP_COST = 0.5
#: Curves such as LOGISTIC near their limits exponentially, so an output with twice the bits is flat only from about
#: twice as far out: tanh is within half an int16 step of 1 from 5.9 on, against 3.1 for int8. The rest is a margin,
#: which costs little with 16 bits. No measurement is on record for the exact figure.
_INT16_REACH = 2.5
_FINEST_EXPONENT_STEP = 2.0**-20  # kernels with fixed outputs scale their input up, never down
_INT16_UNIT = QParams(1 / 32768, 0, 16)
_PASSES = 8


def coded_source(constants: Container[Tensor], tensor: Tensor) -> Tensor | None:
    """Return the integer activation that the model dequantizes to get this one."""
    source = tensor.producer.input(0) if tensor.producer and tensor.producer.code == Op.DEQUANTIZE else None
    return source if source not in constants and stored_qparams(source) else None


@dataclass(slots=True, eq=False)
class _Group:
    """Tensors that share a scale and a zero point."""

    qparams: QParams
    demand: Distribution | None = None  # None if they are fixed
    merged_into: "_Group | None" = None

    @classmethod
    def fitting(cls, demand: Distribution, width: int, is_output: bool) -> "_Group":
        return cls(demand.qparams(width, width > 8, 1.0 if is_output else _INNER_CLIP_COST), demand)

    @property
    def root(self) -> "_Group":
        group = self
        while group.merged_into:
            group = group.merged_into
        self.merged_into = None if group is self else group
        return group


def _gather(sources: list[_Group], demand: Distribution, width: int, is_output: bool = False) -> _Group:
    """Return a group for `demand`, with those of `sources` that lose little by joining it."""
    group = _Group.fitting(demand, width, is_output)
    own = group.qparams
    for source in sources:
        if source.root is group or source.demand is None:
            continue
        if source.demand is not demand:
            both = _Group.fitting(Distribution.merge([group.demand or demand, source.demand]), width, is_output)
            if both.qparams.scale > _MAX_COARSENING * min(own.scale, source.qparams.scale):
                continue
            group.qparams, group.demand = both.qparams, both.demand
        source.merged_into = group
    return group


class ActivationParams:
    """Chooses the scale and zero point of every integer activation in a subgraph.

    `tables` gives the one scale of each integer lookup's table, and `steps` the largest of other weights.

    `pinned` gives the parameters that some inputs must have at a width.
    """

    def __init__(
        self,
        graph: IntegerSubgraph,
        masks: Masks,
        tables: dict[Operator, float],
        steps: dict[Operator, float],
        pinned: dict[tuple[Tensor, int], QParams] | None = None,
    ) -> None:
        self._graph, self._tables, self._steps = graph, tables, steps
        self._masks = masks
        self._demands: dict[Tensor, Distribution] = {}
        self._groups = {key: _Group(qparams) for key, qparams in (pinned or {}).items()}
        self._outputs = {graph.distributions.get(tensor.label) for tensor in graph.outputs}
        self._compared: dict[Operator, _Group] = {}
        self._constants: dict[tuple[Operator, Tensor], QParams] = {}
        for operator in reversed(graph.subgraph.operators):
            for tensor in graph.results(operator):
                if tensor.label in graph.distributions:
                    self._demand(tensor)
        operators = graph.integer_operators()
        for operator in graph.subgraph.operators:
            if operator in graph.widths:
                self._place(operator)
            elif operator in graph.spared:
                self._align(operator)
        for _ in range(_PASSES):  # a shared scale that widens can reach back to earlier operators
            if not sum(self._limit_gain(operator) for operator in operators):
                break

    def of(self, tensor: Tensor, width: int) -> QParams:
        return self._group(tensor, width).qparams

    def as_read(self, operator: Operator, tensor: Tensor) -> QParams:
        """Return the parameters with which an integer operator takes an activation, or a constant but no weight."""
        graph, width = self._graph, self._graph.width(operator)
        if graph.shares_qparams(operator):
            return self.of(operator.outputs[0], width)
        if operator in self._compared:
            return self._compared[operator].root.qparams
        if tensor not in graph.constants:
            return self.of(tensor, width)
        if (operator, tensor) not in self._constants:
            values = self._constant(operator, tensor)
            finite = np.isfinite(values)
            ends = float(values.min(initial=0, where=finite)), float(values.max(initial=0, where=finite))
            self._constants[operator, tensor] = QParams.spanning(*ends, width, width > 8)
        return self._constants[operator, tensor]

    def _constant(self, operator: Operator, tensor: Tensor) -> Array:
        return softened_values(self._graph.constants[tensor], self._masks.depths.get(operator))

    def _demand(self, tensor: Tensor) -> Distribution:
        """Return the values that have to fit: those that make a difference to its readers."""
        if tensor not in self._demands:
            self._demands[tensor] = self._masks.distributions.get(tensor) or self._narrowed(tensor)
        return self._demands[tensor]

    def _narrowed(self, tensor: Tensor) -> Distribution:
        graph, seen = self._graph, self._graph.seen(tensor)
        reader = graph.only_reader(tensor)
        facts = facts_for(reader.code).integer if reader else None
        if reader is None or facts is None or not reader.outputs:
            return seen
        if facts.rule == "decides" or reader.code == Op.TOPK_V2:  # clipping would make ties
            return seen.whole_range()
        if facts.rule == "selects" and reader.outputs[0] in self._demands:
            # Where inputs are joined in a wider type, or from places that the samples choose, each keeps its own.
            is_joined = len(graph.sources(reader)) > 1 and graph.width(reader) != graph.written_width(tensor)
            return seen if is_joined or self._is_steered(reader) else self._demands[reader.outputs[0]]
        reach = 1 if graph.width(reader) == 8 or reader in graph.spared else _INT16_REACH
        return seen.clamped(reach * facts.flat_beyond[0], reach * facts.flat_beyond[1])

    def _is_steered(self, reader: Operator) -> bool:
        is_slice = reader.code in (Op.SLICE, Op.STRIDED_SLICE)
        return is_slice and reader.inputs[1] not in self._graph.constants

    def _group(self, tensor: Tensor, width: int) -> _Group:
        if (tensor, width) not in self._groups:
            reader = self._graph.only_reader(tensor)
            coded = reader.outputs[0] if reader and reader.code == Op.QUANTIZE and reader.outputs else None
            given = stored_qparams(coded_source(self._graph.constants, tensor)) or stored_qparams(coded)
            if given and given.bits == width:
                self._groups[tensor, width] = _Group(given)
            else:
                demand = self._demand(tensor)
                self._groups[tensor, width] = _Group.fitting(demand, width, demand in self._outputs)
        return self._groups[tensor, width].root

    def _place(self, operator: Operator) -> None:
        graph, facts, width = self._graph, integer_facts(operator), self._graph.width(operator)
        results = graph.results(operator)
        if operator in self._tables:
            group = _Group(QParams(self._tables[operator], 0, width))
        elif facts.fixed:
            group = _Group(facts.fixed if width == 8 else _INT16_UNIT)
        elif operator.code in lstm.CODES:
            group = _Group(lstm.output_qparams(graph, operator))
        elif operator.code == Op.SVDF:
            group = _Group(svdf.output_qparams(graph, operator))
        elif graph.shares_qparams(operator):
            group = self._shared(operator, [self._group(tensor, width) for tensor in graph.sources(operator)])
        else:
            if facts.rule == "decides":
                self._compared[operator] = self._common(operator)
            elif width == 8:
                self._align(operator)
            return
        self._groups |= {(tensor, width): group for tensor in results}

    def _align(self, operator: Operator) -> None:
        """Make a leaky RELU's step divide its input's, so that it passes positive codes on without rounding."""
        graph, source = self._graph, operator.input(0)
        if operator.code not in (Op.PRELU, Op.LEAKY_RELU) or source is None or source in graph.constants:
            return
        if operator in graph.spared and graph.written_width(source) != 8:
            return
        group, step, seen = self._group(operator.outputs[0], 8), self.of(source, 8).scale, graph.seen(source)
        own, parts = group.qparams, int(step / group.qparams.scale)
        rounded = seen.counts[seen.values < 0].sum() / max(seen.counts.sum(), 1)
        if parts and group.demand and rounded * (step / parts) ** 2 < own.scale**2:
            group.qparams = replace(own, scale=float(np.float32(step / parts)))

    def _shared(self, operator: Operator, sources: list[_Group]) -> _Group:
        graph, width = self._graph, self._graph.width(operator)
        is_shared = len({source if source.demand else source.qparams for source in sources}) == 1
        if is_shared and not graph.real_constants(operator):
            return sources[0]
        demand = Distribution.merge(map(self._demand, graph.results(operator)))
        return _gather(sources, demand, width, demand in self._outputs)

    def _common(self, operator: Operator) -> _Group:
        """Return one group for a comparison's inputs, since equal values stay equal only with the same parameters."""
        graph, width = self._graph, self._graph.width(operator)
        sources = [self._group(tensor, width) for tensor in graph.sources(operator)]
        constants = [Distribution.of(self._constant(operator, tensor)) for tensor in graph.real_constants(operator)]
        if len(set(sources)) == 1 and all(
            sources[0].qparams.low <= c.low and c.high <= sources[0].qparams.high for c in constants
        ):
            return sources[0]
        return _gather(
            sources, Distribution.merge([*map(graph.seen, graph.sources(operator)), *constants]).whole_range(), width
        )

    def _limit_gain(self, operator: Operator) -> bool:
        graph, rule = self._graph, self._graph.rule(operator)
        if rule == "fixed":
            return any([self._widen(operator, t, _FINEST_EXPONENT_STEP) for t in graph.sources(operator)])  # noqa: C419
        if rule not in ("rescales", "multiplies"):
            return False
        weights = facts_for(operator.code).weights
        if weights and operator in self._steps:
            source = operator.inputs[weights.activation]
            assert source is not None
            step = self.as_read(operator, source).scale * self._steps[operator]
        else:
            steps = [self.as_read(operator, t).scale for t in operator.inputs if t and t.type == TensorType.FLOAT32]
            if operator.code in (Op.SQUARE, Op.SQUARED_DIFFERENCE):
                step = max(steps) ** 2
            elif operator.code == Op.PRELU:
                step = steps[0] * max(steps[1], 1)
            else:
                step = steps[0] * steps[1] if rule == "multiplies" else max(steps)
        return self._widen(operator, operator.outputs[0], step / _MAX_GAIN)

    def _widen(self, operator: Operator, tensor: Tensor, finest: float) -> bool:
        group = self._group(tensor, self._graph.width(operator))
        scale = float(np.float32(min(finest, 1e30)))
        if group.qparams.scale >= scale:
            return False
        group.qparams = replace(group.qparams, scale=scale)
        return True
