"""One model in LiteRT, with its state, shared by the runners of its signatures."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from quantizer.core.errors import OptionError
from quantizer.numerics import Array
from quantizer.runtimes.interpreter.program import Program
from quantizer.runtimes.interpreter.registry import Kernel
from quantizer.runtimes.litert.process import Process
from tflite_schema.enums import Op
from tflite_schema.graph import Model, Operator, Signature, Subgraph, Tensor

_MAIN, _TIMED, _FIRST_OPERATOR = range(3)  # slots
#: LiteRT forgets the state of these operators only when the model is loaded again.
_WITH_RESOURCES = (
    Op.ASSIGN_VARIABLE, Op.HASHTABLE_IMPORT, Op.RANDOM_UNIFORM, Op.RANDOM_STANDARD_NORMAL, Op.MULTINOMIAL,
)  # fmt: skip


class LiteRTSession:
    """A tensor is tapped by making it an output too, which keeps the model on XNNPACK."""

    def __init__(self, model: Model, threads: int, pool: list[Process] | None = None, in_float16: bool = False) -> None:
        self.model, self._threads, self._pool, self._in_float16 = model, threads, pool, in_float16
        self._indices = {tensor: index for graph in model.subgraphs for index, tensor in enumerate(graph.tensors)}
        self._has_variables = any(tensor.is_variable for tensor in model.subgraphs[0].tensors)
        self._has_resources = any(operator.code in _WITH_RESOURCES for operator in model.operators()) or any(
            tensor.is_variable for graph in model.subgraphs[1:] for tensor in graph.tensors
        )
        self._process: Process | None = None
        self._exposed: set[Tensor] = set()
        self._slots: dict[Operator, int] = {}
        self._holds_state = False

    @cached_property
    def program(self) -> Program:
        """For parts of the graph: the reference interpreter, which hands LiteRT each operator that it lacks."""
        return Program(self.model, lambda _: Kernel(self._run_alone, stored=True))

    def prepare(self, graph: Subgraph) -> None:
        """Fail now if the runtime refuses the graph. One with free input lengths has to wait for real ones."""
        process = self._started()
        if all(-1 not in (tensor.shape_signature or ()) for tensor in graph.inputs):
            process.ask(_MAIN, "allocate", shapes=[tensor.shape for tensor in graph.inputs], **self._address(graph))

    def run(self, graph: Subgraph, inputs: Sequence[Array], wanted: Sequence[Tensor]) -> list[Array]:
        process = self._started()
        if hidden := set(wanted) - self._exposed - set(graph.outputs):
            if self._holds_state:
                raise OptionError("the engine 'litert' cannot add taps while it holds state; call reset() first")
            self._exposed |= hidden
            self._load(process)
        self._holds_state = self._has_variables or self._has_resources
        return process.ask(_MAIN, "run", inputs, outputs=[self._indices[t] for t in wanted], **self._address(graph))

    def carry(
        self, graph: Subgraph, given: Mapping[Tensor, Array], wanted: Sequence[Tensor], cache: Mapping[Tensor, Tensor]
    ) -> list[Array]:
        """`cache` gives the output that feeds each of its inputs. Those are either all given, or all kept ones."""
        inputs = [*(tensor for tensor in given if tensor not in cache), *cache]
        places = {"inputs": inputs, "outputs": [*wanted, *cache.values()]}
        address = self._address(graph) | {end: [self._indices[t] for t in each] for end, each in places.items()}
        self._holds_state = self._has_variables or self._has_resources
        return self._started().ask(_MAIN, "carry", [given[t] for t in inputs if t in given], kept=len(cache), **address)

    def latency(self, graph: Subgraph, inputs: Sequence[Array], duration: float) -> float:
        process, slot = self._started(), _MAIN
        if self._exposed or self._has_variables or self._has_resources:
            process.load(slot := _TIMED, self.model)
        return float(process.ask(slot, "latency", inputs, duration=duration, **self._address(graph))[0])

    def piece_latency(self, result: Tensor, given: Mapping[Tensor, Array], duration: float) -> float | None:
        """Of just the operators between those tensors. None if they need anything else, such as a subgraph."""
        tensors, operators = dict.fromkeys([*given, result]), set[Operator]()
        for tensor in (pending := [result]):
            if tensor.producer and tensor not in given and tensor.producer not in operators:
                operators.add(tensor.producer)
                pending += filter(None, tensor.producer.inputs)
                tensors |= dict.fromkeys([*pending, *tensor.producer.outputs, *tensor.producer.intermediates])
            elif not tensor.producer and tensor not in given and _is_fed(tensor):
                return None
        if any("subgraph" in name for operator in operators for name in operator.options or ()):
            return None
        tensors |= dict.fromkeys(x for t in tensors if t.blocks for x in (t.blocks.scales, t.blocks.zero_points) if x)
        in_order = [operator for operator in self.model.operators() if operator in operators]
        process, address = self._started(), {"subgraph": 0, "inputs": list(range(len(given)))}
        process.load(_TIMED, Model([Subgraph(list(tensors), list(given), [result], in_order)]))
        return float(process.ask(_TIMED, "latency", list(given.values()), duration=duration, **address)[0])

    def reset(self) -> None:
        if self._holds_state:
            self._started().ask(_MAIN, "restart" if self._has_resources else "reset")
        self._holds_state = False

    def close(self) -> None:
        if self._process and self._process.is_alive and self._pool is not None:
            self._pool.append(self._process)
        elif self._process:
            self._process.close()
        self._process = None
        self._holds_state = False

    def _started(self) -> Process:
        """After a crash, the next call starts afresh."""
        if self._process is None or not self._process.is_alive:
            process = self._waiting() or Process(self._threads)
            self._slots, self._holds_state = {}, False
            self._load(process)
            self._process = process
        return self._process

    def _load(self, process: Process) -> None:
        model = _exposing(self.model, self._exposed)
        if self._in_float16:
            called = {each.subgraph for each in model.signatures} | {model.subgraphs[0]}

            def named(tensors: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
                return [(str(self._indices[tensor]), tensor) for tensor in dict.fromkeys(tensors)]

            graphs = ((str(at), graph) for at, graph in enumerate(model.subgraphs) if graph in called)
            model.signatures = [Signature(key, x, named(x.inputs), named(x.outputs)) for key, x in graphs]
        process.load(_MAIN, model, self._in_float16)

    def _waiting(self) -> Process | None:
        with suppress(IndexError):  # another thread may have taken the last
            return (self._pool or []).pop()
        return None

    def _address(self, graph: Subgraph) -> dict[str, Any]:
        return {"subgraph": self.model.subgraphs.index(graph), "inputs": [self._indices[t] for t in graph.inputs]}

    def _run_alone(self, *values: Array, operator: Operator) -> list[Array]:
        process = self._started()
        fed = {t: value for t, value in zip(operator.inputs, values, strict=True) if t and _is_fed(t)}
        if operator not in self._slots:
            slot = _FIRST_OPERATOR + len(self._slots)
            process.load(slot, _alone(operator, list(fed), self.model))
            self._slots[operator] = slot
        places = list(range(len(fed) + len(operator.outputs)))
        address = {"subgraph": 0, "inputs": places[: len(fed)], "outputs": places[len(fed) :]}
        return process.ask(self._slots[operator], "run", list(fed.values()), **address)


def _is_fed(tensor: Tensor) -> bool:
    return tensor.data is None and not tensor.is_variable


def _exposing(model: Model, tensors: Collection[Tensor]) -> Model:
    twins = {g: replace(g, outputs=g.outputs + [t for t in g.tensors if t in tensors]) for g in model.subgraphs}
    signatures = [replace(signature, subgraph=twins[signature.subgraph]) for signature in model.signatures]
    return replace(model, subgraphs=list(twins.values()), signatures=signatures, trailer=b"")


def _alone(operator: Operator, inputs: list[Tensor], model: Model) -> Model:
    """A model of one operator, whose tensors begin with its inputs and then its outputs."""
    used = [tensor for tensor in (*inputs, *operator.outputs, *operator.inputs, *operator.intermediates) if tensor]
    graph = Subgraph(list(dict.fromkeys(used)), inputs, operator.outputs, [operator])
    calls = any("subgraph" in name for name in operator.options or ())
    return Model([graph, *(model.subgraphs[1:] if calls else ())])
