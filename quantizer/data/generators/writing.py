"""Text that a decoder writes itself, which is the nearest thing to real text that can be had without any."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from quantizer.core.errors import OptionError
from quantizer.core.model import EntryPoint, Model
from quantizer.core.progress import Progress
from quantizer.data.decoders.driving import Session, open_decoder
from quantizer.data.generators.tokens import token_ids
from quantizer.data.options import SampleOptions
from quantizer.data.samples import Samples
from quantizer.data.tokenizers import open_tokenizer
from quantizer.data.windows import CALIBRATING_STEPS, Windows, measured_count
from quantizer.numerics import Array
from quantizer.numerics.divergence import log_softmax
from quantizer.runtimes.engines import Executor

DESCRIPTION = "texts that the float model wrote"
#: Multiply-adds for the text that calibrates: a few minutes', since it is written a token at a time.
_WORK, _FEWEST, _MOST = 4e11, 8, 32
#: A prompt takes as long to write as what is measured, so the windows that measure have short ones.
_MEASURED_TOKENS = 48
_CALIBRATION_SEED = 1000  # after the seeds that measure


@dataclass(frozen=True, slots=True)
class Writer:
    windows: Windows
    progress: Progress

    @property
    def calibrating_count(self) -> int:
        work = self.windows.length(CALIBRATING_STEPS) * max(self.windows.decoder.weights, 1)
        return int(np.clip(_WORK / work, _FEWEST, _MOST))

    def calibration(self, executor: Executor, count: int) -> Samples:
        seeds = range(_CALIBRATION_SEED, _CALIBRATION_SEED + count)
        return self.samples([text for text, _ in self.written(executor, seeds, self.windows.length(CALIBRATING_STEPS))])

    def held_out(self, executor: Executor) -> Samples:
        seeds = range(measured_count(self.windows.decoder))
        return self.samples([text for text, _ in self.written(executor, seeds, _MEASURED_TOKENS)])

    def samples(self, texts: list[Array]) -> Samples:
        names = [f"text {number}" for number in range(len(texts))]
        start = len(self.windows.start)
        return replace(self.windows.samples([text[start:] for text in texts], names, DESCRIPTION), is_random=True)

    def written(self, executor: Executor, seeds: range, length: int) -> Iterator[tuple[Array, Array]]:
        """For each seed, the tokens and the logits that followed all but the last. Each is drawn by its probability."""
        decoder = self.windows.decoder
        for done, seed in enumerate(seeds):
            self.progress("Writing text", done, len(seeds))
            executor.reset()
            rng, session = np.random.default_rng(seed), Session(decoder, executor)
            tokens = [*self.windows.start, *token_ids(rng, (1,), decoder.vocabulary)]
            rows = list(session.decode(np.array(tokens)))
            while True:
                tokens.append(np.argmax(log_softmax(rows[-1]) + rng.gumbel(size=len(rows[-1]))))
                if len(tokens) >= min(length, decoder.context + 1):
                    break
                rows += list(session.decode(np.array(tokens[-1:])))
            yield np.array(tokens), np.array(rows)
        self.progress("Writing text", len(seeds), len(seeds))


def open_writer(model: Model, entry: EntryPoint, options: SampleOptions, progress: Progress) -> Writer | None:
    """None unless the model is a decoder. A tokenizer only supplies the start token, so its package may be absent."""
    decoder = None if options.stateful else open_decoder(model, entry if options.signature else None)
    if decoder is None:
        return None
    tokenizer = None
    with suppress(*[OptionError] * (options.tokenizer is None)):
        tokenizer = open_tokenizer(options.tokenizer, model)
    return Writer(Windows(decoder, tokenizer), progress)
