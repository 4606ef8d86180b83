"""The blocks of an encoder-decoder: the encoder's, and then the decoder's over each sample's whole text at once."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from quantizer.core.blocks import Activations, Blocks, in_blocks, in_first_branch, leading_to
from quantizer.core.model import Model
from quantizer.core.runner import Executor
from quantizer.data.names import named_kind
from quantizer.data.samples import Samples
from quantizer.data.spool import Keeper
from quantizer.numerics import Array
from quantizer.workloads.encoder_decoder.linking import Linked


def linked_blocks(linked: Linked, model: Model, samples: Samples) -> Blocks | None:
    """Return them, or None if the decoder takes only one token at a time."""
    decoder, chosen = linked.decoder, list[tuple[dict[str, Array], float]]()
    if decoder.prompt < 2:
        return None
    own = [port for port in decoder.decode.inputs if port not in linked.links]
    for sample in samples:
        assert sample.tokens is not None
        fed = decoder.feeds(None, decoder.decode, sample.tokens[:-1])
        chosen.append(({port.label: fed[port.name] for port in own}, _filled(linked, sample.calls[0].feeds)))

    def start(_: Executor) -> list[Activations]:
        keepers = {port: Keeper() for port in linked.encoder.inputs}
        return [
            Activations(at, {port.label: each.hold(x.calls[0].feeds[port.name]) for port, each in keepers.items()})
            for at, x in enumerate(samples)
        ]

    def enter(activations: Activations) -> list[Activations]:
        fed = chosen[activations.sample][0]
        encoded = {port.label: activations.live[source.label] for port, source in linked.links.items()}
        return [Activations(activations.sample, encoded | {label: partial(fed.__getitem__, label) for label in fed})]

    sources = [source.label for source in linked.links.values()]
    first = leading_to(model.layers, sources)
    second = leading_to(model.layers, in_first_branch(model.layers, [decoder.logits.label]))
    padded = {label for layer in first for label in layer.outputs} | {port.label for port in linked.links}
    opening, *later = in_blocks(second)
    return Blocks(
        [*in_blocks(first, sources), replace(opening, enter=enter), *later],
        start,
        stand_for_all=True,
        filled=lambda label, sample: chosen[sample][1] if label in padded else 1.0,
    )


def _filled(linked: Linked, feeds: Mapping[str, Array]) -> float:
    """Return the share of a sequence that comes before its padding, which only repeats its last position."""
    inputs = sorted(linked.encoder.inputs, key=lambda port: (named_kind(port) != "mask", -feeds[port.name].size))
    values = feeds[inputs[0].name].squeeze()
    if values.ndim not in (1, 2) or not values.size:
        return 1.0
    steps = np.moveaxis(values, int(np.argmax(values.shape)), 0).reshape(max(values.shape), -1)
    differing = np.flatnonzero((steps != steps[-1]).any(axis=1))
    return float(differing[-1] + 1) / len(steps) if differing.size else 1.0
