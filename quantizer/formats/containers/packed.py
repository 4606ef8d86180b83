"""A bundle of .tflite models in one file, such as a .task or a .litertlm."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import cast

from quantizer.core.encoding import Choice, Encoding
from quantizer.core.errors import OptionError
from quantizer.core.graph import GraphView
from quantizer.core.layers import Layer
from quantizer.core.model import Releases
from quantizer.core.target import Target
from quantizer.formats.containers.bundle import Bundle
from quantizer.formats.containers.container import Container, Member, as_image
from quantizer.formats.tflite.model import TfliteModel, save_image
from quantizer.targets.backends import has_known_kernels
from quantizer.targets.micro import Micro
from quantizer.targets.tflite import numbering
from tflite_schema.writer import Image


@dataclass(frozen=True, eq=False)
class PackedBundle(Bundle):
    container: Container
    places: Mapping[str, Member]

    format = "tflite"

    @property
    def backends(self) -> dict[str, tuple[str, ...]]:
        """By name, the only backends on which each member may be loaded. Empty if it may be on any."""
        return {member: place.backends for member, place in self.places.items()}

    @property
    def _models(self) -> Mapping[str, TfliteModel]:
        return cast(Mapping[str, TfliteModel], self.members)

    @cached_property
    def size(self) -> int:
        return self._image(with_checksums=False).size

    @property
    def _release(self) -> tuple[int, ...]:
        return max(member.needs.release for member in self._models.values())

    @property
    def runtime(self) -> str:
        return numbering.described(self._release)

    @property
    def releases(self) -> Releases:
        faults = (fault for member in self._models.values() for fault in member.releases.faults)
        return Releases(**numbering.oldest(self._release), faults=tuple(dict.fromkeys(faults)))

    @property
    def views(self) -> dict[str, GraphView]:
        """The graphs of the members. One for a backend whose kernels are not known is left out, so that it stays."""
        return {name: x.view for name, x in self._models.items() if has_known_kernels(self.places[name].backends)}

    def choose(self, layer: Layer, wanted: Encoding, target: Target) -> Choice:
        if isinstance(target, Micro):
            raise OptionError(f"{self.name} is a bundle, which no microcontroller loads; leave out --target")
        if target.has_integer_ends:
            raise OptionError(
                f"{self.name} is a bundle, whose runtime feeds and reads its models as they are now; "
                "leave out --input-type and --output-type"
            )
        return super().choose(layer, wanted, target)

    def _image(self, with_checksums: bool = True) -> Image:
        replaced = {self.places[name]: self._models[name].image for name in self.replaced}
        return self.container.lay_out(replaced, with_checksums) if replaced else as_image(self.container.content)

    def save(self, path: Path) -> None:
        save_image(self._image(), path)

    def to_bytes(self) -> bytes:
        return self._image().to_bytes()
