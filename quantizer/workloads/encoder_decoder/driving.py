"""Running an encoder-decoder: the encoder once, and then the decoder along a given text or along its own."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from quantizer.core.model import EntryPoint
from quantizer.core.runner import Executor, Tap
from quantizer.numerics import Array
from quantizer.workloads.decoder.driving import Session
from quantizer.workloads.encoder_decoder.generation import Generation
from quantizer.workloads.encoder_decoder.linking import Linked


class Decoded:
    """One sample that has been through the encoder."""

    def __init__(
        self,
        linked: Linked,
        generation: Generation,
        executor: Executor,
        feeds: Mapping[str, Array],
        taps: Collection[str] = (),
        on_tap: Tap | None = None,
    ) -> None:
        self._decoder, self._generation, self._executor, self._taps = (
            linked.decoder,
            generation,
            executor,
            (taps, on_tap),
        )
        executor.reset()
        self.encoded = linked.encoded(feeds, executor[linked.encoder.signature].run(feeds, taps, on_tap))

    def along(self, tokens: Array) -> Array:
        """Return the logits that predict each of these tokens after the prompt."""
        session, prompt = self._session(), len(self._generation.prompt)
        if not self._decoder.cache:
            return session.decode(tokens[:-1])[prompt - 1 :]
        first = session.begin(tokens[:prompt])
        return np.concatenate([first, session.decode(tokens[prompt:-1])]) if len(tokens) > prompt + 1 else first

    def own_text(self, tokens: Array, logits: Array) -> Array:
        """Return what the model writes, given its logits along another's text. It runs only from where they part."""
        prompt = len(self._generation.prompt)
        for place, scores in enumerate(logits, prompt):
            if (token := self._generation.pick(scores, place)) != tokens[place]:
                return self.write([*tokens[:place], token])[0]
        return tokens

    def write(
        self, start: Sequence[int] = (), rng: Generator | None = None, count: int | None = None
    ) -> tuple[Array, Array]:
        """Return the text that goes on from `start`, and the logits of the tokens that were added after the prompt.

        With `rng` each token is drawn by its probability, and the text is kept from ending before it has `count`.
        """
        generation, session, rows = self._generation, self._session(), []
        tokens, prompt = list(start or generation.prompt[0][:1]), len(generation.prompt)
        longest = max(
            min(prompt + (count or generation.longest), generation.longest, self._decoder.context), prompt + 1
        )
        opening = len(tokens)
        while len(tokens) < longest and not (len(tokens) > prompt and tokens[-1] in generation.ends):
            (scores,) = (
                session.begin(np.array(tokens)) if len(tokens) == opening else session.decode(np.array(tokens[-1:]))
            )
            if len(tokens) >= prompt:
                rows.append(scores)
                scores = scores + rng.gumbel(size=len(scores)) if rng else scores
            tokens.append(generation.pick(scores, len(tokens), may_end=rng is None))
        return np.array(tokens), np.array(rows)

    def _session(self) -> Session:
        return Session(self._decoder, self._executor, *self._taps, self.encoded)


def joint_entry(linked: Linked) -> EntryPoint:
    """Return the ports of both halves as one call. Inputs are named by their labels, which the halves do not share."""
    decode = linked.decoder.decode
    inputs = [port for port in (*linked.encoder.inputs, *decode.inputs) if port not in linked.links]
    return replace(decode, inputs=tuple(replace(port, name=port.label) for port in inputs))


class JointRunner:
    """Implements `Runner` for `joint_entry`, so that an encoder's layers are judged by the decoder's logits."""

    def __init__(self, linked: Linked, executor: Executor) -> None:
        self._linked, self._decode = linked, linked.decoder.decode
        self._first, self._second = executor[linked.encoder.signature], executor[self._decode.signature]

    def run(
        self, feeds: Mapping[str, Array], taps: Collection[str] = (), on_tap: Tap | None = None
    ) -> dict[str, Array]:
        outputs = self._first.run({x.name: feeds[x.label] for x in self._linked.encoder.inputs}, taps, on_tap)
        fed, links = self._decoder_feeds(feeds, outputs), {port.label: port.name for port in self._linked.links}
        for label in (label for label in links if label in taps):
            if on_tap:
                on_tap(label, fed[links[label]])
        return self._second.run(fed, [label for label in taps if label not in links], on_tap)

    def compute(self, label: str, given: Mapping[str, Array]) -> Array | None:
        value = self._first.compute(label, given)
        return self._second.compute(label, given) if value is None else value

    def resume(
        self, known: Mapping[str, Array], label: str, value: Array, taps: Collection[str] = ()
    ) -> dict[str, Array] | None:
        if (outputs := self._first.resume(known, label, value)) is None:
            return self._second.resume(known, label, value)
        return self._second.run(self._decoder_feeds(known, outputs))

    def _decoder_feeds(self, by_label: Mapping[str, Array], outputs: Mapping[str, Array]) -> dict[str, Array]:
        linked = self._linked
        encoded = linked.encoded({port.name: by_label[port.label] for port in linked.encoder.inputs}, outputs)
        return {port.name: by_label[port.label] for port in self._decode.inputs if port not in linked.links} | encoded

    def reset(self) -> None:
        self._first.reset()
        self._second.reset()

    def close(self) -> None:
        """The executor closes both runners."""
