"""Detectors whose graph selects among its boxes, and other outputs that hold decisions."""

import flatbuffers.flexbuffers
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quantizer
from quantizer.evaluation.detection_lists import find_lists
from quantizer.evaluation.metrics.agreement import Agreement, elements, sequences, sets
from quantizer.evaluation.metrics.paired import PairedDetections
from support.builder import Builder
from support.onnx_graphs import contrib, graph, info, model, node, normal, run
from tflite_schema.enums import Op

PICTURES = normal(48, 1, 3, 8, 8, seed=3)
ANCHORS = np.float32([[x, y, x + 2, y + 2] for y in range(8) for x in range(8)]) * 0.8
TRUNK = [
    node("Conv", ["x", "w"], ["h"], "trunk", pads=[1] * 4),
    node("Conv", ["h", "wb"], ["offsets"], "box head"),
    node("Reshape", ["offsets", "by_side"], ["sides"]),
    node("Transpose", ["sides"], ["moved"], perm=[1, 0]),
    node("Add", ["moved", "anchors"], ["corners"]),
    node("Conv", ["h", "ws", "bias"], ["logits"], "score head"),
    node("Sigmoid", ["logits"], ["map"]),
    node("Reshape", ["map", "by_class"], ["all_scores"]),
]
SUPPRESSED = [
    node("Unsqueeze", ["corners", "first"], ["batched"]),
    node("NonMaxSuppression", ["batched", "all_scores", "most", "half", "half"], ["kept"]),
    node("Gather", ["kept", "one"], ["classes"], axis=1),
    node("Gather", ["kept", "two"], ["at"], axis=1),
    node("Gather", ["corners", "at"], ["boxes"]),
    node("GatherND", ["all_scores", "kept"], ["scores"]),
]
TOP = [
    node("Reshape", ["all_scores", "column"], ["flat"]),
    node("TopK", ["flat", "most"], ["best", "place"], axis=0),
    node("Mod", ["place", "count"], ["at"]),
    node("GatherND", ["corners", "at"], ["boxes"]),
    node("Div", ["place", "count"], ["ids"]),
    node("Cast", ["ids"], ["classes"], to=1),
    node("Concat", ["boxes", "best", "classes"], ["rows"], axis=1),
]
ENDS = {"apart": (SUPPRESSED, ["boxes", "classes", "scores"]), "rows": (TOP, ["rows"])}


def detector(layout, **changed):
    whole = {"by_side": [4, 64], "by_class": [1, 16, 64], "column": [-1, 1], "first": [0], "most": [30]}
    whole |= {"one": 1, "two": 2, "count": 64}
    weights = {"w": normal(64, 3, 3, 3) / 5, "wb": normal(4, 64, 1, 1) / 60, "ws": normal(16, 64, 1, 1) / 4}
    weights |= {"bias": np.full(16, -4.5, np.float32), "anchors": ANCHORS, "half": np.float32([0.5])}
    weights |= {name: np.int64(each) for name, each in whole.items()} | changed
    return model([*TRUNK, *ENDS[layout][0]], {"x": PICTURES[0]}, ENDS[layout][1], **weights)


@pytest.mark.parametrize("layout", ENDS)
def test_a_sound_detector_is_called_good(layout):
    result = quantizer.quantize(detector(layout), data=PICTURES)
    assert not result.warnings and result.verdict.quality == "good"
    assert 0.95 < result.metrics["detections"] <= 1 and 30 < result.snr_db < 60


@pytest.mark.parametrize("budget", [{"min_snr": 30}, {"metric": "detections", "min_metric": 0.9}], ids=str)
@pytest.mark.parametrize("layout", ENDS)
def test_a_budget_does_not_write_a_copy(layout, budget):
    result = quantizer.quantize(detector(layout), data=PICTURES, **budget)
    assert all(layer.encoding.has_integer_weights for layer in result.plan if layer.name in ("trunk", "score head"))


@pytest.mark.parametrize("layout", ENDS)
def test_moved_boxes_fail_though_every_score_is_kept(layout):
    report = quantizer.compare(detector(layout), detector(layout, anchors=ANCHORS + 0.5), data=PICTURES)
    assert report.metrics["detections"] < 0.1 and report.verdict.quality == "poor"


