"""An output that joins unlike things is judged by its worst part."""

import json

import pytest

import quantizer
from support import litert
from support.builder import Builder
from support.tasks import (
    CELLS,
    CLASSES,
    boxes_and_scores,
    head,
    joined,
    joined_detector,
    joined_onnx_detector,
    maps,
    outputs_on,
    reshaped,
    trunk,
)
from tflite_schema.enums import Op

DATA, FRESH = maps(48), maps(64, seed=1)
DETECTORS = pytest.mark.parametrize(
    ("model", "axis"), [(joined_detector(), 2), (joined_onnx_detector(), 1)], ids=["tflite", "onnx"]
)


def scores_snr(model, result, axis):
    exact, noisy = (
        outputs_on(each, FRESH)[0].take(range(4, 4 + CLASSES), axis + 1) for each in (model, result.to_bytes())
    )
    return litert.snr(exact, noisy)


def places(model):
    return [
        (part.axis, part.start, part.stop) for part in quantizer.compare(model, model, data=DATA[:3]).outputs[0].parts
    ]


@DETECTORS
def test_a_budget_holds_for_the_scores_beside_boxes(model, axis):
    result = quantizer.quantize(model, data=DATA, min_snr=30)
    boxes, scores = result.to_dict()["outputs"][0]["parts"]
    assert [(p["axis"], p["start"], p["stop"]) for p in (boxes, scores)] == [(axis, 0, 4), (axis, 4, 4 + CLASSES)]
    assert result.snr_db == scores["snr_db"] < boxes["snr_db"] - 15
    assert scores_snr(model, result, axis) >= 29


@DETECTORS
def test_full_integer_gives_the_parts_no_common_scale(model, axis):
    result = quantizer.quantize(model, data=DATA, scheme="int8")
    assert scores_snr(model, result, axis) == pytest.approx(result.snr_db, abs=1.5)
    assert result.snr_db > 22


def test_an_integer_output_cannot_be_spared_and_is_warned_of():
    result = quantizer.quantize(joined_detector(), data=DATA, scheme="int8", output_type="int8")
    assert result.snr_db < 10 and any("a part of output 'y'" in warning for warning in result.warnings)


def test_parts_are_followed_through_a_transpose():
    b = Builder()
    both = joined(b, boxes_and_scores(b, trunk(b)), 2)
    model = b.build(b.op(Op.TRANSPOSE, [both, [0, 2, 1]], (1, 4 + CLASSES, CELLS)))
    assert places(model) == [(1, 0, 4), (1, 4, 4 + CLASSES)]


def test_interleaved_parts_are_still_judged_apart():
    b = Builder()
    flat = b.build(reshaped(b, joined(b, boxes_and_scores(b, trunk(b)), 2), 1, CELLS * (4 + CLASSES)))
    assert places(flat) == [(None, None, None)] * 2
    found = (quantizer.quantize(each, data=DATA[:16], bits=4, rounding="nearest") for each in (flat, joined_detector()))
    assert next(found).snr_db == pytest.approx(next(found).snr_db)


def test_one_thing_at_several_scales_is_one_part():
    b = Builder()
    fine = trunk(b)
    coarse = b.conv(fine, fine.shape[3], stride=2)
    scales = []
    for x, gain in ((fine, 1), (coarse, 30)):
        both = joined(b, [head(b, x, 4, 1000 * gain), head(b, x, 3, gain)], 3)
        scales.append(reshaped(b, both, 1, both.size // 7, 7))
    assert places(b.build(joined(b, scales, 1))) == [(2, 0, 4), (2, 4, 7)]


@pytest.mark.parametrize(("gain", "softmax", "count"), [(1, False, 0), (100, False, 2), (100, True, 0)])
def test_heads_are_apart_only_if_unlike_and_not_mixed_afterwards(gain, softmax, count):
    b = Builder()
    x = trunk(b)
    both = joined(b, [head(b, x, 16, gain), head(b, x, 16)], 3)
    assert len(places(b.build(b.op(Op.SOFTMAX, [both], both.shape, "Softmax", beta=1.0) if softmax else both))) == count


def test_every_form_of_report_shows_parts_and_metrics():
    model = joined_detector()
    report = quantizer.compare(model, quantizer.quantize(model, bits=4).to_bytes(), data=DATA)
    for text in (str(report), report.to_html()):
        assert f"y[:, :, 4:{4 + CLASSES}]" in text and f"{report.metrics['detections']:.4f}" in text
    assert json.loads(report.to_json())["outputs"][0]["parts"][1]["snr_db"] == report.snr_db
    assert quantizer.Report.from_json(report.to_json()) == report
    assert report.layers[0].output_snr_db < report.snr_db + 6  # layers are ranked by the worst part too
