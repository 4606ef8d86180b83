"""The integer form that a target really runs for a layer, as far as the graph alone can tell."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.core.layers import Layer
from quantizer.core.target import Target
from quantizer.formats.tflite import targets, versions
from quantizer.formats.tflite.constants import Constant
from quantizer.formats.tflite.layers import Node, bias_of
from quantizer.formats.tflite.operators import facts_for
from quantizer.formats.tflite.passes.integer import lstm, svdf
from quantizer.formats.tflite.passes.integer.graph import READS_NO_VALUES, size_arithmetic
from quantizer.formats.tflite.releases import spelled
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Model, Operator, Tensor

#: The values of `Layer.fixed` that rule out integers. With any other, the layer gets codes of its own.
_NO_FORM = ("stored in another file", "an unusual form of the operator")
_CODE_TYPES = (TensorType.INT8, TensorType.UINT8, TensorType.INT16)
_TABLE_BYTES = 32
_INT16_SUM = 1 << 16  # so many int16 codes fill a 32-bit sum


def float_fallback(node: Node, layer: Layer, wanted: Encoding, target: Target, reason: str) -> Choice:
    """Float arithmetic, with integer weights where they can be had without costing a microcontroller its RAM."""
    if not layer.weights or layer.fixed or target.runtime == "micro":
        return Choice(UNCHANGED, reason)
    return Choice(targets.choose(node, replace(wanted, scheme="weight-only"), target).encoding, reason)


def integer_cost(node: Node, encoding: Encoding) -> int:
    """About the bytes of a layer's weights and scales, and what its bias takes beyond a float one."""
    total, is_wide = 0.0, encoding.scheme == "int16x8"
    for use in node.uses:
        bits = 16 if is_wide and node.operator.code in (Op.GATHER, Op.EMBEDDING_LOOKUP) else encoding.bits
        channels = use.site.weight.channels
        scales = 4 * channels if encoding.granularity == "channel" else 4
        total += (use.tensor.size * bits / 8 + scales + _TABLE_BYTES) / len(use.site.uses)
        if node.facts and node.facts.bias is not None:
            total += scales + _TABLE_BYTES + 4 * channels * is_wide
    return round(total)


class Chooser:
    def __init__(self, model: Model, constants: Mapping[Tensor, Constant]) -> None:
        self._model, self._constants = model, constants

    @cached_property
    def _sizes(self) -> set[Operator]:
        return size_arithmetic(self._model, self._constants)

    def __call__(self, node: Node, layer: Layer, wanted: Encoding, target: Target) -> Choice:
        operator = node.operator
        ends = [tensor for tensor in (*operator.inputs, *operator.outputs) if tensor is not None]
        if operator.code in (Op.QUANTIZE, Op.DEQUANTIZE) or operator.code in READS_NO_VALUES:
            return Choice(UNCHANGED)
        if any(t.type in _CODE_TYPES and t.quantization and t not in self._constants for t in ends):
            return Choice(UNCHANGED, "already quantized")
        if not any(tensor.type == TensorType.FLOAT32 for tensor in ends):
            return Choice(UNCHANGED)
        reason = self._obstacle(node, layer, target) or _no_kernel(node, versions.width_of(wanted), target)
        choice = _weight_form(node, wanted, target) if not reason else None
        if choice and target.runtime == "litert" and target.runtime_version:
            choice, reason = _old_enough(operator, choice, target)
        return choice or float_fallback(node, layer, wanted, target, reason)

    def _obstacle(self, node: Node, layer: Layer, target: Target) -> str:
        operator, facts = node.operator, facts_for(node.operator.code)
        if facts.integer is None:
            return "a custom operator" if operator.code == Op.CUSTOM else "no integer kernel"
        if operator in self._sizes:
            return "computes sizes, which must be exact"
        if layer.fixed in _NO_FORM:
            return layer.fixed
        if any(t in self._constants and self._constants[t].root.data is None for t in operator.inputs if t):
            return _NO_FORM[0]
        if facts.integer.rule in ("selects", "shares") and not any(
            t.type == TensorType.FLOAT32 for t in operator.outputs
        ):
            return _NO_FORM[1]
        if operator.code in lstm.CODES:
            return lstm.obstacle(node, self._constants, target)
        if operator.code == Op.SVDF:
            return svdf.obstacle(operator, self._constants)
        if any(tensor is not None and tensor.is_variable for tensor in (*operator.inputs, *operator.outputs)):
            return "uses a variable tensor"
        if facts.weights and facts.weights.bias is not None:
            if not node.uses:
                return "its weights are not constant"
            if operator.input(facts.weights.bias) is not None and bias_of(node, self._constants) is None:
                return "its bias is not a constant"
        return ""


def _no_kernel(node: Node, width: int, target: Target) -> str:
    operator, facts = node.operator, facts_for(node.operator.code)
    if facts.integer is None or not facts.integer.version(width):
        return f"no int{width} kernel"
    if target.runtime == "micro" and width not in (facts.micro or ()):
        return f"TFLite Micro has no int{width} kernel"
    if target.runtime == "micro" and width == 16 and operator.code == Op.BATCH_MATMUL and node.uses:
        return "TFLite Micro has no int16 kernel with int8 weights"
    if width == 16 and _terms(operator) > _INT16_SUM:
        return "the int16 kernel's sum could overflow"
    return ""


def _terms(operator: Operator) -> int:
    source = operator.input(0)
    if operator.code in (Op.MEAN, Op.SUM) and source and operator.outputs:
        return source.size // max(operator.outputs[0].size, 1)
    return int(operator.option("filter_width") * operator.option("filter_height") * (operator.code != Op.MAX_POOL_2D))


def _weight_form(node: Node, wanted: Encoding, target: Target) -> Choice:
    operator, facts = node.operator, facts_for(node.operator.code).integer
    if not node.uses or facts is None:
        return Choice(Encoding(wanted.scheme))
    encoding, reason = wanted, ""
    if encoding.granularity == "block":
        encoding = replace(encoding, granularity="channel", block_size=0)
        reason = "full-integer kernels take no blocks"
    if not facts.per_channel:
        encoding = replace(encoding, granularity="tensor")
    if encoding.bits == 4 and not (facts.int4 and encoding.scheme == "int8"):
        encoding, reason = replace(encoding, bits=8), f"no {encoding.scheme} kernel with int4 weights"
    if encoding.bits == 4 and operator.code == Op.FULLY_CONNECTED:
        if node.uses[0].tensor.shape[-1] % 2:
            encoding, reason = replace(encoding, bits=8), "int4 needs rows of an even length"
        elif target.runtime == "micro" and encoding.granularity == "channel":
            encoding, reason = replace(encoding, granularity="tensor"), "TFLite Micro takes one scale for int4 rows"
    return Choice(encoding, reason)


def _old_enough(operator: Operator, choice: Choice, target: Target) -> tuple[Choice | None, str]:
    """The best form that the runtime version has, and why it is not the one chosen."""
    wanted, limit = choice.encoding, target.runtime_version or ()
    reason = f"{wanted} needs runtime {spelled(versions.integer_release(operator, wanted))}"
    for encoding in (wanted, replace(wanted, bits=8), replace(wanted, bits=8, granularity="tensor")):
        if versions.integer_release(operator, encoding) <= limit:
            return Choice(encoding, choice.reason if encoding == wanted else reason), reason
    return None, reason
