"""The KL divergence that each layer of a decoder adds in each encoding, found a block at a time.

A few windows sweep through the float model. At each layer a track branches off through its quantized form, and then
goes on in float beside the others. Divergence grows with the square of a small error, so one encoding is followed to
the end, and the layer's others are scaled by their error where they branch off.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from quantizer.calibration.sweep import Sweep, Track, sweeping
from quantizer.core.blocks import Activations, Block, Blocks, leading_to
from quantizer.core.encoding import Choice, Encoding
from quantizer.core.layers import Layer, Weight
from quantizer.core.model import Model
from quantizer.data.samples import Samples
from quantizer.formats.opening import entry_point
from quantizer.numerics import Array
from quantizer.numerics.divergence import log_softmax, small_divergence
from quantizer.numerics.encoded import Encoded
from quantizer.pipeline.forms import weight_forms
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.rewriting import preview
from quantizer.workloads.decoder.signatures import has_cache
from quantizer.workloads.decoder.workload import BRIEF_PREDICTIONS

_LIKELY_TOKENS = 4096  # the rest of the vocabulary has next to no probability
_LINEAR_BITS = 4  # with fewer, an error is too large to stand for smaller ones

Key = tuple[Layer, Encoding]


def block_noise(
    job: Job, plans: Sequence[Choices], wanted: Collection[Key], samples: Samples, is_brief: bool = True
) -> dict[Key, Array] | None:
    """Return it in nats a token, or None if the decoder has no blocks, or its head is no layer with float weights."""
    logits, blocks = samples.workload.logits, samples.workload.blocks(job.model, job.reference, samples, is_brief)
    heads = [layer for block in (blocks.blocks if blocks else ()) for layer in block.readers]
    if not (logits and blocks and heads and heads[-1].weights[0].channels == logits.shape[-1]):
        return None
    found = None
    with sweeping(job.model, job.runtime, blocks, job.reference) as sweep:
        found = _Branching(job, sweep, plans, wanted).run(blocks, samples, heads[-1], is_brief)
    if found is None:
        return None
    # The layers of the other signatures repeat those that were measured, whose noise already counts for the weight.
    measured = {weight for layer, _ in found for weight in layer.weights}
    return {key: np.array([found.get(key, 0.0)]) for key in wanted if not measured.isdisjoint(key[0].weights)}


class _Branching:
    def __init__(self, job: Job, sweep: Sweep, plans: Sequence[Choices], wanted: Collection[Key]) -> None:
        self._job, self._sweep = job, sweep
        self._encoded: dict[Layer, dict[Encoding, Mapping[Weight, Encoded]]] = {}
        #: For each track, each encoding's error over that of the one that the track follows.
        self._shares: dict[Track, dict[Key, float]] = {}
        for plan in plans:
            weights = {weight: job.encoder.encoded[weight, form] for weight, form in weight_forms(job, plan).items()}
            for layer, choice in plan.items():
                if layer.weights and (layer, choice.encoding) in wanted and not choice.encoding.is_full_integer:
                    self._encoded.setdefault(layer, {}).setdefault(choice.encoding, weights)

    def run(self, blocks: Blocks, samples: Samples, head: Layer, is_brief: bool) -> dict[Key, float]:
        job, sweep, exact = self._job, self._sweep, self._sweep.exact

        def started(model: Model) -> list[Activations]:
            with sweep.runtime.load(model) as executor:
                return blocks.start(executor)

        entries = (entry_point(job.model, each) for each in samples.signatures)
        embeddings = [
            port.label for each in entries if len(each.inputs) == 1 and not has_cache(each) for port in each.outputs
        ]
        in_blocks = set(blocks.layers())
        embedders = [x for x in leading_to(job.model.layers, embeddings) if x not in in_blocks]
        sweep.tracks += self._branches(embedders, job.model, started, exact.before)
        for block in sweep.blocks(job.progress, "Measuring each layer"):
            if head in block.readers:
                break
            if part := sweep.part(block):
                through = partial(sweep.through, block=block, samples=exact.before)
                exact.after = through(part)
                for track in self._branches(block.layers, part, through, exact.after):
                    track.before, track.after = [], track.before
                    sweep.tracks.append(track)
        return self._at_head(head, is_brief)

    def _quantized(self, model: Model, layer: Layer, encoding: Encoding) -> Model:
        return preview(model, self._job.target, {layer: Choice(encoding)}, self._encoded[layer][encoding], [layer])

    def _branches(
        self,
        layers: Sequence[Layer],
        part: Model,
        through: Callable[[Model], list[Activations]],
        exact: Sequence[Activations],
    ) -> Iterator[Track]:
        for layer in (layer for layer in layers if layer in self._encoded):
            tried = {encoding: through(self._quantized(part, layer, encoding)) for encoding in self._encoded[layer]}
            errors = {encoding: _relative_error(exact, each) for encoding, each in tried.items()}
            chosen = max(errors, key=lambda encoding: (encoding.bits >= _LINEAR_BITS, errors[encoding]))
            track = Track(tried[chosen])
            self._shares[track] = {(layer, x): error / (errors[chosen] or math.inf) for x, error in errors.items()}
            yield track

    def _at_head(self, head: Layer, is_brief: bool) -> dict[Key, float]:
        """The tracks' errors are multiplied by the head's weights here, which is far quicker than running it."""
        sweep, operand, block = self._sweep, head.operand, Block([head], [head], frozenset(head.outputs))
        part, exact = sweep.part(block), sweep.exact.before
        assert operand and part

        def rows(samples: Sequence[Activations], label: str, width: int) -> Array:
            values = np.concatenate([each.live[label]().reshape(-1, width) for each in samples])
            return values[::-1][:: max(len(values) // BRIEF_PREDICTIONS, 1) if is_brief else 1].astype(np.float32)

        def logits(model: Model) -> Array:
            return rows(sweep.through(model, block, exact), head.outputs[0], head.weights[0].channels)

        expected, inputs = logits(part), rows(exact, operand.label, head.weights[0].columns)
        likely = np.argsort(-np.exp(log_softmax(expected)).sum(0))[:_LIKELY_TOKENS]
        expected, weights, found = expected[:, likely], head.weights[0].matrix()[likely], dict[Key, float]()
        for track, shares in self._shares.items():
            error = rows(track.before, operand.label, inputs.shape[1]) - inputs
            divergence = small_divergence(expected, error @ weights.T)
            found |= {key: share * divergence for key, share in shares.items()}
        for encoding in self._encoded.get(head, ()):
            actual = logits(self._quantized(part, head, encoding))[:, likely]
            found[head, encoding] = small_divergence(expected, actual - expected)
        return {key: value if np.isfinite(value) else np.inf for key, value in found.items()}


def _relative_error(exact: Sequence[Activations], noisy: Sequence[Activations]) -> float:
    """It goes token by token, since the first token's activations can be a thousand times the others'."""
    total = 0.0
    for ours, theirs in zip(exact, noisy, strict=True):
        for label, held in ours.live.items():
            if held is not theirs.live[label] and (wanted := held()).dtype.kind == "f" and wanted.ndim:
                with np.errstate(all="ignore"):  # a mask holds infinities
                    wanted = wanted.astype(np.float64)
                    shares = np.square(theirs.live[label]() - wanted).sum(-1) / np.square(wanted).sum(-1)
                total += float(shares[np.isfinite(shares)].sum())
    return total
