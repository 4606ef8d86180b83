"""The lists that a detector gives once its graph has chosen among its boxes, read into one layout.

Exporters give boxes, scores and classes apart or in rows, in several orders. The values of a few samples tell which.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.curves import sigmoid

#: The columns of the layout: two opposite corners, the score, the class, and then whatever else a detection has.
BOX, SCORE, CLASS, OTHERS = slice(4), 4, 5, slice(6, None)
_SIDES = 4
#: A row has at most this many columns for its box, score, class and picture. Keypoints or a mask can follow them.
_LEADING = 7
_NEARLY_ALL = 0.95
_CLASSES_A_PICTURE = 1 << 20  # keeps the detections of a batch's pictures from being paired with each other


@dataclass(frozen=True, slots=True)
class Lists:
    """Where a model's outputs hold its detections. Columns count along all its `ports`, laid side by side."""

    ports: tuple[str, ...]  # the first has the boxes, in rows
    box: int  # its first column
    scores: tuple[int, ...]  # one column, or one for each class
    label: int | None
    count: str | None = None  # the port that says how many rows are filled
    has_corners: bool = True  # or else a centre and a size
    has_logits: bool = False
    is_y_first: bool = False
    lowest: float | None = None  # the least score that was seen, which is near the graph's own threshold

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.ports, self.count) if self.count else self.ports

    def __call__(self, results: Mapping[str, Array]) -> Array:
        """Return a row for each detection, the likeliest first."""
        table, leading = _table(results, self.ports), results[self.ports[0]].shape[:-1]
        boxes, scores = table[:, self.box : self.box + _SIDES], table[:, self.scores]
        if not self.has_corners:
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        classes = scores.argmax(1) if self.label is None else table[:, self.label]
        classes = classes + np.arange(len(table)) // max((*leading, 1)[len(leading) - 1], 1) * _CLASSES_A_PICTURE
        used = [*range(self.box, self.box + _SIDES), *self.scores, *([] if self.label is None else [self.label])]
        others = np.delete(table, used, 1)
        best = sigmoid(scores.max(1)) if self.has_logits else scores.max(1)
        rows = np.column_stack([boxes[:, [1, 0, 3, 2]] if self.is_y_first else boxes, best, classes, others])
        if self.count:
            rows = rows[: int(np.nan_to_num(results[self.count].item()))]
        return rows[np.argsort(-rows[:, SCORE], kind="stable")]


def find_lists(examples: Sequence[Mapping[str, Array]], names: Sequence[str], is_tensorflow: bool) -> Lists | None:
    """Return how the named outputs hold detections, or None if they do not. TensorFlow's boxes have y before x."""
    names = [name for name in names if examples[0][name].dtype.kind in "fiu"]
    widths = {name: {each[name].shape[-1] if each[name].ndim > 1 else 0 for each in examples} for name in names}
    width = {name: own.pop() for name, own in widths.items() if len(own) == 1 and min(own) >= _SIDES}
    width = {name: each for name, each in width.items() if examples[0][name].dtype.kind == "f" or "box" in name.lower()}
    for boxes in sorted(width, key=lambda name: ("box" not in name.lower(), width[name])):
        counts = [each[boxes].size // width[boxes] for each in examples]
        beside = [name for name in names if name != boxes and _has_rows(examples, name, counts)]
        lone = [name for name in names if name not in (boxes, *beside) and all(x[name].size == 1 for x in examples)]
        count = next((x for x in lone if _are_whole(np.array([each[x].item() for each in examples]))), None)
        is_y_first = is_tensorflow or "detection_boxes" in boxes
        if found := _with_roles(examples, (boxes, *beside), count, is_y_first):
            return found
    return None


def _has_rows(examples: Sequence[Mapping[str, Array]], name: str, counts: Sequence[int]) -> bool:
    """Tell whether an output's leading axes run over the detections."""
    shapes = (each[name].shape for each in examples)
    return all(count in itertools.accumulate(shape, int.__mul__) for shape, count in zip(shapes, counts, strict=True))


def _blocks(results: Mapping[str, Array], ports: Sequence[str]) -> list[Array]:
    count = results[ports[0]].size // results[ports[0]].shape[-1]

    def block(values: Array) -> Array:
        if count:
            return values.reshape(count, -1)
        return np.zeros((0, int(np.prod(values.shape[values.shape.index(0) + 1 :])) if 0 in values.shape else 1))

    return [block(results[name]).astype(np.float64) for name in ports]


def _table(results: Mapping[str, Array], ports: Sequence[str]) -> Array:
    return np.hstack(_blocks(results, ports))


def _are_whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())


def _with_roles(
    examples: Sequence[Mapping[str, Array]], ports: tuple[str, ...], count: str | None, is_y_first: bool
) -> Lists | None:
    """Tell the columns apart. Where the samples show no detection, the usual order and the names decide."""
    widths = [each.shape[1] for each in _blocks(examples[0], ports)]
    starts = [0, *itertools.accumulate(widths)]
    tables = [_table(each, ports)[: int(each[count].item()) if count else None] for each in examples]
    table = np.vstack([each for each in tables if each.shape[1] == starts[-1]])
    table = table[np.isfinite(table).all(1) & table[:, : widths[0]].any(1)]
    own = table[:, : widths[0]]
    if len(table) and (np.diff(own, axis=1) <= 0).all():  # the values of a plain TopK
        return None

    def has_corners(start: int) -> bool:
        return bool(
            np.sum((own[:, start + 2 : start + 4] >= own[:, start : start + 2]).all(1)) >= _NEARLY_ALL * len(own)
        )

    def is_real(column: int) -> bool:
        return not _are_whole(table[:, column])

    firsts = range(min(widths[0], _LEADING) - _SIDES + 1)
    box = max(firsts, key=lambda at: (sum(map(is_real, range(at, at + _SIDES))), has_corners(at), -at))
    if not has_corners(box) and (widths[0] > _LEADING or (own[:, box + 2 : box + 4] < 0).any()):
        return None
    names = {at: name.lower() for name, at, width in zip(ports, starts, widths, strict=False) if width == 1}
    free = [*(at for at in range(min(widths[0], _LEADING)) if not box <= at < box + _SIDES), *names]

    def is_called(at: int, *words: str) -> bool:
        return any(word in names.get(at, "") for word in words)

    def as_score(at: int) -> tuple[bool, ...]:
        is_probability = bool(np.all((table[:, at] >= 0) & (table[:, at] <= 1)))
        return is_real(at), is_called(at, "score", "conf"), is_probability, not is_called(at, "class", "label")

    score = max(free, key=as_score, default=None)
    if score is not None and (is_real(score) or not len(table)):
        scores: tuple[int, ...] = (score,)
    else:  # a score for each class
        spans = (range(at, at + width) for at, width in zip(starts[1:], widths[1:], strict=False))
        scores = tuple(next((span for span in spans if len(span) > 1 and is_real(span[0])), ()))
    if not scores:
        return None
    whole = [at for at in free if at not in scores and not is_real(at)]
    label = max(whole, key=lambda at: (is_called(at, "class", "label"), table[:, at].any(), -at), default=None)
    seen = table[:, scores].max(1)
    has_logits = bool(len(seen) and not 0 <= seen.min() <= seen.max() <= 1)
    lowest = float(sigmoid(seen.min()) if has_logits else seen.min()) if len(seen) else None
    return Lists(ports, box, scores, label, count, has_corners(box), has_logits, is_y_first, lowest)
