"""Completes a plan for a .tflite model, and carries it out.

The full-integer passes are imported when first needed, which keeps them out of every other run's start-up.
"""

from collections.abc import Mapping
from functools import partial

from quantizer.core.plan import Plan
from quantizer.formats.tflite.layers import Layers
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.float import (
    batch_axis,
    clamp_to_add,
    convolution_to_dense,
    merge_rows,
    micro_guard,
    plain_constants,
    pool_to_mean,
    rotation,
    smoothing,
    square_to_mul,
    subsample,
    unfuse_activation,
)
from quantizer.formats.tflite.passes.weights import WeightsPass
from quantizer.graph.float_passes import FloatPass, Schedule, basis_steps
from quantizer.graph.qat_weights import with_stored_codes
from quantizer.numerics.ranges import Distribution

_FLOAT_PASSES: tuple[FloatPass, ...] = (
    subsample,
    merge_rows,
    batch_axis,
    smoothing,
    rotation,
    unfuse_activation,
    square_to_mul,
    pool_to_mean,
    clamp_to_add,
    convolution_to_dense,
    plain_constants,
    micro_guard,
)


def decide(layers: Layers, plan: Plan, distributions: Mapping[str, Distribution]) -> Plan:
    if plan.is_integer:
        from quantizer.formats.tflite.passes.integer import lowering

        plan = with_stored_codes(plan, lowest=-127)  # Arm's kernels overflow on -128 times -128
        plan = lowering.decide(layers.graph, layers.places, layers.constants, plan, distributions)
    # Reshaping comes first, so that smoothing's MUL stays right before its layer.
    finders = (
        subsample.find,
        merge_rows.find,
        basis_steps,
        unfuse_activation.find,
        square_to_mul.find,
        clamp_to_add.find,
        convolution_to_dense.find,
        plain_constants.find,
        partial(micro_guard.find, model=layers.graph),
        partial(batch_axis.find, layers=layers.layers),
    )
    return plan.with_steps(*(step for find in finders for step in find(plan)))


def rewrite(layers: Layers, plan: Plan) -> Draft:
    draft, places = Draft(layers.graph, layers.constants), layers.places
    schedule, weights = Schedule(_FLOAT_PASSES, plan, draft, places), WeightsPass(draft, plan)
    for layer, encoding in plan.changed():
        if layer.weights and not encoding.is_full_integer:
            weights.apply(layer, places[layer], encoding)
            if not plan.is_integer:
                schedule.apply(layer)
    if plan.is_integer:
        from quantizer.formats.tflite.passes.integer.emit import Emitter

        integer = {places[layer].operator: (layer, places[layer]) for layer in plan.integer}
        for subgraph in layers.graph.subgraphs:
            Emitter(draft, subgraph, plan).run(integer, schedule)
        for layer, _ in plan.changed():  # a float layer has only now been given its input in float
            schedule.apply(layer)
    schedule.apply_rest()
    return draft
