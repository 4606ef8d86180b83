"""The models of a bundle as one model, so that nothing above has to know that there are several.

Each member's name is the namespace of its graph: its labels, layers and signatures all begin with it and a slash.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from quantizer.core.encoding import Choice, Encoding
from quantizer.core.errors import OptionError
from quantizer.core.graph import GraphView
from quantizer.core.layers import Layer, Weight
from quantizer.core.model import EntryPoint, Model, Releases, Rewritten
from quantizer.core.plan import Plan
from quantizer.core.target import Target
from quantizer.core.timing import Pace, Phase, Work
from quantizer.formats.containers.container import Container, Member, as_image
from quantizer.formats.containers.plans import joined, part_of
from quantizer.formats.tflite.model import TfliteModel, save_image
from quantizer.graph.preparing import attributed
from quantizer.numerics import Array
from quantizer.numerics.ranges import Distribution
from quantizer.targets.backends import has_known_kernels
from quantizer.targets.micro import Micro
from quantizer.targets.tflite import numbering
from tflite_schema.writer import Image


class Bundle:
    format = "tflite"

    def __init__(
        self,
        name: str,
        container: Container,
        places: Mapping[str, Member],
        originals: Mapping[str, TfliteModel],
        replaced: Mapping[str, TfliteModel],
        warnings: tuple[str, ...],
    ) -> None:
        self.name, self.container, self.warnings = name, container, warnings
        self._places, self._originals, self._replaced = places, originals, replaced
        #: By name, the main one first.
        self.members = {**originals, **replaced}
        #: By name, the only backends on which each may be loaded. Empty if it may be on any.
        self.backends = {member: places[member].backends for member in self.members}

    def with_members(self, members: Mapping[str, Model], name: str | None = None) -> "Bundle":
        """Return the bundle with these in the places of the members of the same names."""
        replaced = dict(self._replaced)
        for member, model in members.items():
            assert isinstance(model, TfliteModel)
            if model is not self.members[member]:
                replaced[member] = model
        if replaced == self._replaced:
            return self
        kept = self.container, self._places, self._originals
        return Bundle(name or f"the quantized {self.name}", *kept, replaced, self.warnings)

    @staticmethod
    def owner(part: Layer | Weight | str) -> str:
        """Return the name of the member that has this layer, weight, label or signature."""
        return (part if isinstance(part, str) else part.name).partition("/")[0]

    def member_of(self, part: Layer | Weight | str) -> TfliteModel:
        return self.members[self.owner(part)]

    @cached_property
    def layers(self) -> list[Layer]:
        return [layer for member in self.members.values() for layer in member.layers]

    @cached_property
    def entry_points(self) -> list[EntryPoint]:
        return [entry for member in self.members.values() for entry in member.entry_points]

    @cached_property
    def size(self) -> int:
        return self._image(with_checksums=False).size

    @property
    def _release(self) -> tuple[int, ...]:
        return max(member.needs.release for member in self.members.values())

    @property
    def runtime(self) -> str:
        return numbering.described(self._release)

    @property
    def releases(self) -> Releases:
        faults = (fault for member in self.members.values() for fault in member.releases.faults)
        return Releases(**numbering.oldest(self._release), faults=tuple(dict.fromkeys(faults)))

    @property
    def is_fitted(self) -> bool:
        return any(member.is_fitted for member in self.members.values())

    def check(self) -> None:
        for member in self.members.values():
            member.check()

    @property
    def views(self) -> dict[str, GraphView]:
        """The graphs of the members. One for a backend whose kernels are not known is left out, so that it stays."""
        return {name: member.view for name, member in self.members.items() if has_known_kernels(self.backends[name])}

    def with_views(self, views: Mapping[str, GraphView]) -> "Bundle":
        members = {name: self.members[name].with_views({"": view}) for name, view in views.items()}
        return self.with_members(members, self.name)

    def choose(self, layer: Layer, wanted: Encoding, target: Target) -> Choice:
        self._check_target(target)
        return self.member_of(layer).choose(layer, wanted, target)

    def _check_target(self, target: Target) -> None:
        if isinstance(target, Micro):
            raise OptionError(f"{self.name} is a bundle, which no microcontroller loads; leave out --target")
        if target.has_integer_ends:
            raise OptionError(
                f"{self.name} is a bundle, whose runtime feeds and reads its models as they are now; "
                "leave out --input-type and --output-type"
            )

    def work(self, phase: Phase) -> dict[Layer, Work]:
        return self._called(phase).work(phase)

    def pace(self, target: Target, phase: Phase) -> Pace:
        return self._called(phase).pace(target, phase)

    def _called(self, phase: Phase) -> TfliteModel:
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
        return Rewritten(model, (*self.warnings, *warnings), notes)

    def excerpt(self, given: Mapping[str, Array], wanted: Sequence[str]) -> Model | None:
        return self.member_of(wanted[0]).excerpt(given, wanted)

    def _image(self, with_checksums: bool = True) -> Image:
        replaced = {self._places[name]: member.image for name, member in self._replaced.items()}
        return self.container.lay_out(replaced, with_checksums) if replaced else as_image(self.container.content)

    def save(self, path: Path) -> None:
        save_image(self._image(), path)

    def to_bytes(self) -> bytes:
        return self._image().to_bytes()
