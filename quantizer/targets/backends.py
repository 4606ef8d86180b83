"""The targets of a bundle whose models are constrained to certain backends, as those of a .litertlm can be."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.core.errors import OptionError
from quantizer.core.layers import Layer
from quantizer.core.target import Target
from quantizer.core.timing import Work
from quantizer.targets.litert import LiteRT
from quantizer.targets.registry import find_target

#: The backend that each value of `--target` stands for.
_BACKENDS = {"litert": "cpu", "gpu": "gpu", "wasm": "cpu", "web": "gpu"}
_NAMES = {"cpu": "litert", "gpu": "gpu"}
_UNKNOWN = "its backend_constraint names a backend whose kernels are not known"


def has_known_kernels(backends: Collection[str]) -> bool:
    """Tell whether there is a target for each of these backends."""
    return all(backend in _BACKENDS.values() for backend in backends)


def constrained_target(options: Mapping[str, Any], constraints: Mapping[str, tuple[str, ...]]) -> Target:
    """Return the target for a bundle, given the backends of each of its models by name, the main one first.

    A model gets forms that are right on all of its backends, unless `--target` picks one of them.
    """
    given, asked = find_target("tflite", options), _BACKENDS.get(options.get("target", ""))
    if not any(constraints.values()) or ("target" in options and not asked):  # a bundle refuses the other targets
        return given

    def own(backends: tuple[str, ...]) -> Target:
        if not backends or asked in backends:
            return given
        if not has_known_kernels(backends):
            return _Unknown()
        return find_target("tflite", {**options, "target": "gpu" if "gpu" in backends else "litert"})

    targets = {member: own(backends) for member, backends in constraints.items()}
    main, backends = next(iter(constraints.items()))
    cause, refusal = f"the backend_constraint of '{main}' is '{','.join(backends)}'", None
    if all(isinstance(target, _Unknown) for target in targets.values()):
        ways = [f"; --target {name} quantizes it for the {x} alone" for x, name in _NAMES.items() if x in backends]
        refusal = f"{cause}, and only the kernels of cpu and gpu are known{''.join(ways)}"
    elif asked and backends and asked not in backends:
        refusal = f"--target {options['target']} is for the {asked}, but {cause}; leave out --target"
    if refusal is None and len(set(targets.values())) == 1:
        return targets[main]
    return _ByMember(**vars(given), targets=targets, refusal=refusal)


class _Unknown(LiteRT):
    """A backend on which no encoding is known to be right, so that its model stays as it is."""

    is_timed_here = False

    def choose(self, layer: Layer, wanted: Encoding) -> Choice:
        return Choice(UNCHANGED, _UNKNOWN)


@dataclass(frozen=True)
class _ByMember(LiteRT):
    """Several targets as one, which passes each question about a layer to the target of the layer's model."""

    targets: Mapping[str, Target] = field(default_factory=dict)
    refusal: str | None = None  # raised only by `check`, so that the bundle can still be inspected

    fast_path = "their backend's fast kernels"
    is_timed_here = False

    def of_member(self, name: str) -> Target:
        return self.targets[name.partition("/")[0]]

    def check(self, wanted: Collection[Encoding]) -> None:
        if self.refusal:
            raise OptionError(self.refusal)
        for target in self.targets.values():
            target.check(wanted)

    def doubts(self) -> list[str]:
        kept = (member for member, target in self.targets.items() if isinstance(target, _Unknown))
        return [*super().doubts(), *(f"'{member}' was kept as it is: {_UNKNOWN}" for member in kept)]

    def faster(self, layer: Layer, wanted: Encoding) -> Choice:
        return self.of_member(layer.name).faster(layer, wanted)

    def size(self, layer: Layer, encoding: Encoding) -> int:
        return self.of_member(layer.name).size(layer, encoding)

    def time(self, layer: Layer, encoding: Encoding, work: Work) -> float:
        return self.of_member(layer.name).time(layer, encoding, work)
