"""What in the graph keeps a layer out of integers, whatever the target and the samples."""

from collections.abc import Mapping
from functools import cached_property

from quantizer.core.encoding import UNCHANGED, Choice, Encoding
from quantizer.core.layers import UNUSUAL_FORM, Layer
from quantizer.formats.tflite.constants import READS_NO_VALUES, Constant
from quantizer.formats.tflite.layers import Place, bias_of
from quantizer.formats.tflite.passes.integer import lstm, svdf
from quantizer.formats.tflite.passes.integer.subgraph import size_arithmetic
from quantizer.targets.litert import LiteRT
from quantizer.targets.tflite.operators import facts_for
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Model, Operator, Tensor

#: The values of `Layer.fixed` that rule out integers. With any other, the layer gets codes of its own.
_NO_FORM = ("stored in another file", UNUSUAL_FORM)
_CODE_TYPES = (TensorType.INT8, TensorType.UINT8, TensorType.INT16)


class Chooser:
    def __init__(self, model: Model, constants: Mapping[Tensor, Constant]) -> None:
        self._model, self._constants = model, constants

    @cached_property
    def _sizes(self) -> set[Operator]:
        return size_arithmetic(self._model, self._constants)

    def __call__(self, place: Place, layer: Layer, wanted: Encoding, target: LiteRT) -> Choice:
        operator = place.operator
        ends = [tensor for tensor in (*operator.inputs, *operator.outputs) if tensor is not None]
        if operator.code in (Op.QUANTIZE, Op.DEQUANTIZE) or operator.code in READS_NO_VALUES:
            return Choice(UNCHANGED)
        if any(t.type in _CODE_TYPES and t.quantization and t not in self._constants for t in ends):
            return Choice(UNCHANGED, "already quantized")
        if not any(tensor.type == TensorType.FLOAT32 for tensor in ends):
            return Choice(UNCHANGED)
        reason = self._obstacle(place, layer)
        return target.in_float(layer, wanted, reason) if reason else target.choose(layer, wanted)

    def _obstacle(self, place: Place, layer: Layer) -> str:
        operator, facts = place.operator, facts_for(place.operator.code)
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
            return lstm.obstacle(place, self._constants)
        if operator.code == Op.SVDF:
            return svdf.obstacle(operator, self._constants)
        if any(tensor is not None and tensor.is_variable for tensor in (*operator.inputs, *operator.outputs)):
            return "uses a variable tensor"
        if facts.weights and facts.weights.bias is not None:
            if not place.uses:
                return "its weights are not constant"
            if operator.input(facts.weights.bias) is not None and bias_of(place, self._constants) is None:
                return "its bias is not a constant"
        return ""
