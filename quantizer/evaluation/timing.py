"""Timing two models against each other on a real runtime."""

import statistics
from collections.abc import Mapping
from typing import Protocol, runtime_checkable

from quantizer.core.runner import Runner
from quantizer.numerics import Array

#: Turns are short, so that a busy spell of the machine slows both models alike, and many, so that the median outvotes
#: a spell that does not.
_TURN_SECONDS = 0.02
#: It stops at any of these counts of turns once that many seconds have gone. A run of seconds outlasts most spells.
_ENOUGH = (3, 12.0), (9, 3.0), (31, 0.0)


@runtime_checkable
class Timed(Protocol):
    """A runner on the real runtime, whose speed therefore means something. Each method runs for about `duration`
    seconds, at least once, and gives the median seconds of a run."""

    def latency(self, feeds: Mapping[str, Array], duration: float) -> float: ...

    def piece_latency(self, label: str, given: Mapping[str, Array], duration: float) -> float | None:
        """Of what `Runner.compute` would run; None if that cannot run alone."""


def time_in_turns(
    first: Runner, feeds: Mapping[str, Array], second: Runner, second_feeds: Mapping[str, Array]
) -> tuple[float, float] | None:
    """Seconds for a run of each, in the median ratio of the turns. None unless both are on a real runtime."""
    if not (isinstance(first, Timed) and isinstance(second, Timed)):
        return None
    turns: list[tuple[float, float]] = []
    while not any(len(turns) >= count and 2 * sum(map(sum, turns)) >= seconds for count, seconds in _ENOUGH):
        turns.append((first.latency(feeds, _TURN_SECONDS), second.latency(second_feeds, _TURN_SECONDS)))
    seconds = statistics.median(before for before, _ in turns)
    return seconds, seconds * statistics.median(after / before for before, after in turns)
