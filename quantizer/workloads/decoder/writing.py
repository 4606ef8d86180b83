"""Text that a decoder writes itself, which is the nearest thing to real text that can be had without any."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import numpy as np

from quantizer.core.progress import Progress
from quantizer.core.runner import Executor, Outputs
from quantizer.data.generators.tokens import token_ids
from quantizer.data.samples import Sample, Samples
from quantizer.data.spool import Spool
from quantizer.numerics import Array
from quantizer.numerics.divergence import log_softmax
from quantizer.recipe.rules import Generated
from quantizer.workloads.decoder.driving import Session
from quantizer.workloads.decoder.windows import CALIBRATING_STEPS, Windows

#: Multiply-adds for the text that calibrates: a few minutes', since it is written a token at a time.
_WORK, _FEWEST, _MOST = 4e11, 8, 32
#: A calibration that nobody asked for writes this many times less.
_UNASKED_SHARE, _FEWEST_UNASKED = 3, 4
#: A prompt takes as long to write as what is measured, so the texts that measure are short.
MEASURED_TOKENS = 32
_CALIBRATION_SEED = 1000  # after the seeds that measure


@dataclass(frozen=True, eq=False)
class Writer:
    """Implements `Source`."""

    windows: Windows
    executor: Executor  # runs the float model
    effort: float
    progress: Progress
    description: ClassVar[str] = "texts that the float model wrote"
    is_realistic: ClassVar[bool] = True
    is_sure: ClassVar[bool] = True
    is_text: ClassVar[bool] = True
    kinds: ClassVar[frozenset[str]] = frozenset({"tokens"})
    doubts: ClassVar[Sequence[str]] = ()
    _texts: dict[int, Array] = field(default_factory=dict)  # by seed
    _logits: dict[int, Callable[[], Outputs]] = field(default_factory=dict)

    def to_measure(self, count: int) -> Samples:
        """The float model need not run them again, since its logits are those that it wrote them by."""
        samples = self._samples(range(count), MEASURED_TOKENS)

        def read(indices: Sequence[int]) -> Iterator[Sample]:
            for seed, sample in zip(indices, samples.read(indices), strict=True):
                yield replace(sample, expected=self._logits[seed])

        return replace(samples, read=read)

    def calibration(self, is_asked: bool) -> Generated:
        work = self.windows.length(CALIBRATING_STEPS) * max(self.windows.decoder.weights, 1)
        count = int(np.clip(_WORK / work, _FEWEST, _MOST))
        return Generated(count if is_asked else max(count // _UNASKED_SHARE, _FEWEST_UNASKED))

    def to_calibrate(self, recorded: Generated) -> Samples:
        seeds = range(_CALIBRATION_SEED, _CALIBRATION_SEED + recorded.samples)
        return self._samples(seeds, self.windows.length(CALIBRATING_STEPS))

    def _samples(self, seeds: range, length: int) -> Samples:
        decoder, spool = self.windows.decoder, Spool()
        fresh = [seed for seed in seeds if seed not in self._texts]
        for done, seed in enumerate(fresh):
            self.progress("Writing text", done, len(fresh))
            tokens, logits = self._written(seed, length)
            self._texts[seed] = tokens[len(self.windows.start) :]
            if seed < _CALIBRATION_SEED:
                spool.append({decoder.logits.name: logits[decoder.prompt_of(len(tokens)) :]})
                self._logits[seed] = partial(spool.__getitem__, len(spool) - 1)
        self.executor.release()
        names = [f"text {number}" for number in range(len(seeds))]
        samples = self.windows.samples([self._texts[seed] for seed in seeds], names, self.description)
        return replace(samples, is_generated=True)

    def _written(self, seed: int, length: int) -> tuple[Array, Array]:
        """Return the tokens, each drawn by its probability, and the logits that followed all but the last."""
        self.executor.reset()
        decoder, rng = self.windows.decoder, np.random.default_rng(seed)
        session, tokens = (
            Session(decoder, self.executor),
            [*self.windows.start, *token_ids(rng, (1,), decoder.vocabulary)],
        )
        rows = list(session.decode(np.array(tokens)))
        while True:
            tokens.append(np.argmax(log_softmax(rows[-1]) + rng.gumbel(size=len(rows[-1]))))
            if len(tokens) >= min(length, decoder.context + 1):
                return np.array(tokens), np.array(rows)
            rows += list(session.decode(np.array(tokens[-1:])))
