"""The outputs that are judged: their parts, and the metrics that suit each."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from quantizer.core.errors import ModelError, OptionError
from quantizer.core.model import EntryPoint, Model, Port
from quantizer.core.quoting import quoted
from quantizer.core.runner import Executor, Outputs
from quantizer.data.samples import Samples
from quantizer.evaluation.metrics.base import Fit, Metric, Share, Thresholded
from quantizer.evaluation.metrics.kl import Kl
from quantizer.evaluation.metrics.registry import TASK_METRICS
from quantizer.evaluation.metrics.snr import Snr
from quantizer.evaluation.metrics.top1 import Top1
from quantizer.evaluation.options import Judging
from quantizer.evaluation.parts import Part, Tails, find_parts, joined_kinds
from quantizer.evaluation.profile import Profile
from quantizer.formats.opening import entry_point
from quantizer.numerics import Array

#: The samples that show what an output is. Large outputs get fewer.
_EXAMPLES, _EXAMPLE_BYTES = 8, 32 << 20


class Criterion(NamedTuple):
    """One metric, on an output or on one of its parts."""

    signature: str | None
    output: str
    metric: Metric
    part: Part | None = None
    fit: Fit = Fit.SURE

    def pick(self, values: Array) -> Array:
        return self.part(values) if self.part else values

    def view(self, results: Mapping[str, Array]) -> Array:
        return self.metric.view(self.pick(results[self.output]))


@dataclass(frozen=True, slots=True, eq=False)
class Output:
    signature: str | None
    name: str  # the port's
    label: str = ""  # its tensor's
    parts: tuple[Part, ...] = ()
    tasks: tuple[Criterion, ...] = ()
    #: For the whole (under None) or a part, how much higher real samples should read than the generated ones.
    tolerances_db: Mapping[Part | None, float] = field(default_factory=dict)

    @property
    def snrs(self) -> list[Criterion]:
        """For each part, or else for the whole."""
        return [Criterion(self.signature, self.name, _SNR, part) for part in self.parts or (None,)]


_SNR = Snr()


def find_outputs(
    model: Model, executor: Executor, samples: Samples, judging: Judging, known: Iterable[Outputs] | None = None
) -> tuple[Output, ...]:
    """Return those of every signature that the samples feed. `known` has a lone signature's, if they were run."""
    if port := samples.workload.logits:
        output = _logits(next(iter(samples.signatures)), port, judging)
        samples.workload.verify(executor, model.name)
        return (output,)
    feeding = {entry_point(model, signature): own for signature, own in samples.by_signature().items()}
    selected, tails = judging.select(list(feeding)), Tails(model.layers)
    if not selected:
        raise OptionError("the model has no outputs to measure")
    outputs, profiles = [], {}
    for entry, own in feeding.items():
        runs = known or (results for _, results in own.spread(_EXAMPLES).run(executor))
        found = _profiles(model, executor, entry, own, tails, runs)
        for port in entry.outputs:
            if (entry.signature, port.name) in selected:
                outputs.append(Output(entry.signature, port.name, port.label, tuple(filter(None, found[port.name]))))
                profiles[outputs[-1]] = found[port.name]
    tasks = [task for kind in TASK_METRICS.values() for task in _tasks(kind, profiles, judging)]
    return tuple(
        replace(output, tasks=tuple(t for t in tasks if t[:2] == (output.signature, output.name))) for output in outputs
    )


def _logits(signature: str | None, port: Port, judging: Judging) -> Output:
    """A decoder's cache is no result. It is judged by what it does to the logits."""
    if judging.metric not in (None, Top1.name) or not {port.name, port.label}.issuperset(judging.output_names):
        raise OptionError(
            f"on text, a language model is judged by output '{port.name}', with --max-kl or --metric top1"
        )
    top1 = Top1(Profile(port.name, [np.zeros((1, port.shape[-1]))]), judging.threshold)
    tasks = Criterion(signature, port.name, Kl()), Criterion(signature, port.name, top1, fit=Fit.LIKELY)
    return Output(signature, port.name, port.label, tasks=tasks)


