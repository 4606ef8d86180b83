"""Cutting text into the windows that a decoder is run on, and holding some of them out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from quantizer.core.errors import DataError
from quantizer.core.runner import Call
from quantizer.data.samples import Sample, Samples, Workload
from quantizer.data.tokenizers import Tokenizer
from quantizer.numerics import Array
from quantizer.workloads.decoder.decoder import Decoder

#: Predictions in a measured window. Those of one window are alike, so many short windows say more than a few long ones.
STEPS = 32
#: Multiply-adds of the decoded tokens in one measurement: about a minute's, since each reads every weight.
_WORK, _FEWEST_WINDOWS, _MOST_WINDOWS = 7e10, 8, 32
#: A calibrating window decodes this many tokens, so that it reaches the layers that prefill does not.
CALIBRATING_STEPS = 4
_SHORTEST = 4
#: So many tokens in a row, about a dozen words, are the same passage and not just a common phrase.
_PASSAGE = 16


@dataclass(frozen=True, slots=True)
class Windows:
    """Makes samples for a decoder. Each begins with what the tokenizer puts before a text."""

    decoder: Decoder
    workload: Workload
    tokenizer: Tokenizer | None

    @property
    def start(self) -> Array:
        return np.array(self.tokenizer.before if self.tokenizer else (), np.int64)

    def length(self, steps: int = STEPS) -> int:
        """A prompt, the tokens that are decoded, and the one that follows them."""
        return min(self.decoder.prompt + steps, self.decoder.context) + 1

    def tiled(self, text: Array, source: str) -> Samples:
        """Windows to measure on, one after another. The last may be short."""
        if len(text) < _SHORTEST:
            raise DataError(f"{source} has only {len(text)} token(s); give a few pages of text")
        size = self.length() - len(self.start)
        return self._cut(text, range(0, len(text) - _SHORTEST + 1, size), size, source)

    def overlapping(self, text: Array, start: int, stop: int, source: str) -> Samples:
        """Return windows to measure on that predict every token of a passage after its first prompt."""
        size = self.length() - len(self.start)
        return self._cut(text, range(start, max(stop - size, start) + 1, STEPS), size, source)

    def covering(self, text: Array, source: str) -> Samples:
        """Windows to calibrate on, whose prompts are the whole text. They wrap around, so that none is short."""
        has_prefill = self.decoder.prompt > len(self.start) + 1
        size = self.length(CALIBRATING_STEPS if has_prefill else STEPS) - len(self.start)
        stride = self.decoder.prompt - len(self.start) if has_prefill else size
        return self._cut(np.resize(text, len(text) + size), range(0, len(text), stride), size, source)

    def _cut(self, text: Array, starts: range, size: int, source: str) -> Samples:
        return self.samples([text[at : at + size] for at in starts], [f"token {at:,}" for at in starts], source)

    def samples(self, texts: Sequence[Array], names: Sequence[str], source: str) -> Samples:
        decoder = self.decoder

        def read(indices: Sequence[int]) -> Iterator[Sample]:
            for index in indices:
                tokens = np.concatenate([self.start, texts[index]])
                prompt = decoder.prompt_of(len(tokens))
                first = Call(decoder.prefill.signature, decoder.feeds(None, decoder.prefill, tokens[:prompt]))
                then = Call(decoder.decode.signature, decoder.feeds(None, decoder.decode, tokens[prompt : prompt + 1]))
                yield Sample((first, then), None, names[index], tokens=tokens)

        signature = decoder.decode.signature
        return Samples(
            source, range(len(texts)), read, self.workload, signature_of=lambda _: signature, tokenizer=self.tokenizer
        )

    def text_of(self, samples: Samples) -> Array:
        """The tokens of tiled windows, joined again."""
        return np.concatenate([sample.tokens[len(self.start) :] for sample in samples if sample.tokens is not None])


def measured_count(decoder: Decoder) -> int:
    """The most windows that one measurement takes."""
    return int(np.clip(_WORK / (STEPS * max(decoder.weights, 1)), _FEWEST_WINDOWS, _MOST_WINDOWS))


def longest(samples: Samples) -> Samples:
    """Without the short windows at the ends of texts, whose predictions have less context."""
    lengths = [len(sample.tokens) for sample in samples if sample.tokens is not None]
    return samples.select(np.flatnonzero(np.equal(lengths, max(lengths))).tolist())


def split_text(windows: Windows, data: Samples | None, eval_data: Samples | None) -> tuple[Samples | None, Samples]:
    """Return windows to calibrate on and windows to measure on. No passage of the second is anywhere in the first."""

    def to_measure(samples: Samples, most: int = _MOST_WINDOWS) -> Samples:
        return longest(samples).spread(min(measured_count(windows.decoder), most))

    given = eval_data or data
    assert given
    if not all(each.workload.logits for each in (data, eval_data) if each):
        raise DataError("--data and --eval-data must both be text, or both be arrays for the model's inputs")
    if not data:
        return None, to_measure(given)
    text, choices = windows.text_of(data), [to_measure(eval_data)] if eval_data else []
    own = to_measure(data, max(len(data) // 4, 1))
    if 1 < len(own) < _FEWEST_WINDOWS:  # one passage then gives several times the predictions of as many apart
        passage = windows.overlapping(text, 3 * len(text) // 8, 5 * len(text) // 8, data.source)
        own = replace(to_measure(passage), warnings=data.warnings, notes=data.notes)
    for held in (*choices, own):
        rest = text[~_repeats(text, [windows.text_of(held.select([at])) for at in range(len(held))])]
        is_own = held in choices
        if len(rest) >= max(windows.decoder.prompt, len(text) // 2 * is_own) or (is_own and len(rest) == len(text)):
            break
    else:
        raise DataError(
            f"{data.source} is too short, or repeats itself: of its {len(text):,} tokens, {len(rest):,} are left to "
            "calibrate on once some are held out. Give a few pages of varied text"
        )
    calibration = replace(windows.covering(rest, data.source), warnings=data.warnings, notes=data.notes)
    if eval_data and not is_own:
        return calibration.with_warnings("--eval-data repeats --data, so text was held out of --data instead"), held
    return calibration, held


def _repeats(text: Array, passages: Sequence[Array]) -> Array:
    """Whether each token of the text is in a run that one of the passages has too."""
    size = min(_PASSAGE, len(text), max(map(len, passages)))
    factors = np.random.default_rng(0).integers(1 << 62, size=size)

    def hashes(tokens: Array) -> Array:
        return np.asarray(sliding_window_view(tokens.astype(np.int64), size) @ factors)

    known = np.concatenate([hashes(passage) for passage in passages if len(passage) >= size])
    return np.convolve(np.isin(hashes(text), known), np.ones(size, bool))
