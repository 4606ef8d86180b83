"""Operators that cannot keep the width that was chosen, because of the samples or of their neighbours."""

from dataclasses import dataclass, field

import numpy as np

from quantizer.core.quoting import quoted
from quantizer.formats.tflite.constants import is_activation
from quantizer.formats.tflite.passes.integer import lstm
from quantizer.formats.tflite.passes.integer.masks import Masks, stray_mask_readers
from quantizer.formats.tflite.passes.integer.speed import faster_in_float
from quantizer.formats.tflite.passes.integer.subgraph import IntegerSubgraph, integer_facts
from quantizer.numerics.ranges import Distribution, QParams
from quantizer.targets.tflite.operators import FLOAT, facts_for
from tflite_schema.enums import Op
from tflite_schema.graph import Operator, Tensor

# An input of a concatenation is flattened if the shared scale is this much coarser than its own, and leaves it this
# share of its energy as noise, which is 20 dB.
_COARSER, _NOISE = 16, 0.01
_OUTPUT_NOISE = 1e-3  # 30 dB, which is as accurate as whole int8 models usually are
_WORTH_A_MEAN = 2
_PORT = 24  # a float input or output ranks above any integer operator, and below a float one
_SEPARATING = (Op.SLICE, Op.STRIDED_SLICE, Op.SPLIT, Op.SPLIT_V, Op.UNPACK, Op.GATHER)


