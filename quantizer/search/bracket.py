"""Homing in on the lowest predicted SNR at which the real model passes."""

import math

from quantizer.search.judge import Reading

#: A model that passes by less than this is not worth another try: it is about a 24th of a bit for each weight.
CLOSE_DB = 0.25
_FIRST_STRIDE_DB = 6.0  # one bit
_LONGEST_MOVE_DB = 30.0  # a broken model measures -200 dB, which says nothing of how far to go


class Bracket:
    """Keeps the highest prediction that has failed and the lowest that has passed, and aims between them."""

    def __init__(self, aim: float) -> None:
        self.aim, self.is_settled = aim, False
        self._failing, self._passing = -math.inf, math.inf
        self._stride, self._failures = _FIRST_STRIDE_DB, 0

    def record(self, predicted: float, reading: Reading) -> None:
        """Take in the model that the aim gave. Every aim up to its `predicted` SNR gives that same one."""
        if reading.shortfall:
            self._failing, self._failures = max(self.aim, predicted), self._failures + 1
            self._passing = self._passing if self._passing > self._failing else math.inf
        else:
            self._passing = min(self.aim, predicted)
        is_close = not reading.shortfall and reading.spare_db is not None and reading.spare_db < CLOSE_DB
        self.is_settled = is_close or self._passing - self._failing < CLOSE_DB
        self.aim = self._passing if self.is_settled else self._within(self._guess(predicted, reading), reading)

    def _within(self, aim: float, reading: Reading) -> float:
        if self._failing + CLOSE_DB / 2 < aim < self._passing - CLOSE_DB / 2:
            return aim
        if math.isfinite(self._failing + self._passing):
            return (self._failing + self._passing) / 2
        return self._failing + 1 if reading.shortfall else self._passing - 1

    def _guess(self, predicted: float, reading: Reading) -> float:
        if reading.spare_db is not None and (reading.spare_db < 0) == bool(reading.shortfall):
            # Move by as much as the prediction was off, and a little more, which doubles until something passes.
            push = CLOSE_DB / 2 * (2**self._failures if self._passing == math.inf else 1)
            return predicted - max(reading.spare_db, -_LONGEST_MOVE_DB) + push
        # The reading gives no distance, so take ever longer strides.
        stride, self._stride = self._stride, self._stride * 1.5
        return self._failing + stride if reading.shortfall else self._passing - stride
