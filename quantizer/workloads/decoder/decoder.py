"""A language model's entry points, and what each of their inputs has to be given."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from quantizer.core.model import EntryPoint, Port
from quantizer.core.runner import Executor, Tap
from quantizer.data.names import Kind, words_of
from quantizer.numerics import Array


@dataclass(frozen=True, eq=False)
class Decoder:
    """A language model's signatures, and the sizes of what they take."""

    prefill: EntryPoint  # the one that reads a window's prompt. In an ONNX model it is `decode` too
    decode: EntryPoint
    logits: Port  # of `decode`
    cache: Mapping[str, str]  # by port name: the output that is fed back into each input. Empty if it has no cache
    roles: Mapping[Port, Kind]  # of every input of both
    embedders: Mapping[Port, EntryPoint]  # what turns tokens into each input of embeddings
    vocabulary: int
    prompt: int  # how many tokens `prefill` takes at once
    context: int  # how many it can attend to
    grows: bool  # whether its cache starts with no slots, and gains one for each token
    weights: int  # the number of them, which is about the multiply-adds of one token
    repeats: tuple[EntryPoint, ...] = ()  # the same model for other lengths, which no window runs
    head_size: int | None = None  # of its cache, where the file leaves that open

    @property
    def entries(self) -> tuple[EntryPoint, ...]:
        """All that a window runs."""
        return tuple(dict.fromkeys((self.decode, self.prefill, *self.embedders.values())))

    def prompt_of(self, count: int) -> int:
        """How many of a window's tokens go through `prefill`. The rest are decoded, but for the last."""
        return self.prompt if count >= self.prompt + 2 else count // 4

    def feeds(
        self,
        executor: Executor | None,
        entry: EntryPoint,
        tokens: Array,
        start: int = 0,
        taps: Collection[str] = (),
        on_tap: Tap | None = None,
        encoded: Mapping[str, Array] | None = None,
    ) -> dict[str, Array]:
        """Everything that the entry point takes for tokens at the positions from `start`, with an empty cache.

        Too few tokens are padded. The executor runs the embedder, with the taps; without one, embeddings are zero.
        `encoded` has the inputs that come from an encoder, which are zero without it.
        """
        text = next(port for port in entry.inputs if self.roles[port] in ("tokens", "embeddings"))
        ids = np.pad(tokens, (0, (fixed_length(text, self.roles[text]) or len(tokens)) - len(tokens)))
        positions = np.arange(start, start + len(ids))
        fed = {}
        for port in entry.inputs:
            match self.roles[port]:
                case "state":
                    value = self._empty_cache[port.name]
                case "tokens":
                    value = _row(ids, port)
                case "embeddings":
                    value = _embedded(executor, self.embedders[port], ids, port, taps, on_tap)
                case "positions":
                    value = _row(positions[:1] if fixed_length(port, "positions") == 1 else positions, port)
                case "encoded":
                    value = encoded[port.name] if encoded else np.zeros(port.shape)
                case "mask" if is_local(port) and len(port.shape) > 2:
                    value = self._local_mask(port, positions, start + len(tokens))
                case "mask":
                    value = self._mask(port, positions, start + len(tokens))
                case "uses cache":
                    value = np.full(port.shape, start > 0)
                case "zeros":
                    value = _row(0 * ids[: fixed_length(port, "zeros")], port)
            fed[port.name] = value.astype(_fed_type(port), copy=False)
        return fed

    def _mask(self, port: Port, positions: Array, filled: int) -> Array:
        """One row says which slots hold a token. With a row for each position, each sees the slots up to its own."""
        free_slots = positions[-1] + 1 if self.grows or not self.cache else self.context
        slots = np.arange(free_slots if port.dynamic[-1] else port.shape[-1])
        if len(port.shape) <= 2:
            return _row(slots < filled, port)
        return _as_mask(slots <= positions[:, None], port)

    def _local_mask(self, port: Port, positions: Array, filled: int) -> Array:
        """A sliding window's cache is a ring of slots. Prefill sees that ring as it was, and then its own tokens."""
        ring = next((x.shape[-1] for x in self.decode.inputs if x.name == port.name and not x.dynamic[-1]), None)
        is_beside_ring = len(positions) > 1 and ring and (port.dynamic[-1] or port.shape[-1] == ring + len(positions))
        if not ring or (len(positions) > 1 and not is_beside_ring):
            return self._mask(port, positions, filled)
        latest = positions[0] - 1 if is_beside_ring else positions[0]
        held = latest - (latest - np.arange(ring)) % ring  # the position in each slot, negative while it is empty
        held = np.r_[held, positions] if is_beside_ring else held
        distances = positions[:, None] - held
        return _as_mask((held >= 0) & (distances >= 0) & (distances < ring), port)

    @cached_property
    def _empty_cache(self) -> dict[str, Array]:
        """Zeros that are never written take no memory."""
        empty = {}
        for port in (port for port in self.decode.inputs if port.name in self.cache):
            shape, free = list(port.shape), [axis for axis, is_free in enumerate(port.dynamic) if is_free]
            if self.head_size and has_open_head(port):
                shape[free.pop()] = self.head_size
            for axis in free:
                is_slots = axis == free[-1] and axis > 0
                shape[axis] = (0 if self.grows else self.context) if is_slots else 1
            empty[port.name] = np.zeros(shape, _fed_type(port))
            empty[port.name].flags.writeable = False
        return empty


def fixed_length(port: Port, role: Kind) -> int | None:
    """How many tokens an input takes; None if any number."""
    axis = 1 if role == "embeddings" else -1
    return 1 if not port.shape else None if port.dynamic[axis] else port.shape[axis]


def is_local(port: Port) -> bool:
    """Tell whether a mask is that of the layers with a sliding window."""
    return not {"local", "sliding"}.isdisjoint(words_of(port))


def has_open_head(cache: Port) -> bool:
    """Tell whether a cache leaves open the size of a head, as well as its number of slots."""
    return len(cache.shape) == 4 and cache.dynamic[2] and cache.dynamic[3]


def _as_mask(seen: Array, port: Port) -> Array:
    """Return the input for a row of slots at each position. LiteRT-LM may have the positions before the heads."""
    values = np.where(seen, 0, -np.inf) if _fed_type(port).kind == "f" else seen
    if len(port.shape) == 4 and len(seen) > 1 and port.shape[2] == 1 and not port.dynamic[2]:
        return values[None, :, None]
    return np.ascontiguousarray(np.broadcast_to(values, (*port.shape[:-2], *seen.shape)))


def _fed_type(port: Port) -> np.dtype[np.generic]:
    return np.dtype(np.float32) if port.quantization else port.dtype


def _row(values: Array, port: Port) -> Array:
    return values.reshape(*[1] * (len(port.shape) - 1), -1) if port.shape else values.reshape(())


def _embedded(
    executor: Executor | None, embedder: EntryPoint, ids: Array, port: Port, taps: Collection[str], on_tap: Tap | None
) -> Array:
    shape = (1, len(ids), *port.shape[2:])
    if executor is None:
        return np.zeros(shape, np.float32)
    (taken,), (given,) = embedder.inputs, embedder.outputs
    parts = np.split(ids.astype(taken.dtype), len(ids) // (fixed_length(taken, "tokens") or len(ids)))
    rows = [
        executor[embedder.signature].run({taken.name: _row(part, taken)}, taps, on_tap)[given.name] for part in parts
    ]
    return np.stack(rows).reshape(shape)
