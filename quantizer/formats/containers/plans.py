"""A bundle's plan taken apart into its members' plans, and theirs put together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from quantizer.core.plan import Plan, Step

#: Gives the name of the member that a layer, a weight or a label belongs to.
Owner = Callable[[Any], str]


@dataclass(frozen=True, slots=True)
class _Within:
    """The value of a step for a whole model, where that is one member."""

    member: str
    value: Any


def part_of(plan: Plan, member: str, owner: Owner) -> Plan:
    """Return a member's part of a plan, whose tables are keyed by a layer, weight or label, or a tuple led by one."""

    def is_own(key: Any) -> bool:
        return owner(key[0] if isinstance(key, tuple) else key) == member

    parts: dict[str, Any] = {}
    for name in (each.name for each in fields(plan)):
        if isinstance(whole := getattr(plan, name), Mapping):
            parts[name] = {key: value for key, value in whole.items() if is_own(key)}
        elif isinstance(whole, frozenset):
            parts[name] = frozenset(filter(is_own, whole))
    steps = []
    for step in plan.passes:
        if isinstance(step.value, _Within):
            steps += [replace(step, value=step.value.value)] if step.value.member == member else []
        elif step.layer is None or is_own(step.layer):
            steps.append(step)
    return replace(plan, **parts, passes=tuple(steps), warnings=())


def joined(plan: Plan, parts: Mapping[str, Plan]) -> Plan:
    """Return `plan` as completed by `parts`, which are its members' plans by name."""
    whole: dict[str, Any] = {}
    for name in (each.name for each in fields(plan)):
        values = [getattr(part, name) for part in parts.values()]
        if isinstance(values[0], Mapping):
            whole[name] = {key: value for each in values for key, value in each.items()}
        elif isinstance(values[0], frozenset):
            whole[name] = frozenset().union(*values)
    steps = [
        step if step.layer else Step(step.name, None, _Within(member, step.value))
        for member, part in parts.items()
        for step in part.passes
    ]
    warnings = [warning for part in parts.values() for warning in part.warnings]
    return replace(plan, **whole, passes=tuple(steps), warnings=(*plan.warnings, *warnings))
