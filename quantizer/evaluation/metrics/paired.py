"""The metrics of a finished detector, whose lists have any length and order. They take the rows that `Lists` gives."""

import numpy as np

from quantizer.evaluation.detection_lists import BOX, CLASS, OTHERS, SCORE
from quantizer.evaluation.metrics.base import Fit, Share
from quantizer.evaluation.metrics.detections import Detections
from quantizer.evaluation.metrics.snr import Snr
from quantizer.evaluation.profile import Profile
from quantizer.numerics import Array
from quantizer.numerics.snr import energies

#: The F1 is the mean over these least overlaps, as COCO's precision is, so a box that has moved counts in part.
_OVERLAPS = (0.5, 0.6, 0.7, 0.8, 0.9)
_VIEWED = 100  # scores, which is the most that COCO counts for a picture


def pairs(expected: Array, actual: Array) -> list[tuple[int, int, float]]:
    """Pair detections of one class, the closest first, and return both rows and their intersection over union."""
    first, second = (np.sort(rows[:, BOX].reshape(-1, 2, 2), 1) for rows in (expected, actual))
    shared = (np.minimum(first[:, None, 1], second[:, 1]) - np.maximum(first[:, None, 0], second[:, 0])).clip(0).prod(2)
    union = (first[:, None, 1] - first[:, None, 0]).prod(2) + (second[:, 1] - second[:, 0]).prod(1) - shared
    is_same = (first[:, None] == second).all((2, 3))  # a box without an area has no overlap, even with itself
    overlaps = np.divide(shared, union, out=is_same.astype(float), where=union > 0)
    rows, columns = np.nonzero((overlaps >= min(_OVERLAPS)) & (expected[:, None, CLASS] == actual[:, CLASS]))
    found, ours, theirs = [], set[int](), set[int]()
    for at in np.argsort(-overlaps[rows, columns], kind="stable"):
        if (row := int(rows[at])) not in ours and (column := int(columns[at])) not in theirs:
            ours.add(row)
            theirs.add(column)
            found.append((row, column, float(overlaps[row, column])))
    return found


class SortedScores(Snr):
    """The SNR of the scores in falling order. The shorter list is filled up with the score at which lists end."""

    def __init__(self, lowest: float | None) -> None:
        self._lowest = lowest

    def aligned(self, expected: Array, actual: Array) -> tuple[Array, Array]:
        length, both = max(len(expected), len(actual)), np.concatenate([expected[:, SCORE], actual[:, SCORE]])
        lowest = np.fmin.reduce(both, initial=1 if self._lowest is None else self._lowest)
        first, second = (
            np.pad(rows[:, SCORE], (0, length - len(rows)), constant_values=lowest) for rows in (expected, actual)
        )
        return first, second if np.isfinite(actual).all() or not np.isfinite(expected).all() else second * np.nan

    def view(self, values: Array) -> Array:
        scores = values[:_VIEWED, SCORE]
        return np.pad(scores, (0, _VIEWED - len(scores)), constant_values=self._lowest or 0)


class PairedValues(SortedScores):
    """The SNR of what detections have beside a box, such as keypoints or a mask, where both models give that box."""

    def compare(self, expected: Array, actual: Array) -> tuple[float, float]:
        found = [(row, column) for row, column, overlap in pairs(expected, actual) if overlap >= max(_OVERLAPS)]
        rows, columns = np.array(found, int).reshape(-1, 2).T
        return energies(expected[rows, OTHERS], actual[columns, OTHERS])


class PairedDetections(Share):
    """The F1 of the detections that pass the threshold, paired by class and overlap."""

    name, needs = Detections.name, Detections.needs

    def __init__(self, threshold: float, lowest: float | None) -> None:
        self.threshold, self._scores = threshold, SortedScores(lowest)

    @classmethod
    def fit(cls, profile: Profile) -> Fit:
        return Fit.NONE  # the graph shows where it applies

    def passing(self, rows: Array) -> Array:
        return rows[rows[:, SCORE] > self.threshold]

    def compare(self, expected: Array, actual: Array) -> tuple[float, float]:
        return self.count(expected, actual)

    def count(self, expected: Array, actual: Array) -> tuple[float, float]:
        first, second = self.passing(expected), self.passing(actual)
        kept = sum(overlap >= least for *_, overlap in pairs(first, second) for least in _OVERLAPS)
        return 2 * kept / len(_OVERLAPS), float(len(first) + len(second))

    def view(self, values: Array) -> Array:
        return self._scores.view(values)
