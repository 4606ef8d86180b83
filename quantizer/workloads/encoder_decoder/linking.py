"""Recognizing an encoder and a decoder among a model's entry points, and which of their tensors are one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from quantizer.core.metadata import Metadata
from quantizer.core.model import EntryPoint, Model, Port
from quantizer.data.export import Export
from quantizer.data.layouts import fixed_sizes
from quantizer.data.names import Kind, is_real, named_kind, words_of
from quantizer.data.roles import find_roles
from quantizer.formats.opening import member_for
from quantizer.numerics import Array
from quantizer.workloads.decoder.decoder import Decoder, fixed_length
from quantizer.workloads.decoder.signatures import cache_pairs, head_size, logits_of, role_of, slots_of, table_shapes
from quantizer.workloads.encoder_decoder.generation import MOST_TOKENS


@dataclass(frozen=True, eq=False)
class Linked:
    """An encoder, and the decoder that reads what it gives."""

    encoder: EntryPoint
    decoder: Decoder
    #: For each of the decoder's inputs that come from the encoder: one of that one's outputs, or its mask.
    links: Mapping[Port, Port]

    def encoded(self, feeds: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, Array]:
        """Return those inputs of the decoder, from one call of the encoder."""
        return {
            port.name: (outputs if source in self.encoder.outputs else feeds)[source.name]
            for port, source in self.links.items()
        }


def find_linked(model: Model, export: Export) -> Linked | None:
    """Return the encoder-decoder among the entry points, or None. A decoder with a cache is preferred."""
    entries = model.entry_points
    decoders = sorted(filter(logits_of, entries), key=lambda entry: not cache_pairs(entry)) if entries[1:] else ()
    pairs = ((encoder, decode) for decode in decoders for encoder in entries if encoder != decode)
    return next(filter(None, (_linked(model, *pair, export) for pair in pairs)), None)


def _linked(model: Model, encoder: EntryPoint, decode: EntryPoint, export: Export) -> Linked | None:
    links = {port: source for port in decode.inputs if (source := _source(port, encoder))}
    if not any(source in encoder.outputs for source in links.values()) or cache_pairs(encoder):
        return None
    member, logits, cache = member_for(model, decode), logits_of(decode), cache_pairs(decode)
    known = {port: "encoded" if port in links else _own_role(port, decode, member) for port in decode.inputs}
    roles: dict[Port, Kind] = {port: role for port, role in known.items() if role and role != "embeddings"}
    tokens, tables = [port for port in roles if roles[port] == "tokens"], table_shapes(member)
    if len(roles) < len(known) or len(tokens) != 1 or not logits or not tables:
        return None
    if any(role == "state" and port.name not in cache for port, role in roles.items()):
        return None
    vocabulary, length = max(tables)[0] if logits.dynamic[-1] else logits.shape[-1], fixed_length(tokens[0], "tokens")
    table = next((shape for shape in tables if shape[0] == vocabulary), None)
    if table is None or (length not in (1, None) if cache else length == 1 or len(logits.shape) != 3):
        return None
    # Learned positions are a second table of the same width, which no text may outrun.
    learned = min((shape[0] for shape in tables if shape[1:] == table[1:]), default=MOST_TOKENS)
    slots = slots_of(replace(decode, inputs=tuple(x for x in decode.inputs if x not in links))) if cache else length
    context, grows = min(slots or learned, MOST_TOKENS), model.format == "onnx" and not slots
    weights = sum(weight.size for weight in {weight for layer in member.layers for weight in layer.weights})
    decoder = Decoder(decode, decode, logits, cache, roles, {}, vocabulary, length or context, context, grows, weights)
    return Linked(encoder, replace(decoder, head_size=head_size(model, decode, export)), links)


def _source(port: Port, encoder: EntryPoint) -> Port | None:
    """Return the encoder's output or mask that an input of the decoder takes, if any."""
    words = set(words_of(port))
    if "mask" in words:
        masks = [each for each in encoder.inputs if named_kind(each) == "mask"]
        return masks[0] if masks and words & {"encoder", "source", "src", "pad"} else None
    if not is_real(port) or len(port.shape) < 3 or role_of(port) in ("state", "embeddings"):
        return None
    fitting = [each for each in encoder.outputs if is_real(each) and _fits(each, port)]
    named = [each for each in fitting if each.name == port.name or {"last", "hidden"} <= set(words_of(each))]
    return named[0] if named else fitting[0] if len(fitting) == 1 else None


def _fits(output: Port, port: Port) -> bool:
    sizes = zip(fixed_sizes(output), fixed_sizes(port), strict=False)
    return len(output.shape) == len(port.shape) and all(a == b or None in (a, b) for a, b in sizes)


def _own_role(port: Port, decode: EntryPoint, member: Model) -> Kind | None:
    """Return what a decoder's input takes: by its name or, where a converter only numbered it, by the graph."""
    if role := role_of(replace(port, name=port.name.replace("decoder_", ""))):
        return role
    if is_real(port):
        return "mask" if len(port.shape) == 4 and port.shape[:2] == (1, 1) and port.shape[2] == port.shape[3] else None
    if port.dtype.kind not in "iu" or len(port.shape) != 2:
        return None
    (found,) = find_roles(member.layers, replace(decode, inputs=(port,)), Metadata())
    return "tokens" if found.kind == "tokens" else None
