"""What has to run the quantized model: the questions that every target answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar

from quantizer.core.encoding import Choice, Encoding, Scheme
from quantizer.core.layers import Layer, Use
from quantizer.core.timing import Rates, Work

Version = tuple[int, ...]


@dataclass(frozen=True)
class Target(ABC):
    """A runtime or a device, with the release of it that must load the file and the types that the model takes."""

    runtime_version: Version | None = None
    input_type: str = "float32"
    output_type: str = "float32"
    allow_float: bool = False

    format: ClassVar[str]
    default_scheme: ClassVar[Scheme | None] = None  # None leaves it to the recipe
    default_ends: ClassVar[Mapping[str, str]] = {}  # the type of inputs and outputs by scheme, where it is not float
    #: Whether it decodes constants once, as it loads. If not, that costs time and working memory in every run.
    folds_constants: ClassVar[bool] = True
    has_gelu: ClassVar[bool] = True
    has_float16: ClassVar[bool] = False  # whether it may compute in half precision
    timed_on: ClassVar[str] = ""  # what its times are for, where that is not its fast path
    companion: ClassVar[str] = ""  # the name of another target, for which a folder gets files too
    rates: ClassVar[Rates]
    fast_path: ClassVar[str]  # what messages call the kernels or the accelerator that make it fast
    #: Whether this machine's processor and runtime can stand in for it, for `--max-latency`.
    is_timed_here: ClassVar[bool] = False

    @property
    def has_integer_ends(self) -> bool:
        return self.input_type != "float32" or self.output_type != "float32"

    @property
    def may_raise_to_float(self) -> bool:
        """Whether a budget may take a layer of a full-integer model back to float."""
        return True

    @property
    def ways_to_accuracy(self) -> list[str]:
        """The options that would let a budget reach further."""
        return []

    def of_member(self, name: str) -> "Target":
        """Return the target of one model of a bundle, given the name of that model or of one of its layers."""
        return self

    @abstractmethod
    def check(self, wanted: Collection[Encoding]) -> None:
        """Raise OptionError for an option that it cannot honour on any layer."""

    def doubts(self) -> list[str]:
        """Warnings of options that may not mean what the user meant."""
        return []

    @abstractmethod
    def objection(self, layer: Layer, encoding: Encoding) -> Choice | None:
        """None if the encoding is right for the layer. Otherwise the next one to try, and why."""

    def choose(self, layer: Layer, wanted: Encoding) -> Choice:
        return step_down(wanted, lambda encoding: self.objection(layer, encoding))

    def faster(self, layer: Layer, wanted: Encoding) -> Choice:
        """What to ask for in place of an encoding that would be right but slow, unless a rule insists on it."""
        return Choice(wanted)

    def paired_axes(self, layer: Layer, use: Use, encoding: Encoding) -> tuple[int, ...] | None:
        """If the weight's codes are to leave headroom for 16-bit sums, the axes along which its kernel pairs them."""
        return None

    def truncates_scales(self, layer: Layer, encoding: Encoding) -> bool:
        """Tell whether the layer's kernel may cut its weights' scales to bfloat16."""
        return False

    @abstractmethod
    def size(self, layer: Layer, encoding: Encoding) -> int:
        """About how many bytes the layer's weights would take, with their scales and the operators added for them.
        For UNCHANGED, what they take now."""

    def is_slow(self, layer: Layer, encoding: Encoding) -> bool:
        """Whether the encoding takes the layer off the fast path."""
        return False

    def time(self, layer: Layer, encoding: Encoding, work: Work) -> float:
        """About how many nanoseconds the layer would take."""
        return self.rates.nanoseconds(work, encoding, self.is_slow(layer, encoding))


def step_down(wanted: Encoding, objection: Callable[[Encoding], Choice | None]) -> Choice:
    """Fall back from `wanted` until nothing objects. The first objection is the reason."""
    encoding, reason = wanted, ""
    while fallback := objection(encoding):
        encoding, reason = fallback.encoding, reason or fallback.reason
    return Choice(encoding, reason)
