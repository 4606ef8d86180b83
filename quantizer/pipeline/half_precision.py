"""Keeping a model within float16, for targets that may compute in it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from quantizer.core.layers import Weight, readers_by_label
from quantizer.core.plan import HALF_RANGE
from quantizer.data.samples import Samples
from quantizer.graph.flow import flow_of
from quantizer.graph.rescaling import rescaling_record
from quantizer.graph.rescaling.edits import edits_for
from quantizer.graph.rescaling.record import Rescaling
from quantizer.graph.rescaling.ties import Ties, without
from quantizer.numerics import half
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.half import Reach
from quantizer.numerics.rotation import PLAIN, Basis
from quantizer.pipeline.equalizing import kept_layers, rescaled
from quantizer.pipeline.job import Job

_NAMED = 3
#: These can make much of a small value. In a sum with a larger one, or before a sigmoid, its loss is harmless.
_MAGNIFIES = re.compile(r".*mul|div|r?sqrt|log$|reciprocal|pow|.*normalization", re.IGNORECASE)


def within_float16(job: Job, samples: Iterable[Samples]) -> Job:
    """Return the job with what leaves the range on these samples rescaled, or else named in a warning."""
    samples = list(samples)
    job = replace(job, reaches=_reaches(job, samples))
    if (troubled := _troubled(job)) and not rescaling_record(job.model) and not job.prepared.qat_layers:
        flow, kept = flow_of(job.model), kept_layers(job)
        flow = replace(flow, pinned={*flow.pinned, *job.recipe.ranges})
        if exponents := _exponents(Ties(without(flow, kept), opens_gates=False), job.reaches, troubled):
            job = rescaled(
                job, edits_for(flow, Rescaling({}, {}, {}, {}, kept, False, exponents=exponents)), HALF_RANGE
            )
            job = replace(job, reaches=_reaches(job, samples))
            troubled = _troubled(job)
    warnings = (*job.prepared.warnings, *_warnings({label: job.reaches[label] for label in troubled}))
    return replace(job, prepared=replace(job.prepared, warnings=warnings))


def _reaches(job: Job, samples: Iterable[Samples]) -> dict[str, Reach]:
    found: dict[str, Reach] = {}

    def on_tap(label: str, values: np.ndarray) -> None:
        if values.dtype == np.float32 and values.size:
            found[label] = Reach.of(values).join(found[label]) if label in found else Reach.of(values)

    labels = {label for layer in job.model.layers for label in (*layer.inputs, *layer.outputs)}
    for each in samples:
        for _ in each.run(job.reference, job.progress, "Finding what float16 cannot hold", labels, on_tap):
            pass
    job.reference.release()
    return found


def _troubled(job: Job) -> list[str]:
    """Return the labels of the tensors that overflow, or that vanish where it matters, in running order."""
    layers = job.model.layers
    readers, vanishing = readers_by_label(layers), {label for label, reach in job.reaches.items() if reach.vanishes}

    def matters(label: str) -> bool:
        magnifying = (each for each in readers[label] if each.weights or _MAGNIFIES.match(each.operator))
        return any(not vanishing.issuperset(each.outputs) for each in magnifying)

    labels = dict.fromkeys(
        label for layer in layers for label in (*layer.inputs, *layer.outputs) if label in job.reaches
    )
    return [x for x in labels if job.reaches[x].overflows or (x in vanishing and matters(x))]


def _exponents(ties: Ties, reaches: Mapping[str, Reach], troubled: Iterable[str]) -> dict[str, int]:
    """Return, by the name of a layer with weights, the power of two by which to multiply its output.

    All the tensors that share their factors get the same one, which brings their largest value to about 100.
    """
    group_of = {label: int(ties.groups[numbers[0]]) for label, numbers in ties.factors.items()}
    fixed = set(ties.groups[ties.is_pinned].tolist())
    fixed |= {group_of[x.output] for x in ties.flow.operations if any(end and math.isfinite(end) for end in x.clamp)}
    peaks = defaultdict[int, float](float)
    for label in group_of.keys() & reaches.keys():
        peaks[group_of[label]] = max(peaks[group_of[label]], reaches[label].peak)
    groups = {group_of[label] for label in troubled if label in group_of} - fixed
    wanted = {
        x.layer.name: group_of[x.output] for x in ties.flow.operations if x.linear and group_of[x.output] in groups
    }
    return {name: exponent for name, group in wanted.items() if (exponent := round(math.log2(100 / peaks[group])))}


def _warnings(troubled: Mapping[str, Reach]) -> Iterator[str]:
    for is_large, fault in ((True, "overflow"), (False, "vanish")):
        if own := [label for label, reach in troubled.items() if reach.overflows == is_large]:
            names = ", ".join(f"'{label}' (up to {troubled[label].peak:.3g})" for label in own[:_NAMED])
            more = f" and {len(own) - _NAMED} more" if len(own) > _NAMED else ""
            yield f"{names}{more} would {fault} in float16, and cannot be rescaled; have the GPU compute in float32"


def with_safe_bases(job: Job, weights: Mapping[Weight, Encoded]) -> Mapping[Weight, Encoded]:
    """Return the weights with their inputs scaled down wherever scaling or rotating those could overflow.

    A power of two goes from the input's factors into the scales, so the codes stay as they are.
    """
    found, bases = dict(weights), dict[tuple[Basis, float], Basis]()
    for layer in (each for each in job.model.layers if each.operand and each.weights[0] in weights):
        assert layer.operand
        weight, reach = layer.weights[0], job.reaches.get(layer.operand.label)
        encoded = found[weight]
        if reach and encoded.basis is not PLAIN and encoded.scales is not None and len(reach.peaks) == weight.columns:
            is_table = any(use.operator.upper() in ("GATHER", "EMBEDDING_LOOKUP") for use in weight.uses)
            if (shrink := half.shrinkage(basis := encoded.basis, reach.peaks)) < 1 and not is_table:
                factors = np.ones(weight.columns, np.float32) if basis.factors is None else basis.factors
                basis = bases.setdefault((basis, shrink), replace(basis, factors=factors * np.float32(shrink)))
                found[weight] = replace(encoded, scales=encoded.scales / np.float32(shrink), basis=basis)
    return found
