"""What generated samples showed of a result."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Check:
    """A measurement on generated samples, which can be several decibels from one on real samples."""

    snr_db: float  # of the worst output
    samples: int
    repaired: bool
    inputs: str = ""  # what was generated and assumed, such as "generated pictures from 0 to 1 (as given)"
    snr_db_before: float | None = None  # on the same samples, if it was repaired
    kl: float | None = None  # of a decoder, in nats a token. It is then what the check goes by
    kl_before: float | None = None
