"""Choosing among overlapping boxes, which are (top, left, bottom, right)."""

import numpy as np
from flatbuffers import flexbuffers

from quantizer.core.errors import ModelError
from quantizer.numerics import Array
from quantizer.runtimes.interpreter.limits import checked
from quantizer.runtimes.interpreter.registry import kernel
from tflite_schema.enums import Op
from tflite_schema.graph import Operator


def _overlaps(boxes: Array, box: Array) -> Array:
    """Intersection over union."""
    shared = (np.minimum(boxes[:, 2:], box[2:]) - np.maximum(boxes[:, :2], box[:2])).clip(0, np.inf).prod(1)
    union = (boxes[:, 2:] - boxes[:, :2]).prod(1) + (box[2:] - box[:2]).prod() - shared
    return np.where(shared > 0, shared / union, 0)


def _suppress(
    boxes: Array, scores: Array, most: int, overlap: float, floor: float, sigma: float = 0
) -> tuple[Array, Array]:
    """Take the best box above `floor`, drop those that overlap it by `overlap` or more, fade the rest, and repeat."""
    left = np.flatnonzero(scores > floor)
    scores, chosen = scores.copy(), list[int]()
    while left.size and len(chosen) < most:
        chosen.append(left[scores[left].argmax()])
        left = left[left != chosen[-1]]
        overlaps = _overlaps(boxes[left], boxes[chosen[-1]])
        if sigma > 0:
            scores[left] *= np.exp(-0.5 / sigma * overlaps**2)
        left = left[(overlaps < overlap) & (scores[left] > floor)]
    return np.array(chosen, np.intp), scores[chosen]


def _filled(values: Array, length: int) -> Array:
    result = np.zeros(checked((length, *values.shape[1:])), values.dtype)
    result[: len(values)] = values
    return result


@kernel(Op.NON_MAX_SUPPRESSION_V4, Op.NON_MAX_SUPPRESSION_V5)
def non_max_suppression(
    boxes: Array, scores: Array, most: Array, overlap: Array, floor: Array, sigma: Array | None = None
) -> list[Array]:
    ordered = np.sort(boxes.reshape(-1, 2, 2), 1).reshape(-1, 4)  # either pair of opposite corners will do
    fading = 0 if sigma is None else sigma.item()
    chosen, kept = _suppress(ordered, scores, most.item(), overlap.item(), floor.item(), fading)
    lists = [chosen] if sigma is None else [chosen, kept]
    return [*(_filled(values, most.item()) for values in lists), np.array(len(chosen))]


@kernel("TFLite_Detection_PostProcess")
def detection_post_process(offsets: Array, scores: Array, anchors: Array, *, operator: Operator) -> list[Array]:
    """The end of an SSD detector: boxes, classes, scores, and how many of them count."""
    if operator.custom_options is None:
        raise ModelError("it has no options")
    options = flexbuffers.Loads(operator.custom_options.tobytes())
    moves = offsets[0, :, :4] / np.array([options[f"{name}_scale"] for name in "yxhw"], np.float32)
    centres, halves = moves[:, :2] * anchors[:, 2:] + anchors[:, :2], 0.5 * np.exp(moves[:, 2:]) * anchors[:, 2:]
    boxes = np.concatenate([centres - halves, centres + halves], 1)
    scores = scores[0, :, -options["num_classes"] :]  # without the background
    most, per_box = options["max_detections"], options["max_classes_per_detection"]
    # Here a score at the threshold stays, and so does an overlap.
    overlap = float(np.nextafter(np.float32(options["nms_iou_threshold"]), np.float32(np.inf)))
    floor = float(np.nextafter(np.float32(options["nms_score_threshold"]), np.float32(-np.inf)))
    if options.get("use_regular_nms"):
        picks = [
            _suppress(boxes, each, options.get("detections_per_class", 100), overlap, floor)[0] for each in scores.T
        ]
        rows, classes = np.concatenate(picks), np.arange(len(picks)).repeat([len(pick) for pick in picks])
        best = np.argsort(-scores[rows, classes], kind="stable")[:most]
        rows, classes, count = rows[best], classes[best], len(best)
    else:
        chosen = _suppress(boxes, scores.max(1), most, overlap, floor)[0]
        best = np.argsort(-scores[chosen], kind="stable")[:, :per_box]
        rows, classes, count = chosen.repeat(best.shape[1]), best.ravel(), len(chosen)
    lists = (boxes[rows], classes, scores[rows, classes])
    return [*(_filled(values, most * per_box)[None] for values in lists), np.array([count])]
