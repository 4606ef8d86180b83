"""Intersection over union of the two models' segmentation masks."""

import numpy as np

from quantizer.evaluation.metrics.base import Fit, Thresholded
from quantizer.evaluation.profile import Profile
from quantizer.numerics import Array

_SMALLEST_SIDE = 8


class Iou(Thresholded):
    """A pixel is in a mask if its score passes the threshold or, where classes compete, if its class is not the first.

    The first class is the background, whose area would hide the errors of all the others.
    """

    name = "iou"
    needs = "a mask, with a height and a width"

    def __init__(self, profile: Profile, threshold: float) -> None:
        super().__init__(profile, threshold)
        shape, self._axis = profile.examples[0].shape, profile.class_axis
        # Channels of logits are classes, along whichever end of the shape is not a side of the picture.
        if self._axis is None and len(profile.shape) == 3 and not profile.is_probability:
            first, height, last = profile.shape
            is_last = first == height if (first == height) != (height == last) else last <= first
            self._axis = [axis for axis in range(-len(shape), 0) if shape[axis] > 1][-1 if is_last else 0]
        self._holds_classes = not profile.is_real
        self.decision = None if self._axis or self._holds_classes else self.decision

    @classmethod
    def fit(cls, profile: Profile) -> Fit:
        sides = [length for length in profile.shape if length >= _SMALLEST_SIDE]
        if len(sides) < 2 or len(profile.shape) > 3 or not profile.values.size:
            return Fit.NONE
        if profile.is_called("mask", "seg", "matte", "alpha"):
            return Fit.SURE
        # Several channels that do not compete may as well be a picture's colours.
        is_map = len(profile.shape) == 2 or (profile.class_axis is not None and len(profile.shape) == 3)
        if profile.is_probability and is_map and profile.examples[0].ndim == 4:
            return Fit.SURE if profile.operators[:1] in (("LOGISTIC",), ("SIGMOID",), ("SOFTMAX",)) else Fit.LIKELY
        return Fit.POSSIBLE

    def count(self, expected: Array, actual: Array) -> tuple[float, float]:
        first, second = self._classes(expected), self._classes(actual)
        both = np.count_nonzero((first == second) & (first != 0))
        return float(both), float(np.count_nonzero(first) + np.count_nonzero(second) - both)

    def _classes(self, values: Array) -> Array:
        if self._axis is not None:
            return np.asarray(values.argmax(self._axis))
        return values if self._holds_classes else values > self.threshold