@pytest.mark.parametrize("layout", ENDS)
def test_the_guilty_layer_is_found_before_the_selection(layout):
    noisy = (normal(16, 64, 1, 1) + 0.1 * normal(16, 64, 1, 1, seed=1)) / 4
    first = quantizer.compare(detector(layout), detector(layout, ws=noisy), data=PICTURES).layers[0]
    assert first.name == "score head" and not first.is_estimated and 5 < first.output_snr_db < 25


def test_a_model_that_finds_nothing_is_poor():
    blind = detector("apart", bias=np.full(16, -40, np.float32))
    report = quantizer.compare(detector("apart"), blind, data=PICTURES, min_snr=20)
    assert report.metrics["detections"] == 0 and not report.passed


def test_the_report_draws_the_boxes_of_both_models():
    report = quantizer.compare(detector("apart"), detector("apart", anchors=ANCHORS + 0.5), data=PICTURES)
    picture = report.pictures[0]
    boxes, _, scores = run(detector("apart"), {"x": PICTURES[int(picture.name.rpartition("#")[2])]})
    np.testing.assert_allclose(picture.float_boxes[0], (boxes[scores.argmax()] / 8).clip(0, 1), atol=1e-3)
    assert picture.boxes != picture.float_boxes and '<i class="after"' in report.to_html()
    assert quantizer.Report.from_json(report.to_json()).pictures == report.pictures


