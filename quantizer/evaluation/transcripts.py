"""The texts that two encoder-decoders write for the same samples, and their word error rates."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from quantizer.data.samples import Sample, Samples
from quantizer.numerics import Array

#: Chinese and Japanese have no spaces, so each of their characters counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


class Transcript(NamedTuple):
    """The words of one sample's texts."""

    name: str
    before: list[str]  # the float model's
    after: list[str]
    reference: list[str] | None


class Errors(NamedTuple):
    """For each sample, its number of words and the errors in them."""

    words: Array
    before: Array  # the float model's
    after: Array
    groups: Array


@dataclass(frozen=True, eq=False)
class Transcripts:
    samples: Samples
    texts: list[Transcript] = field(default_factory=list)

    def add(self, sample: Sample, written: Array, predictions: int) -> None:
        """`written` has the quantized model's tokens. The last `predictions` of the sample's follow its prompt."""
        assert sample.tokens is not None
        prompt, is_readable = len(sample.tokens) - predictions, self.samples.tokenizer is not None
        before, after = (words_in(self.samples.spelled(each[prompt:])) for each in (sample.tokens, written))
        reference = words_in(sample.reference) if sample.reference is not None and is_readable else None
        self.texts.append(Transcript(sample.name, before, after, reference))

    @cached_property
    def to_float(self) -> Errors:
        """The errors against the float model's text."""
        rows = [(len(each.before), 0, _errors(each.before, each.after)) for each in self.texts]
        return Errors(*np.column_stack([rows, self.samples.groups()]).T)

    @cached_property
    def to_references(self) -> Errors | None:
        """The errors on the samples that have a reference, or None if none has."""
        known = {at: (x, x.reference) for at, x in enumerate(self.texts) if x.reference is not None}
        rows = [(len(truth), _errors(truth, x.before), _errors(truth, x.after)) for x, truth in known.values()]
        return Errors(*np.column_stack([rows, self.samples.groups()[list(known)]]).T) if rows else None

    @property
    def rates(self) -> dict[str, float]:
        """The word error rates that apply, by their names in a result."""
        found, referred = {"wer_to_float": _rate(self.to_float.after, self.to_float.words)}, self.to_references
        if referred:
            found |= {"wer": _rate(referred.after, referred.words), "float_wer": _rate(referred.before, referred.words)}
        return found

    @property
    def drop(self) -> tuple[float, float]:
        """The word error rate that was added, over the float model's or else against its text, and its standard error.

        A sample's errors go together, and duplicates count once.
        """
        errors = self.to_references or self.to_float
        _, places, counts = np.unique(errors.groups, return_inverse=True, return_counts=True)
        added, words = (np.bincount(places, each) / counts for each in (errors.after - errors.before, errors.words))
        total = max(float(words.sum()), 1)
        return float(added.sum()) / total, math.sqrt(np.square(added).sum()) / total


def words_in(text: str) -> list[str]:
    """Return a text's words in lower case and without punctuation, which references seldom agree on."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return _WORD.findall("".join(" " if x != "'" and unicodedata.category(x)[0] in "PSC" else x for x in text))


def aligned(before: Sequence[str], after: Sequence[str]) -> Iterator[tuple[Sequence[str], Sequence[str]]]:
    """Yield both texts in runs of words, each either the same in both or changed, with the fewest changes."""
    import jiwer

    for run in jiwer.process_words(" ".join(before), " ".join(after)).alignments[0]:
        yield before[run.ref_start_idx : run.ref_end_idx], after[run.hyp_start_idx : run.hyp_end_idx]


def _errors(truth: Sequence[str], text: Sequence[str]) -> int:
    return 0 if truth == text else sum(max(len(a), len(b)) for a, b in aligned(truth, text) if a != b)


def _rate(errors: Array, words: Array) -> float:
    """Inserted words could take it past 1."""
    return min(float(errors.sum() / max(words.sum(), 1)), 1.0)
