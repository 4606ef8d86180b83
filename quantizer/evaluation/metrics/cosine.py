"""The mean cosine similarity between the two models' embeddings."""

import numpy as np

from quantizer.evaluation.metrics.base import Fit, Share
from quantizer.evaluation.metrics.top1 import CLASS_WORDS, EMBEDDING_WORDS
from quantizer.evaluation.profile import Profile
from quantizer.numerics import Array

_NARROWEST = 32  # of an embedding that nothing else gives away


class Cosine(Share):
    """Each vector along the last axis counts the same, however short it is."""

    name = "cosine"
    needs = "vectors"
    poor = 0.98  # 14 dB, which vectors can fall to unseen beside much longer ones
    fewest_misses = 0
    _DB_PER_DECADE = 10

    @classmethod
    def fit(cls, profile: Profile) -> Fit:
        if not profile.shape or not profile.is_real:
            return Fit.NONE
        if profile.is_probability or len(profile.shape) > 2 or profile.is_called(*CLASS_WORDS):
            return Fit.POSSIBLE
        is_normalized = all(np.allclose(_lengths(_rows(each)), 1, atol=0.01) for each in profile.examples)
        if is_normalized or profile.is_called(*EMBEDDING_WORDS):
            return Fit.SURE
        is_alone = not profile.others and (len(profile.shape) == 1 or profile.reads_tokens)
        return Fit.LIKELY if is_alone and profile.shape[-1] >= _NARROWEST and not profile.is_labelled else Fit.POSSIBLE

    def count(self, expected: Array, actual: Array) -> tuple[float, float]:
        # From the distance between unit vectors, which is exactly zero for equal ones.
        first, second = self.view(expected), self.view(actual)
        cosines = np.where(first.any(1) == second.any(1), 1 - np.square(first - second).sum(1) / 2, 0)
        return float(cosines.clip(0).sum()), float(len(cosines))

    def view(self, values: Array) -> Array:
        rows = _rows(values)
        return np.asarray(rows / np.maximum(_lengths(rows), 1e-300))


def _rows(values: Array) -> Array:
    width = next((length for length in reversed(values.shape) if length > 1), 1)
    return np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0).reshape(-1, width)


def _lengths(rows: Array) -> Array:
    return np.asarray(np.linalg.norm(rows, axis=1, keepdims=True))
