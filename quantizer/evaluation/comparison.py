"""Running a float model and a quantized one side by side."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from quantizer.core.errors import ModelError
from quantizer.core.layers import Layer
from quantizer.core.model import EntryPoint, Model
from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Engine
from quantizer.data.decoders.decoder import Decoder
from quantizer.data.running import single_steps
from quantizer.data.samples import Samples
from quantizer.evaluation.matching import Translated, match_models
from quantizer.evaluation.measure import Measurement, measure, record_baseline
from quantizer.evaluation.options import Judging
from quantizer.evaluation.outputs import find_outputs
from quantizer.evaluation.probes import affordable_count
from quantizer.evaluation.sensitivity import Candidate, Sensitivity, layer_sensitivities
from quantizer.evaluation.state import unmeasured_state
from quantizer.evaluation.timing import time_in_turns
from quantizer.evaluation.weights import weight_snrs
from quantizer.formats.opening import entry_point
from quantizer.runtimes.engines import Executor, Runtime

#: Measuring layers holds both models' weights in float, which for this many is 3 GB.
_MOST_DECODER_WEIGHTS = 400_000_000


@dataclass(frozen=True, slots=True, eq=False)
class Comparison:
    original: Model
    quantized: Model
    signature: str | None
    engine: str
    samples: Samples | None
    twins: Mapping[Layer, Layer]  # the quantized model's layer for each of the float model's that it has
    #: Of the float model: those whose arithmetic quantizing can have changed, each with its weights' SNR.
    layers: Mapping[Layer, float | None]
    measurement: Measurement | None = None
    sensitivities: Mapping[str, Sensitivity] = field(default_factory=dict)
    layer_samples: int = 0
    seconds: tuple[float, float] | None = None
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


def compare_models(
    original: Model,
    quantized: Model,
    samples: Samples | None,
    judging: Judging,
    *,
    signature: str | None = None,
    engine: Engine = "reference",
    measurement: Measurement | None = None,
    progress: Progress = silent,
    prepared: Model | None = None,
) -> Comparison:
    """Without samples only the weights are compared. A `measurement` already made on them is not made again.

    Outputs are compared with the original's, and layers with those of `prepared`, if it was prepared.
    """
    source, original = original, prepared or original
    feeding = samples.by_signature() if samples else {}
    entries = [entry_point(original, each) for each in feeding or [signature]]
    decoder = samples.decoder if samples else None
    running = [entry_point(original, each.signature) for each in decoder.entries] if decoder else entries
    twin_entries = {entry.signature: _twin_entry(original, quantized, entry) for entry in running}
    matches = {e.signature: match_models(original, e, quantized, twin_entries[e.signature]) for e in running}
    twins = {layer: twin for match in reversed(matches.values()) for layer, twin in match.layers.items()}
    integer = {layer.name for layer, twin in twins.items() if twin.encoding.is_full_integer}
    listed = _each_once(original.layers, decoder) if decoder else original.layers
    layers = weight_snrs([x for x in listed if x.weights or x.name in integer], twins, progress)
    runtime = Runtime(engine).for_results(quantized, bool(decoder))
    runtime_name = str(runtime.engine) if original.format == "tflite" else "onnxruntime"
    found = Comparison(source, quantized, entries[0].signature, runtime_name, samples, twins, layers)
    if not samples:
        return found

    def translated(executor: Executor, key: str | None) -> Translated:
        return Translated(executor[twin_entries[key].signature], matches[key])

    load = Runtime(engine).load
    with load(original) as ours, load(source) as exact, load(quantized) as theirs:
        ours = exact if original is source else ours
        if measurement is None:
            baseline = record_baseline(exact, samples, find_outputs(original, ours, samples, judging), progress)
            with nullcontext(theirs) if runtime.engine == engine else runtime.load(quantized) as measured:
                # Only LiteRT's own runners can keep a cache to themselves, so none is wrapped without need.
                is_alike = decoder and all(_has_same_ports(each, twin_entries[each.signature]) for each in running)
                measurement = measure(
                    baseline, measured if is_alike else Executor(partial(translated, measured)), progress
                )
            state = unmeasured_state(original, ours, samples)
            found = found if samples.is_random else replace(found, warnings=state.warnings, notes=state.notes)
        found = replace(found, measurement=measurement)
        if decoder and decoder.weights > _MOST_DECODER_WEIGHTS:
            return replace(found, notes=(*found.notes, "The model is too large to measure its layers one by one."))
        key, feeds = next(iter(samples)).calls[-1]
        twin_feeds = translated(theirs, key).feeds(feeds)
        found = replace(
            found, seconds=time_in_turns(exact[key], feeds, theirs[twin_entries[key].signature], twin_feeds)
        )
        try:
            for entry, own in zip(entries, feeding.values(), strict=True):
                reference = ours[entry.signature]
                candidate = Candidate(translated(theirs, entry.signature), [layer.name for layer in layers], integer)
                criteria = [c for o in measurement.outputs for c in o.output.snrs if c.signature == entry.signature]
                count = min(len(own), affordable_count(reference, original.layers, next(iter(own)).feeds))
                (more,) = layer_sensitivities(
                    reference, entry, original.layers, [candidate], single_steps(ours, own, count), criteria,
                    count=count, progress=progress,
                )  # fmt: skip
                found = replace(found, sensitivities={**more, **found.sensitivities}, layer_samples=count)
        except ModelError as error:  # the verdict stands without them
            return replace(found, warnings=(*found.warnings, f"layers could not be measured one by one: {error}"))
    return found


def _each_once(layers: Sequence[Layer], decoder: Decoder) -> list[Layer]:
    """Without prefill's copies of the layers that decoding runs."""
    needed = {port.label for entry in (decoder.decode, *decoder.embedders.values()) for port in entry.outputs}
    decoding = set[Layer]()
    for layer in reversed(layers):
        if not needed.isdisjoint(layer.outputs):
            decoding.add(layer)
            needed.update(layer.inputs)
    shared = {weight for layer in decoding for weight in layer.weights}
    return [layer for layer in layers if layer in decoding or not shared.issuperset(layer.weights)]


def _has_same_ports(entry: EntryPoint, twin: EntryPoint) -> bool:
    ours, theirs = ([{(p.name, p.shape, p.dtype) for p in end} for end in (x.inputs, x.outputs)] for x in (entry, twin))
    return entry.signature == twin.signature and ours == theirs


def _twin_entry(original: Model, quantized: Model, entry: EntryPoint) -> EntryPoint:
    """Some tools add, drop or rename the only signature."""
    keys = [twin.signature for twin in quantized.entry_points]
    is_needed = entry.signature in keys or (len(keys) > 1 and len(original.entry_points) > 1)
    return entry_point(quantized, entry.signature if is_needed else None)
