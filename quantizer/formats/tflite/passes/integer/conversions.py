"""The conversions of an activation between float and its integer types. Each is made once, when first read."""

import numpy as np

from quantizer.core.plan import Plan
from quantizer.formats.tflite.constants import stored_qparams
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.integer.qparams import coded_source
from quantizer.formats.tflite.passes.weights import dequantize
from quantizer.numerics.ranges import QParams
from quantizer.targets.litert import LiteRT
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Operator, Quantization, Subgraph, Tensor


def set_qparams(tensor: Tensor, qparams: QParams, unsigned: bool = False) -> Tensor:
    tensor.type = TensorType.UINT8 if unsigned else TensorType.INT8 if qparams.bits == 8 else TensorType.INT16
    zero_point = qparams.zero_point + 128 * unsigned
    tensor.quantization = Quantization(np.array([qparams.scale], np.float32), np.array([zero_point], np.int64))
    return tensor


def quantize(source: Tensor, result: Tensor) -> Operator:
    return Operator(Op.QUANTIZE, [source], [result], version=2 if TensorType.INT16 in (source.type, result.type) else 1)


class Conversions:
    """Gives the draft's tensor for one of the original in any type. `operators` is the new run order."""

    def __init__(self, draft: Draft, subgraph: Subgraph, plan: Plan) -> None:
        self.operators: list[Operator] = []
        self._draft, self._subgraph, self._plan = draft, subgraph, plan
        assert isinstance(plan.target, LiteRT)
        self._widens = plan.target.widens_codes
        # Each tensor's forms by their parameters, with None for float. The first is the one that it is written in.
        self._forms: dict[Tensor, dict[QParams | None, Tensor]] = {}
        self._unsigned: dict[Tensor, QParams] = {}

    def write(self, tensor: Tensor, qparams: QParams, unsigned: bool = False) -> None:
        """Declare that the tensor is written as codes."""
        twin = set_qparams(self._draft.twin(tensor), qparams, unsigned)
        if unsigned:
            self._forms[tensor], self._unsigned[tensor] = {}, qparams
        else:
            self._forms[tensor] = {qparams: twin}

    def alias(self, tensor: Tensor, form: Tensor) -> None:
        """Declare that a quantized tensor of the original is held by another in the draft."""
        self._forms[tensor] = {stored_qparams(tensor): form}

    def written(self, tensor: Tensor) -> Tensor:
        return next(iter(self._known(tensor).values()), None) or self._draft.twin(tensor)

    def read(self, tensor: Tensor, qparams: QParams | None) -> Tensor:
        forms = self._known(tensor)
        if qparams not in forms:
            if not forms and qparams is not None:  # unsigned codes convert to nothing but signed ones
                signed = self._unsigned[tensor]
                forms[signed] = self.convert(self._draft.twin(tensor), signed)
                return self.read(tensor, qparams)
            source = self.written(tensor)
            if qparams is not None and source.type == TensorType.FLOAT32:
                source = self._clamped(tensor, source, qparams)
            elif qparams is not None and qparams.bits > 8 and source.type == TensorType.INT8 and not self._widens:
                source = self.read(tensor, None)
            forms[qparams] = self.convert(source, qparams)
        return forms[qparams]

    def convert(self, source: Tensor, qparams: QParams | None, unsigned: bool = False) -> Tensor:
        result = self._draft.like(self._subgraph, source, "float" if qparams is None else f"int{qparams.bits}")
        if qparams is None:
            self.operators.append(dequantize(source, result))
        else:
            self.operators.append(quantize(source, set_qparams(result, qparams, unsigned)))
        return result

    def bound(self, source: Tensor, code: int, limit: float, version: int = 1) -> Tensor:
        """Add the MAXIMUM or MINIMUM of a tensor and a number, and return its result."""
        qparams, result = stored_qparams(source), self._draft.like(self._subgraph, source, "bounded")
        values = np.array(limit, np.float32) if qparams is None else qparams.encode(np.array(limit))
        constant = self._draft.constant(self._subgraph, "bound", values)
        result.type, result.quantization, constant.quantization = source.type, source.quantization, source.quantization
        self.operators.append(Operator(code, [source, constant], [result], version=version))
        return result

    def _known(self, tensor: Tensor) -> dict[QParams | None, Tensor]:
        if tensor not in self._forms:
            source = coded_source(self._draft.constants, tensor)
            coded = {stored_qparams(source): self.written(source)} if source else {}
            self._forms[tensor] = {**coded, None: self._draft.twin(tensor)}
        return self._forms[tensor]

    def _clamped(self, tensor: Tensor, source: Tensor, qparams: QParams) -> Tensor:
        from_below, from_above = self._plan.clamps[tensor.label, qparams]
        if from_below:
            source = self.bound(source, Op.MAXIMUM, qparams.low)
        return self.bound(source, Op.MINIMUM, qparams.high) if from_above else source
