"""From a comparison to a report."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from quantizer.core.curve import Curve
from quantizer.core.layers import Layer, Weight
from quantizer.core.plan import LayerPlan
from quantizer.core.timing import Latency
from quantizer.core.verdict import Check, Verdict
from quantizer.evaluation.comparison import Comparison
from quantizer.evaluation.quality import loses_words, poor_metrics
from quantizer.evaluation.weights import histogram, weight_pairs
from quantizer.numerics.snr import decibels
from quantizer.report.findings import LayerReport, ModelReport, SamplesReport
from quantizer.report.outputs import output_reports, task_metrics
from quantizer.report.passages import changed_transcripts, worst_passages
from quantizer.report.pictures import worst_pictures
from quantizer.report.report import Report
from quantizer.version import __version__

HISTOGRAMS = 6
_UNRELATED_DB = 3
#: The layers' noises add up to the whole to within a few decibels, and a result this accurate needs no explanation.
_UNEXPLAINED_DB, _ACCURATE_DB = 10, 40


def build_report(
    found: Comparison,
    *,
    min_snr: float | None = None,
    max_kl: float | None = None,
    max_drop: float | None = None,
    drop: float | None = None,
    metric: str | None = None,
    min_metric: float | None = None,
    plan: Sequence[LayerPlan] = (),
    curve: Curve | None = None,
    warnings: Iterable[str] = (),
    notes: Iterable[str] = (),
    latency: Latency | None = None,
    check: Check | None = None,
    verdict: Verdict | None = None,
) -> Report:
    layers, measurement, samples = _layers(found, plan), found.measurement, found.samples[0] if found.samples else None
    before, after = (1000 * seconds for seconds in found.seconds) if found.seconds else (None, None)
    warnings = (*warnings, *(samples.warnings if samples else ()), *found.warnings, *_warnings(found, layers))
    sampled = (
        SamplesReport(samples.source, len(samples), found.layer_samples, samples.is_generated) if samples else None
    )
    poor = [score.criterion.metric.name for _, score in poor_metrics(measurement)] if measurement else []
    poor += ["wer"] if measurement and loses_words(measurement) else []
    return Report(
        snr_db=measurement.snr_db if measurement else None,
        float_model=ModelReport(found.original.name, found.original.size, found.original.runtime, before),
        quantized_model=ModelReport(found.quantized.name, found.quantized.size, found.quantized.runtime, after),
        samples=sampled,
        outputs=output_reports(measurement) if measurement else (),
        layers=layers,
        signature=found.signature,
        engine=found.engine,
        min_snr_db=min_snr,
        curve=curve and replace(curve, points=tuple(point for point in curve.points if math.isfinite(point.value))),
        warnings=tuple(dict.fromkeys(warnings)),
        tool_version=__version__,
        metrics=task_metrics(measurement) if measurement else {},
        poor_metrics=tuple(dict.fromkeys(poor)),
        notes=tuple(dict.fromkeys((*notes, *(samples.notes if samples else ()), *found.notes))),
        latency=latency,
        metric=metric,
        min_metric=min_metric,
        pictures=worst_pictures(measurement) if measurement and not measurement.predictions else (),
        check=check,
        max_kl=max_kl,
        verdict=verdict,
        passages=worst_passages(measurement.predictions) if measurement and measurement.predictions else (),
        transcripts=changed_transcripts(measurement.transcripts) if measurement and measurement.transcripts else (),
        max_drop=max_drop,
        drop=drop,
    )


def _layers(found: Comparison, plan: Sequence[LayerPlan]) -> tuple[LayerReport, ...]:
    planned = {step.name: step for step in plan}
    noises = {name: each.worst for name, each in found.sensitivities.items() if each.worst is not None}
    shares = _shares(noises)
    counted: set[Weight] = set()

    def unseen_bytes(layer: Layer) -> int:
        fresh = set(layer.weights) - counted
        counted.update(fresh)
        return sum(weight.stored_bytes for weight in fresh)

    def snr(noise: float | None) -> float | None:
        return None if noise is None else decibels(noise)

    rows = []
    layers = list(found.layers)
    for position, layer in enumerate(layers):
        twin, sensitivity, step = found.twins.get(layer), found.sensitivities.get(layer.name), planned.get(layer.name)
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
                weight_snr_db=found.layers[layer],
                local_snr_db=snr(sensitivity.local) if sensitivity else None,
                cumulative_snr_db=snr(sensitivity.cumulative) if sensitivity else None,
                output_snr_db=snr(noises.get(layer.name)),
                is_estimated=layer.name in noises and not found.sensitivities[layer.name].is_measured,
                error_share=shares.get(layer.name),
                reason=step.reason if step else "",
                tensors=twin.outputs if twin else (),
            )
        )
    rows.sort(key=_rank)
    drawn = 0
    for index, row in enumerate(rows):
        layer = layers[row.position]
        pair = max(weight_pairs(layer, found.twins.get(layer)), key=lambda pair: pair[0].size, default=None)
        if pair and drawn < HISTOGRAMS and (shape := histogram(*pair)):
            rows[index] = replace(row, histogram=shape)
            drawn += 1
    return tuple(rows)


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
        elif not output.signal:
            yield f"the float model's {output.name} is all zeros on these samples, so its SNR says little"
    noises = [each.worst for each in found.sensitivities.values() if each.worst is not None]
    explained, real = decibels(sum(noises)), found.measurement.snr_db if found.measurement else math.inf
    if found.layer_samples and real < min(explained - _UNEXPLAINED_DB, _ACCURATE_DB):
        yield (
            f"the layers do not explain the loss: taken one by one they come to {explained:.1f} dB, but the model has "
            f"{real:.1f}. The rest may lie in rare samples, in error that grows over a loop or a stream, or in a layer "
            "that could not be measured, so do not trust their order"
        )
    weights = [layer.weight_snr_db for layer in layers if layer.weight_snr_db is not None]
    if len(weights) > 1 and max(weights) < _UNRELATED_DB:
        yield "no weight resembles the float model's: the two files may come from different trainings"
    if lost := [layer.name for layer in layers if layer.encoding is None and layer.local_snr_db is None]:
        yield f"{len(lost)} layer(s) were not found in the quantized model, such as {lost[0]}"
    pairs = found.twins.items()
    if any(layer.encoding.has_integer_weights and not twin.encoding.has_integer_weights for layer, twin in pairs):
        yield "the first model is quantized where the second is not; the float model goes first"
