"""What a run has shown of a model, over all its signatures and all the models of a bundle."""

from dataclasses import dataclass
from typing import Literal

#: From the strongest: the user's samples, generated ones that stand for real ones, or neither.
Evidence = Literal["measured", "estimated", "none"]
Quality = Literal["good", "poor", "unknown"]
UNCHECKED = "it was not checked"


@dataclass(frozen=True, slots=True)
class Verdict:
    """The worst part decides each field."""

    evidence: Evidence
    quality: Quality
    #: What fresh samples should reach nine times in ten, in the parts that have evidence.
    snr_db_lower_bound: float | None = None
    unjudged: tuple[str, ...] = ()  # the signatures and models with no evidence
    causes: tuple[str, ...] = ()  # why, for each of those


@dataclass(frozen=True, slots=True)
class Check:
    """A measurement on generated samples. Unless they are noise, real ones should read at most 3 dB below it."""

    snr_db: float  # of the worst output
    samples: int
    repaired: bool
    inputs: str = ""  # what was generated and assumed, such as "generated pictures from 0 to 1 (as given)"
    snr_db_before: float | None = None  # on the same samples, if it was repaired
    kl: float | None = None  # of a decoder, in nats a token. It is then what the check goes by
    kl_before: float | None = None
