import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quantizer
from quantizer.evaluation.measure import Measurement, OutputMeasurement
from quantizer.evaluation.outputs import Output
from quantizer.search.allocation import Allocator, Options
from support import litert
from support.builder import Builder
from support.networks import FASHION_MODEL, FASHION_SAMPLES, WIDTH, outputs_on, perceptron, snr_on, vectors
from tflite_schema.enums import Op

MODEL, DATA, FRESH = perceptron(), vectors(200), vectors(400, seed=1)


def encodings(result):
    return {step.name: str(step.encoding) for step in result.plan}


def test_stricter_budgets_hold_on_fresh_samples_in_larger_files():
    sizes = []
    for budget in (15, 30, 42, 60, 120):
        result = quantizer.quantize(MODEL, data=DATA, min_snr=budget)
        assert result.snr_db >= budget
        assert snr_on(MODEL, result.to_bytes(), FRESH) >= budget - 1
        sizes.append(result.bytes_after)
    assert sizes == sorted(set(sizes))
    assert sizes[0] < 0.2 * len(MODEL)
    assert sizes[-1] == len(MODEL)


def test_bytes_go_to_the_layer_that_reaches_the_output():
    b = Builder()
    x = b.input((1, WIDTH))
    faint = b.op(Op.MUL, [b.dense(x, WIDTH, name="faint"), 0.01], x.shape, "Mul")
    model = b.build(b.op(Op.ADD, [faint, b.dense(x, WIDTH, name="loud")], x.shape, "Add"))
    assert encodings(quantizer.quantize(model, data=DATA, min_snr=38)) == {
        "faint": "int4 hybrid",
        "loud": "int8 hybrid",
    }


def test_only_the_named_outputs_are_judged():
    b = Builder()
    x = b.input((1, WIDTH))
    model = b.build(b.dense(x, WIDTH, name="kept"), b.dense(x, WIDTH, name="ignored"))
    result = quantizer.quantize(model, data=DATA, min_snr=60, output_name="kept")
    assert encodings(result) == {"kept": "float16", "ignored": "int4 hybrid"}


def test_a_budget_stays_within_the_options():
    assert set(encodings(quantizer.quantize(MODEL, data=DATA, min_snr=5, bits=8)).values()) == {"int8 hybrid"}
    found = encodings(quantizer.quantize(MODEL, data=DATA, min_snr=5, scheme="weight-only", skip="first"))
    assert found == {"first": "unchanged", "second": "int4 weight-only", "third": "int4 weight-only"}


def test_layers_that_the_samples_never_reach_keep_eight_bits():
    b = Builder()
    other = b.subgraph()
    other.finish(other.dense(other.input((1, WIDTH)), WIDTH, name="unseen"), signature="other")
    model = b.build(b.dense(b.input((1, WIDTH)), WIDTH, name="seen"), signature="main")
    result = quantizer.quantize(model, data=DATA, min_snr=5)
    assert encodings(result) == {"seen": "int4 hybrid", "unseen": "int8 hybrid"}
    assert "do not reach 1 layer" in result.warnings[0]


@pytest.mark.parametrize("data", [DATA, None], ids=["data", "no data"])
@pytest.mark.parametrize("size", [10_000, 13_000, 20_000])
def test_a_size_is_met_and_used(size, data):
    result = quantizer.quantize(MODEL, data=data, max_size=f"{size / 1000}kB")
    assert size - WIDTH * WIDTH < len(result.to_bytes()) <= size


def test_a_missed_budget_says_what_is_reachable_and_carries_it():
    with pytest.raises(quantizer.BudgetError) as caught:
        quantizer.quantize(MODEL, data=DATA, max_size="1KiB")
    assert f"1,024 cannot be met: the smallest model has {caught.value.best.bytes_after:,} bytes" in str(caught.value)
    with pytest.raises(quantizer.BudgetError, match=r"within 12,000 bytes the best model has .* needs [\d,]+ bytes"):
        quantizer.quantize(MODEL, data=DATA, max_size=12_000, min_snr=60)
    with pytest.raises(quantizer.BudgetError, match="the best that the options allow has"):
        quantizer.quantize(MODEL, data=DATA, min_snr=60, recipe={"rules": [{"match": "first", "bits": 4}]})


def test_max_drop_counts_labels_or_else_agreement():
    result = quantizer.quantize(FASHION_MODEL, data=FASHION_SAMPLES, max_drop=2)
    (output,) = result.outputs
    assert output.float_top1_accuracy - output.top1_accuracy <= 0.02
    assert result.bytes_after < 0.3 * result.bytes_before
    assert quantizer.quantize(MODEL, data=DATA, eval_data=FRESH, max_drop=1).outputs[0].top1_agreement >= 0.99


def test_the_users_own_metric_is_a_budget():
    expected = outputs_on(MODEL, FRESH[:50])

    def worst_error(model):
        return -np.abs(outputs_on(model, FRESH[:50]) - expected).max()

    result = quantizer.quantize(MODEL, data=DATA, metric=worst_error, min_metric=-0.1)
    assert worst_error(result.to_bytes()) >= -0.1
    assert result.bytes_after < 0.35 * len(MODEL)


@pytest.mark.parametrize("name", ["plan.toml", "plan.json"])
def test_a_saved_recipe_gives_the_same_file_without_searching(tmp_path, name):
    model = perceptron(('a "b" [c]', "café*", "op:x", "d\\e"))
    result = quantizer.quantize(model, data=DATA, min_snr=33)
    assert len(set(encodings(result).values())) > 1
    result.save_recipe(tmp_path / name)
    assert quantizer.quantize(model, data=DATA, recipe=tmp_path / name).to_bytes() == result.to_bytes()


