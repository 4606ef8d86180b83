"""Running a decoder as its runtime does: a prompt through prefill, then a token at a time with the cache carried."""

from collections.abc import Collection, Mapping
from contextlib import suppress

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.core.model import EntryPoint, Model
from quantizer.core.runner import Call, Carrying, Executor, Tap
from quantizer.data.export import Export
from quantizer.numerics import Array
from quantizer.numerics.divergence import divergences
from quantizer.runtimes.engines import Runtime
from quantizer.workloads.decoder.decoder import Decoder
from quantizer.workloads.decoder.signatures import Undrivable, find_decoder

_TRIAL_TOKENS = 5
#: In nats. A wrong mask or cache gives 1 or so, and float32 rounding under 1e-6. The rest is room for 8-bit kernels.
_SAME_KL = 0.02


class Session:
    """One text going through a decoder."""

    def __init__(
        self,
        decoder: Decoder,
        executor: Executor,
        taps: Collection[str] = (),
        on_tap: Tap | None = None,
        encoded: Mapping[str, Array] | None = None,
    ) -> None:
        """`encoded` has the inputs that come from an encoder."""
        self._encoded = encoded
        self.decoder, self._executor, self._taps, self._on_tap = decoder, executor, taps, on_tap
        self._cache: dict[str, Array] = {}
        self._tokens: list[int] = []
        #: The last call. Where the runtime kept the cache to itself, the feeds hold an empty one.
        self.call = Call(None, {})

    def prefill(self, tokens: Array) -> None:
        if not self.decoder.cache:
            self._tokens += tokens.tolist()
        elif len(tokens):
            self._run(self.decoder.prefill, tokens)

    def decode(self, tokens: Array) -> Array:
        """The logits of the token after each, as rows."""
        decoder = self.decoder
        if decoder.cache:
            rows = [self._run(decoder.decode, token)[decoder.logits.name] for token in tokens.reshape(-1, 1)]
            return np.stack(rows).reshape(len(tokens), -1)
        self._tokens += tokens.tolist()
        self.call = Call(decoder.decode.signature, self._feeds(decoder.decode, np.array(self._tokens), 0))
        outputs = self._executor[self.call.signature].run(self.call.feeds, self._taps, self._on_tap)
        return outputs[decoder.logits.name][0, len(self._tokens) - len(tokens) : len(self._tokens)]

    def begin(self, tokens: Array) -> Array:
        """Take the first tokens, in one call if the model can, and return the logits of the token after them."""
        decoder = self.decoder
        if decoder.cache and decoder.grows:
            return self._run(decoder.decode, tokens)[decoder.logits.name].reshape(-1, decoder.vocabulary)[-1:]
        return self.decode(tokens)[-1:]

    def _feeds(self, entry: EntryPoint, tokens: Array, start: int) -> dict[str, Array]:
        return self.decoder.feeds(self._executor, entry, tokens, start, self._taps, self._on_tap, self._encoded)

    def _run(self, entry: EntryPoint, tokens: Array) -> dict[str, Array]:
        decoder, runner, start = self.decoder, self._executor[entry.signature], len(self._tokens)
        self.call = Call(entry.signature, self._feeds(entry, tokens, start) | self._cache)
        self._tokens += tokens.tolist()
        if isinstance(runner, Carrying) and self._on_tap is None:
            return runner.run_carrying(self.call.feeds, decoder.cache, is_first=not start)
        outputs = runner.run(self.call.feeds, self._taps, self._on_tap)
        # Only the first step computes the cache of an encoder's states. Later ones give an empty tensor for it.
        self._cache |= {name: outputs[x] for name, x in decoder.cache.items() if outputs[x].size or not start}
        return outputs


def predict(
    decoder: Decoder, executor: Executor, tokens: Array, prompt: int, encoded: Mapping[str, Array] | None = None
) -> Array:
    """The logits that follow each token after the first `prompt`."""
    session = Session(decoder, executor, encoded=encoded)
    session.prefill(tokens[:prompt])
    return session.decode(tokens[prompt:])


def open_decoder(model: Model, export: Export, chosen: EntryPoint | None = None) -> Decoder | None:
    """As `find_decoder`, but one without a cache is run, to see that no token is affected by later ones."""
    decoder = find_decoder(model, export, chosen)
    if decoder is None or decoder.cache:
        return decoder
    tokens = _trial_tokens(decoder)
    with Runtime().load(model) as executor, suppress(ModelError):
        first, second = (
            predict(decoder, executor, np.r_[tokens[:2], rest], 0)[:2] for rest in (tokens[2:], tokens[:1:-1])
        )
        return decoder if np.allclose(first, second, rtol=0, atol=1e-4 * float(np.ptp(first))) else None
    return None


def verify(decoder: Decoder, executor: Executor, name: str, encoded: Mapping[str, Array] | None = None) -> None:
    """A model that is driven wrongly still gives logits, and a quantized copy would agree with that nonsense."""
    tokens = _trial_tokens(decoder)
    prompt = min(decoder.prompt, len(tokens) - 2)
    try:
        stepped, prefilled = (predict(decoder, executor, tokens, count, encoded) for count in (0, prompt))
        forgetful = predict(decoder, executor, np.r_[(tokens[0] + 1) % decoder.vocabulary, tokens[1]], 0, encoded)
    except ModelError as error:
        raise Undrivable(name, str(error)) from error
    if not np.isfinite(stepped.max(-1)).all():
        raise Undrivable(name, "it gives NaN or infinity")
    if not divergences(stepped[prompt:], prefilled).max() <= _SAME_KL:
        raise Undrivable(name, "prefill and decode disagree, so its mask, positions or cache work in an unknown way")
    if np.array_equal(stepped[1], forgetful[1]):
        raise Undrivable(name, "earlier tokens have no effect on it, so its mask or cache works in an unknown way")


def _trial_tokens(decoder: Decoder) -> Array:
    return np.random.default_rng(0).choice(decoder.vocabulary, min(_TRIAL_TOKENS, decoder.context))
