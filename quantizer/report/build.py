"""From two open models to a report."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from quantizer.core.layers import Layer, Weight
from quantizer.core.model import Model
from quantizer.core.plan import LayerPlan
from quantizer.core.progress import Progress, silent
from quantizer.core.runner import Engine
from quantizer.data.samples import Samples
from quantizer.evaluation.comparison import Comparison, compare_models
from quantizer.evaluation.measure import Measurement, OutputMeasurement
from quantizer.evaluation.weights import histogram, weight_energies
from quantizer.numerics.snr import decibels, snr_db
from quantizer.report.model import Curve, LayerReport, ModelReport, OutputReport, Report, SamplesReport, WorstSample
from quantizer.version import __version__

HISTOGRAMS = 6
_UNRELATED_DB = 3


def build_report(
    original: Model,
    quantized: Model,
    samples: Samples | None,
    *,
    signature: str | None = None,
    output_name: str | Sequence[str] | None = None,
    engine: Engine = "reference",
    min_snr: float | None = None,
    plan: Sequence[LayerPlan] = (),
    curve: Curve | None = None,
    measurement: Measurement | None = None,
    warnings: Iterable[str] = (),
    progress: Progress = silent,
) -> Report:
    """Without samples only the weights are compared. A `measurement` already made on them is not made again."""
    found = compare_models(
        original,
        quantized,
        samples,
        signature=signature,
        output_name=output_name,
        engine=engine,
        measurement=measurement,
        progress=progress,
    )
    layers = _layers(found, plan, progress)
    measurement = found.measurement
    before, after = (1000 * seconds for seconds in found.seconds) if found.seconds else (None, None)
    told = (*warnings, *(samples.warnings if samples else ()), *found.warnings, *_warnings(found, layers))
    return Report(
        snr_db=measurement.snr_db if measurement else None,
        float_model=ModelReport(original.name, original.size, original.runtime, before),
        quantized_model=ModelReport(quantized.name, quantized.size, quantized.runtime, after),
        samples=SamplesReport(samples.source, len(samples), found.layer_samples, samples.is_random)
        if samples
        else None,
        outputs=output_reports(measurement) if measurement else (),
        layers=layers,
        signature=found.entry.signature,
        engine=engine if original.format == "tflite" else "onnxruntime",
        min_snr_db=min_snr,
        curve=curve and replace(curve, points=tuple(point for point in curve.points if math.isfinite(point.value))),
        warnings=tuple(dict.fromkeys(told)),
        tool_version=__version__,
    )


def output_reports(measurement: Measurement) -> tuple[OutputReport, ...]:
    def described(output: OutputMeasurement) -> OutputReport:
        return OutputReport(
            name=output.name,
            snr_db=output.snr_db,
            cosine=output.cosine,
            max_error=output.max_error if output.max_error < math.inf else None,
            broken_samples=output.broken,
            is_classifier=output.is_classifier,
            # A lone row of numbers may well be logits. One of several is more often boxes or landmarks.
            top1_agreement=output.top1_agreement if output.is_classifier or len(measurement.outputs) == 1 else None,
            top1_accuracy=output.top1_accuracy,
            float_top1_accuracy=output.float_top1_accuracy,
            worst_samples=tuple(WorstSample(measurement.sample_names[i], snr) for i, snr in output.worst_samples()),
        )

    return tuple(map(described, measurement.outputs))


def _layers(found: Comparison, plan: Sequence[LayerPlan], progress: Progress) -> tuple[LayerReport, ...]:
    planned = {step.name: step for step in plan}
    noises = {name: effect.worst for name, effect in found.effects.items() if effect.worst is not None}
    shares = _shares(noises)
    compared = functools.cache(weight_energies)
    counted: set[Weight] = set()

    def unseen_bytes(layer: Layer) -> int:
        fresh = set(layer.weights) - counted
        counted.update(fresh)
        return sum(weight.stored_bytes for weight in fresh)

    def snr(noise: float | None) -> float | None:
        return None if noise is None else decibels(noise)

    rows = []
    for position, layer in enumerate(found.layers):
        progress("Comparing weights", position + 1, len(found.layers))
        twin, effect, step = found.match.layers.get(layer), found.effects.get(layer.name), planned.get(layer.name)
        pairs = [sums for pair in _weight_pairs(layer, twin) if (sums := compared(*pair))]
        before = unseen_bytes(layer)
        after = None if twin is None or (layer.weights and not twin.weights) else unseen_bytes(twin)
        if step and after is None:
            after = step.bytes_after
        rows.append(
            LayerReport(
                name=layer.name,
                operator=layer.operator,
                position=position,
                encoding=str(step.encoding) if step else str(twin.encoding) if twin else None,
                elements=layer.elements,
                bytes_before=before,
                bytes_after=after,
                bytes_saved=None if after is None else before - after,
                weight_snr_db=snr_db(*map(sum, zip(*pairs, strict=True))) if pairs else None,
                local_snr_db=snr(effect.local) if effect else None,
                cumulative_snr_db=snr(effect.cumulative) if effect else None,
                output_snr_db=snr(noises.get(layer.name)),
                is_estimated=layer.name in noises and not found.effects[layer.name].is_measured,
                error_share=shares.get(layer.name),
                reason=step.reason if step else "",
                tensors=twin.outputs if twin else (),
            )
        )
    rows.sort(key=_rank)
    drawn = 0
    for index, row in enumerate(rows):
        layer = found.layers[row.position]
        pair = max(_weight_pairs(layer, found.match.layers.get(layer)), key=lambda pair: pair[0].size, default=None)
        if pair and drawn < HISTOGRAMS and (shape := histogram(*pair)):
            rows[index] = replace(row, histogram=shape)
            drawn += 1
    return tuple(rows)


def _weight_pairs(layer: Layer, twin: Layer | None) -> list[tuple[Weight, Weight]]:
    if twin is None or len(twin.weights) != len(layer.weights):
        return []
    return list(zip(layer.weights, twin.weights, strict=True))


def _shares(noises: dict[str, float]) -> dict[str, float]:
    if math.inf in noises.values():
        noises = {name: float(noise == math.inf) for name, noise in noises.items()}
    total = sum(noises.values())
    return {name: noise / total if total else 0.0 for name, noise in noises.items()}


def _rank(row: LayerReport) -> tuple[float, ...]:
    figures = (row.output_snr_db, row.local_snr_db, row.weight_snr_db)
    return tuple(math.inf if figure is None else figure for figure in figures)


def _warnings(found: Comparison, layers: Sequence[LayerReport]) -> Iterator[str]:
    outputs = found.measurement.outputs if found.measurement else ()
    for output in outputs:
        if output.float_nans:
            yield f"the float model itself gives NaN in {output.name} for {output.float_nans} sample(s); check them"
        elif not output.signal.any():
            yield f"the float model's {output.name} is all zeros on these samples, so its SNR says little"
    if found.measurement and found.measurement.is_labelled and all(output.correct is None for output in outputs):
        yield "the labels fit no output, so accuracy was not measured; they must be class numbers from 0"
    weights = [layer.weight_snr_db for layer in layers if layer.weight_snr_db is not None]
    if len(weights) > 1 and max(weights) < _UNRELATED_DB:
        yield "no weight resembles the float model's: the two files may come from different trainings"
    if lost := [layer.name for layer in layers if layer.encoding is None and layer.local_snr_db is None]:
        yield f"{len(lost)} layer(s) were not found in the quantized model, such as {lost[0]}"
    pairs = found.match.layers.items()
    if any(layer.encoding.has_integer_weights and not twin.encoding.has_integer_weights for layer, twin in pairs):
        yield "the first model is quantized where the second is not; the float model goes first"
