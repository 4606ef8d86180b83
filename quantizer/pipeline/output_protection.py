"""Keeping full-integer quantization from flattening what a model's outputs are there to tell.

One scale for a detector's logits is set by a few huge negative ones, and one scale for a joined output by its largest
part. Either leaves too few steps where the decision lies.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.core.layers import Layer
from quantizer.evaluation.metrics.base import Fit, Share
from quantizer.evaluation.outputs import Output
from quantizer.evaluation.parts import Tails
from quantizer.formats.opening import members_of
from quantizer.numerics.ranges import Distribution
from quantizer.pipeline import planning
from quantizer.pipeline.job import Job

#: A logit this far from the threshold moves its probability by under 0.04%, less than a step of an int8 sigmoid.
_REACH = 8.0
#: Logits that span more than this get steps of over 0.25 in int8, which moves a probability by up to 6 points.
_WIDEST_SPAN = 64.0
#: A part that is this many times narrower than the whole output would lose 2 of its 8 bits, or more.
_NARROWER = 4.0
_WEIGHT_ONLY = Encoding("weight-only")
_LOGITS = "one scale would leave its logits too few steps near the threshold"
#: A score that no sample made positive would be clipped at zero, and MediaPipe would then never find a face or a hand.
_IN_BUNDLE = "the bundle's runtime needs its output beyond the range of the samples"
_PARTS = "one scale would flatten a part of the output"


def protect_outputs(job: Job, outputs: Sequence[Output], metric: str | None, keeps_snr: bool) -> Job:
    """The last layers stay float where the output is float anyway, which keeps every value.

    Logits are clipped to where the decision lies instead if `metric` is about that decision, or if the target has no
    float layers. That costs their SNR, so it is not done if the budget `keeps_snr`.
    """
    recipe = job.recipe
    if not job.calibrators or not any(request.choice.encoding.is_full_integer for request in job.requests.values()):
        return job
    rungs = planning.ladder(recipe.settings, job.target)
    may_float = job.target.output_type == "float32" and any(rung.scheme == "weight-only" for rung in rungs)
    tails, limits, floats = Tails(job.model.layers), dict[str, tuple[float, float]](), dict[Layer, str]()
    distributions = {label: each for own in job.calibrators for label, each in own.distributions.items()}
    for output in outputs:
        label = output.label
        carriers, seen = tails.carriers(label), distributions.get(label)
        if seen and may_float and output.parts:
            last = _flattening(tails, distributions, label) if tails.joined(label) else tails.chain(label)
            floats |= dict.fromkeys(last, _PARTS)
        if may_float and members_of(job.model) and job.model.format == "tflite":
            floats |= dict.fromkeys(carriers.values(), _IN_BUNDLE)
        for decision, is_asked in _decisions(output, metric) if seen else ():
            is_coarse = seen is not None and seen.high - seen.low > _WIDEST_SPAN
            is_open = all(job.requests[layer].is_open for layer in carriers.values() if layer in job.requests)
            if not keeps_snr and (is_asked or (is_coarse and not may_float and is_open)):
                limits |= dict.fromkeys(carriers, (decision - _REACH, decision + _REACH))
            elif is_coarse and may_float:
                floats |= dict.fromkeys(carriers.values(), _LOGITS)
    requests = dict(job.requests)
    guarded = {
        x for x in floats if x in requests and requests[x].is_open and requests[x].choice.encoding.is_full_integer
    }
    for layer in guarded:
        choice = Choice(_WEIGHT_ONLY if layer.weights else UNCHANGED, floats[layer])
        requests[layer] = replace(requests[layer], choice=choice)
    return replace(
        job, recipe=replace(recipe, ranges={**limits, **recipe.ranges}), requests=requests, guarded=frozenset(guarded)
    )


def _decisions(output: Output, metric: str | None) -> Iterator[tuple[float, bool]]:
    """Each logit at which the output decides something, and whether the user asked about that."""
    for task in output.tasks:
        is_asked = task.metric.name == metric
        if (
            isinstance(task.metric, Share)
            and task.metric.decision is not None
            and not task.part
            and (is_asked or task.fit == Fit.SURE)
        ):
            yield task.metric.decision, is_asked


def _flattening(tails: Tails, seen: Mapping[str, Distribution], label: str) -> Iterator[Layer]:
    """The layers from a join to the output, if one of the joined tensors is far narrower than the rest."""
    joined = tails.joined(label)
    spans = [seen[each].high - seen[each].low for each in joined if each in seen]
    inner = [layer for each in joined for layer in _flattening(tails, seen, each)]
    if inner or any(0 < span * _NARROWER < max(spans) for span in spans):
        yield from (*tails.chain(label), *inner)
