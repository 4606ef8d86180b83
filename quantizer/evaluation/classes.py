"""The class that each model picks for each sample, and whether that is its label."""

import math
from collections.abc import Sequence

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.divergence import log_softmax

#: A float model that gets less than this share of the way from guessing to perfect is not doing its task.
_NEAR_CHANCE = 0.1
#: A row whose best class gets less than this on average is more likely an embedding than scores.
_CONFIDENT = 0.3


class ChosenClasses:
    """Accumulates one output, for as long as it could be a classifier's."""

    def __init__(self) -> None:
        self._picks: list[tuple[int, int]] | None = []  # the float model's class, and the quantized one's
        self._classes = math.inf
        self._is_row = self._sums_to_one = True
        self._chances: list[tuple[float, float]] = []  # that the float model gives each of the two
        self.labels: Array | None = None  # set for the one output that the labels describe
        self.doubt = ""  # why the labels cannot judge it, if so

    def add(self, expected: Array, actual: Array | None) -> None:
        """`actual` is None where it is broken."""
        classes = _class_count(expected)
        if classes is None or self._picks is None:
            self._picks = None
            return
        self._classes = min(self._classes, classes)
        self._is_row &= expected.size > 1
        self._sums_to_one &= bool(expected.min() >= 0 and abs(expected.sum(dtype=np.float64) - 1) < 0.02)
        self._picks.append((_pick(expected, expected), -1 if actual is None else _pick(actual, expected)))
        if expected.size > 1:
            chances = expected.reshape(-1) if self._sums_to_one else np.exp(log_softmax(expected.reshape(-1)))
            self._chances.append((float(chances.max()), 0.0 if actual is None else float(chances[self._picks[-1][1]])))

    @property
    def expected_drop(self) -> float | None:
        """The share of top-1 accuracy lost, were the float model's probabilities true. None unless it has any.

        A change of class where two were nearly tied costs next to nothing, so this needs no labels.
        """
        if not self._picks or not self._chances:
            return None
        before, after = np.mean(self._chances, axis=0)
        return float(before - after) if before >= _CONFIDENT else None

    def float_hits(self, labels: Array) -> int:
        """How many labels the float model gets right; -1 if they cannot describe this output."""
        if not self._picks or labels.max() >= self._classes:
            return -1
        return int((np.array(self._picks)[:, 0] == labels).sum())

    def doubts(self, labels: Array) -> str:
        """Why top-1 accuracy against these labels would mean nothing; empty if it does mean something."""
        if not self._picks:
            return ""
        picks = np.array(self._picks)[:, 0]
        classes = self._classes if self._classes < math.inf else max(labels.max(), picks.max(), 1) + 1
        accuracy, chance = float(np.mean(picks == labels)), 1 / classes
        luck = 2 * math.sqrt(chance * (1 - chance) / len(labels))
        bar = chance + min(max(_NEAR_CHANCE * (1 - chance), luck), (1 - chance) / 2)
        if labels.max() >= classes:
            problem = f"the labels run up to {labels.max()}, but the model's {classes:.0f} classes count from 0"
        elif accuracy < bar:
            problem = f"the float model gets only {accuracy:.0%} of the labels right, where guessing gets {chance:.1%}"
        else:
            return ""
        for shift, advice in ((-1, "subtract 1 from them"), (1, "add 1 to them, as for a first class of background")):
            if (shifted := float(np.mean(picks == labels + shift))) > max(bar, 2 * accuracy):
                return f"{problem}. They seem to be off by one: {advice}, and it gets {shifted:.0%}"
        return f"{problem}. Check the labels' order (--labels) and the preprocessing, such as --image-range"

    @property
    def agrees(self) -> Array | None:
        """For each sample, whether both pick the same class."""
        is_usable = self._picks and (self._is_row or self.labels is not None)
        return np.equal(*np.array(self._picks).T) if is_usable else None

    @property
    def correct(self) -> tuple[Array, Array] | None:
        """For each sample, whether the float model picks the label, and whether the quantized one does."""
        return None if self.labels is None else tuple(self.labels == np.array(self._picks).T)

    @property
    def is_classifier(self) -> bool:
        """Known to be one, from the labels or from rows that sum to 1."""
        return self.agrees is not None and (self.labels is not None or self._sums_to_one)


def assign_labels(outputs: Sequence[ChosenClasses], labels: Array) -> None:
    """Labels describe one thing. Among several outputs, it is the one that the float model gets most right."""
    hits = [picks.float_hits(labels) for picks in outputs]
    for picks, count in zip(outputs, hits, strict=True):
        if count == max(hits):
            picks.labels, picks.doubt = labels if count >= 0 else None, picks.doubts(labels)


def _class_count(output: Array) -> float | None:
    """How many classes an output could tell apart: as a row of scores, one probability, or a class number."""
    if output.size == 1 and output.dtype.kind in "biu":
        return math.inf
    if output.dtype.kind not in "fiu" or not output.size:
        return None
    if output.size == 1:
        return 2 if 0 <= output.item() <= 1 else None
    return output.size if output.size in output.shape[1:] or output.ndim == 1 else None


def _pick(output: Array, like: Array) -> int:
    if like.size > 1:
        return int(output.argmax())
    return int(output.item() > 0.5 if like.dtype.kind == "f" else output.item())
