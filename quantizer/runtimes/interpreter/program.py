"""A model made ready to run: a step for each operator that an entry point can reach."""

from collections import defaultdict
from collections.abc import Callable

from quantizer.core.errors import ModelError
from quantizer.runtimes.interpreter import limits
from quantizer.runtimes.interpreter.constants import Constants
from quantizer.runtimes.interpreter.registry import Kernel, find_kernel
from quantizer.runtimes.interpreter.schedule import Schedule, schedule
from quantizer.runtimes.interpreter.step import Step
from quantizer.targets.tflite.calls import called_indices
from tflite_schema.graph import Model, Operator, Subgraph, Tensor

#: Gives a kernel for an operator that has none.
Fallback = Callable[[Operator], Kernel]


class Program:
    def __init__(self, model: Model, fallback: Fallback | None = None) -> None:
        self.model = model
        self.constants = Constants()
        self.schedules: dict[Subgraph, Schedule] = {}
        self.tensors: dict[str, Tensor] = {}
        self.makers: dict[Tensor, Step] = {}
        self.users: dict[Tensor | Step, list[Step]] = defaultdict(list)
        self._fallback = fallback
        self._with_effects: set[Subgraph] = set()

    def load(self, subgraph: Subgraph) -> None:
        """Add a subgraph and those that it calls. Every operator without a kernel is named at once."""
        order: dict[Subgraph, int] = {}
        self._measure(subgraph, 0, order)
        new = [graph for graph in order if graph not in self.schedules]
        missing = sorted({o.kind for graph in new for o in graph.operators if find_kernel(o) is None})
        if missing and self._fallback is None:
            raise ModelError(
                f"the reference interpreter has no kernel for {', '.join(missing)}. Use LiteRT (pip install "
                "ai-edge-litert, and --engine auto or litert), or give a custom operator a kernel with "
                "quantizer.register_kernel"
            )
        for graph in new:
            self._add(graph)

    def callees(self, operator: Operator) -> list[Subgraph]:
        indices = called_indices(operator)
        if not all(0 <= index < len(self.model.subgraphs) for index in indices):
            raise ModelError(f"{operator.kind} calls a subgraph that does not exist")
        return [self.model.subgraphs[index] for index in indices]

    def _measure(self, subgraph: Subgraph, level: int, depths: dict[Subgraph, int]) -> int:
        """How deep its calls go. `depths` gains callees before their callers."""
        if level + depths.get(subgraph, 0) > limits.NESTING:
            raise ModelError(f"its subgraphs call themselves, or nest deeper than the limit of {limits.NESTING}")
        if subgraph not in depths:
            callees = [callee for operator in subgraph.operators for callee in self.callees(operator)]
            depths[subgraph] = max((1 + self._measure(callee, level + 1, depths) for callee in callees), default=0)
        return depths[subgraph]

    def _add(self, subgraph: Subgraph) -> None:
        inputs = set(subgraph.inputs)
        for tensor in subgraph.tensors:
            self.tensors[tensor.label] = tensor
            stored = tensor.data is not None or 0 in tensor.shape
            if stored and tensor.producer is None and not tensor.is_variable and tensor not in inputs:
                self.constants.add(tensor)
        steps = []
        last_to_touch: dict[Tensor | None, Step] = {}  # a variable tensor, or None for all other state
        for position, operator in enumerate(subgraph.operators):
            kernel = find_kernel(operator) or (self._fallback and self._fallback(operator))
            assert kernel
            step = Step(operator, kernel, position, self.constants)
            sources = [tensor for tensor in operator.inputs if tensor is not None]
            touched: list[Tensor | None] = [tensor for tensor in sources if tensor.is_variable]
            if kernel.effects or not self._with_effects.isdisjoint(self.callees(operator)):
                touched.append(None)
            for state in touched:
                self._with_effects.add(subgraph)
                if last_to_touch.get(state, step) is not step:
                    step.after.append(last_to_touch[state])
                last_to_touch[state] = step
            self.makers.update(dict.fromkeys(operator.outputs, step))
            if not touched and not kernel.takes_machine and all(tensor in self.constants for tensor in sources):
                for tensor in operator.outputs:
                    self.constants.add(tensor, step)
            else:
                steps.append(step)
                needs: list[Tensor | Step] = [*sources, *step.after]
                for source in needs:
                    self.users[source].append(step)
        self.schedules[subgraph] = schedule(steps, subgraph.outputs)
