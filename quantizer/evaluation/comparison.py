"""Running a float model and a quantized one side by side."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, runtime_checkable

from quantizer.core.errors import ModelError
from quantizer.core.layers import Layer
from quantizer.core.model import Model
from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Engine, Runner
from quantizer.data.samples import Samples
from quantizer.evaluation.matching import Translated, match_models
from quantizer.evaluation.measure import Measurement, measure, record_baseline
from quantizer.evaluation.outputs import judged_outputs
from quantizer.evaluation.probes import affordable_count
from quantizer.evaluation.sensitivity import Candidate, Sensitivity, layer_sensitivities
from quantizer.evaluation.weights import weight_snrs
from quantizer.formats.opening import entry_point
from quantizer.numerics import Array
from quantizer.runtimes.engines import Executor, Runtime

_TIMINGS = 3


@runtime_checkable
class Timed(Protocol):
    """A runner on the real runtime, whose speed therefore means something."""

    def latency(self, feeds: Mapping[str, Array]) -> float:
        """Seconds for one run."""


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


def compare_models(
    original: Model,
    quantized: Model,
    samples: Samples | None,
    *,
    signature: str | None = None,
    output_name: str | Sequence[str] | None = None,
    engine: Engine = "reference",
    measurement: Measurement | None = None,
    progress: Progress = silent,
) -> Comparison:
    """Without samples only the weights are compared. A `measurement` already made on them is not made again."""
    entry = entry_point(original, signature)
    keys = [twin.signature for twin in quantized.entry_points]
    # Some tools add, drop or rename the only signature.
    twin_entry = entry_point(quantized, entry.signature if entry.signature in keys else signature if keys[1:] else None)
    match = match_models(original, entry, quantized, twin_entry)
    outputs = judged_outputs(entry, output_name)
    integer = {layer.name for layer, twin in match.layers.items() if twin.encoding.is_full_integer}
    layers = weight_snrs([x for x in original.layers if x.weights or x.name in integer], match.layers, progress)
    runtime_name = engine if original.format == "tflite" else "onnxruntime"
    found = Comparison(original, quantized, entry.signature, runtime_name, samples, match.layers, layers)
    if not samples:
        return found
    with Runtime(engine).load(original) as exact, Runtime(engine).load(quantized) as twins:
        reference, twin = exact[entry.signature], twins[twin_entry.signature]
        translated = Translated(twin, match)
        if measurement is None:
            baseline = record_baseline(exact, samples, outputs, progress)
            measurement = measure(baseline, Executor(lambda _: translated), progress)
        feeds = next(iter(samples)).feeds
        found = replace(
            found, measurement=measurement, seconds=_seconds(reference, feeds, twin, translated.feeds(feeds))
        )
        candidate = Candidate(translated, [layer.name for layer in layers], integer)
        try:
            count = min(len(samples), affordable_count(reference, original.layers, feeds))
            (sensitivities,) = layer_sensitivities(
                reference, entry, original.layers, [candidate], samples, outputs, count=count, progress=progress
            )
        except ModelError as error:  # the verdict stands without them
            return replace(found, warnings=(f"layers could not be measured one by one: {error}",))
    return replace(found, sensitivities=sensitivities, layer_samples=count)


def _seconds(
    reference: Runner, feeds: Mapping[str, Array], twin: Runner, twin_feeds: Mapping[str, Array]
) -> tuple[float, float] | None:
    if not (isinstance(reference, Timed) and isinstance(twin, Timed)):
        return None
    # In turns, so that a busy moment slows both.
    before, after = zip(*[(reference.latency(feeds), twin.latency(twin_feeds)) for _ in range(_TIMINGS)], strict=True)
    return statistics.median(before), statistics.median(after)
