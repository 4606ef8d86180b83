"""Running a float model and a quantized one side by side."""

import statistics
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

from quantizer.core.errors import ModelError
from quantizer.core.layers import Layer
from quantizer.core.model import EntryPoint, Model
from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Engine, Runner
from quantizer.data.samples import Samples
from quantizer.evaluation.matching import Match, Translated, match_models
from quantizer.evaluation.measure import Measurement, judged_outputs, measure, record_baseline
from quantizer.evaluation.sensitivity import Candidate, Sensitivity, affordable_count, layer_sensitivities
from quantizer.formats.opening import entry_point
from quantizer.numerics import Array
from quantizer.runtimes.engines import open_runner

_TIMINGS = 3


@runtime_checkable
class Timed(Protocol):
    """A runner on the real runtime, whose speed therefore means something."""

    def latency(self, feeds: Mapping[str, Array]) -> float:
        """Seconds for one run."""


@dataclass(frozen=True, slots=True, eq=False)
class Comparison:
    entry: EntryPoint
    match: Match
    layers: Sequence[Layer]  # of the float model: those whose arithmetic quantizing can have changed
    measurement: Measurement | None = None
    effects: Mapping[str, Sensitivity] = field(default_factory=dict)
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
    """Without samples nothing is run. A `measurement` already made on them is not made again."""
    entry = entry_point(original, signature)
    keys = [twin.signature for twin in quantized.entry_points]
    # Some tools add, drop or rename the only signature.
    twin_entry = entry_point(quantized, entry.signature if entry.signature in keys else signature if keys[1:] else None)
    match = match_models(original, entry, quantized, twin_entry)
    outputs = judged_outputs(entry, output_name)
    integer = {layer.name for layer, twin in match.layers.items() if twin.encoding.is_full_integer}
    layers = [layer for layer in original.layers if layer.weights or layer.name in integer]
    if not samples:
        return Comparison(entry, match, layers)
    with ExitStack() as stack:
        reference = stack.enter_context(closing(open_runner(original, entry, engine)))
        twin = stack.enter_context(closing(open_runner(quantized, twin_entry, engine)))
        candidate = Translated(twin, match)
        measurement = measurement or measure(
            record_baseline(reference, samples, outputs, progress), candidate, progress
        )
        (first,) = samples.select([0])
        seconds = _seconds(reference, first.feeds, twin, candidate.feeds(first.feeds))
        warnings: tuple[str, ...] = ()
        try:
            count = min(len(samples), affordable_count(reference, original.layers, first.feeds))
            (found,) = layer_sensitivities(
                reference,
                entry,
                original.layers,
                [Candidate(candidate, [layer.name for layer in layers], integer)],
                samples,
                outputs,
                count=count,
                progress=progress,
            )
        except ModelError as error:  # the verdict stands without them
            found, count, warnings = {}, 0, (f"layers could not be measured one by one: {error}",)
    return Comparison(entry, match, layers, measurement, found, count, seconds, warnings)


def _seconds(
    reference: Runner, feeds: Mapping[str, Array], twin: Runner, twin_feeds: Mapping[str, Array]
) -> tuple[float, float] | None:
    if not (isinstance(reference, Timed) and isinstance(twin, Timed)):
        return None
    # In turns, so that a busy moment slows both.
    before, after = zip(*[(reference.latency(feeds), twin.latency(twin_feeds)) for _ in range(_TIMINGS)], strict=True)
    return statistics.median(before), statistics.median(after)
