"""Turns each tensor's factors and offsets into the edits that bring them about, and has those made."""

from collections.abc import Collection
from dataclasses import fields, replace
from typing import Any

import numpy as np

from quantizer.core.flow import UNBOUNDED, Flow, Linear, Operation
from quantizer.core.graph import Edits, Scaled
from quantizer.core.layers import Layer
from quantizer.core.model import Model, Rewritten
from quantizer.graph.flow import flow_of
from quantizer.graph.preparing import attributed
from quantizer.graph.rescaling import rescaling_record
from quantizer.graph.rescaling.record import LARGEST_FACTOR, Rescaling
from quantizer.graph.rescaling.ties import Ties, without
from quantizer.numerics import Array
from quantizer.numerics.rotation import rotated

_HARD_SWISH_TOP = 6.0


def grouped(linear: Linear) -> Array:
    """Return the weights as (groups, a group's outputs, taps, a group's inputs)."""
    moved = np.moveaxis(linear.weights(), (linear.output_axis, linear.input_axis), (0, -1)).astype(np.float32)
    return moved.reshape(linear.groups, len(moved) // linear.groups, -1, moved.shape[-1])


def _ungrouped(values: Array, linear: Linear) -> Array:
    axes = linear.output_axis, linear.input_axis
    shape = np.moveaxis(linear.weights(), axes, (0, -1)).shape
    return np.ascontiguousarray(np.moveaxis(values.reshape(shape), (0, -1), axes), np.float32)


def edits_for(flow: Flow, rescaling: Rescaling) -> Edits:
    ties = Ties(without(flow, rescaling.kept), rescaling.opens_gates)
    edits, chosen = Edits(record=rescaling.to_bytes()), np.ones(len(ties.is_pinned))
    shifted, copies = {}, dict[tuple[str, bytes], Scaled]()
    for operation in (each for each in ties.flow.operations if each.linear):
        if (divisors := rescaling.divisors.get(operation.layer.name)) is not None:
            chosen[ties.factors[operation.output]] = LARGEST_FACTOR / divisors
        if exponent := rescaling.exponents.get(operation.layer.name):
            chosen[ties.factors[operation.output]] = 2.0**exponent
        if operation.layer.name in rescaling.centres:
            shifted[operation.output] = rescaling.centres[operation.layer.name]
    factors, centres = {label: chosen[numbers] for label, numbers in ties.factors.items()}, ties.centres(shifted)
    gains = dict[str, Array | float]()  # further factors, which go no further than the next layers with weights
    for operation in ties.flow.operations:
        layer, source, result = operation.layer, operation.inputs[0], operation.output
        if operation.linear:
            before, after = factors[source] * gains.get(source, 1.0), factors[result]
            if layer.name in rescaling.inputs:
                own, group = rescaling.inputs[layer.name], rescaling.rotated_inputs.get(layer.name, 0)
                scaled = Scaled(source, (LARGEST_FACTOR / own).astype(np.float32), group)
                edits.scaled[layer] = copies.setdefault((source, own.tobytes()), scaled) if group else scaled
                before = before * edits.scaled[layer].factors
            if layer.name in rescaling.outputs:
                own, group = rescaling.outputs[layer.name], rescaling.rotated_outputs.get(layer.name, 0)
                edits.unscaled[layer] = Scaled(result, (own / LARGEST_FACTOR).astype(np.float32), group)
                after = after / edits.unscaled[layer].factors
            _absorb(operation, (before, centres[source]), (after, centres[result]), edits)
            _rotate(operation, edits)
        elif operation in ties.gates and (factors[source] != 1).any():
            edits.scaled[layer] = Scaled(source, (1 / factors[source]).astype(np.float32))
            if operation.kind == "hard swish":
                is_spared = not ties.flow.has_hard_sigmoid and _ends_in_weights(ties, result)
                gains[result] = edits.written_out[layer] = _HARD_SWISH_TOP if is_spared else 1.0
        elif operation.kind in ("moves", "scales"):
            gains[result] = gains.get(source, 1.0)
        elif operation.kind == "multiplies":
            gains[result] = gains.get(ties.value_of(operation), 1.0)
            if layer.name in rescaling.divisors and (excitation := ties.excitation_of(operation)):
                own = rescaling.divisors[layer.name] / LARGEST_FACTOR
                edits.scaled[layer], gains[result] = (
                    Scaled(excitation, own.astype(np.float32)),
                    gains[result] * own,
                )
    return edits


def _absorb(operation: Operation, before: tuple[Array, Array], after: tuple[Array, Array], edits: Edits) -> None:
    """Add a layer's new weights and bias to the edits, given the factors and centres `before` and `after` it."""
    linear = operation.linear
    assert linear is not None
    if all((factors == 1).all() and not centres.any() for factors, centres in (before, after)):
        return
    weights, per_input = grouped(linear), (linear.groups, 1, 1, -1)
    scaled = weights * after[0].reshape(linear.groups, -1, 1, 1) / before[0].reshape(per_input)
    edits.weights[operation.layer] = _ungrouped(scaled, linear)
    if linear.bias:
        lost = (weights * before[1].reshape(per_input)).sum((2, 3)).reshape(-1)
        bias = (linear.bias() + lost - after[1]) * after[0]
        if bias.any() or operation.layer.has_bias:
            edits.biases[operation.layer] = bias.astype(np.float32)


def _rotate(operation: Operation, edits: Edits) -> None:
    """Turn a layer's weights and bias as its input and its output are turned."""
    layer, linear = operation.layer, operation.linear
    assert linear is not None
    for table, axis in ((edits.scaled, linear.input_axis), (edits.unscaled, linear.output_axis)):
        if layer in table and (group := table[layer].group):
            rows = np.moveaxis(edits.weights[layer] if layer in edits.weights else linear.weights(), axis, -1)
            edits.weights[layer] = np.ascontiguousarray(np.moveaxis(rotated(rows, group), -1, axis))
            if table is edits.unscaled and linear.bias and (layer.has_bias or layer in edits.biases):
                edits.biases[layer] = rotated(edits.biases.get(layer, linear.bias()).astype(np.float32), group)


def _ends_in_weights(ties: Ties, label: str) -> bool:
    """Tell whether weights can take a further factor out of the tensor, which spares a hard swish its division by 6."""
    pending = [label]
    for each in pending:
        if each in ties.flow.pinned:
            return False
        for reader in ties.readers[each]:
            if reader.linear:
                continue
            is_value = reader.kind == "multiplies" and ties.value_of(reader) == each
            is_open = reader.clamp in (UNBOUNDED, (0, np.inf)) and reader not in ties.gates
            is_tied = np.array_equal(ties.factors[each], ties.factors[reader.output])
            if not (is_open and is_tied and (is_value or reader.kind in ("moves", "scales"))):
                return False
            pending += [reader.output] * (reader.output not in pending)
    return True


def rescale(model: Model, edits: Edits) -> Rewritten:
    """Return the float model with the edits made. Each member of a bundle that changes keeps the whole record."""
    parts = {name: (view, _only(edits, set(view.layers))) for name, view in model.views.items()}
    edited = {name: view.edited(part) for name, (view, part) in parts.items() if part.weights}
    warnings = attributed({name: each.warnings for name, each in edited.items()})
    return Rewritten(model.with_views({name: each.view for name, each in edited.items()}), warnings)


def _only(edits: Edits, layers: Collection[Layer]) -> Edits:
    tables = {each.name: table for each in fields(edits) if isinstance(table := getattr(edits, each.name), dict)}
    own: dict[str, Any] = {name: {x: y for x, y in table.items() if x in layers} for name, table in tables.items()}
    return replace(edits, **own)


def rescaled_like(model: Model, other: Model) -> Model:
    """Return the float model with the factors and offsets that `other` records, if they fit it."""
    if (record := rescaling_record(other)) in (b"", rescaling_record(model)):
        return model
    flow = flow_of(model)
    rescaling = Rescaling.from_bytes(record, flow)
    return rescale(model, edits_for(flow, rescaling)).model if rescaling else model
