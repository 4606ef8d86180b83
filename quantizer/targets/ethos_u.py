"""Arm's Ethos-U: Vela compiles what it can for the NPU, and TFLite Micro runs the rest on the Cortex-M beside it."""

from collections.abc import Collection, Container

from quantizer.core.encoding import Encoding
from quantizer.core.errors import ModelError, OptionError
from quantizer.core.layers import Layer
from quantizer.targets.micro import Micro, places
from quantizer.targets.rates import ETHOS_U
from quantizer.targets.tflite import firmware, npu, npu_memory, versions
from tflite_schema.enums import Op
from tflite_schema.graph import Model, Operator


class EthosU(Micro):
    name = "ethos-u"
    default_ends = {"int8": "int8", "int16x8": "int16"}  # noqa: RUF012
    has_gelu = True  # on the NPU
    rates = ETHOS_U
    fast_path = "the NPU"
    sum_bits = 40

    @property
    def ways_to_accuracy(self) -> list[str]:
        return self.wider_ends

    def check(self, wanted: Collection[Encoding]) -> None:
        if not all(encoding.is_full_integer for encoding in wanted):
            raise OptionError("an Ethos-U runs only full-integer layers; use --scheme int8 or int16x8")
        if any(encoding.is_packed for encoding in wanted):
            raise OptionError("--target ethos-u takes only --bits 8: narrower weights crash its compiler, Vela")
        if self.allow_float:
            raise OptionError("--allow-float is for --target micro: a budget for ethos-u keeps every layer on the NPU")
        super().check(wanted)

    def runs_on_cpu(self, operator: Operator, width: int) -> bool:
        return not npu.would_take(operator, width)

    def missing_kernel(self, layer: Layer, width: int) -> str:
        if self.runs_on_cpu(layer.node, width) and not self.runs_on_cpu(layer.node, 8):
            return "the NPU takes it only in int8"
        return super().missing_kernel(layer, width)

    def is_slow(self, layer: Layer, encoding: Encoding) -> bool:
        return not encoding.is_full_integer or self.runs_on_cpu(layer.node, versions.width_of(encoding))

    def off_fast_path(self, model: Model) -> list[Operator]:
        return [operator for operator in model.operators() if not npu.takes(operator)]

    def arena_bytes(self, model: Model) -> int:
        return npu_memory.sram_bytes(model)

    def review(self, model: Model, name: str, declared: Container[str]) -> tuple[list[str], list[str]]:
        fatal = places((operator, npu.fatal(operator)) for operator in model.operators())
        fatal += [f"'{tensor.label}' is a bool input or output" for tensor in npu.fatal_ports(model)]
        if fatal:
            advice = "Change these in the source model, and leave none of them to --skip"
            raise ModelError(f"Vela would stop on {name}: {'; '.join(fatal)}. {advice}")
        left = self.off_fast_path(model)
        notes = self.review_cpu(left, name, declared)
        where = "; ".join(places((operator, "on the CPU") for operator in left)) or "every operator on the NPU"
        registering = firmware.resolver_note([*left, Operator(Op.CUSTOM, [], [], custom_code="ethos-u")])
        return [], [f"Ethos-U55 and U65: {where}", registering, *notes]
