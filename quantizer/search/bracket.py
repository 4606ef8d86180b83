"""Homing in on the lowest predicted SNR at which the real model passes."""

import math

from quantizer.search.judge import Verdict

#: A model that passes by less than this is not worth another try: it is about a 24th of a bit for each weight.
CLOSE_DB = 0.25
_FIRST_STRIDE_DB = 6.0  # one bit
_LONGEST_MOVE_DB = 30.0  # a broken model measures -200 dB, which says nothing of how far to go


class Bracket:
    """The highest predicted SNR that has failed, and the lowest that has passed."""

    def __init__(self) -> None:
        self.failing, self.passing = -math.inf, math.inf
        self._stride, self._failures = _FIRST_STRIDE_DB, 0

    def record(self, aim: float, predicted: float, verdict: Verdict) -> None:
        """Every aim between `aim` and the model's `predicted` SNR gives that same model."""
        if verdict.shortfall:
            self.failing, self._failures = max(aim, predicted), self._failures + 1
        else:
            self.passing = min(aim, predicted)

    def is_settled(self, verdict: Verdict) -> bool:
        is_close = not verdict.shortfall and verdict.spare_db is not None and verdict.spare_db < CLOSE_DB
        return is_close or self.passing - self.failing < CLOSE_DB

    def next_aim(self, predicted: float, verdict: Verdict) -> float:
        aim = self._guess(predicted, verdict)
        if self.failing + CLOSE_DB / 2 < aim < self.passing - CLOSE_DB / 2:
            return aim
        if math.isfinite(self.failing + self.passing):
            return (self.failing + self.passing) / 2
        return self.failing + 1 if verdict.shortfall else self.passing - 1

    def _guess(self, predicted: float, verdict: Verdict) -> float:
        if verdict.spare_db is not None and (verdict.spare_db < 0) == bool(verdict.shortfall):
            # Move by as much as the prediction was off, and a little more, which doubles until something passes.
            push = CLOSE_DB / 2 * (2**self._failures if self.passing == math.inf else 1)
            return predicted - max(verdict.spare_db, -_LONGEST_MOVE_DB) + push
        # The verdict gives no distance, so take ever longer strides.
        stride, self._stride = self._stride, self._stride * 1.5
        return self.failing + stride if verdict.shortfall else self.passing - stride
