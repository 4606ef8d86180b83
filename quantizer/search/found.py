"""What a run came to. Kept apart from the search, which a run without samples does not import."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from quantizer.pipeline.rewriting import Built

if TYPE_CHECKING:
    from quantizer.evaluation.measure import Measurement
    from quantizer.search.curve import Curve


@dataclass(frozen=True)
class Found:
    built: Built
    measurement: "Measurement | None" = None
    curve: "Curve | None" = None
    warnings: tuple[str, ...] = ()
    miss: str = ""  # how the budget is missed, if it is
