"""The metrics that `--metric` names."""

from quantizer.evaluation.metrics.base import Share
from quantizer.evaluation.metrics.cosine import Cosine
from quantizer.evaluation.metrics.detections import Detections
from quantizer.evaluation.metrics.iou import Iou
from quantizer.evaluation.metrics.top1 import Top1

TASK_METRICS: dict[str, type[Share]] = {kind.name: kind for kind in (Top1, Cosine, Iou, Detections)}
