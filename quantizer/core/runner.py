"""What a runtime has to provide."""

from collections.abc import Callable, Collection, Mapping
from typing import Literal, NamedTuple, Protocol, Self, runtime_checkable

from quantizer.core.model import Model
from quantizer.numerics import Array
from tflite_schema.pages import release

Engine = Literal["auto", "reference", "litert"]
#: Real values, by port name.
Outputs = dict[str, Array]
_RELEASED_ELEMENTS = 1 << 16  # a smaller weight is not worth the system call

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

    def resume(
        self, known: Mapping[str, Array], label: str, value: Array, taps: Collection[str] = ()
    ) -> dict[str, Array] | None:
        """The outputs had the tensor `label` been `value`, in a run from a fresh state whose tapped tensors (the
        ports' among them) are `known`. Those of `taps` that can be had are added, by label. None if that tensor cannot
        be replaced, as inside a loop."""

    def reset(self) -> None:
        """Forget the state of recurrent operators and variables."""

    def close(self) -> None: ...


@runtime_checkable
class Carrying(Protocol):
    """A runner in another process, which can keep a large cache there from one call to the next."""

    def run_carrying(self, feeds: Mapping[str, Array], cache: Mapping[str, str], is_first: bool) -> dict[str, Array]:
        """As `run`, but the outputs that `cache` names are kept and not returned. They are the next call's inputs, in
        this runner or a sibling, so only the first call takes those from `feeds`."""


class Executor:
    """A model's runners by signature, each opened on first use. They share the model's state."""

    def __init__(self, open_runner: Callable[[str | None], Runner], model: Model | None = None) -> None:
        self._open, self._model, self._runners = open_runner, model, dict[str | None, Runner]()

    def __getitem__(self, signature: str | None) -> Runner:
        if signature not in self._runners:
            self._runners[signature] = self._open(signature)
        return self._runners[signature]

    def reset(self) -> None:
        for runner in self._runners.values():
            runner.reset()

    def close(self) -> None:
        for runner in self._runners.values():
            runner.close()

    def release(self) -> None:
        """Give back the runtime's memory and the model's mapped pages. Using it takes them again."""
        self.close()
        for weight in {weight for layer in (self._model.layers if self._model else ()) for weight in layer.weights}:
            if weight.size >= _RELEASED_ELEMENTS:
                release(weight.load())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
