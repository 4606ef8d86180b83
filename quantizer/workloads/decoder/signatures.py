"""Recognizing a decoder by the names and shapes of its inputs and outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace

from quantizer.core.errors import ModelError
from quantizer.core.model import EntryPoint, Model, Port
from quantizer.data.names import CACHE_WORDS, Kind, named_kind, words_of
from quantizer.workloads.decoder.decoder import Decoder, fixed_length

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


def find_decoder(model: Model, chosen: EntryPoint | None = None) -> Decoder | None:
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
    stepping = [entry for entry in cached if _logits(entry) and _length(entry) in (1, None)]
    drivable = [entry for entry in stepping if not _obstacle(entry, model)]
    if not drivable:
        why = _obstacle(stepping[0], model) if stepping else "no signature takes one token and gives logits"
        raise Undrivable(model.name, why)
    decode = min(drivable, key=lambda entry: (_length(entry) is None, _slots(entry) or 0))
    prefills = [entry for entry in cached if _caches(entry) == _caches(decode) and not _obstacle(entry, model)]
    fitting = [entry for entry in prefills if (_length(entry) or 1) + 2 <= (_slots(decode) or math.inf)] or [decode]
    fitting = [chosen] if chosen in fitting and chosen != decode else fitting
    prefill = min(
        fitting, key=lambda entry: (_length(entry) == 1, abs(math.log((_length(entry) or _PROMPT) / _PROMPT)))
    )
    return replace(_decoder(model, prefill, decode), repeats=tuple(cached))


def _decoder(model: Model, prefill: EntryPoint, decode: EntryPoint) -> Decoder:
    logits, cache, tables = _logits(decode), _cache_pairs(decode), _table_rows(model)
    assert logits
    roles = {port: role for entry in (prefill, decode) for port in entry.inputs if (role := _role(port))}
    embedders = {port: found for port in roles if roles[port] == "embeddings" and (found := _embedder(port, model))}
    vocabulary = max(tables, default=0) if logits.dynamic[-1] else logits.shape[-1]
    if not vocabulary:
        raise Undrivable(model.name, f"output '{logits.name}' does not say how many tokens there are")
    # Learned positions are a second table, which no window may outrun.
    learned = min((rows for rows in tables if _FEWEST_POSITIONS <= rows < vocabulary), default=_OPEN_CONTEXT)
    context = (_slots(decode) if cache else _length(decode)) or min(learned, _OPEN_CONTEXT)
    prompt = (_length(prefill) if cache else None) or min(_PROMPT, context // 2)
    weights = sum(weight.size for weight in {weight for layer in model.layers for weight in layer.weights})
    grows = model.format == "onnx" and _slots(decode) is None
    return Decoder(prefill, decode, logits, cache, roles, embedders, vocabulary, prompt, context, grows, weights)


def has_cache(entry: EntryPoint) -> bool:
    return any(_role(port) == "state" for port in entry.inputs)


def _words(port: Port) -> list[str]:
    return words_of(replace(port, name=port.name.rpartition("/")[2]))


def _role(port: Port) -> Kind | None:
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
    return next(((port, role) for port in entry.inputs if (role := _role(port)) in ("tokens", "embeddings")), None)


def _length(entry: EntryPoint) -> int | None:
    text = _text_port(entry)
    return fixed_length(*text) if text else None


def _logits(entry: EntryPoint) -> Port | None:
    """The output so named, or else the only one that is no cache."""
    carried = _cache_pairs(entry).values()
    real = [port for port in entry.outputs if port.shape and (port.dtype.kind == "f" or port.quantization)]
    others = [port for port in real if port.name not in carried and len(port.shape) <= 3]
    named = [port for port in others if "logits" in _words(port)]
    return named[0] if named else others[0] if len(others) == 1 else None


def _caches(entry: EntryPoint) -> dict[str, tuple[int, ...]]:
    return {port.name: port.shape for port in entry.inputs if _role(port) == "state"}


def _cache_pairs(entry: EntryPoint) -> dict[str, str]:
    """The two ends of a cache are named alike but for words such as "past" and "present"."""

    def stem(port: Port) -> tuple[str, ...]:
        name = " ".join(_words(port)).replace("key values", "")
        return tuple(word for word in name.split() if word not in _SIDE_WORDS)

    outputs = {stem(port): port.name for port in entry.outputs}
    caches = [port for port in entry.inputs if _role(port) == "state"]
    return {port.name: outputs[stem(port)] for port in caches if stem(port) in outputs}


def _slots(entry: EntryPoint) -> int | None:
    """How many tokens the cache holds; None if the file leaves that open."""
    if masks := [port for port in entry.inputs if _role(port) == "mask"]:
        return max((port.shape[-1] for port in masks if not port.dynamic[-1]), default=None)
    caches = [port for port in entry.inputs if _role(port) == "state"]
    if any(any(port.dynamic[1:]) for port in caches):
        return None
    # Nothing says which axis holds the slots. In real models it is the longest, since a head has 256 channels at most.
    return min(max(port.shape) for port in caches)


def _obstacle(entry: EntryPoint, model: Model) -> str:
    """Why it cannot be driven; empty if it can."""
    pairs, outputs = _cache_pairs(entry), {port.name: port for port in entry.outputs}
    for port in entry.inputs:
        role = _role(port)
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
        if len(entry.inputs) == len(entry.outputs) == 1 and _role(entry.inputs[0]) == "tokens":
            width = port.shape[2:]
            if entry.outputs[0].shape[-len(width) :] == width and len(entry.outputs[0].shape) <= len(port.shape):
                found.setdefault(_length(entry), entry)
    return found.get(length) or found.get(None) or found.get(1)


def _table_rows(model: Model) -> Sequence[int]:
    return [layer.uses[0].shape[0] for layer in model.layers if layer.operator in _LOOKUPS and layer.uses]


def _predicts_tokens(entry: EntryPoint, model: Model) -> bool:
    """Whether it gives, at every position, a score for each row of its largest table."""
    logits = _logits(entry)
    if not logits or len(logits.shape) != 3 or not (logits.dynamic[1] or logits.shape[1] == _length(entry)):
        return False
    if logits.dynamic[-1]:
        return "logits" in _words(logits)
    return logits.shape[-1] == max(_table_rows(model), default=0)
