"""The `Runner` protocol, on LiteRT."""

from collections.abc import Collection, Mapping
from functools import cached_property

from quantizer.core.model import EntryPoint
from quantizer.core.runner import Tap
from quantizer.numerics import Array
from quantizer.runtimes.interpreter.coding import decode, encode
from quantizer.runtimes.interpreter.machine import State
from quantizer.runtimes.interpreter.runner import Ends, ReferenceRunner, blaming
from quantizer.runtimes.litert.session import LiteRTSession
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Tensor


class LiteRTRunner:
    """LiteRT runs whole graphs only. Parts of one, and taps that it cannot show, are the reference interpreter's."""

    def __init__(self, session: LiteRTSession, entry: EntryPoint, name: str, state: State) -> None:
        self._session, self._entry, self._name, self._state = session, entry, name, state
        self._ends = Ends(session.model, entry, name)
        graph = self._ends.subgraph
        self._visible = {t.label: t for o in graph.operators for t in o.outputs if _is_visible(t)}
        with blaming(name):
            session.prepare(graph)

    @cached_property
    def _reference(self) -> ReferenceRunner:
        return ReferenceRunner(self._session.program, self._entry, self._name, self._state)

    def sibling(self, entry: EntryPoint) -> "LiteRTRunner":
        return LiteRTRunner(self._session, entry, self._name, self._state)

    def run(
        self, feeds: Mapping[str, Array], taps: Collection[str] = (), on_tap: Tap | None = None
    ) -> dict[str, Array]:
        ends, wanted = self._ends, set(taps if on_tap else ())
        tapped = [tensor for label, tensor in self._visible.items() if label in wanted] if wanted else []
        with blaming(self._name):
            inputs = ends.stored_inputs(feeds)
            results = self._session.run(ends.subgraph, self._in_order(inputs), ends.outputs + tapped)
            seen = inputs | dict(zip(tapped, results[len(ends.outputs) :], strict=True))
            real = {tensor.label: decode(value, tensor) for tensor, value in seen.items() if tensor.label in wanted}
            outputs = ends.real_outputs(results[: len(ends.outputs)])
        if on_tap:
            for label, value in real.items():
                on_tap(label, value)
            if others := wanted - real.keys():
                self._reference.run(feeds, others, on_tap)
        return outputs

    def run_carrying(self, feeds: Mapping[str, Array], cache: Mapping[str, str], is_first: bool) -> dict[str, Array]:
        ends = self._entry.inputs, self._entry.outputs
        inputs, outputs = ({port.name: self._ends.tensors[port.label] for port in end} for end in ends)
        carried = {inputs[name]: outputs.pop(source) for name, source in cache.items()}
        with blaming(self._name):
            given = {t: encode(feeds[name], t) for name, t in inputs.items() if is_first or t not in carried}
            results = self._session.carry(self._ends.subgraph, given, list(outputs.values()), carried)
            return {name: decode(value, t) for (name, t), value in zip(outputs.items(), results, strict=True)}

    def latency(self, feeds: Mapping[str, Array], duration: float) -> float:
        """Without the copying around an invoke. The state is left as it was."""
        with blaming(self._name):
            inputs = self._in_order(self._ends.stored_inputs(feeds))
            return self._session.latency(self._ends.subgraph, inputs, duration)

    def piece_latency(self, label: str, given: Mapping[str, Array], duration: float) -> float | None:
        tensors = self._ends.tensors
        if not tensors.keys() >= {label, *given}:
            return None
        with blaming(self._name):
            stored = {tensors[name]: encode(values, tensors[name]) for name, values in given.items()}
            return self._session.piece_latency(tensors[label], stored, duration)

    def compute(self, label: str, given: Mapping[str, Array]) -> Array | None:
        return self._reference.compute(label, given)

    def resume(
        self, known: Mapping[str, Array], label: str, value: Array, taps: Collection[str] = ()
    ) -> dict[str, Array] | None:
        return self._reference.resume(known, label, value, taps)

    def reset(self) -> None:
        self._state.clear()
        with blaming(self._name):
            self._session.reset()

    def close(self) -> None:
        self._state.clear()
        self._session.close()

    def _in_order(self, inputs: Mapping[Tensor, Array]) -> list[Array]:
        return [inputs[tensor] for tensor in self._ends.subgraph.inputs]


def _is_visible(tensor: Tensor) -> bool:
    """XNNPACK folds the unpacking of a constant, and never writes its result."""
    maker = tensor.producer
    while maker and maker.code in (Op.DEQUANTIZE, Op.DENSIFY) and (source := maker.input(0)):
        if source.data is not None:
            return False
        maker = source.producer if source.producer and source.producer.code == Op.DENSIFY != maker.code else None
    return tensor.type not in (TensorType.RESOURCE, TensorType.VARIANT)
