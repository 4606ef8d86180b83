"""A decoder as a workload. Each sample is a window of text: a prompt for prefill, and then tokens to decode."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from quantizer.core.blocks import Blocks
from quantizer.core.model import EntryPoint, Model, Port
from quantizer.core.progress import Progress
from quantizer.core.runner import Call, Executor, Outputs, Runner, Tap
from quantizer.core.timing import Phase
from quantizer.data.options import SampleOptions
from quantizer.data.samples import Sample, Samples
from quantizer.data.tokenizers import Tokenizer, optional_tokenizer
from quantizer.formats.opening import member_for
from quantizer.numerics import Array
from quantizer.runtimes.dry_run import dry_run, refuse_too_large
from quantizer.runtimes.engines import effort_of
from quantizer.workloads.calls import Calls
from quantizer.workloads.decoder.blocks import decoder_blocks
from quantizer.workloads.decoder.decoder import Decoder
from quantizer.workloads.decoder.driving import Session, verify
from quantizer.workloads.decoder.windows import STEPS, Windows, split_text
from quantizer.workloads.decoder.writing import MEASURED_TOKENS, Writer

#: A decoder is calibrated on as many tokens as these multiply-adds allow: about a minute's for each pass.
_WORK, _FEWEST_TOKENS, _MOST_TOKENS = 2.2e12, 1 << 12, 1 << 14
#: Two short windows rank the layers well enough: one that is misjudged by a third still gets about the right bits.
_BRIEF_TOKENS, BRIEF_PREDICTIONS = 256, 32


@dataclass(frozen=True)
class Decoding:
    """Implements `Workload`. A window's only output is its logits, with a row for each token that was decoded."""

    decoder: Decoder
    is_serial: ClassVar[bool] = False
    writes_text: ClassVar[bool] = False
    state: ClassVar[Mapping[str, str]] = {}

    @property
    def logits(self) -> Port:
        """A file may leave the size of the vocabulary open, but this port states it."""
        return replace(self.decoder.logits, shape=(*self.decoder.logits.shape[:-1], self.vocabulary))

    @property
    def signatures(self) -> list[str | None]:
        return [entry.signature for entry in (*self.decoder.entries, *self.decoder.repeats)]

    @property
    def vocabulary(self) -> int:
        return self.decoder.vocabulary

    def takes_as_inputs(self, arrays: int) -> bool:
        return not self.decoder.cache and arrays == len(self.decoder.decode.inputs)

    def windows(self, ids: Array, tokenizer: Tokenizer | None, source: str) -> Samples:
        return Windows(self.decoder, self, tokenizer).tiled(ids, source)

    def run(
        self, executor: Executor, samples: Iterable[Sample], taps: Collection[str], on_tap: Tap | None
    ) -> Iterator[tuple[Sample, Outputs]]:
        for sample in samples:
            yield self._run_window(executor, sample, taps, on_tap)

    def verify(self, executor: Executor, name: str) -> None:
        verify(self.decoder, executor, name)

    def single_calls(self, executor: Executor, samples: Samples, count: int) -> Samples:
        """Each is the step that follows a window's prompt, with the cache that the prompt left."""
        alone, kept = replace(samples, workload=Calls()).spread(count), {}
        for index, window in zip(alone.indices, alone, strict=True):
            # A tapped session holds the cache itself.
            kept[index] = replace(self._run_window(executor, window, (), lambda *_: None, steps=1)[0], tokens=None)
        return replace(alone, read=lambda indices: (kept[index] for index in indices))

    def as_one_call(self, executor: Executor, entry: EntryPoint) -> tuple[EntryPoint, Runner]:
        return entry, executor[entry.signature]

    def split(
        self, data: Samples | None, eval_data: Samples | None, for_budget: bool
    ) -> tuple[Samples | None, Samples | None]:
        tokenizer = next(each.tokenizer for each in (eval_data, data) if each)
        return split_text(Windows(self.decoder, self, tokenizer), data, eval_data)

    def blocks(self, model: Model, executor: Executor, samples: Samples, is_brief: bool = False) -> Blocks | None:
        tokens = int(np.clip(_WORK / self.decoder.weights, _FEWEST_TOKENS, _MOST_TOKENS))
        counts = (_BRIEF_TOKENS, BRIEF_PREDICTIONS) if is_brief else (tokens, _FEWEST_TOKENS)
        return decoder_blocks(self.decoder, model, executor, samples, *counts)

    def phases(self, sample: Sample | None = None) -> list[Phase]:
        """They are those of a whole prompt and the tokens after it, whatever the sample."""
        decoder, phases = self.decoder, []
        steps = [("prefill", decoder.prefill, decoder.prompt, 1), ("decode", decoder.decode, 1, STEPS)]
        for name, entry, tokens, repeats in steps if decoder.cache else [("", decoder.decode, decoder.prompt, 1)]:
            feeds = decoder.feeds(None, entry, np.zeros(tokens, int))
            phases.append(Phase(entry.signature, {key: x.shape for key, x in feeds.items()}, name, repeats))
        return phases

    def generate(
        self, model: Model, entry: EntryPoint, options: SampleOptions, executor: Executor, progress: Progress
    ) -> Writer:
        """A tokenizer only supplies the start token, so its package may be absent."""
        decoder, member, step = self.decoder, member_for(model, entry), self.phases()[-1]
        refuse_too_large(member, [step._replace(shapes={})])
        dry_run(member, executor, Call(step.signature, decoder.feeds(None, decoder.decode, np.zeros(1, int))))
        tokenizer = optional_tokenizer(options, model)
        if tokenizer and tokenizer.note and max(tokenizer.before, default=0) >= decoder.vocabulary:
            tokenizer = None  # it lies beside the model, but is another's
        effort = effort_of(model, [step._replace(repeats=MEASURED_TOKENS)])
        return Writer(Windows(decoder, self, tokenizer), executor, effort, progress)

    def _run_window(
        self, executor: Executor, window: Sample, taps: Collection[str], on_tap: Tap | None, steps: int | None = None
    ) -> tuple[Sample, Outputs]:
        """Only the last call is kept, since each holds a whole cache."""
        assert window.tokens is not None
        executor.reset()
        session, prompt = Session(self.decoder, executor, taps, on_tap), self.decoder.prompt_of(len(window.tokens))
        session.prefill(window.tokens[:prompt])
        logits = session.decode(window.tokens[prompt:-1][:steps])
        return replace(window, calls=(session.call,)), {self.decoder.logits.name: logits}
