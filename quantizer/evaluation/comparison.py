"""Running a float model and a quantized one side by side."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from quantizer.core.blocks import in_first_branch, leading_to
from quantizer.core.errors import ModelError
from quantizer.core.layers import Layer
from quantizer.core.model import EntryPoint, Model
from quantizer.core.progress import Progress
from quantizer.core.runner import Executor
from quantizer.data.samples import Samples
from quantizer.evaluation.matching import Match, Translated, match_models
from quantizer.evaluation.measure import Baseline, Measurement, measure
from quantizer.evaluation.probes import affordable_count
from quantizer.evaluation.sensitivity import Probed, Sensitivity, layer_sensitivities
from quantizer.evaluation.timing import time_in_turns
from quantizer.evaluation.weights import weight_snrs
from quantizer.formats.opening import entry_point, member_for, members_of
from quantizer.runtimes.engines import Runtime

#: Measuring layers holds both models' weights in float, which for this many is 3 GB.
_MOST_DECODER_WEIGHTS = 400_000_000


@dataclass(frozen=True, slots=True, eq=False)
class Comparison:
    original: Model
    quantized: Model
    signature: str | None
    engine: str
    samples: Sequence[Samples]  # for each workload, the user's first
    twins: Mapping[Layer, Layer]  # the quantized model's layer for each of the float model's that it has
    #: Of the float model: those whose arithmetic quantizing can have changed, each with its weights' SNR.
    layers: Mapping[Layer, float | None]
    measurement: Measurement | None = None
    sensitivities: Mapping[str, Sensitivity] = field(default_factory=dict)
    layer_samples: int = 0
    seconds: tuple[float, float] | None = None
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


class Pair:
    """A float model and a quantized one, which any tool may have made.

    Outputs are compared with the original's, and layers with those of `prepared`, which has the same layers folded.
    """

    def __init__(
        self, original: Model, prepared: Model, quantized: Model, runtime: Runtime, progress: Progress
    ) -> None:
        self._original, self._prepared, self._quantized = original, prepared, quantized
        self._runtime, self._progress = runtime, progress
        self._matches: dict[str | None, tuple[EntryPoint, Match]] = {}

    def match(self, signature: str | None) -> tuple[EntryPoint, Match]:
        """Return the quantized model's entry point for one of the float model's, and what in it stands for what."""
        entry = entry_point(self._prepared, signature)
        if entry.signature not in self._matches:
            twin = _twin_entry(self._prepared, self._quantized, entry)
            self._matches[entry.signature] = twin, match_models(self._prepared, entry, self._quantized, twin)
        return self._matches[entry.signature]

    def is_fitted(self, signature: str | None) -> bool:
        """Tell whether the quantized model that runs this signature was fitted to generated samples."""
        return member_for(self._quantized, self.match(signature)[0]).is_fitted

    def measure(self, baseline: Baseline) -> Measurement:
        with self._runtime.load(self._quantized) as theirs:
            # Only LiteRT's own runners can keep a cache to themselves, so none is wrapped without need.
            is_alike = baseline.samples.workload.logits and all(map(self._has_same_ports, baseline.samples.signatures))
            return measure(
                baseline, theirs if is_alike else Executor(partial(self._translated, theirs)), self._progress
            )

    def compare(
        self,
        samples: Sequence[Samples],
        measurement: Measurement | None,
        signature: str | None,
        with_layers: bool = True,
    ) -> Comparison:
        """Return the layers' figures beside the measurement. Without samples, only the weights are compared."""
        model, running = self._prepared, [key for each in samples for key in each.signatures] or [signature]
        twins = {layer: twin for key in reversed(running) for layer, twin in self.match(key)[1].layers.items()}
        integer = {layer.name for layer, twin in twins.items() if twin.encoding.is_full_integer}
        is_decoder = any(each.workload.logits for each in samples)
        listed = (
            _each_once(model, [key for each in samples for key in each.by_signature()]) if is_decoder else model.layers
        )
        is_bundle = bool(members_of(model))
        members = itertools.groupby(listed, lambda x: x.name.partition("/")[0] if is_bundle else "")
        listed = [layer for _, own in members for layer in sorted(own, key=lambda layer: layer.turn)]
        listed = [layer for layer in listed if with_layers and (layer.weights or layer.name in integer)]
        layers = weight_snrs(listed, twins, self._progress)
        engine = self._runtime.runner_for(member_for(self._quantized, self.match(running[0])[0]))
        first = entry_point(model, running[0]).signature
        found = Comparison(self._original, self._quantized, first, engine, samples, twins, layers, measurement)
        if not (samples and measurement and with_layers):
            return found
        if is_decoder and sum(layer.elements for layer in listed) > _MOST_DECODER_WEIGHTS:
            return replace(found, notes=("The model is too large to measure its layers one by one.",))
        return self._with_sensitivities(found, measurement, integer)

    def _with_sensitivities(self, found: Comparison, measurement: Measurement, integer: set[str]) -> Comparison:
        model, load, names = self._prepared, self._runtime.for_layers.load, [layer.name for layer in found.layers]
        with load(model) as ours, load(self._original) as exact, load(self._quantized) as theirs:
            ours = exact if model is self._original else ours
            key, feeds = next(iter(found.samples[0])).calls[-1]
            with replace(self._runtime.for_layers, covers_arm=False).load(self._quantized) as timed:
                twin, twin_feeds = timed[self.match(key)[0].signature], self._translated(timed, key).feeds(feeds)
                found = replace(found, seconds=time_in_turns(exact[key], feeds, twin, twin_feeds))
            try:
                for key, own in (pair for each in found.samples for pair in each.by_signature().items()):
                    criteria = [c for each in measurement.outputs for c in each.output.snrs if c.signature == key]
                    entry, reference = own.workload.as_one_call(ours, ends := entry_point(model, key))
                    _, probed = own.workload.as_one_call(Executor(partial(self._translated, theirs)), ends)
                    first = next(iter(own.workload.single_calls(ours, own, 1)))
                    count = min(len(own), affordable_count(reference, model.layers, first.feeds))
                    (more,) = layer_sensitivities(
                        reference, entry, model.layers, [Probed(probed, names, integer)],
                        own.workload.single_calls(ours, own, count), criteria, count=count,
                        lanes=self._runtime.lanes, progress=self._progress,
                    )  # fmt: skip
                    found = replace(found, sensitivities={**more, **found.sensitivities}, layer_samples=count)
            except ModelError as error:  # the verdict stands without them
                return replace(found, warnings=(f"layers could not be measured one by one: {error}",))
        return found

    def _translated(self, executor: Executor, signature: str | None) -> Translated:
        twin, match = self.match(signature)
        return Translated(executor[twin.signature], match)

    def _has_same_ports(self, signature: str | None) -> bool:
        entries = entry_point(self._prepared, signature), self.match(signature)[0]
        ours, theirs = ([{(p.name, p.shape, p.dtype) for p in end} for end in (x.inputs, x.outputs)] for x in entries)
        return entries[0].signature == entries[1].signature and ours == theirs


def _each_once(model: Model, signatures: Sequence[str | None]) -> list[Layer]:
    """Return the layers without prefill's copies of those that these signatures run."""
    outputs = [port.label for each in signatures for port in entry_point(model, each).outputs]
    outputs = in_first_branch(model.layers, outputs)
    own = set(leading_to(model.layers, outputs))
    shared = {weight for layer in own for weight in layer.weights}
    return [layer for layer in model.layers if layer in own or not shared.issuperset(layer.weights)]


def _twin_entry(original: Model, quantized: Model, entry: EntryPoint) -> EntryPoint:
    """Some tools add, drop or rename the only signature."""
    keys = [twin.signature for twin in quantized.entry_points]
    is_needed = entry.signature in keys or (len(keys) > 1 and len(original.entry_points) > 1)
    return entry_point(quantized, entry.signature if is_needed else None)