def test_tflites_detection_post_process():
    b = Builder()
    features = b.dense(b.input((64, 48)), 64)
    offsets = b.op(Op.RESHAPE, [b.dense(features, 4), [1, 64, 4]], (1, 64, 4))
    logits = b.dense(features, b.random((16, 64), 0.25), bias=b.constant(np.full(16, -5, np.float32)))
    scores = b.op(Op.RESHAPE, [b.op(Op.LOGISTIC, [logits], logits.shape), [1, 64, 16]], (1, 64, 16))
    outputs = [b.tensor(shape) for shape in ((1, 10, 4), (1, 10), (1, 10), (1,))]
    anchors = np.hstack([ANCHORS[:, :2] / 8, np.full((64, 2), 0.2, np.float32)])
    b.op("TFLite_Detection_PostProcess", [offsets, scores, anchors], outputs)
    options = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": 16, "nms_iou_threshold": 0.5}
    options |= {"nms_score_threshold": 0.3, "y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    b.graph.operators[-1].custom_options = np.frombuffer(bytes(flatbuffers.flexbuffers.Dumps(options)), np.uint8)
    result = quantizer.quantize(b.build(*outputs), data=normal(64, 64, 48))
    assert not result.warnings and 0.9 < result.metrics["detections"] <= 1 and 25 < result.snr_db < 60


ROWS = np.column_stack([ANCHORS[5:60:6] + normal(10, 4) / 9, np.linspace(0.95, 0.3, 10), np.arange(10) % 3 + 1])
BOXES, SCORES, CLASSES = ROWS[:, :4], ROWS[:, 4:5], ROWS[:, 5:]
TWICE, LOGITS = np.r_[ROWS, ROWS], np.where(np.arange(5) == CLASSES, np.log(SCORES / (1 - SCORES)), -9.5)
LAYOUTS = {
    "YOLO": {"y": ROWS[None]},
    "YOLOv7": {"y": np.hstack([0 * SCORES, BOXES, CLASSES, SCORES])},
    "Paddle": {"y": np.hstack([CLASSES, SCORES, BOXES]), "n": np.int32([10])},
    "OpenVINO": {"y": np.hstack([0 * SCORES, CLASSES, SCORES, BOXES])[None, None]},
    "MMDetection": {"dets": ROWS[None, :, :5], "labels": CLASSES.T.astype(int)},
    "padded": {"n": np.int32([[10]]), "a": TWICE[:, :4], "b": TWICE[:, 5], "c": TWICE[:, 4]},
    "centres": {"y": np.hstack([(BOXES[:, :2] + BOXES[:, 2:]) / 2, BOXES[:, 2:] - BOXES[:, :2], ROWS[:, 4:]])},
    "a logit for each class": {"boxes": BOXES, "logits": LOGITS},
    "keypoints": {"y": np.hstack([ROWS, normal(10, 34)])},
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_usual_layouts_read_alike(layout):
    lists = find_lists([results := LAYOUTS[layout]], list(results), False)
    np.testing.assert_allclose(lists(results)[:, :6], ROWS, atol=1e-6)


def test_the_best_classes_of_a_classifier_are_no_detections():
    results = {"values": -np.sort(-np.abs(normal(7, 5)) / 4), "ids": np.arange(35).reshape(7, 5)}
    assert find_lists([results], list(results), False) is None


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.permutations(range(10)), st.integers(0, 10))
def test_the_f1_counts_what_is_kept_in_any_order(order, kept):
    matched, total = PairedDetections(0.1, None).compare(ROWS, ROWS[order[:kept]])
    assert matched / total == pytest.approx(2 * kept / (10 + kept))


@pytest.mark.parametrize(("counting", "changed"), [(elements, 2 / 8), (sequences, 1 / 2), (sets, 1 / 8)])
def test_ids_count_as_changed_however_near_they_are(counting, changed):
    first, second = np.int64([[1, 2, 3, 4], [5, 6, 7, 8]]), np.int64([[2, 900, 3, 4], [5, 6, 7, 8]])
    metric = Agreement(counting)
    assert metric.estimate(np.array([metric.compare(first, second)])) == pytest.approx(-20 * np.log10(changed))


def test_class_numbers_are_judged_by_agreement():
    def classifier(weights):
        nodes = [node("MatMul", ["x", "w"], ["logits"]), node("ArgMax", ["logits"], ["y"], axis=1, keepdims=0)]
        return model(nodes, {"x": normal(8, 32)}, w=weights)

    data, models = normal(40, 8, 32), [classifier(normal(32, 50) + gain * normal(32, 50, seed=1)) for gain in (0, 0.2)]
    same = np.mean([run(models[0], {"x": x})[0] == run(models[1], {"x": x})[0] for x in data])
    report = quantizer.compare(*models, data=data)
    assert report.metrics["top1"] == pytest.approx(same) and report.snr_db == pytest.approx(-20 * np.log10(1 - same))


def searching_decoder():
    ends = [info(name, ["batch", "n"], np.int32) for name in ("input_ids", "position_ids")]
    ends += [info("attention_mask", ["batch", "all"], np.int32), info("past_0", [2, "batch", 2, "past", 32])]
    nodes = [
        node("Gather", ["words", "input_ids"], ["e"]),
        contrib(
            "Attention", ["e", "w", "b", "attention_mask", "past_0"], ["h", "present_0"], num_heads=2, unidirectional=1
        ),
        node("MatMul", ["h", "head"], ["logits"]),
    ]
    results = [info("logits", ["batch", "n", 400]), info("present_0", [2, "batch", 2, "all", 32])]
    body = graph(
        nodes, ends, results, words=normal(400, 64), w=normal(64, 192) / 4, b=normal(192), head=normal(64, 400)
    )
    search = contrib("GreedySearch", ["x", "most"], ["y"], decoder=body, eos_token_id=0, pad_token_id=0, model_type=0)
    return model([search], {"x": np.int32([[1, 2, 3]])}, most=np.int32([16]))


def test_a_budget_raises_the_layers_inside_a_search():
    source, (given, fresh) = searching_decoder(), np.random.default_rng(0).integers(1, 400, (2, 128, 1, 3), np.int32)
    plain, raised = quantizer.quantize(source), quantizer.quantize(source, data=given, min_snr=25)
    sessions = [onnx.load_from_string(each.to_bytes()) for each in (plain, raised)]
    kept = [sum((run(source, {"x": x})[0] == run(each, {"x": x})[0]).all() for x in fresh[:64]) for each in sessions]
    assert plain.verdict.evidence == "none" and kept[0] < 56 and kept[1] >= 61
    assert raised.bytes_after < 0.55 * raised.bytes_before