@dataclass(slots=True)
class Overrulings:
    reasons: dict[Operator, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def keep_float(self, graph: IntegerSubgraph, operator: Operator, reason: str) -> None:
        if graph.widths.pop(operator, None):
            self.reasons[operator] = reason


def settle_widths(graph: IntegerSubgraph, masks: Masks, overrulings: Overrulings) -> None:
    for operator in graph.integer_operators():
        if reason := _objection(graph, operator):
            overrulings.keep_float(graph, operator, reason)
    for operator in stray_mask_readers(graph, masks):
        overrulings.keep_float(graph, operator, "meets infinity, or a mask that would flatten its other values")
    for operator in graph.integer_operators():
        is_join = operator.code in (Op.CONCATENATION, Op.PACK) and operator in graph.widths
        if is_join and operator.outputs[0] not in masks.distributions:
            _spare_flattened_input(graph, operator, overrulings)
    for operator in graph.integer_operators() if graph.may_spare else ():
        if _flattens_output(graph, operator):
            overrulings.keep_float(graph, operator, "its fixed scale would flatten the output's small values")
    graph.means = {operator for operator in graph.integer_operators() if _gains_as_mean(graph, operator)}
    for operator, reason in faster_in_float(graph).items() if graph.may_spare else ():
        overrulings.keep_float(graph, operator, reason)
        graph.spared.add(operator)
    _follow_neighbours(graph, overrulings)


def _objection(graph: IntegerSubgraph, operator: Operator) -> str:
    tensors = [t for t in (*operator.inputs, *operator.outputs) if t and is_activation(t, graph.constants)]
    if any(tensor.label not in graph.distributions for tensor in tensors):
        return "no sample reaches it"
    if any(graph.seen(tensor).has_nan for tensor in tensors):
        return "meets NaN on the samples"
    if operator.code in lstm.CODES:
        return lstm.objection(graph, operator)
    if operator.code == Op.DIV and not _stays_off_zero(graph, operator.inputs[1], graph.width(operator)):
        return "its divisor could round to zero"
    return ""


def _stays_off_zero(graph: IntegerSubgraph, divisor: Tensor | None, width: int) -> bool:
    assert divisor is not None
    if divisor in graph.constants:
        seen = Distribution.of(np.abs(graph.constants[divisor].values()))
    else:
        seen = graph.seen(divisor)
    return seen.low > 2 * QParams.spanning(-seen.peak * (divisor in graph.constants), seen.peak, width, width > 8).scale


def _flattens_output(graph: IntegerSubgraph, operator: Operator) -> bool:
    """Tell whether this is a last LOGISTIC whose results mostly lie within a few steps of zero, as rare events' do."""
    fixed, result = integer_facts(operator).fixed, operator.outputs[0]
    if operator.code != Op.LOGISTIC or fixed is None or graph.width(operator) != 8:
        return False
    is_last = result in graph.outputs and not graph.readers(result)
    return is_last and graph.seen(result).error(fixed) > _OUTPUT_NOISE * graph.seen(result).energy


def _spare_flattened_input(graph: IntegerSubgraph, join: Operator, overrulings: Overrulings) -> None:
    width, whole = graph.width(join), graph.seen(join.outputs[0])
    shared = whole.qparams(width, width > 8)

    def is_flattened(seen: Distribution) -> bool:
        is_coarse = seen.peak > 0 and shared.scale > _COARSER * seen.qparams(width, width > 8).scale
        return is_coarse and seen.error(shared) > _NOISE * seen.energy

    victim = next((tensor for tensor in graph.sources(join) if is_flattened(graph.seen(tensor))), None)
    if victim is None:
        return
    small, (mixed, obstacle) = graph.seen(victim), _carriers(graph, join)
    warning = (
        f"{join.kind} '{join.outputs[0].label}' joins '{victim.label}' ({small.low:.3g} to {small.high:.3g}) with "
        f"values from {whole.low:.3g} to {whole.high:.3g}, and one int{width} scale would flatten it"
    )
    if obstacle:
        overrulings.warnings.append(f"{warning}; {obstacle}")
        return
    overrulings.warnings.append(f"{warning}, so that part stays float")
    for operator in mixed:
        overrulings.keep_float(graph, operator, "one scale would flatten part of a concatenation")


def _carriers(graph: IntegerSubgraph, join: Operator) -> tuple[list[Operator], str]:
    """Return the operators that hold the joined values together, or why leaving them float would not help."""
    found, pending = {join: None}, [join]
    while pending:
        for tensor in graph.results(pending.pop()):
            if tensor in graph.outputs and graph.output_width <= graph.width(join):
                return [], "only a wider --output-type avoids that"
            for reader in graph.readers(tensor):
                if reader in found or reader not in graph.widths:
                    continue
                if facts_for(reader.code).weights and reader.code != Op.GATHER:
                    return [], f"to avoid that, --skip it and {quoted(reader.outputs[0].label)}, or give a budget"
                found[reader] = None
                if reader.code not in _SEPARATING and integer_facts(reader).rule != "fixed":
                    pending.append(reader)
    return list(found), ""


def _gains_as_mean(graph: IntegerSubgraph, pool: Operator) -> bool:
    """Tell whether an average pool over a whole image is better written as a MEAN.

    Such averages are far smaller than the image's peaks, and only MEAN can give them a scale of their own. It is also
    the only int8 form that XNNPACK takes.
    """
    if pool.code != Op.AVERAGE_POOL_2D or graph.width(pool) != 8 or pool.option("fused_activation_function"):
        return False
    image, window = pool.inputs[0], (pool.option("filter_height"), pool.option("filter_width"))
    if image is None or image in graph.constants or pool.outputs[0].shape[1:3] != (1, 1):
        return False
    is_whole = (image.shape_signature or image.shape)[1:3] == window
    is_finer = graph.seen(image).qparams().scale > _WORTH_A_MEAN * graph.seen(pool.outputs[0]).qparams().scale
    return is_whole and (is_finer or graph.target.has_xnnpack)


def _follow_neighbours(graph: IntegerSubgraph, overrulings: Overrulings) -> None:
    """Widen each operator that only moves values between two wider ones, which spares two conversions."""
    movers = [o for o in graph.integer_operators() if graph.shares_qparams(o) and graph.sources(o)]
    supplied: dict[Operator | None, int] = {None: _PORT if graph.input_width == FLOAT else graph.input_width}
    needed: dict[Operator, int] = {}
    for mover in movers:
        makers = [tensor.producer for tensor in graph.sources(mover)]
        supplied[mover] = min(supplied[o] if o is None or o in supplied else graph.width(o) for o in makers)
    for mover in reversed(movers):
        results = graph.results(mover)
        widths = [needed.get(o) or graph.width(o) for tensor in results for o in graph.readers(tensor)]
        if graph.outputs.intersection(results):
            widths.append(_PORT if graph.output_width == FLOAT else graph.output_width)
        needed[mover] = max(widths, default=8)
    for mover in movers:
        lower, upper = sorted((supplied[mover], needed[mover]))
        if lower >= _PORT and upper == FLOAT:
            overrulings.keep_float(graph, mover, "only moves values between float layers")
        elif lower == 16 and graph.width(mover) == 8 and _has_int16(graph, mover):
            graph.widths[mover] = 16
            overrulings.reasons[mover] = "only moves values between wider layers"


def _has_int16(graph: IntegerSubgraph, mover: Operator) -> bool:
    if graph.target.release or mover.code == Op.AVERAGE_POOL_2D:
        return False
    return not graph.target.missing_kernel(graph.layers[mover], 16)
