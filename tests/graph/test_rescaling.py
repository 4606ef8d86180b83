"""Rescaling channels keeps a float model's outputs, on the real runtimes."""

import numpy as np
import pytest

from quantizer.algorithms.equalization import equalization
from quantizer.calibration.channels import collect_channels
from quantizer.core.progress import silent
from quantizer.data.options import SampleOptions
from quantizer.formats.opening import open_model
from quantizer.formats.tflite.constants import READS_NO_VALUES
from quantizer.graph.flow import flow_of
from quantizer.graph.rescaling.edits import edits_for, rescale, rescaled_like
from quantizer.graph.rescaling.gates import FlowReaders, find_gates, saturating_inputs
from quantizer.graph.rescaling.record import Rescaling
from quantizer.numerics.channels import ChannelObserver, Rounded, best_factors
from quantizer.runtimes.engines import Runtime
from quantizer.workloads.registry import load_samples
from support.builder import Builder
from support.integer_cases import CASES
from support.litert import snr
from support.mobile_networks import FORMATS, GATED, Tflite, inverted_residual, random_mobile_network
from tflite_schema.enums import Op

FLOAT_ROUNDING_DB = 80


def rescaled(data, samples, kept=(), is_static=True):
    model = open_model(data)
    flow = flow_of(model)
    with Runtime(threads=1).load(model) as executor:
        seen = collect_channels(executor, load_samples(samples, model, SampleOptions()), flow, silent)
    edits = edits_for(flow, equalization(flow, seen, kept, is_static, True).rescaling)
    return rescale(model, edits).model, edits


@pytest.mark.parametrize("kind", FORMATS)
def test_random_networks_keep_their_outputs_on_other_samples(kind):
    changed = 0
    for seed in range(24):
        net = kind(seed)
        data = random_mobile_network(net)
        kept = [layer.name for layer in open_model(data).layers if net.rng.random() < 0.05]
        model, edits = rescaled(data, net.samples(4), kept, is_static=bool(seed % 4))
        fresh = 2 * net.samples(2, seed=2)
        assert min(map(snr, net.run(data, fresh), net.run(model.to_bytes(), fresh))) > FLOAT_ROUNDING_DB, seed
        assert not {layer.name for layer in (*edits.weights, *edits.scaled)} & set(kept)
        assert rescaled_like(open_model(data), open_model(model.to_bytes())).to_bytes() == model.to_bytes()
        changed += bool(edits.weights)
    assert changed > 20


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("spelling", GATED)
def test_every_spelling_of_a_gate_is_found_with_the_point_below_which_it_gives_zero(kind, spelling):
    (gate,) = find_gates(FlowReaders(flow_of(open_model(inverted_residual(kind(), spelling)))))
    assert gate.floor == pytest.approx({"silu": -6.3, "quick gelu": -3.3}.get(spelling, -3), abs=0.1)


@pytest.mark.parametrize("kind", FORMATS)
def test_only_a_tensor_that_nothing_but_a_saturating_function_reads_gets_limits(kind):
    net = kind()
    alone, shared = net.conv(net.input, 4), net.conv(net.input, 4)
    model = open_model(net.build(net.hard_sigmoid(alone), net.add(net.hard_sigmoid(shared), shared)))
    assert saturating_inputs(flow_of(model)) == {model.layers[0].outputs[0]: pytest.approx((-3, 3), abs=0.02)}


@pytest.mark.parametrize("kind", FORMATS)
def test_a_channel_under_relu6_is_widened_only_so_far_that_the_samples_stay_well_below_six(kind):
    net = kind()
    gains = 8 * net.gains(16, 100)
    data = net.build(net.conv(net.unary("relu6", net.conv(net.input, 16, after=gains)), 4, before=gains))
    model, edits = rescaled(data, net.samples(8))
    assert edits.weights
    louder = 1.3 * net.samples(8)
    assert snr(net.run(data, louder)[0], net.run(model.to_bytes(), louder)[0]) > FLOAT_ROUNDING_DB
    assert not rescaled(data, net.samples(8), is_static=False)[1].weights


def test_a_damaged_or_foreign_record_is_passed_over():
    net = Tflite()
    data = inverted_residual(net)
    record, flow = rescaled(data, net.samples(4))[1].record, flow_of(open_model(data))
    assert Rescaling.from_bytes(record, flow)
    assert not any(Rescaling.from_bytes(each, flow) for each in (record[: len(record) // 2], record[5:], b"\xff", b"0"))
    assert not Rescaling.from_bytes(record, flow_of(open_model(random_mobile_network(Tflite()))))


@pytest.mark.parametrize(("shape", "axis"), [((2, 6, 6, 5), -1), ((2, 5, 3, 7), 1), ((1, 5), 1), ((4, 2000), -1)])
def test_the_statistics_of_channels_are_numpys(shape, axis):
    values, observer = (
        np.random.default_rng(0).standard_normal((3, *shape), np.float32).clip(-1, None),
        ChannelObserver(),
    )
    values[values == -1] = 0
    for sample in values:
        observer.add(sample, axis)
    rows, found = np.moveaxis(values, axis + (axis > 0), -1).reshape(-1, shape[axis]), observer.finish()
    expected = rows.min(0), rows.max(0), rows.mean(0), rows.var(0), (rows != 0).mean(0)
    np.testing.assert_allclose([found.low, found.high, found.mean, found.variance, found.active], expected, atol=1e-5)


def test_the_factors_of_one_tensor_follow_the_closed_form_and_their_limits():
    reaches, costs = np.array([8.0, 1, 0.5, 2]), np.array([1.0, 1, 16, 1])
    tensor = Rounded(np.arange(4), np.zeros(4), reaches, costs)
    factors, expected = best_factors([tensor], np.full(4, 255.0), 8), (costs / reaches**8) ** (1 / 10)
    np.testing.assert_allclose(factors / factors[0], expected / expected[0], rtol=1e-3)
    assert best_factors([tensor], np.array([255.0, 1, 3, 255]), 8)[1:3].tolist() == [1, 3]


@pytest.mark.parametrize(("axis", "kinds"), [(1, ["moves"]), (-1, [])])
def test_a_mean_may_name_its_axis_by_a_scalar(axis, kinds):
    b = Builder()
    model = b.build(b.op(Op.MEAN, [b.input((1, 4, 4)), np.int32(axis)], (1, 4), "Reducer"))
    assert [operation.kind for operation in flow_of(open_model(model)).operations] == kinds


def test_every_operator_is_described_or_pins_its_inputs():
    for case in CASES:
        model = open_model(case.model([output.shape for output in case.expected()]))
        flow = flow_of(model)
        described = {operation.layer for operation in flow.operations}
        for layer in (x for x in model.layers if x not in described and x.node.code not in READS_NO_VALUES):
            assert flow.pinned >= set(layer.inputs), case
