"""An encoder-decoder as a workload. A sample is the encoder's inputs, with the text that the float model writes."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from quantizer.core.blocks import Blocks
from quantizer.core.model import EntryPoint, Model, Port
from quantizer.core.progress import Progress
from quantizer.core.runner import Call, Executor, Outputs, Runner, Tap
from quantizer.core.timing import Phase
from quantizer.data.generators.source import Drawn, drawn_source
from quantizer.data.options import SampleOptions
from quantizer.data.samples import WRITTEN, Sample, Samples
from quantizer.data.splitting import calibration_and_evaluation
from quantizer.data.spool import Spool
from quantizer.data.tokenizers import Tokenizer, optional_tokenizer
from quantizer.formats.opening import member_for
from quantizer.numerics import Array
from quantizer.recipe.rules import Generated
from quantizer.runtimes.dry_run import dry_run
from quantizer.runtimes.engines import effort_of
from quantizer.workloads.calls import Calls
from quantizer.workloads.decoder.driving import verify
from quantizer.workloads.encoder_decoder.blocks import linked_blocks
from quantizer.workloads.encoder_decoder.driving import Decoded, JointRunner, joint_entry
from quantizer.workloads.encoder_decoder.generation import Generation, find_generation
from quantizer.workloads.encoder_decoder.linking import Linked

#: The tokens of a generated sample, which is about a sentence.
USUAL_TOKENS = 24
#: Multiply-adds of the samples that calibrate, and of those that measure: about a minute's for each pass.
_WORK, _FEWEST, _MOST = 3e12, 32, 256
#: The layers are ranked on samples with about this many tokens in all, as far as that many multiply-adds allow.
_BRIEF_TOKENS, _BRIEF_WORK, _FEWEST_BRIEF = 256, 2e11, 2
_GUESSED = (
    "nothing says which token starts the decoder's text, so token {} did; put the model's generation_config.json "
    "beside it"
)


@dataclass(frozen=True, eq=False)
class EncoderDecoder:
    """Implements `Workload`. Its outputs are the logits along the float model's text, and the model's own text."""

    linked: Linked
    model: Model
    options: SampleOptions
    writes_text: bool = True

    is_serial: ClassVar[bool] = False
    state: ClassVar[Mapping[str, str]] = {}

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return optional_tokenizer(self.options, self.model)

    @cached_property
    def generation(self) -> Generation:
        return find_generation(self.options.export, self.tokenizer, self.linked.decoder.vocabulary)

    @property
    def logits(self) -> Port:
        decoder = self.linked.decoder
        return replace(decoder.logits, shape=(*decoder.logits.shape[:-1], decoder.vocabulary))

    @property
    def signatures(self) -> list[str | None]:
        return [self.linked.decoder.decode.signature, self.linked.encoder.signature]

    def run(
        self, executor: Executor, samples: Iterable[Sample], taps: Collection[str], on_tap: Tap | None
    ) -> Iterator[tuple[Sample, Outputs]]:
        for sample in samples:
            assert sample.tokens is not None
            decoded = Decoded(self.linked, self.generation, executor, sample.calls[0].feeds, taps, on_tap)
            outputs = {self.logits.name: decoded.along(sample.tokens)}
            if self.writes_text and on_tap is None:
                outputs[WRITTEN] = decoded.own_text(sample.tokens, outputs[self.logits.name])
            yield sample, outputs

    def verify(self, executor: Executor, name: str) -> None:
        """That is done as the float model writes the first sample's text, which has the encoder's states at hand."""

    def with_texts(self, samples: Samples, executor: Executor, progress: Progress) -> Samples:
        """Return the encoder's samples, each with the text that the float model writes for it, and its logits."""
        decoder, texts, logits = self.linked.decoder, dict[int, Array](), dict[int, Callable[[], Outputs]]()
        spool = Spool()
        for done, (index, sample) in enumerate(zip(samples.indices, samples, strict=True)):
            progress("Running the float model", done, len(samples))
            decoded = Decoded(self.linked, self.generation, executor, sample.feeds)
            if not done:
                verify(decoder, executor, self.model.name, decoded.encoded)
                step = Call(
                    decoder.decode.signature,
                    decoder.feeds(None, decoder.decode, np.zeros(1, int), encoded=decoded.encoded),
                )
            rng = np.random.default_rng(index) if samples.is_generated else None
            texts[index], rows = decoded.write(rng=rng, count=USUAL_TOKENS if rng else None)
            spool.append({self.logits.name: rows})
            logits[index] = partial(spool.__getitem__, len(spool) - 1)

        def read(indices: Sequence[int]) -> Iterator[Sample]:
            for index, sample in zip(indices, samples.read(indices), strict=True):
                yield replace(sample, calls=(*sample.calls, step), tokens=texts[index], expected=logits[index])

        found = replace(samples.with_groups(samples.groups()), read=read, workload=self, tokenizer=self.tokenizer)
        if self.generation.is_guessed:
            found = found.with_warnings(_GUESSED.format(self.generation.prompt[0][0]))
        return replace(found, signature_of=lambda _: decoder.decode.signature)

    def affordable(self, samples: Samples) -> Samples:
        """Return as many of the encoder's samples as one pass has time for."""
        count = int(np.clip(_WORK / self.effort(next(iter(samples))), _FEWEST, _MOST))
        if count >= len(samples):
            return samples
        note = f"{count} of {len(samples):,} samples from {samples.source} were used, from all over it."
        return replace(samples.spread(count), notes=(*samples.notes, note))

    def effort(self, sample: Sample) -> float:
        return max(effort_of(self.model, self.phases(sample)), 1)

    def single_calls(self, executor: Executor, samples: Samples, count: int) -> Samples:
        """Each feeds both halves at once, with as much of its text as the decoder takes in one call."""
        linked, decoder, chosen = self.linked, self.linked.decoder, samples.spread(count)

        def read(indices: Sequence[int]) -> Iterator[Sample]:
            for sample in chosen.read(indices):
                assert sample.tokens is not None
                own = decoder.feeds(None, decoder.decode, sample.tokens[:-1][: decoder.prompt])
                feeds = {port.label: sample.calls[0].feeds[port.name] for port in linked.encoder.inputs}
                feeds |= {port.label: own[port.name] for port in decoder.decode.inputs if port not in linked.links}
                yield Sample((Call(decoder.decode.signature, feeds),), None, sample.name)

        return replace(chosen, read=read, workload=Calls())

    def as_one_call(self, executor: Executor, entry: EntryPoint) -> tuple[EntryPoint, Runner]:
        return joint_entry(self.linked), JointRunner(self.linked, executor)

    def split(
        self, data: Samples | None, eval_data: Samples | None, for_budget: bool
    ) -> tuple[Samples | None, Samples | None]:
        """The samples are the encoder's alone until they are split, so that no text is written in vain."""
        calibration, held_out = calibration_and_evaluation(data, eval_data, for_budget)
        return calibration and self.affordable(calibration), held_out and self.affordable(held_out)

    def blocks(self, model: Model, executor: Executor, samples: Samples, is_brief: bool = False) -> Blocks | None:
        if is_brief:
            tokens = np.mean([len(each.tokens) for each in samples.spread(_FEWEST) if each.tokens is not None])
            count = min(_BRIEF_TOKENS / tokens, _BRIEF_WORK / self.effort(next(iter(samples))))
            samples = samples.spread(max(int(count), _FEWEST_BRIEF))
        return linked_blocks(self.linked, model, samples)

    def phases(self, sample: Sample) -> list[Phase]:
        return [*Calls().phases(replace(sample, calls=sample.calls[:1])), self.step]

    @property
    def step(self) -> Phase:
        """The decoder's calls for a text of the usual length."""
        decoder = self.linked.decoder
        feeds = decoder.feeds(
            None, decoder.decode, np.zeros(1 if decoder.cache else min(USUAL_TOKENS // 2, decoder.context), int)
        )
        return Phase(decoder.decode.signature, {name: x.shape for name, x in feeds.items()}, repeats=USUAL_TOKENS)

    def generate(
        self, model: Model, entry: EntryPoint, options: SampleOptions, executor: Executor, progress: Progress
    ) -> "Continued":
        linked, decode = self.linked, self.linked.decoder.decode
        drawn = drawn_source(model, linked.encoder, options, executor, Calls())
        first = next(iter(drawn.to_measure(1)))
        encoded = Decoded(linked, self.generation, executor, first.feeds).encoded
        step = Call(decode.signature, linked.decoder.feeds(None, decode, np.zeros(1, int), encoded=encoded))
        dry_run(member_for(model, decode), executor, step)
        return Continued(drawn, replace(self, writes_text=False), executor, progress, self.effort(first))


@dataclass(frozen=True, eq=False)
class Continued:
    """Implements `Source`: generated inputs go through the encoder, and the float model draws a text for each."""

    drawn: Drawn
    workload: EncoderDecoder
    executor: Executor  # runs the float model
    progress: Progress
    effort: float
    _made: dict[int | Generated, Samples] = field(default_factory=dict)

    is_text: ClassVar[bool] = True

    @property
    def description(self) -> str:
        return self.drawn.description

    @property
    def is_realistic(self) -> bool:
        return self.drawn.is_realistic

    @property
    def kinds(self) -> frozenset[str]:
        return self.drawn.kinds

    @property
    def doubts(self) -> Sequence[str]:
        return self.drawn.doubts

    @property
    def is_sure(self) -> bool:
        return self.drawn.is_sure

    def to_measure(self, count: int) -> Samples:
        if count not in self._made:
            self._made[count] = self.workload.with_texts(self.drawn.to_measure(count), self.executor, self.progress)
        return self._made[count]

    def calibration(self, is_asked: bool) -> Generated:
        return replace(self.drawn, effort=self.effort).calibration(is_asked)

    def to_calibrate(self, recorded: Generated) -> Samples:
        if (key := replace(recorded, fits_weights=True)) not in self._made:
            self._made[key] = self.workload.with_texts(self.drawn.to_calibrate(key), self.executor, self.progress)
        return self._made[key]