def _profiles(
    model: Model, executor: Executor, entry: EntryPoint, samples: Samples, tails: Tails, runs: Iterable[Outputs]
) -> dict[str, dict[Part | None, Profile]]:
    """For each output, of the whole (under None) and of each part."""
    examples: list[dict[str, Array]] = []
    for results in itertools.islice(runs, _EXAMPLES):
        examples.append(results)
        if len(examples) * sum(value.nbytes for value in results.values()) > _EXAMPLE_BYTES:
            break
    first, trace = next(iter(samples)), _tracer(model, executor, entry, samples, tails)
    reads_tokens = any(port.dtype.kind == "i" and not port.quantization for port in entry.inputs)
    found: dict[str, dict[Part | None, Profile]] = {}
    for port in entry.outputs:
        values = [each[port.name] for each in examples]
        whole = Profile(port.name, values, tails.operators(port.label), (), reads_tokens, first.label is not None)
        joined = trace(port.name, port.label, values) if tails.joined(port.label) and whole.is_real else None
        parts = find_parts(values, joined) if whole.is_real else ()
        # A part has no name of its own, and the whole's would mislead.
        found[port.name] = {None: whole}
        found[port.name] |= {part: replace(whole, name="", examples=list(map(part, values))) for part in parts}
    finest = [(name, each) for name, own in found.items() for part, each in own.items() if part or len(own) == 1]

    def among_others(name: str, part: Part | None, profile: Profile) -> Profile:
        others = [each for other, each in finest if each is not profile and (part or other != name)]
        return replace(profile, others=[each.shape for each in others])

    return {name: {part: among_others(name, part, each) for part, each in own.items()} for name, own in found.items()}


def _tracer(
    model: Model, executor: Executor, entry: EntryPoint, samples: Samples, tails: Tails
) -> Callable[[str, str, Sequence[Array]], Array | None]:
    known: dict[str, Array] = {}

    def trace(name: str, label: str, examples: Sequence[Array]) -> Array | None:
        try:
            if not known:
                taps = {each for layer in model.layers for each in (*layer.inputs, *layer.outputs)}
                ((sample, _),) = samples.select([0]).run(executor, taps=taps, on_tap=known.__setitem__)
                known.update({port.label: sample.feeds[port.name] for port in entry.inputs})
            runner = executor[entry.signature]
            return joined_kinds(tails, runner, known, name, label, examples) if label in known else None
        except ModelError:  # NaN can stop a model that computes an index or a shape from the joined values
            return None

    return trace


def _tasks(
    kind: type[Share], profiles: Mapping[Output, Mapping[Part | None, Profile]], judging: Judging
) -> Iterator[Criterion]:
    fits = [(output, part, each, kind.fit(each)) for output, own in profiles.items() for part, each in own.items()]
    # A guess is not good enough for an output that joins unlike things.
    found = [(output, part, each, fit) for output, part, each, fit in fits if fit >= Fit.LIKELY + bool(output.parts)]
    if judging.metric == kind.name and not found:
        found = [each for each in fits if each[3]]
        found = [each for each in found if each[2].is_probability and issubclass(kind, Thresholded)] or found
        names = list(dict.fromkeys(output.name for output, *_ in found))
        if not names:
            raise OptionError(f"--metric {kind.name} needs an output that holds {kind.needs}, and none does")
        if len(names) > 1 and not judging.output_names:
            raise OptionError(
                f"--metric {kind.name} needs an output that holds {kind.needs}, and could take any of "
                f"{', '.join(map(quoted, names))}; choose with --output-name"
            )
    wholes = {output for output, part, *_ in found if not part}
    for output, part, profile, fit in found:
        if not (part and output in wholes):
            yield Criterion(output.signature, output.name, kind(profile, judging.threshold), part, fit)
