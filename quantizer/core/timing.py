"""A fixed model of how long layers take. It knows no clock, so that the same input always gives the same bytes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from quantizer.core.encoding import Encoding

#: What the reference interpreter spends, in multiply-adds: on a depthwise product, on an element of an activation, on
#: fetching a weight, and on starting an operator. It does about 5e10 of them in a second.
_DEPTHWISE, _ELEMENT, _WEIGHT, _OPERATOR = 16, 30, 10, 1e6


class Phase(NamedTuple):
    """One kind of call that an application makes, such as a language model's prefill."""

    signature: str | None = None
    shapes: Mapping[str, tuple[int, ...]] = {}  # by port name; an input that is left out has its declared shape
    name: str = ""  # only where a workload has several
    repeats: int = 1  # in one sample


class Work(NamedTuple):
    """What a layer does in one run."""

    products: int = 0  # multiply-adds
    elements: int = 0  # activations that it reads and writes
    weights: int = 0  # that it reads
    is_depthwise: bool = False

    @property
    def effort(self) -> float:
        """What running it costs this tool, in multiply-adds. That decides how many samples a task can afford."""
        products = self.products * (_DEPTHWISE if self.is_depthwise else 1)
        return products + _ELEMENT * self.elements + _WEIGHT * self.weights + _OPERATOR


class Rate(NamedTuple):
    """Nanoseconds for each."""

    product: float
    depthwise_product: float
    element: float
    weight: float = 0.0  # that is decoded in every run


@dataclass(frozen=True)
class Rates:
    """By arithmetic: "float", "hybrid", "int8" or "int16x8"."""

    fast: Mapping[str, Rate]
    slow: Mapping[str, Rate]  # off the target's fast path
    weight_byte: float = 0.0  # a layer with few rows waits for its weights to arrive from memory
    operator: float = 0.0

    def nanoseconds(self, work: Work, encoding: Encoding, is_slow: bool = False) -> float:
        # Weight-only and float16 weights are decoded once, and are float from then on.
        is_float = encoding.scheme in ("unchanged", "float16", "weight-only")
        rate = (self.slow if is_slow else self.fast)["float" if is_float else encoding.scheme]
        computing = work.products * (rate.depthwise_product if work.is_depthwise else rate.product)
        waiting = work.weights * ((4 if is_float else encoding.bits / 8) * self.weight_byte + rate.weight)
        return self.operator + computing + waiting + work.elements * rate.element


class Pace(NamedTuple):
    """An estimate for a whole model."""

    nanoseconds: float
    off_fast_path: tuple[str, ...] = ()  # layers' names


@dataclass(frozen=True, slots=True)
class Latency:
    """The quantized model's time over the float model's."""

    ratio: float
    measured: bool  # on this machine's real runtime; otherwise estimated
    off_accelerator: tuple[str, ...] = ()  # the layers that quantizing took off the target's fast path
    fast_path: str = ""  # what that is called
    #: The estimate for each phase of a workload that has several: a language model's "prefill" and "decode".
    phases: dict[str, float] = field(default_factory=dict, hash=False)
    timed_on: str = ""  # "wasm" for a browser
