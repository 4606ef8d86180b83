"""Top-1 agreement: the share of rows of class scores in which both models pick the same class."""

import numpy as np

from quantizer.evaluation.metrics.base import Fit, Share
from quantizer.evaluation.profile import Profile
from quantizer.numerics import Array

EMBEDDING_WORDS = ("embed", "feature", "pool", "hidden", "descriptor", "latent")
CLASS_WORDS = ("logit", "class", "prob", "score", "softmax", "label")


class Top1(Share):
    name = "top1"
    needs = "a row of class scores"

    def __init__(self, profile: Profile, threshold: float) -> None:
        shape = profile.examples[0].shape
        last = max((axis for axis in range(-len(shape), 0) if shape[axis] > 1), default=-1)
        self._axis = profile.class_axis or last

    @classmethod
    def fit(cls, profile: Profile) -> Fit:
        if not profile.shape or not profile.is_real:
            return Fit.NONE
        if len(profile.shape) > 1 or profile.is_called(*EMBEDDING_WORDS):
            return Fit.POSSIBLE
        if profile.class_axis or (profile.is_called(*CLASS_WORDS) and profile.shape[0] not in _lengths(profile)):
            return Fit.SURE
        # A lone row of numbers may well be logits. One of several is more often boxes or landmarks.
        return Fit.POSSIBLE if profile.others else Fit.SURE if profile.is_labelled else Fit.LIKELY

    def count(self, expected: Array, actual: Array) -> tuple[float, float]:
        if not expected.size:
            return 0.0, 0.0
        same = np.equal(expected.argmax(self._axis), actual.argmax(self._axis))
        return float(same.sum()), float(same.size)


def _lengths(profile: Profile) -> set[int]:
    """A row as long as another output's list of boxes holds a score for each box, not for each class."""
    return {length for shape in profile.others if len(shape) > 1 for length in shape}
