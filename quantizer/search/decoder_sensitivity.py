"""The KL divergence that each layer of a decoder adds under each encoding, were it the only one quantized.

A few windows walk through the float model. At each layer a copy of them branches off through its quantized form, and
then walks on in float beside the others. Divergence grows with the square of a small error, so one encoding is
followed to the end, and the layer's others are scaled by their error where they branch off.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantizer.calibration.decoder_route import decoder_route
from quantizer.calibration.routes import Route
from quantizer.calibration.walk import CannotWalk, Stage, Walker, advance, excerpt_for, leading_to
from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.core.layers import Layer, Weight
from quantizer.core.model import Model
from quantizer.data.decoders.decoder import Decoder
from quantizer.data.samples import Samples
from quantizer.numerics import Array
from quantizer.numerics.divergence import log_softmax, small_divergence
from quantizer.numerics.encoded import Encoded
from quantizer.pipeline.forms import weight_forms
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.rewriting import preview
from quantizer.runtimes.engines import Runtime

#: Every branch takes these through the rest of the model. Two short windows rank the layers well enough: a layer that
#: is misjudged by a third is still given about the right bits.
_TOKENS, _PREDICTIONS = 256, 32
_LIKELY_TOKENS = 4096  # the rest of the vocabulary has next to no probability
_LINEAR_BITS = 4  # with fewer, an error is too large to stand for smaller ones

Key = tuple[Layer, Encoding]


@dataclass
class _Branch:
    walkers: list[Walker]
    shares: dict[Key, float]  # each encoding's error, over that of the one that is walking


def decoder_noise(job: Job, plans: Sequence[Choices], samples: Samples) -> dict[Key, Array] | None:
    """In nats a token. None if the decoder cannot be walked, or its head is not a layer with float weights."""
    decoder = samples.decoder
    assert decoder and job.calibrator
    route = decoder_route(job.model, job.reference, samples, _TOKENS, _PREDICTIONS)
    heads = [x for stage in (route.stages if route else ()) for x in stage.readers]
    if route is None or not heads or heads[-1].weights[0].channels != decoder.vocabulary:
        return None
    try:
        with job.calibrator.walking() as runtime:
            found = _Probe(job, runtime, plans).run(decoder, route, heads[-1])
    except CannotWalk:
        return None
    # The layers of the other signatures repeat those that were measured, whose noise already counts for the weight.
    measured = {weight for layer, _ in found for weight in layer.weights}
    repeats = ((x, c.encoding) for plan in plans for x, c in plan.items() if not measured.isdisjoint(x.weights))
    return {key: np.array([found.get(key, 0.0)]) for key in repeats if key[1] != UNCHANGED}


class _Probe:
    def __init__(self, job: Job, runtime: Runtime, plans: Sequence[Choices]) -> None:
        self._job, self._runtime = job, runtime
        self._encoded: dict[Layer, dict[Encoding, Mapping[Weight, Encoded]]] = {}
        for plan in plans:
            weights = {weight: job.encoder.encoded[weight, form] for weight, form in weight_forms(job, plan).items()}
            for layer, choice in plan.items():
                if layer.weights and choice.encoding != UNCHANGED and not choice.encoding.is_full_integer:
                    self._encoded.setdefault(layer, {}).setdefault(choice.encoding, weights)

    def run(self, decoder: Decoder, route: Route, head: Layer) -> dict[Key, float]:
        job, exact = self._job, route.start(self._job.reference)
        embedding = leading_to(job.model.layers, [p.label for x in decoder.embedders.values() for p in x.outputs])
        branches = self._branches(embedding, job.model, partial(self._started, route), exact)
        for done, stage in enumerate(route.stages):
            job.progress("Measuring each layer", done, len(route.stages))
            exact = stage.entered(exact)
            for branch in branches:
                branch.walkers = stage.entered(branch.walkers)
            if head in stage.readers:
                break
            part = excerpt_for(job.model, stage, exact[0])
            moved = iter(advance(self._runtime, part, stage, [*exact, *(x for b in branches for x in b.walkers)]))
            before, exact = exact, [next(moved) for _ in exact]
            for branch in branches:
                branch.walkers = [next(moved) for _ in branch.walkers]
            if part:
                through = partial(advance, self._runtime, stage=stage, walkers=before)
                branches += self._branches(stage.layers, part, through, exact)
        return self._at_head(head, exact, branches)

    def _started(self, route: Route, model: Model) -> list[Walker]:
        with self._runtime.load(model) as executor:
            return route.start(executor)

    def _quantized(self, model: Model, layer: Layer, encoding: Encoding) -> Model:
        return preview(model, self._job.target, {layer: Choice(encoding)}, self._encoded[layer][encoding], [layer])

    def _branches(
        self, layers: Sequence[Layer], part: Model, through: Callable[[Model], list[Walker]], exact: Sequence[Walker]
    ) -> list[_Branch]:
        branches = []
        for layer in (layer for layer in layers if layer in self._encoded):
            tried = {encoding: through(self._quantized(part, layer, encoding)) for encoding in self._encoded[layer]}
            errors = {encoding: _relative_error(exact, walkers) for encoding, walkers in tried.items()}
            chosen = max(errors, key=lambda encoding: (encoding.bits >= _LINEAR_BITS, errors[encoding]))
            shares = {(layer, x): error / errors[chosen] if errors[chosen] else 0.0 for x, error in errors.items()}
            branches.append(_Branch(tried[chosen], shares))
        return branches

    def _at_head(self, head: Layer, exact: Sequence[Walker], branches: Sequence[_Branch]) -> dict[Key, float]:
        """The branches' errors are multiplied by the head's weights here, which is far quicker than running it."""
        operand, stage = head.operand, Stage([head], [head], frozenset(head.outputs))
        part = excerpt_for(self._job.model, stage, exact[0])
        assert operand and part

        def rows(walkers: Sequence[Walker], label: str, width: int) -> Array:
            values = np.concatenate([walker.live[label]().reshape(-1, width) for walker in walkers])
            return values[::-1][:: max(len(values) // _PREDICTIONS, 1)].astype(np.float32)

        def logits(runtime: Runtime, model: Model) -> Array:
            return rows(advance(runtime, model, stage, exact), head.outputs[0], head.weights[0].channels)

        expected, inputs = logits(self._job.runtime, part), rows(exact, operand.label, head.weights[0].columns)
        likely = np.argsort(-np.exp(log_softmax(expected)).sum(0))[:_LIKELY_TOKENS]
        expected, weights, found = expected[:, likely], head.weights[0].matrix()[likely], dict[Key, float]()
        for branch in branches:
            error = rows(branch.walkers, operand.label, inputs.shape[1]) - inputs
            divergence = small_divergence(expected, error @ weights.T)
            found |= {key: share * divergence for key, share in branch.shares.items()}
        for encoding in self._encoded.get(head, ()):
            actual = logits(self._runtime, self._quantized(part, head, encoding))[:, likely]
            found[head, encoding] = small_divergence(expected, actual - expected)
        return {key: value if np.isfinite(value) else np.inf for key, value in found.items()}


def _relative_error(exact: Sequence[Walker], noisy: Sequence[Walker]) -> float:
    """Token by token, since the first token's activations can be a thousand times the others'."""
    total = 0.0
    for ours, theirs in zip(exact, noisy, strict=True):
        for label, held in ours.live.items():
            if held is not theirs.live[label] and (wanted := held()).dtype.kind == "f" and wanted.ndim:
                with np.errstate(all="ignore"):  # a mask holds infinities
                    wanted = wanted.astype(np.float64)
                    shares = np.square(theirs.live[label]() - wanted).sum(-1) / np.square(wanted).sum(-1)
                total += float(shares[np.isfinite(shares)].sum())
    return total