def test_the_curve_marks_the_chosen_model():
    result = quantizer.quantize(MODEL, data=DATA, min_snr=30)
    curve = result.report.curve
    assert (curve.chosen.bytes, curve.chosen.value, curve.min_value) == (result.bytes_after, result.snr_db, 30)
    assert curve.chosen in curve.points
    assert litert.agreement(MODEL, result.to_bytes()) > 10


@given(st.integers(0, 1 << 30), st.integers(1, 2), st.floats(0.05, 0.95))
def test_allocation_keeps_its_limits_and_is_near_the_best(seed, outputs, share):
    rng = np.random.default_rng(seed)
    noises = rng.uniform(0.1, 1, (5, 1, outputs)) * np.array([1, 0.05, 1e-3, 0])[:, None]
    groups = [Options(rng.uniform(1, 2) * np.array([1, 2, 4, 8]), noise) for noise in noises]
    allocator, every = Allocator(groups), list(itertools.product(range(4), repeat=5))
    limit = allocator.noise((0,) * 5) * share**4
    picks = allocator.within_noise(limit)
    assert allocator.noise(picks) <= limit
    assert allocator.cost(picks) <= 1.25 * min(allocator.cost(p) for p in every if allocator.noise(p) <= limit)
    assert allocator.cost(allocator.within_cost(allocator.cost(picks))) <= allocator.cost(picks) * (1 + 1e-12)


def measurement(noise, signal=None, groups=None):
    output = OutputMeasurement(Output(None, "y"))
    for n, error in enumerate(noise):
        energy = 1 if signal is None else signal[n]
        output.add(np.sqrt([energy, 0]), np.sqrt([energy, error]), n, n if groups is None else groups[n])
    return Measurement((output,))


def bound(measured, calibrating=None):
    return measured.lower_bound("snr", calibrating)


def test_the_margin_grows_as_samples_get_fewer_or_more_scattered():
    even, spiked = [1e-3] * 32, [0] * 31 + [32e-3]
    assert 29.7 < bound(measurement(even)) < 30
    assert bound(measurement(even[:2])) < 28
    assert bound(measurement(spiked)) < 25
    assert bound(measurement(spiked, signal=1000 * np.array(spiked))) < 25
    assert bound(measurement(even), measurement(spiked * 3)) < 28
    assert bound(measurement(even), measurement([1e-6] * 96)) == bound(measurement(even))


def test_duplicates_count_once_in_the_margin():
    noise = [5e-4, 2e-3, 1e-3, 5e-4]
    repeated = measurement(np.repeat(noise, 16), groups=np.repeat(range(4), 16))
    assert bound(repeated) == pytest.approx(bound(measurement(noise)))
    assert bound(repeated) < bound(measurement(np.repeat(noise, 16))) - 2


def test_held_out_samples_have_no_part_in_ranking_layers():
    """Each layer reads its own half of the input, and only the held-out samples make the second one matter."""
    b = Builder()
    first, second = b.input((1, WIDTH), name="a"), b.input((1, WIDTH), name="b")
    sums = [b.dense(first, WIDTH, name="first", bias=False), b.dense(second, WIDTH, name="second", bias=False)]
    model = b.build(b.op(Op.ADD, sums, first.shape, "Add"))
    loud, faint = DATA[:40], FRESH[:40] / 100
    held_out = {"a": FRESH[40:80] / 100, "b": DATA[40:80]}
    result = quantizer.quantize(model, data={"a": loud, "b": faint}, eval_data=held_out, max_size=len(model) * 0.26)
    predicted = [point for point in result.report.curve.points if not point.measured]
    assert max(point.value for point in predicted if point.bytes < 0.27 * len(model)) > 35


@settings(max_examples=8)
@given(st.integers(0, 999), st.floats(8, 45))
def test_a_search_never_loses_to_a_uniform_plan_that_meets_its_goal(seed, floor):
    b = Builder(seed)
    x = b.input((1, WIDTH))
    for width in b.rng.choice([32, 64, 96], 3):
        x = b.op(Op.TANH, [b.dense(x, int(width))], (1, int(width)))
    model, samples = b.build(x), {"data": DATA[:64], "eval_data": FRESH[:128]}
    found = quantizer.quantize(model, min_snr=floor, **samples)
    for options in ({"bits": 4}, {"bits": 8, "scheme": "hybrid"}, {"scheme": "weight-only"}, {"scheme": "float16"}):
        uniform = quantizer.quantize(model, **samples, **options)
        if uniform.verdict.snr_db_lower_bound >= floor:
            assert found.bytes_after <= 1.01 * uniform.bytes_after, options


def test_a_time_limit_ends_the_search_with_a_verified_model():
    result = quantizer.quantize(MODEL, data=DATA, min_snr=30, time_limit=1e-6)
    assert result.verdict.snr_db_lower_bound >= 30 and snr_on(MODEL, result.to_bytes(), FRESH) >= 30
    assert any("--time-limit ended the search" in note for note in result.notes)
    with pytest.raises(quantizer.BudgetError, match="--time-limit ended the search before any model met the budget"):
        quantizer.quantize(MODEL, data=DATA, min_snr=60, time_limit=1e-6)


def test_one_sample_is_named_as_the_cause():
    with pytest.raises(quantizer.OptionError, match="only one distinct sample"):
        quantizer.quantize(MODEL, data=DATA[:1], min_snr=30)
    warnings = " ".join(quantizer.quantize(MODEL, data=DATA[:1], max_size=12_000, bits=4).warnings)
    assert "one sample" in warnings and "without --data" not in warnings
