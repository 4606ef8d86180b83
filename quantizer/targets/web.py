"""The browser: onnxruntime-web, which transformers.js runs on, and LiteRT.js.

Every form here is right on wasm and on both of onnxruntime-web's WebGPU backends, as tests/targets/web shows.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from quantizer.core.encoding import Choice, Encoding
from quantizer.core.errors import OptionError
from quantizer.core.layers import Layer, Use
from quantizer.core.timing import Work
from quantizer.targets.gpu import Gpu
from quantizer.targets.litert import LiteRT
from quantizer.targets.onnxruntime import OnnxRuntime, is_dense, is_multiplied
from quantizer.targets.rates import WASM


@dataclass(frozen=True)
class Wasm(OnnxRuntime):
    """A browser's CPU. Its integer products are right under WebGPU too, but they are left to the CPU there."""

    rates = WASM
    timed_on = "wasm"
    is_timed_here = False
    gathers_float16 = False

    def check(self, wanted: Collection[Encoding]) -> None:
        if any(encoding.is_full_integer for encoding in wanted):
            raise OptionError(
                "onnxruntime-web's older WebGPU backend gets full-integer models wrong; leave out --scheme"
            )
        super().check(wanted)

    def objection(self, layer: Layer, encoding: Encoding) -> Choice | None:
        if encoding.has_integer_weights and encoding.bits == 8 and encoding.granularity == "block":
            return Choice(
                replace(encoding, granularity="channel", block_size=0), "the older WebGPU has no 8-bit blocks"
            )
        return super().objection(layer, encoding)


@dataclass(frozen=True)
class WebGpu(Wasm):
    """Keeps every layer with weights on WebGPU, where it stays in its few bits if it is dense or a table."""

    fast_path = "WebGPU"
    has_float16 = True
    gathers_int8 = False
    companion = "wasm"

    def objection(self, layer: Layer, encoding: Encoding) -> Choice | None:
        found = super().objection(layer, encoding)
        return found or (Choice(replace(encoding, scheme="weight-only")) if is_multiplied(encoding) else None)

    def decodes_each_run(self, use: Use, encoding: Encoding) -> bool:
        """After a DequantizeLinear, a convolution is wrong on WebGPU, and so is a lone scale on the older backend."""
        is_plain = encoding.scheme == "weight-only" and encoding.bits == 8 and encoding.granularity != "block"
        return is_plain and is_dense(use) and use.weight.channels > 1

    def time(self, layer: Layer, encoding: Encoding, work: Work) -> float:
        is_slow = self.is_slow(layer, encoding) or any(self.decodes_each_run(use, encoding) for use in layer.uses)
        return self.rates.nanoseconds(work, encoding, is_slow)


class LiteRTJs(Gpu):
    """LiteRT.js has LiteRT's own GPU accelerator, and XNNPACK on wasm."""

    fast_path = "WebGPU"
    timed_on = "wasm"

    def time(self, layer: Layer, encoding: Encoding, work: Work) -> float:
        return LiteRT().time(layer, encoding, work)
