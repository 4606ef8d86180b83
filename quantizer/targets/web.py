"""The browser: onnxruntime-web, which transformers.js runs on, and LiteRT.js.

tests/targets/web runs every form in Chromium.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from quantizer.core.encoding import Choice, Encoding
from quantizer.core.errors import OptionError
from quantizer.core.layers import Layer, Use
from quantizer.core.timing import Work
from quantizer.targets.gpu import Gpu
from quantizer.targets.litert import LiteRT
from quantizer.targets.onnxruntime import CONVOLUTIONS, PRODUCTS, OnnxRuntime, is_multiplied
from quantizer.targets.rates import WASM


@dataclass(frozen=True)
class Wasm(OnnxRuntime):
    """A browser's CPU, which takes all that ONNX Runtime does elsewhere, at other speeds."""

    rates = WASM
    timed_on = "wasm"
    is_timed_here = False
    fewest_nodes_unshaped = 2000


@dataclass(frozen=True)
class WebGpu(Wasm):
    """Writes what is right on wasm and on both of onnxruntime-web's WebGPU backends, with every weight on the GPU."""

    fast_path = "WebGPU"
    has_float16 = True
    gathers_words = True
    companion = "wasm"

    def check(self, wanted: Collection[Encoding]) -> None:
        if any(encoding.is_full_integer for encoding in wanted):
            raise OptionError("the older WebGPU backend gets full-integer ONNX models wrong; leave out --scheme")
        super().check(wanted)

    def objection(self, layer: Layer, encoding: Encoding) -> Choice | None:
        if encoding.has_integer_weights and encoding.bits == 8 and encoding.granularity == "block":
            per_channel = replace(encoding, granularity="channel", block_size=0)
            return Choice(per_channel, "the older WebGPU backend has no 8-bit blocks")
        if is_multiplied(encoding):  # WebGPU has no integer products but MatMulNBits
            return Choice(replace(encoding, scheme="weight-only"))
        return super().objection(layer, encoding)

    def decodes_each_run(self, use: Use, encoding: Encoding) -> bool:
        """A DequantizeLinear with a lone scale is wrong on the older backend."""
        is_plain = encoding.scheme == "weight-only" and encoding.bits == 8 and encoding.granularity != "block"
        is_product = use.operator in (*PRODUCTS, *CONVOLUTIONS) and use.is_direct
        return is_plain and is_product and use.weight.channels > 1

    def time(self, layer: Layer, encoding: Encoding, work: Work) -> float:
        is_slow = self.is_slow(layer, encoding) or any(self.decodes_each_run(use, encoding) for use in layer.uses)
        return self.rates.nanoseconds(work, encoding, is_slow)


class LiteRTJs(Gpu):
    """LiteRT.js has LiteRT's own GPU accelerator, and XNNPACK on wasm."""

    fast_path = "WebGPU"
    timed_on = "wasm"

    def time(self, layer: Layer, encoding: Encoding, work: Work) -> float:
        return LiteRT().time(layer, encoding, work)
