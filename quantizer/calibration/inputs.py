"""Gathering the Hessian of one input, in the quickest way that its layer allows."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from quantizer.core.statistics import Need
from quantizer.numerics import Array
from quantizer.numerics.hessian import Hessian, HessianAccumulator
from quantizer.numerics.lags import LagAccumulator, has_lags
from quantizer.numerics.patches import Window

#: A convolution has many positions in each sample, and more than this many in all add little but time.
_ROWS_PER_COLUMN = 16
_FEWEST_ROWS = 1 << 14
#: Rows of padding for each row before it. The other positions still attend to it, so it is not left out.
_PADDING_SHARE = 0.25

Unfold = Callable[[Array], Array]


class Positions:
    """Which rows of each sample's unfolded input are taken. Two of these that meet the same shapes take the same."""

    def __init__(self, unfold: Unfold, samples: int) -> None:
        self._unfold, self._samples, self._generator = unfold, samples, np.random.default_rng(0)

    def take(self, values: Sequence[Array], filled: float = 1.0) -> tuple[list[Array], int, Array | slice]:
        """The same rows of each of these inputs, how many rows there were, and which those are.

        `filled` is the share of a dense layer's rows that come before a sequence's padding.
        """
        if not isinstance(window := self._unfold, Window):
            whole = [self._unfold(value) for value in values]
            _, count, columns = whole[0].shape
            kept = self._chosen(count, columns) if filled == 1 else self._before_padding(count, columns, filled)
            return [rows[:, kept] for rows in whole], count, kept
        count, columns = window.rows_and_columns(values[0].shape)
        kept = self._chosen(count, columns)
        return [window(value, kept) for value in values], count, kept

    def by_lags(self, value: Array) -> LagAccumulator | None:
        """If lags suit such inputs. They take in every position, so are no quicker where most would be left out."""
        window = self._unfold
        if not isinstance(window, Window) or not has_lags(window, window.channels_last(value).shape[-1]):
            return None
        count, columns = window.rows_and_columns(value.shape)
        return LagAccumulator(window) if count <= self._wanted(columns) else None

    def _before_padding(self, count: int, columns: int, filled: float) -> Array:
        """Most of a padded clip is silence, which would otherwise decide how the weights are rounded."""
        end = math.ceil(filled * count)
        own = np.arange(end)[self._chosen(end, columns)]
        padding = self._generator.choice(count - end, min(math.ceil(_PADDING_SHARE * len(own)), count - end), False)
        return np.concatenate([own, end + np.sort(padding)])

    def _wanted(self, columns: int) -> int:
        return math.ceil(max(_ROWS_PER_COLUMN * columns, _FEWEST_ROWS) / self._samples)

    def _chosen(self, count: int, columns: int) -> Array | slice:
        wanted = self._wanted(columns)
        return np.sort(self._generator.choice(count, wanted, replace=False)) if count > wanted else slice(None)


class InputAccumulator:
    """For all that one weight is multiplied by: a tensor for each way of unfolding."""

    def __init__(self, unfolds: Sequence[Unfold], samples: int, need: Need = "covariance") -> None:
        self._positions = [Positions(unfold, samples) for unfold in unfolds]
        self._sums: HessianAccumulator | LagAccumulator | None = None
        if need == "variance":
            self._sums = HessianAccumulator(is_diagonal=True)

    def add(self, which: int, value: Array, filled: float = 1.0) -> None:
        positions = self._positions[which]
        if self._sums is None:
            self._sums = (len(self._positions) == 1 and positions.by_lags(value)) or HessianAccumulator()
        if isinstance(self._sums, LagAccumulator):
            self._sums.add(value)
        else:
            self._sums.add(positions.take([value], filled)[0][0])

    def finish(self) -> Hessian | None:
        return self._sums.finish() if self._sums else None
