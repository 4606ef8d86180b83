"""The task's own measures: what they come to, when they are reported, and budgets in them."""

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import quantizer
from quantize_model.main import cli
from quantizer.evaluation.metrics.base import Fit
from quantizer.evaluation.metrics.registry import TASK_METRICS
from quantizer.evaluation.profile import Profile
from support import networks
from support.builder import Builder
from support.networks import FASHION_MODEL, FASHION_SAMPLES
from support.tasks import f1, logit_detector, maps, outputs_on
from tflite_schema.enums import Op

DETECTOR, DATA, FRESH = logit_detector(), maps(64), maps(96, seed=1)
FASHION = dict(np.load(FASHION_SAMPLES))
RNG = np.random.default_rng(0)


def terms(name, expected, actual, threshold=0.5):
    expected, actual = np.float32(expected), np.float32(actual)
    return TASK_METRICS[name](Profile("y", [expected]), threshold).compare(expected, actual)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def fresh_f1(result):
    return f1(*(outputs_on(each, FRESH)[1] > 0 for each in (DETECTOR, result.to_bytes())))


def test_values_worked_out_by_hand():
    assert terms("top1", [[1, 2], [4, 3], [0, 1]], [[1, 2], [3, 4], [0, 9]]) == (2, 3)
    assert terms("cosine", [[3, 4], [1e-3, 0]], [[6, 8], [1e-3, 1e-3]]) == pytest.approx((1 + 0.5**0.5, 2))
    assert terms("detections", [0.9, 0.6, 0.1, 0.2], [0.8, 0.4, 0.7, 0.6]) == (2, 5)
    assert terms("detections", [3, 0.2, -5], [3, -0.2, -5]) == (2, 3)  # logits pass at 0
    assert terms("detections", [3, 0.2, -5], [3, -0.2, -5], threshold=0.9) == (2, 2)
    assert terms("iou", [[0.9, 0.8], [0.3, 0.1]], [[0.9, 0.1], [0.9, 0.1]]) == (1, 3)


def test_a_background_class_does_not_hide_the_others():
    first, second = (softmax(8 * np.eye(3)[classes]) for classes in ([0] * 18 + [1, 2], [0] * 18 + [1, 0]))
    assert terms("detections", first, second) == (2, 3)
    assert terms("iou", first.reshape(1, 4, 5, 3), second.reshape(1, 4, 5, 3)) == (1, 2)


@given(st.sampled_from(list(TASK_METRICS)), st.integers(0, 1000), st.floats(0, 3))
def test_a_metric_is_a_share_that_only_the_same_outputs_are_sure_of(name, seed, noise):
    rng = np.random.default_rng(seed)
    exact = rng.standard_normal((6, 1, 9, 9)).astype(np.float32)
    metric = TASK_METRICS[name](Profile("y", exact), 0.5)
    found = np.array([metric.compare(x, x + noise * rng.standard_normal(x.shape)) for x in exact])
    assert 0 <= metric.lower_bound(found) <= metric.estimate(found) <= 1
    assert metric.lower_bound(np.array([metric.compare(x, x) for x in exact])) == 1
    assert metric.compare(exact[0], exact[0] * np.nan)[0] == 0 < metric.compare(exact[0], exact[0, :, 1:])[1]


