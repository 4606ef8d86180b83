"""The F1 of which of a detector's scores pass the threshold, with the float model's as the truth."""

import numpy as np

from quantizer.evaluation.metrics.base import Fit, Thresholded
from quantizer.evaluation.profile import Profile
from quantizer.numerics import Array

_FEWEST_ANCHORS = 8
_BOX = 4  # coordinates


class Detections(Thresholded):
    name = "detections"
    needs = "scores"
    pools_outputs = True  # a head for each scale is still one detector

    def __init__(self, profile: Profile, threshold: float) -> None:
        super().__init__(profile, threshold)
        # After a softmax, the background class passes nearly everywhere and would hide the errors of the others.
        self._background: tuple[int, int] | None = None
        if (axis := profile.class_axis) and len(profile.shape) > 1:
            means = np.moveaxis(profile.examples[0], axis, 0).reshape(profile.examples[0].shape[axis], -1).mean(1)
            self._background = (int(means.argmax()), axis) if means.max() > 0.5 else None

    @classmethod
    def fit(cls, profile: Profile) -> Fit:
        if not profile.is_real or (profile.values == np.rint(profile.values)).all():  # class numbers, or a count
            return Fit.NONE
        if not _has_boxes(profile) or profile.is_called("box", "regress", "location", "coord", "landmark"):
            return Fit.POSSIBLE
        # Nearly every anchor is empty, which tells scores from boxes, even from boxes that run from 0 to 1.
        is_sparse = np.mean(profile.values < (0.25 if profile.is_probability else -1)) > 0.8
        is_named = profile.is_called("score", "class", "conf", "logit", "cls", "prob")
        return Fit.SURE if is_sparse or (is_named and _BOX not in profile.shape) else Fit.POSSIBLE

    def count(self, expected: Array, actual: Array) -> tuple[float, float]:
        first, second = expected > self.threshold, actual > self.threshold
        if self._background:
            first, second = (np.delete(each, *self._background) for each in (first, second))
        return 2.0 * np.count_nonzero(first & second), float(np.count_nonzero(first) + np.count_nonzero(second))


def _has_boxes(profile: Profile) -> bool:
    """Whether another output or part has the same anchors, as a list or as a map, and a few values for each."""

    def anchors(shape: tuple[int, ...], least: int) -> set[tuple[int, ...]]:
        found = {rest for width, rest in ((shape[0], shape[1:]), (shape[-1], shape[:-1])) if width >= least}
        return {each for each in found | ({shape} if least == 1 else set()) if np.prod(each) >= _FEWEST_ANCHORS}

    ours = anchors(profile.shape, 1) if profile.shape else set()
    return any(shape and ours & anchors(shape, 2) for shape in profile.others)
