"""The models of a bundle or a folder as one model, so that nothing above has to know that there are several.

Each member's name is the namespace of its graph: its labels, layers and signatures all begin with it and a slash.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, cast

from quantizer.core.encoding import Choice, Encoding
from quantizer.core.graph import GraphView
from quantizer.core.layers import Layer, Weight
from quantizer.core.model import EntryPoint, Model, Rewritten
from quantizer.core.plan import Plan
from quantizer.core.target import Target
from quantizer.core.timing import Pace, Phase, Work
from quantizer.formats.containers.plans import joined, part_of
from quantizer.graph.preparing import attributed
from quantizer.numerics import Array
from quantizer.numerics.ranges import Distribution


@dataclass(frozen=True, eq=False)
class Bundle:
    """What a bundle's file and a folder have in common. Each adds how its members are stored, to be a `Model`."""

    name: str
    originals: Mapping[str, Model]  # by name, the main one first
    replaced: Mapping[str, Model]
    warnings: tuple[str, ...]

    @cached_property
    def members(self) -> dict[str, Model]:
        return {**self.originals, **self.replaced}

    def with_members(self, members: Mapping[str, Model], name: str | None = None) -> Self:
        """Return the bundle with these in the places of the members of the same names."""
        changed = {member: model for member, model in members.items() if model is not self.members[member]}
        if not changed:
            return self
        return replace(self, name=name or f"the quantized {self.name}", replaced={**self.replaced, **changed})

    @staticmethod
    def owner(part: Layer | Weight | str) -> str:
        """Return the name of the member that has this layer, weight, label or signature."""
        return (part if isinstance(part, str) else part.name).partition("/")[0]

    def member_of(self, part: Layer | Weight | str) -> Model:
        return self.members[self.owner(part)]

    @cached_property
    def layers(self) -> list[Layer]:
        return [layer for member in self.members.values() for layer in member.layers]

    @cached_property
    def entry_points(self) -> list[EntryPoint]:
        return [entry for member in self.members.values() for entry in member.entry_points]

    @property
    def is_fitted(self) -> bool:
        return any(member.is_fitted for member in self.members.values())

    def check(self) -> None:
        for member in self.members.values():
            member.check()

    @property
    def views(self) -> dict[str, GraphView]:
        return {name: member.views[""] for name, member in self.members.items()}

    def with_views(self, views: Mapping[str, GraphView]) -> Self:
        members = {name: self.members[name].with_views({"": view}) for name, view in views.items()}
        return self.with_members(members, self.name)

    def choose(self, layer: Layer, wanted: Encoding, target: Target) -> Choice:
        return self.member_of(layer).choose(layer, wanted, target)

    def work(self, phase: Phase) -> dict[Layer, Work]:
        return self._called(phase).work(phase)

    def pace(self, target: Target, phase: Phase) -> Pace:
        return self._called(phase).pace(target, phase)

    def _called(self, phase: Phase) -> Model:
        return self.member_of(phase.signature or next(iter(self.members)))

    def activations(self) -> Collection[str]:
        return [label for member in self.members.values() for label in member.activations()]

    def decide(self, plan: Plan, distributions: Mapping[str, Distribution]) -> Plan:
        parts = {name: x.decide(part_of(plan, name, self.owner), distributions) for name, x in self.members.items()}
        return joined(plan, parts)

    def rewrite(self, plan: Plan) -> Rewritten:
        parts = {name: member.rewrite(part_of(plan, name, self.owner)) for name, member in self.members.items()}
        model = self.with_members({name: part.model for name, part in parts.items()})
        warnings = attributed({name: part.warnings for name, part in parts.items()})
        notes = attributed({name: part.notes for name, part in parts.items()})
        return Rewritten(cast(Model, model), (*self.warnings, *warnings), notes)

    def excerpt(self, given: Mapping[str, Array], wanted: Sequence[str]) -> Model | None:
        return self.member_of(wanted[0]).excerpt(given, wanted)