def normal(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize(
    ("profile", "sure"),
    [
        (Profile("y", [softmax(normal(1, 10))]), {"top1"}),
        (Profile("y", [normal(1, 1000)], is_labelled=True), {"top1"}),
        (Profile("y", [np.float32([[0.6, -0.8] + [0] * 62])], others=[(5,)]), {"cosine"}),
        (Profile("last_hidden_state", [normal(1, 12, 64)]), {"cosine"}),
        (Profile("y", [sigmoid(normal(1, 32, 32, 1))], ("LOGISTIC",)), {"iou"}),
        (Profile("y", [softmax(normal(1, 5, 32, 32), 1)], ("SOFTMAX",)), {"iou"}),
        (Profile("y", [normal(1, 896, 1) - 5], others=[(896, 16)]), {"detections"}),
        (Profile("y", [sigmoid(normal(1, 80, 100) - 5)], others=[(4, 100)]), {"detections"}),
        (Profile("y", [normal(1, 896, 16) * 20], others=[(896,)]), set()),  # boxes
        (Profile("y", [sigmoid(normal(1, 100, 4))], others=[(100, 3)]), set()),  # boxes from 0 to 1
        (Profile("y", [sigmoid(normal(1, 32, 32, 3))], ("LOGISTIC",)), set()),  # a picture
        (Profile("y", [normal(1, 63) * 50], others=[(), (63,)]), set()),  # landmarks
    ],
)
def test_outputs_are_recognized(profile, sure):
    assert {name for name, kind in TASK_METRICS.items() if kind.fit(profile) == Fit.SURE} == sure


def test_huge_negative_logits_leave_a_float_output_whole():
    result = quantizer.quantize(DETECTOR, data=DATA, scheme="int8")
    assert fresh_f1(result) > 0.93 and result.snr_db > 25
    assert "logits" in next(layer.reason for layer in result.plan if layer.name == "head")
    assert result.metrics["detections"] == pytest.approx(fresh_f1(result), abs=0.03)


@pytest.mark.parametrize("options", [{"output_type": "int8"}, {"target": "micro"}, {"metric": "detections"}])
def test_integer_logits_span_the_decision(options, tmp_path):
    result = quantizer.quantize(DETECTOR, data=DATA, scheme="int8", **options)
    assert {layer.encoding.scheme for layer in result.plan} == {"int8"}
    assert fresh_f1(result) > 0.93 and not result.warnings and "clipped" in " ".join(result.notes)
    result.save_recipe(tmp_path / "recipe.toml")
    assert quantizer.quantize(DETECTOR, data=DATA, recipe=tmp_path / "recipe.toml").to_bytes() == result.to_bytes()


def test_a_bad_metric_is_warned_of_though_the_snr_is_good():
    result = quantizer.quantize(DETECTOR, data=DATA, scheme="int8", output_type="int8", min_snr=20)
    assert result.snr_db >= 20 and fresh_f1(result) < 0.8
    assert any("detection F1 of only" in warning and "though its SNR" in warning for warning in result.warnings)
    report = quantizer.compare(DETECTOR, result.to_bytes(), data=FRESH)
    assert report.metrics["detections"] == pytest.approx(fresh_f1(result), abs=0.01)
    assert str(report).startswith("Less accurate") and any("detection F1" in each for each in report.warnings)


@pytest.mark.parametrize(("scheme", "least"), [("hybrid", 0.8), ("hybrid", 0.98), ("int8", 0.985)])
def test_a_budget_in_detections_holds_on_fresh_samples(scheme, least):
    result = quantizer.quantize(DETECTOR, data=DATA, scheme=scheme, metric="detections", min_metric=least)
    assert result.metrics["detections"] >= least and fresh_f1(result) >= least
    narrow = {layer.name for layer in result.plan if layer.encoding.bits == 4}
    assert ("second" in narrow) == (least == 0.8)
    assert narrow <= {"first", "second", "head"}  # the metric says nothing of the boxes' own layer


def test_a_budget_in_cosine_holds_on_fresh_samples():
    model, fresh, sizes = networks.perceptron(), networks.vectors(200, seed=1), []
    for least in (0.99, 0.9999):
        result = quantizer.quantize(model, data=networks.vectors(128), metric="cosine", min_metric=least)
        a, b = (networks.outputs_on(each, fresh)[:, 0] for each in (model, result.to_bytes()))
        assert np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)) >= least
        sizes.append(result.bytes_after)
    assert sizes[0] < sizes[1]


def test_a_budget_in_iou_holds_on_fresh_samples():
    b = Builder()
    x = b.conv(b.conv(b.input((1, 12, 12, 8), name="x"), 32), 32)
    model = b.build(b.op(Op.LOGISTIC, [b.conv(x, 1)], (1, 12, 12, 1)))
    data = RNG.standard_normal((80, 1, 12, 12, 8)).astype(np.float32)
    result = quantizer.quantize(model, data=data[:40], metric="iou", min_metric=0.97)
    first, second = (outputs_on(each, data[40:])[0] > 0.5 for each in (model, result.to_bytes()))
    assert (first & second).sum() / (first | second).sum() >= 0.97


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "detection"}, "did you mean 'detections'"),
        ({"metric": "top1", "min_metric": 95}, "from 0 to 1"),
        ({"min_metric": 0.9}, "go together"),
        ({"metric": "detections", "score_threshold": 50}, "between 0 and 1"),
        ({"metric": "detections", "min_metric": 0.9, "score_threshold": 1 - 1e-12}, "would prove nothing"),
        ({"metric": "iou"}, "needs an output that holds a mask"),
        ({"metric": "cosine"}, "choose with --output-name"),
    ],
)
def test_a_metric_that_cannot_work_is_refused(options, message):
    with pytest.raises(quantizer.QuantizerError, match=message):
        quantizer.quantize(DETECTOR, data=DATA[:8], **options)


def test_diff_gates_on_a_metric(tmp_path):
    quantizer.quantize(FASHION_MODEL, bits=4, rounding="nearest").save(tmp_path / "small.tflite")
    np.savez(tmp_path / "some.npz", image=FASHION["image"][:100])
    words = ["diff", str(FASHION_MODEL), str(tmp_path / "small.tflite"), "--data", str(tmp_path / "some.npz")]
    passed, failed = (CliRunner().invoke(cli, [*words, "--metric", "top1", "--min-metric", x]) for x in ("0.5", "1"))
    assert (passed.exit_code, failed.exit_code) == (0, 1)
    assert failed.stdout.startswith("Fail: top-1 agreement of 0.9")


def test_the_page_shows_the_worst_pictures():
    report = quantizer.quantize(FASHION_MODEL, data=FASHION["image"][:40]).report
    assert [each.name for each in report.pictures] == [each.name for each in report.outputs[0].worst_samples]
    assert report.to_html().count('<img src="data:image/') == 5


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (RNG.permutation(FASHION["labels"][:160]), "where guessing gets 10.0%"),
        (FASHION["labels"][:160] + 1, "subtract 1 from them"),
    ],
)
def test_wrong_labels_cannot_carry_a_budget(labels, message):
    data = {"image": FASHION["image"][:160], "labels": labels}
    with pytest.raises(quantizer.DataError, match=message):
        quantizer.quantize(FASHION_MODEL, data=data, max_drop=1)
    assert any(message in warning for warning in quantizer.quantize(FASHION_MODEL, eval_data=data).warnings)


def test_rounding_is_not_ignored_silently():
    assert "was not used" in quantizer.quantize(FASHION_MODEL, scheme="float16", rounding="balanced").warnings[0]
