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
from quantizer.evaluation.detection_lists import OTHERS, Lists, find_lists
from quantizer.evaluation.metrics.agreement import Agreement, SameIds, counting_for, elements
from quantizer.evaluation.metrics.base import Fit, Metric, Share, Thresholded
from quantizer.evaluation.metrics.detections import Detections
from quantizer.evaluation.metrics.iou import Iou
from quantizer.evaluation.metrics.kl import Kl
from quantizer.evaluation.metrics.paired import PairedDetections, PairedValues, SortedScores
from quantizer.evaluation.metrics.registry import TASK_METRICS
from quantizer.evaluation.metrics.snr import Snr
from quantizer.evaluation.metrics.top1 import Top1
from quantizer.evaluation.options import Judging
from quantizer.evaluation.parts import Part, Tails, find_parts, joined_kinds
from quantizer.evaluation.profile import Profile
from quantizer.formats.opening import entry_point
from quantizer.graph.decisions import selections
from quantizer.numerics import Array

#: The samples that show what an output is. Large outputs get fewer.
EXAMPLES, _MOST_EXAMPLES, _EXAMPLE_BYTES = 8, 64, 32 << 20
#: The name under which a finished detector's lists are reported.
LISTS = "detections"


class Criterion(NamedTuple):
    """One metric, on an output or on one of its parts."""

    signature: str | None
    output: str
    metric: Metric
    part: Part | None = None
    fit: Fit = Fit.SURE
    lists: Lists | None = None  # if it is about a detector's lists, which several ports hold

    def pick(self, values: Array) -> Array:
        return self.part(values) if self.part else values

    def values(self, results: Mapping[str, Array]) -> Array | None:
        """Return the whole output, unless the results lack it, as another tool's model may a tensor that is tapped."""
        return self.lists(results) if self.lists else results.get(self.output)

    def view(self, results: Mapping[str, Array]) -> Array:
        return self.metric.view(self.pick(self.lists(results) if self.lists else results[self.output]))


@dataclass(frozen=True, slots=True, eq=False)
class Output:
    signature: str | None
    name: str  # the port's
    label: str = ""  # its tensor's
    parts: tuple[Part, ...] = ()
    tasks: tuple[Criterion, ...] = ()
    #: For the whole (under None) or a part, how much higher real samples should read than the generated ones.
    tolerances_db: Mapping[Part | None, float] = field(default_factory=dict)
    measures: tuple[Snr, ...] = (Snr(),)  # what gives its SNR
    lists: Lists | None = None
    is_tap: bool = False  # whether it is no port, but a tensor that decisions are made from

    @property
    def snrs(self) -> list[Criterion]:
        """For each part, or else for the whole."""
        pairs = itertools.product(self.measures, self.parts or (None,))
        return [Criterion(self.signature, self.name, metric, part, lists=self.lists) for metric, part in pairs]

    @property
    def holds_ids(self) -> bool:
        return isinstance(self.measures[0], Agreement)

    @classmethod
    def tap(cls, signature: str | None, label: str) -> "Output":
        return cls(signature, label, label, is_tap=True)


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
    outputs, profiles = list[Output](), {}
    for entry, own in feeding.items():
        lists = _detections(model, executor, entry, own, judging)
        listed = lists[0].lists.names if lists and lists[0].lists else ()
        outputs += lists if any((entry.signature, name) in selected for name in listed) else []
        ports = [port for port in entry.outputs if port.name not in listed]
        runs = known or (results for _, results in own.spread(EXAMPLES).run(executor))
        found = _profiles(model, executor, replace(entry, outputs=tuple(ports)), own, tails, runs) if ports else {}
        for port in (each for each in ports if (entry.signature, each.name) in selected):
            output = Output(entry.signature, port.name, port.label, tuple(filter(None, found[port.name])))
            outputs.append(_judged_by_agreement(output, found[port.name][None], tails))
            profiles[outputs[-1]] = found[port.name]
    given = {task.metric.name for output in outputs for task in output.tasks}
    kinds = [kind for kind in TASK_METRICS.values() if not (kind.name == Detections.name and kind.name in given)]
    unasked = replace(judging, metric=None)
    tasks = [task for kind in kinds for task in _tasks(kind, profiles, unasked if kind.name in given else judging)]
    return tuple(replace(x, tasks=(*x.tasks, *(t for t in tasks if t[:2] == (x.signature, x.name)))) for x in outputs)


def _detections(
    model: Model, executor: Executor, entry: EntryPoint, samples: Samples, judging: Judging
) -> list[Output]:
    """Return a finished detector's lists as one output, and then the tensors that they were selected from."""
    taps, names = selections(model.layers, entry)
    examples, tapped = list[Outputs](), dict[str, Array]()
    for count in (EXAMPLES, _MOST_EXAMPLES) if names else ():  # the first few pictures may show nothing
        runs = samples.spread(count).run(executor, taps=taps, on_tap=tapped.__setitem__)
        examples = [{name: results[name] for name in names} for _, results in runs]
        is_tensorflow = any("postprocess" in x.operator.lower() or "NON_MAX" in x.operator for x in model.layers)
        if (lists := find_lists(examples, names, is_tensorflow)) is None:
            break
        if lists.lowest is not None or count == _MOST_EXAMPLES:
            has_others = lists(examples[0])[:, OTHERS].shape[1] > 0
            measures = SortedScores(lists.lowest), *([PairedValues(lists.lowest)] if has_others else [])
            f1 = Criterion(entry.signature, LISTS, PairedDetections(judging.threshold, lists.lowest), lists=lists)
            real = (label for label in taps if label in tapped and tapped[label].dtype.kind == "f")
            return [
                Output(entry.signature, LISTS, tasks=(f1,), measures=measures, lists=lists),
                *(Output.tap(entry.signature, label) for label in real),
            ]
    return []


def _judged_by_agreement(output: Output, profile: Profile, tails: Tails) -> Output:
    """Return the output with the metrics for ids, if it holds those rather than amounts."""
    dtype, chain = profile.examples[0].dtype, [layer.operator.upper() for layer in tails.chain(output.label)]
    is_chosen = any(each.startswith(("ARG", "TOPK")) for each in chain)
    is_amount = not is_chosen and (dtype.itemsize < np.int32().itemsize or "CAST" in chain)  # pixels, or coordinates
    if dtype.kind not in "iu" or is_amount:
        return output
    counting = counting_for(profile.operators)
    # Most of a mask is background, which agrees however little of the objects is left.
    is_mask = counting is elements and Iou.fit(profile) != Fit.NONE
    task = Iou(profile, 0.5) if is_mask else SameIds(counting)
    tasks = () if Iou.fit(profile) == Fit.SURE else (Criterion(output.signature, output.name, task),)
    return replace(output, measures=(Agreement(counting),), tasks=tasks)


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
    for results in itertools.islice(runs, EXAMPLES):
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
