"""Recognizing a decoder by the names and shapes of its inputs and outputs."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from quantizer.core.errors import DataError, ModelError
from quantizer.core.layers import readers_by_label
from quantizer.core.model import EntryPoint, Model, Port
from quantizer.data.export import Export
from quantizer.data.names import CACHE_WORDS, Kind, named_kind, words_of
from quantizer.workloads.decoder.decoder import Decoder, fixed_length, has_open_head, is_local

#: The prompt's length where there is a choice. It gives a token context enough, and is the commonest prefill size.
_PROMPT = 128
#: The slots given to a cache whose size the file leaves open: a window's prompt and its decoded tokens.
_OPEN_CONTEXT = 256
#: A shorter table is one of token types, not of positions.
_FEWEST_POSITIONS = 16
_SIDE_WORDS = {"past", "present", "in", "out", "input", "output", "new", "updated"}
_LOOKUPS = ("EMBEDDING_LOOKUP", "GATHER", "Gather")


class Undrivable(ModelError):
    def __init__(self, name: str, why: str) -> None:
        super().__init__(f"{name} looks like a language model, but cannot be run on text: {why}")


def find_decoder(model: Model, export: Export, chosen: EntryPoint | None = None) -> Decoder | None:
    """None for any other kind of model, or if the entry point that the user has `chosen` is not a decoder's.

    Raises Undrivable for a decoder whose inputs cannot all be filled. One without a cache may yet be an encoder with a
    head over the vocabulary, which only running it can tell.
    """
    reading = [entry for entry in model.entry_points if _text_port(entry)]
    cached = list(filter(has_cache, reading))
    if not cached or (chosen and chosen not in cached):
        plain = [entry for entry in reading if chosen in (None, entry)]
        plain = [entry for entry in plain if not _obstacle(entry, model) and _predicts_tokens(entry, model)]
        return _decoder(model, plain[0], plain[0]) if plain else None
    stepping = [entry for entry in cached if logits_of(entry) and _length(entry) in (1, None)]
    drivable = [entry for entry in stepping if not _obstacle(entry, model)]
    if not drivable:
        why = _obstacle(stepping[0], model) if stepping else "no signature takes one token and gives logits"
        raise Undrivable(model.name, why)
    decode = min(drivable, key=lambda entry: (_length(entry) is None, slots_of(entry) or 0))
    prefills = [entry for entry in cached if _caches(entry) == _caches(decode) and not _obstacle(entry, model)]
    fitting = [entry for entry in prefills if (_length(entry) or 1) + 2 <= (slots_of(decode) or math.inf)] or [decode]
    fitting = [chosen] if chosen in fitting and chosen != decode else fitting
    prefill = min(
        fitting, key=lambda entry: (_length(entry) == 1, abs(math.log((_length(entry) or _PROMPT) / _PROMPT)))
    )
    decoder = _decoder(model, prefill, decode)
    return replace(decoder, repeats=tuple(cached), head_size=head_size(model, decode, export))


def head_size(model: Model, entry: EntryPoint, export: Export) -> int | None:
    """Return the last length of a cache that leaves it open: as the settings say, or else as its attention shows."""
    caches = [port for port in entry.inputs if role_of(port) == "state" and has_open_head(port)]
    if not caches:
        return None
    with suppress(KeyError, TypeError, ValueError, DataError):
        return int(export.read("genai_config.json")["model"]["decoder"]["head_size"])
    readers = readers_by_label(model.layers)
    for attention in (layer for layer in readers[caches[0].label] if layer.operator.endswith("Attention")):
        heads = attention.node.attribute("num_heads", 0)
        if heads and (after := [layer for layer in readers[attention.outputs[0]] if layer.weights]):
            return int(after[0].weights[0].columns // heads)
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        config = export.config
        return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])
    raise Undrivable(model.name, f"nothing gives the head size of '{caches[0].name}'; put genai_config.json beside it")


def _decoder(model: Model, prefill: EntryPoint, decode: EntryPoint) -> Decoder:
    logits, cache, tables = logits_of(decode), cache_pairs(decode), _table_rows(model)
    assert logits
    roles = {port: role for entry in (prefill, decode) for port in entry.inputs if (role := role_of(port))}
    embedders = {port: found for port in roles if roles[port] == "embeddings" and (found := _embedder(port, model))}
    vocabulary = max(tables, default=0) if logits.dynamic[-1] else logits.shape[-1]
    if not vocabulary:
        raise Undrivable(model.name, f"output '{logits.name}' does not say how many tokens there are")
    # Learned positions are a second table, which no window may outrun.
    learned = min((rows for rows in tables if _FEWEST_POSITIONS <= rows < vocabulary), default=_OPEN_CONTEXT)
    context = (slots_of(decode) if cache else _length(decode)) or min(learned, _OPEN_CONTEXT)
    prompt = (_length(prefill) if cache else None) or min(_PROMPT, context // 2)
    weights = sum(weight.size for weight in {weight for layer in model.layers for weight in layer.weights})
    grows = model.format == "onnx" and slots_of(decode) is None
    return Decoder(prefill, decode, logits, cache, roles, embedders, vocabulary, prompt, context, grows, weights)


def has_cache(entry: EntryPoint) -> bool:
    return any(role_of(port) == "state" for port in entry.inputs)


def _words(port: Port) -> list[str]:
    return words_of(replace(port, name=port.name.rpartition("/")[2]))


def role_of(port: Port) -> Kind | None:
    """Return what a decoder would feed the input, or None if it would not know. Its state is its cache."""
    words, kind, rank = set(_words(port)), named_kind(port), len(port.shape)
    if words & {"encoder", "decoder"} and not words & CACHE_WORDS:  # half of a model that translates or transcribes
        return None
    fits = {
        "uses cache": True,
        "mask": rank > 0,
        "state": rank >= 3 and bool(words & CACHE_WORDS),
        "embeddings": rank >= 3,
        **dict.fromkeys(("positions", "zeros", "tokens"), rank <= 2 and port.dtype.kind in "iu"),
    }
    return kind if fits.get(kind or "") else None


def _text_port(entry: EntryPoint) -> tuple[Port, Kind] | None:
    return next(((port, role) for port in entry.inputs if (role := role_of(port)) in ("tokens", "embeddings")), None)


def _length(entry: EntryPoint) -> int | None:
    text = _text_port(entry)
    return fixed_length(*text) if text else None


def logits_of(entry: EntryPoint) -> Port | None:
    """The output so named, or else the only one that is no cache."""
    carried = cache_pairs(entry).values()
    real = [port for port in entry.outputs if port.shape and (port.dtype.kind == "f" or port.quantization)]
    others = [port for port in real if port.name not in carried and len(port.shape) <= 3]
    named = [port for port in others if "logits" in _words(port)]
    return named[0] if named else others[0] if len(others) == 1 else None


def _caches(entry: EntryPoint) -> dict[str, tuple[int, ...]]:
    return {port.name: port.shape for port in entry.inputs if role_of(port) == "state"}


def cache_pairs(entry: EntryPoint) -> dict[str, str]:
    """The two ends of a cache are named alike but for words such as "past" and "present"."""

    def stem(port: Port) -> tuple[str, ...]:
        name = " ".join(_words(port)).replace("key values", "")
        return tuple(word for word in name.split() if word not in _SIDE_WORDS)

    outputs = {stem(port): port.name for port in entry.outputs}
    caches = [port for port in entry.inputs if role_of(port) == "state"]
    return {port.name: outputs[stem(port)] for port in caches if stem(port) in outputs}


def slots_of(entry: EntryPoint) -> int | None:
    """How many tokens the cache holds; None if the file leaves that open."""
    if masks := [port for port in entry.inputs if role_of(port) == "mask" and not is_local(port)]:
        return max((port.shape[-1] for port in masks if not port.dynamic[-1]), default=None)
    caches = [port for port in entry.inputs if role_of(port) == "state"]
    if any(any(port.dynamic[1:]) for port in caches):
        return None
    # Nothing says which axis holds the slots. In real models it is the longest, since a head has 256 channels at most.
    return min(max(port.shape) for port in caches)


def _obstacle(entry: EntryPoint, model: Model) -> str:
    """Why it cannot be driven; empty if it can."""
    pairs, outputs = cache_pairs(entry), {port.name: port for port in entry.outputs}
    for port in entry.inputs:
        role = role_of(port)
        if role is None and "encoder" in _words(port):
            return f"input '{port.name}' takes what an encoder gives; give the folder that holds both"
        if role is None:
            return f"nothing says what input '{port.name}' takes"
        if role == "embeddings" and not _embedder(port, model):
            return f"input '{port.name}' takes embeddings, and no embedder came with it; give the whole bundle"
        if role in ("tokens", "embeddings") and len(port.shape) > 1 and port.shape[0] > 1:
            return f"input '{port.name}' takes {port.shape[0]} texts at once; export it with a batch of 1"
        if role == "state" and port.name not in pairs:
            return f"no output is named like the cache '{port.name}'"
        if role == "state" and not any(port.dynamic) and not _has_shape(outputs[pairs[port.name]], port.shape):
            return f"the cache '{port.name}' comes back in another shape, for the runtime to merge"
    return ""


def _has_shape(port: Port, shape: tuple[int, ...]) -> bool:
    return port.shape in ((), shape) or any(port.dynamic)


def _embedder(port: Port, model: Model) -> EntryPoint | None:
    """One that takes all the tokens at once, or else one at a time."""
    length, found = fixed_length(port, "embeddings"), dict[int | None, EntryPoint]()
    for entry in model.entry_points:
        if len(entry.inputs) == len(entry.outputs) == 1 and role_of(entry.inputs[0]) == "tokens":
            width = port.shape[2:]
            if entry.outputs[0].shape[-len(width) :] == width and len(entry.outputs[0].shape) <= len(port.shape):
                found.setdefault(_length(entry), entry)
    return found.get(length) or found.get(None) or found.get(1)


def table_shapes(model: Model) -> list[tuple[int, ...]]:
    """Return the shape of each weight whose rows are looked up."""
    return [layer.uses[0].shape for layer in model.layers if layer.operator in _LOOKUPS and layer.uses]


def _table_rows(model: Model) -> Sequence[int]:
    return [shape[0] for shape in table_shapes(model)]


def _predicts_tokens(entry: EntryPoint, model: Model) -> bool:
    """Whether it gives, at every position, a score for each row of its largest table."""
    logits = logits_of(entry)
    if not logits or len(logits.shape) != 3 or not (logits.dynamic[1] or logits.shape[1] == _length(entry)):
        return False
    if logits.dynamic[-1]:
        return "logits" in _words(logits)
    return logits.shape[-1] == max(_table_rows(model), default=0)
