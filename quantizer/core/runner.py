"""What a runtime has to provide."""

from collections.abc import Callable, Collection, Mapping
from typing import Literal, NamedTuple, Protocol, cast, runtime_checkable

from quantizer.numerics import Array

Engine = Literal["reference", "litert"]


class _Default(str):
    __slots__ = ()


#: Equal to "reference". It is told apart by identity, since a decoder is measured on LiteRT unless an engine is named.
DEFAULT_ENGINE = cast(Engine, _Default("reference"))
#: Called with a tensor's label and its real values, each time that it is computed. Must not change the array.
Tap = Callable[[str, Array], None]


class Call(NamedTuple):
    """One run of one entry point."""

    signature: str | None  # None is the default entry point
    feeds: Mapping[str, Array]  # real values, by port name


class Runner(Protocol):
    """Runs one entry point, on real values: it quantizes float arrays given for integer tensors that have a scale,
    and dequantizes what it returns."""

    def run(
        self, feeds: Mapping[str, Array], taps: Collection[str] = (), on_tap: Tap | None = None
    ) -> dict[str, Array]:
        """Inputs by port name to outputs by port name. A tap that is never computed is passed over."""

    def compute(self, label: str, given: Mapping[str, Array]) -> Array | None:
        """One tensor from others, by label, running only what lies between them, from a fresh state.

        None if `given` does not determine it.
        """

    def resume(self, known: Mapping[str, Array], label: str, value: Array) -> dict[str, Array] | None:
        """The outputs had the tensor `label` been `value`, in a run from a fresh state whose tapped tensors (the
        ports' among them) are `known`. None if that tensor cannot be replaced, as inside a loop."""

    def reset(self) -> None:
        """Forget the state of recurrent operators and variables."""

    def close(self) -> None: ...


@runtime_checkable
class Carrying(Protocol):
    """A runner in another process, which can keep a large cache there from one call to the next."""

    def run_carrying(self, feeds: Mapping[str, Array], cache: Mapping[str, str], is_first: bool) -> dict[str, Array]:
        """As `run`, but the outputs that `cache` names are kept and not returned. They are the next call's inputs, in
        this runner or a sibling, so only the first call takes those from `feeds`."""
