"""Which steps to run for some tensors, and when each tensor can be freed."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from quantizer.runtimes.interpreter.step import Step
from tflite_schema.graph import Tensor

#: Steps in order, each with the tensors that nothing needs after it.
Schedule = list[tuple[Step, list[Tensor]]]


def schedule(steps: Sequence[Step], keep: Iterable[Tensor]) -> Schedule:
    needed: set[Tensor | None] = {None, *keep}
    backwards: Schedule = []
    for step in reversed(steps):
        last_used = []
        for tensor in (*step.operator.inputs, *step.operator.outputs):
            if tensor is not None and tensor not in needed:
                needed.add(tensor)
                last_used.append(tensor)
        backwards.append((step, last_used))
    return backwards[::-1]


def upstream(
    wanted: Collection[Tensor], makers: Mapping[Tensor, Step | None], at_hand: Callable[[Tensor], bool]
) -> tuple[list[Step], set[Tensor]] | None:
    """The steps between the tensors at hand and those wanted, and which of the former they use.

    None if the wanted ones depend on anything else.
    """
    steps: set[Step] = set()
    sources: set[Tensor] = set()
    pending: list[Tensor | Step | None] = list(wanted)
    while pending:
        item = pending.pop()
        if isinstance(item, Step):
            if item not in steps:
                steps.add(item)
                pending += (*item.after, *item.operator.inputs)
        elif item is not None:
            if at_hand(item):
                sources.add(item)
            elif item in makers:
                pending.append(makers[item])
            else:
                return None
    return sorted(steps, key=lambda step: step.position), sources


def downstream(tensor: Tensor, users: Mapping[Tensor | Step, Sequence[Step]]) -> set[Tensor]:
    """Every tensor that could change with this one."""
    reached: set[Tensor | Step] = set()
    pending: list[Tensor | Step] = [tensor]
    while pending:
        for step in users.get(pending.pop(), ()):
            if step not in reached:
                reached.update((step, *step.operator.outputs))
                pending += (step, *step.operator.outputs)
    return {item for item in reached if isinstance(item, Tensor)}
