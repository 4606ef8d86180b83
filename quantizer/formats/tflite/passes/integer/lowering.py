"""Completes a full-integer plan, for any mix of integer and float layers."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.core.layers import Layer
from quantizer.core.plan import IntegerInputs, Plan, Step
from quantizer.formats.tflite.constants import Constant, is_activation
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.float import pool_to_mean
from quantizer.formats.tflite.passes.integer import lstm, svdf
from quantizer.formats.tflite.passes.integer.masks import find_masks
from quantizer.formats.tflite.passes.integer.qparams import ActivationParams
from quantizer.formats.tflite.passes.integer.subgraph import PORT_WIDTHS, IntegerSubgraph, integer_facts
from quantizer.formats.tflite.passes.integer.weights import (
    Sum,
    bias_values,
    finite_values,
    scales_of,
    sparse_count,
    table_scale,
    weight_codes,
)
from quantizer.formats.tflite.passes.integer.widths import Overrulings, settle_widths
from quantizer.formats.tflite.sites import Use
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.ranges import Distribution, QParams
from quantizer.targets.litert import LiteRT
from quantizer.targets.tflite import versions, xnnpack
from quantizer.targets.tflite.operators import FLOAT
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Model, Operator, Subgraph, Tensor

_ROUNDABLE = 2.0**30  # QUANTIZE rounds to an int32 before it clamps, so more steps than this can wrap around


def activation_labels(model: Model, constants: Mapping[Tensor, Constant]) -> Collection[str]:
    parts: list[Subgraph | Operator] = [*model.subgraphs, *model.operators()]
    ends = (tensor for part in parts for tensor in (*part.inputs, *part.outputs))
    return list(dict.fromkeys(tensor.label for tensor in ends if tensor and is_activation(tensor, constants)))


def decide(
    model: Model,
    places: Mapping[Layer, Place],
    constants: Mapping[Tensor, Constant],
    plan: Plan,
    distributions: Mapping[str, Distribution],
) -> Plan:
    target, overrulings, states = plan.target, Overrulings(), dict[tuple[str, int], QParams]()
    assert isinstance(target, LiteRT)
    layers = {place.operator: layer for layer, place in places.items()}
    wanted = {places[layer].operator: encoding for layer, encoding in plan.changed() if encoding.is_full_integer}
    entries = {model.subgraphs[0], *(signature.subgraph for signature in model.signatures)}
    plan = replace(plan, integer={}, activations={}, outputs={}, clamps={})
    # Integer inputs or outputs are a sign of a device that has no float arithmetic.
    is_coded = any(t.quantization and t.type != TensorType.FLOAT32 for g in entries for t in (*g.inputs, *g.outputs))
    may_spare = target.has_xnnpack and not target.has_integer_ends and not is_coded
    for subgraph in model.subgraphs:
        widths = {o: versions.width_of(wanted[o]) for o in subgraph.operators if o in wanted}
        graph = IntegerSubgraph(subgraph, constants, distributions, layers, target, widths, may_spare=may_spare)
        if subgraph in entries:
            graph.input_width, graph.output_width = PORT_WIDTHS[target.input_type], PORT_WIDTHS[target.output_type]
        _decide_subgraph(graph, places, plan, overrulings, states)
        plan = plan.with_steps(*(Step(pool_to_mean.NAME, layers[o]) for o in graph.widths if o in graph.means))
    choices = dict(plan.choices)
    for operator, reason in overrulings.reasons.items():
        layer = layers[operator]
        is_widened = layer in plan.integer
        choices[layer] = Choice(Encoding("int16x8") if is_widened else _in_float(target, layer, plan), reason)
    if ignored := next((seen.ignored for seen in distributions.values()), ()):
        names = ", ".join(ignored[:5]) + (f" and {len(ignored) - 5} more" if len(ignored) > 5 else "")
        overrulings.warnings.append(f"ranges leave out samples whose values are far larger than the others': {names}")
    return replace(plan, choices=choices, warnings=tuple(overrulings.warnings))


def _in_float(target: LiteRT, layer: Layer, plan: Plan) -> Encoding:
    """Return the encoding of a layer that stays float. It keeps its encoded weights if the target takes them so."""
    planned = plan.choices[layer].encoding
    encoding = target.in_float(layer, planned, "").encoding
    is_encoded = encoding == replace(planned, scheme="weight-only") and all(w in plan.weights for w in layer.weights)
    return encoding if is_encoded else UNCHANGED


def _decide_subgraph(
    graph: IntegerSubgraph,
    places: Mapping[Layer, Place],
    plan: Plan,
    overrulings: Overrulings,
    states: dict[tuple[str, int], QParams],
) -> None:
    """Add the subgraph's quantization parameters and integer weights to the plan, and its states' to `states`."""
    masks = find_masks(graph)
    settle_widths(graph, masks, overrulings)
    codes, tables, steps = dict[Use, Encoded](), {}, {}
    for operator, width in graph.widths.items():
        layer = graph.layers[operator]
        for use in places[layer].uses:
            codes[use] = weight_codes(use, plan.choices[layer].encoding, plan.weights.get(use.weight))
            if graph.shares_qparams(operator):
                tables[operator] = table_scale(codes[use], width)
            else:
                steps[operator] = float(scales_of(codes[use]).max())
    params = ActivationParams(graph, masks, tables, steps)
    while refused := {o: reason for o in graph.widths if (reason := _refuses_scales(graph, params, o))}:
        for operator, reason in refused.items():
            overrulings.keep_float(graph, operator, reason)
        params = ActivationParams(graph, masks, tables, steps)

    def of_port(tensor: Tensor, width: int) -> QParams:
        own = params.of(tensor, width)
        return states.setdefault((plan.states[tensor.label], width), own) if tensor.label in plan.states else own

    # An output's kernel may fix its parameters, so the state's output goes first and its input follows.
    ports = [(t, graph.output_width) for t in graph.subgraph.outputs] + [(t, graph.input_width) for t in graph.inputs]
    tied = {port: of_port(*port) for port in ports if port[0].label in plan.states and port[1] != FLOAT}
    if pinned := {port: own for port, own in tied.items() if port[0] in graph.inputs and own != params.of(*port)}:
        params = ActivationParams(graph, masks, tables, steps, pinned)

    def as_read(tensor: Tensor, qparams: QParams) -> QParams:
        if tensor not in graph.constants:
            seen, reach = graph.seen(tensor), _ROUNDABLE * qparams.scale
            plan.clamps[tensor.label, qparams] = seen.has_infinity or seen.low < -reach, seen.high > reach
        return qparams

    for tensor in graph.subgraph.inputs:
        if is_activation(tensor, graph.constants) and graph.written_width(tensor) != FLOAT:
            plan.activations[tensor.label] = of_port(tensor, graph.input_width)
    for operator, width in graph.widths.items():
        layer, inputs = graph.layers[operator], IntegerInputs(mask_depth=masks.depths.get(operator))
        plan.integer[layer] = inputs
        plan.activations.update({tensor.label: params.of(tensor, width) for tensor in graph.results(operator)})
        taken = _decide_weights(graph, params, places[layer], codes, inputs) if layer.weights else ()
        for position, source in enumerate(operator.inputs):
            if source and source.type == TensorType.FLOAT32 and position not in taken:
                inputs.qparams[position] = as_read(source, params.as_read(operator, source))
    for tensor in graph.subgraph.outputs if graph.output_width != FLOAT else ():
        if is_activation(tensor, graph.constants) and tensor.label in graph.distributions:
            plan.outputs[tensor.label] = as_read(tensor, of_port(tensor, graph.output_width))


def _decide_weights(
    graph: IntegerSubgraph, params: ActivationParams, place: Place, codes: Mapping[Use, Encoded], inputs: IntegerInputs
) -> Collection[int]:
    """Fill in how the layer takes its weights and states, and return their positions and those of its biases."""
    operator, first, facts = place.operator, place.uses[0], place.facts
    assert facts is not None
    width = graph.width(operator)
    result, multiplied = params.of(operator.outputs[0], width), operator.input(facts.activation)
    biases: Collection[int | None] = [facts.bias]
    if graph.shares_qparams(operator):
        # A lookup copies codes, so its table needs the parameters of its output.
        if result == QParams(table_scale(codes[first], 8), 0):
            inputs.weights[first.position] = codes[first]
        else:
            inputs.qparams[first.position] = result
    elif operator.code == Op.SVDF:
        inputs.weights[first.position], biases = codes[first], [svdf.BIAS]
        inputs.qparams.update(svdf.input_qparams(graph, operator))
    elif operator.code in lstm.CODES and multiplied:
        sums, biases = lstm.sums(operator, params.as_read(operator, multiplied), result), lstm.ALL_BIASES
        inputs.qparams.update({lstm.STATE: result, lstm.CELL: lstm.cell_qparams(graph, operator)})
        for use in place.uses:
            if use.position in lstm.PEEPHOLES:
                values = finite_values(graph.constants, use.tensor)
                inputs.qparams[use.position] = QParams.spanning(float(values.min()), float(values.max()), 16, True)
            elif use.position in sums:
                _, bias, total = sums[use.position]
                inputs.weights[use.position] = total.make_room(use, codes[use], finite_values(graph.constants, bias))
            else:
                inputs.weights[use.position] = codes[use]
    elif multiplied:
        bits = graph.target.sum_bits if width == 16 else 32
        total = Sum(width, params.as_read(operator, multiplied).scale, result.scale, bits)
        offsets = bias_values(graph.constants, place, codes[first], width)
        inputs.weights[first.position] = total.make_room(first, codes[first], offsets)
    # Sparse codes need a DENSIFY, which is known to work only where the current release folds it.
    if graph.target.folds_constants and not graph.target.runtime_version:
        for use in (use for use in place.uses if use.position in inputs.weights):
            root = use.constant.root
            if root.sparsity is not None and not use.constant.moves and inputs.weights[use.position].bits == 8:
                inputs.sparse[use.position] = sparse_count(root)
    return {*inputs.weights, *inputs.qparams, *filter(None, biases)}


def _refuses_scales(graph: IntegerSubgraph, params: ActivationParams, operator: Operator) -> str:
    """Return why the operator should not run with the scales that it would get, if so."""

    def scales() -> list[float]:
        return [params.as_read(operator, t).scale for t in operator.inputs if t and t.type == TensorType.FLOAT32]

    if integer_facts(operator).rule == "decides" and operator.code not in (Op.ARG_MAX, Op.ARG_MIN):
        # The runtime aborts the process on such a scale.
        return "integer comparisons need scales below 1" if max(scales()) >= 1 else ""
    if graph.may_spare and graph.width(operator) == 8 and operator.code in xnnpack.LIMITED_GAIN:
        is_taken = xnnpack.takes_scales(operator, scales(), params.of(operator.outputs[0], 8).scale)
        return "" if is_taken else "its scales lie too far apart for XNNPACK"
    return ""
