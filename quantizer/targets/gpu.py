"""LiteRT's GPU accelerator. A form is chosen only if it is right there and on the CPU, and keeps the layer there."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from quantizer.core.encoding import FLOAT16, UNCHANGED, Choice, Encoding
from quantizer.core.errors import OptionError
from quantizer.core.layers import Layer
from quantizer.core.target import step_down
from quantizer.core.timing import Rate, Rates
from quantizer.targets.litert import LiteRT
from quantizer.targets.rates import LITERT
from quantizer.targets.tflite import gpu_faults as faults
from quantizer.targets.tflite import gpu_placement as placement
from quantizer.targets.tflite.operators import facts_for
from quantizer.targets.tflite.versions import is_grouped
from tflite_schema.enums import Op
from tflite_schema.graph import Model, Operator

#: Their weight-only form is right: the GPU gathers int8 rows itself, and leaves 3-D convolutions to the CPU.
_WEIGHT_ONLY = (Op.GATHER, Op.CONV_3D, Op.CONV_3D_TRANSPOSE)
_NOT_WEIGHT_ONLY = "the GPU misreads or leaves weight-only layers, and computes hybrid ones in float"

#: Guesses, not measurements: no real GPU was timed. They take it to be ten times a CPU core, with 10 microseconds for
#: each operator. It computes hybrid layers in float, and int8 ones too, with one more pass to round the results.
_FLOAT = Rate(0.0025, 0.0045, 0.004)
_RATES = Rates(
    fast=dict.fromkeys(LITERT.fast, _FLOAT) | {"int8": _FLOAT._replace(element=2 * _FLOAT.element)},
    slow=LITERT.fast,
    operator=10_000,
)


class Gpu(LiteRT):
    rates = _RATES
    fast_path = "the GPU"
    is_timed_here = False
    has_float16 = True
    has_xnnpack = False

    def check(self, wanted: Collection[Encoding]) -> None:
        super().check(wanted)
        if "int16" in (self.input_type, self.output_type):
            raise OptionError("the GPU takes no int16 tensors; use int8, uint8 or float32 inputs and outputs")

    def objection(self, layer: Layer, encoding: Encoding) -> Choice | None:
        if encoding == UNCHANGED:
            return None
        if encoding.is_full_integer:
            if encoding.is_packed and layer.uses and layer.node.code != Op.FULLY_CONNECTED:
                return Choice(replace(encoding, bits=8), f"the GPU leaves int{encoding.bits} weights in this operator")
            return super().objection(layer, encoding)
        if found := self._gpu_objection(layer, encoding):
            return found
        found = super().objection(layer, encoding)
        # The CPU's way out of a hybrid kernel is weight-only, which would lead back here.
        if found and found.encoding.scheme == "weight-only" and layer.node.code not in _WEIGHT_ONLY:
            return Choice(FLOAT16, found.reason)
        return found

    def choose(self, layer: Layer, wanted: Encoding) -> Choice:
        if wanted.is_full_integer:
            return super().choose(layer, wanted)
        return step_down(wanted, partial(self.objection, layer))

    def is_slow(self, layer: Layer, encoding: Encoding) -> bool:
        """No encoding that it chooses moves a layer: what is off the GPU was off it in float."""
        return not placement.takes(layer.node)

    def missing_kernel(self, layer: Layer, width: int) -> str:
        operator, integer = layer.node, facts_for(layer.node.code).integer
        if width == 16:
            return "the GPU takes no int16 activations"
        if faults.is_pointwise(operator) and is_grouped(operator):
            return "the GPU ignores the groups of a quantized 1x1 convolution"
        if operator.code == Op.EMBEDDING_LOOKUP:
            return "the GPU misreads a table with one scale"
        if faults.adds_axes(operator):
            return "the GPU broadcasts int8 tensors of different ranks wrongly"
        is_too_new = integer and integer.int8 > placement.NEWEST_VERSIONS.get(operator.code, integer.int8)
        if is_too_new or (operator.code == Op.BATCH_MATMUL and faults.is_stored(operator.inputs[0])):
            return "the GPU takes it only in float"
        return super().missing_kernel(layer, width)

    def off_fast_path(self, model: Model) -> list[Operator]:
        return [operator for operator in model.operators() if not placement.takes(operator)]

    def review_for_gpu(self, model: Model, name: str) -> tuple[list[str], list[str]]:
        warnings = []
        if any(tensor.is_variable for tensor in model.tensors()):
            warnings.append("LiteRT's GPU accelerator does not load a model that keeps state in variable tensors")
        if found := faults.listed(model, lambda x: faults.quantized_fault(x) or faults.float_fault(x)):
            warnings.append(f"{name} already has what LiteRT's GPU accelerator can get wrong: {found}")
        return warnings, []

    def _gpu_objection(self, layer: Layer, encoding: Encoding) -> Choice | None:
        operator = layer.node
        if not all(weight.is_folded for weight in layer.weights):
            return Choice(UNCHANGED, "the GPU misreads an encoded weight that is also read in another way")
        if encoding == FLOAT16:
            is_table = operator.code in (Op.GATHER, Op.EMBEDDING_LOOKUP) and placement.takes(operator)
            return Choice(UNCHANGED, "the GPU leaves float16 tables to the CPU") if is_table else None
        per_channel = replace(encoding, granularity="channel", block_size=0)
        if encoding.granularity == "block":
            return Choice(per_channel, "the GPU aborts on blocks")
        if operator.code == Op.GATHER and encoding.is_packed:
            return Choice(replace(encoding, bits=8), f"the GPU misreads gathered int{encoding.bits} rows")
        if faults.is_pointwise(operator) and is_grouped(operator):
            return Choice(FLOAT16, "the GPU ignores the groups of a quantized 1x1 convolution")
        if encoding.scheme == "weight-only" and operator.code not in _WEIGHT_ONLY:
            # Depthwise layers are weight-only without anyone asking, so they need no reason.
            return Choice(replace(encoding, scheme="hybrid"), "" if layer.is_depthwise else _NOT_WEIGHT_ONLY)
        if encoding.granularity == "tensor" and (operator.code == Op.EMBEDDING_LOOKUP or is_grouped(operator)):
            # More scales are a step back up, so nothing may ask for one scale again: another reader, or an old runtime.
            allowed = step_down(per_channel, partial(super().objection, layer)).encoding
            is_free = allowed.granularity == "channel" and len(layer.weights[0].uses) == 1
            return Choice(per_channel if is_free else FLOAT16, "the GPU needs a scale for each channel here")
        return None
