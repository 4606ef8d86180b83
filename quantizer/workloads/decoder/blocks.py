"""The blocks of a decoder.

Prefill takes a whole prompt at about the cost of a few decoded tokens, so the samples go as far as they can there. But
it only has to fill the cache, and so stops short of the last block and the head. From there each of some of the
prompt's positions goes on through decode, given what prefill computed for it.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from quantizer.core.blocks import Activations, Blocks, Held, in_blocks, in_first_branch, leading_to
from quantizer.core.layers import Layer
from quantizer.core.model import EntryPoint, Model
from quantizer.core.runner import Executor
from quantizer.data.samples import Samples
from quantizer.numerics import Array
from quantizer.workloads.decoder.decoder import Decoder


def decoder_blocks(
    decoder: Decoder, model: Model, executor: Executor, samples: Samples, tokens: int, decoded: int
) -> Blocks | None:
    """Return them for about that many tokens, of which `decoded` go on through decode, or None without a prefill."""
    prompts = [
        each.tokens[: decoder.prompt]
        for each in samples.spread(-(-tokens // decoder.prompt))
        if each.tokens is not None
    ]
    if decoder.prompt < 2 or any(len(prompt) < decoder.prompt for prompt in prompts):
        return None

    def start(embedding: Executor) -> list[Activations]:
        return [Activations(n, _fed(decoder, embedding, decoder.prefill, prompt)) for n, prompt in enumerate(prompts)]

    outputs = [port.label for port in decoder.prefill.outputs]
    is_merged = "uses cache" in decoder.roles.values()
    first = leading_to(model.layers, in_first_branch(model.layers, outputs) if is_merged else outputs)
    rows = _counterparts(decoder, first, leading_to(model.layers, [decoder.logits.label]))
    caches = _caches(decoder)
    rest = leading_to(model.layers, [decoder.logits.label], rows.keys() | caches.keys())
    reached = {weight for layer in first if layer.operand for weight in layer.weights}
    if decoder.prefill == decoder.decode or reached.issuperset(layer.weights[0] for layer in rest if layer.operand):
        return Blocks(in_blocks(first), start, stand_for_all=True)

    read = {label for layer in rest for label in layer.inputs}
    rows, caches = ({label: theirs for label, theirs in each.items() if label in read} for each in (rows, caches))
    stride = -(-len(prompts) * decoder.prompt // decoded)

    @cache
    def inputs(sample: int, position: int) -> dict[str, Held]:
        fed = _fed(decoder, executor, decoder.decode, prompts[sample][position : position + 1], position)
        return {label: held for label, held in fed.items() if label in read}

    def enter(activations: Activations) -> list[Activations]:
        """The cache already holds later tokens, but the mask hides them."""
        whole = {label: activations.live[theirs] for label, theirs in caches.items()}
        entered = []
        for position in range(decoder.prompt - 1 - activations.sample % stride, -1, -stride):
            own = {
                label: partial(_row, activations.live[theirs], decoder.prompt, position)
                for label, theirs in rows.items()
            }
            entered.append(Activations(activations.sample, {**inputs(activations.sample, position), **whole, **own}))
        return entered

    crossing, (opening, *later) = [*rows.values(), *caches.values()], in_blocks(rest)
    blocks = [*in_blocks(first, crossing), replace(opening, enter=enter), *later]
    return Blocks(blocks, start, stand_for_all=True)


def _fed(decoder: Decoder, executor: Executor, entry: EntryPoint, tokens: Array, start: int = 0) -> dict[str, Held]:
    feeds = decoder.feeds(executor, entry, tokens, start)
    return {port.label: partial(feeds.__getitem__, port.name) for port in entry.inputs}


def _row(held: Held, count: int, position: int) -> Array:
    values = held().reshape(-1)
    width = len(values) // count
    return values[position * width : (position + 1) * width]


def _caches(decoder: Decoder) -> dict[str, str]:
    """By label, each cache as decode updates it, and as prefill leaves it."""
    filled = {port.name: port.label for port in decoder.prefill.outputs}
    names = set(decoder.cache.values()) & filled.keys()
    return {port.label: filled[port.name] for port in decoder.decode.outputs if port.name in names}


def _counterparts(decoder: Decoder, prefill: Sequence[Layer], decode: Sequence[Layer]) -> dict[str, str]:
    """By label, the tensors of decode that are one token's row of a tensor of prefill."""
    known: dict[Hashable, int] = {}
    ours, theirs = _origins(decoder, decoder.decode, decode, known), _origins(decoder, decoder.prefill, prefill, known)
    return {label: theirs[origin] for origin, label in ours.items() if origin in theirs}


def _origins(
    decoder: Decoder, entry: EntryPoint, layers: Sequence[Layer], known: dict[Hashable, int]
) -> Mapping[int, str]:
    """Labels by how they are computed from the nearest weights, where no other is computed in the same way.

    A converter writes attention differently for one token, but leaves the residual stream alike.
    """
    embeddings = (port for port in entry.inputs if decoder.roles[port] == "embeddings")
    origins = {port.label: known.setdefault(port.name, len(known)) for port in embeddings}
    firsts = dict(origins)
    for layer in layers:
        sources = tuple(origins.get(label) for label in layer.inputs)
        if len(layer.outputs) != 1 or not (layer.weights or (sources and None not in sources)):
            continue
        if layer.operator == "RESHAPE":
            origins[layer.outputs[0]] = origins[layer.inputs[0]]
        else:
            key = layer.operator, layer.weights or sources
            origins[layer.outputs[0]] = firsts[layer.outputs[0]] = known.setdefault(key, len(known))
    counts = Counter(firsts.values())
    return {origin: label for label, origin in firsts.items() if counts[origin] == 1}
