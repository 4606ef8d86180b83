"""The forms in which an activation exists, and the conversions between them. Each is made once, when first read."""

import numpy as np

from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.integer.graph import Graph
from quantizer.formats.tflite.passes.integer.qparams import coded_source, stored_qparams
from quantizer.formats.tflite.passes.weights import dequantize
from quantizer.numerics.ranges import QParams
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Operator, Quantization, Tensor

_ROUNDABLE = 2.0**30  # QUANTIZE rounds to an int32 before it clamps, so more steps than this can wrap around


def set_qparams(tensor: Tensor, qparams: QParams, unsigned: bool = False) -> Tensor:
    tensor.type = TensorType.UINT8 if unsigned else TensorType.INT8 if qparams.bits == 8 else TensorType.INT16
    zero_point = qparams.zero_point + 128 * unsigned
    tensor.quantization = Quantization(np.array([qparams.scale], np.float32), np.array([zero_point], np.int64))
    return tensor


def quantize(source: Tensor, result: Tensor) -> Operator:
    return Operator(Op.QUANTIZE, [source], [result], version=2 if TensorType.INT16 in (source.type, result.type) else 1)


class Forms:
    """Takes tensors of the original graph and gives tensors of the draft. `operators` is the new run order."""

    def __init__(self, draft: Draft, graph: Graph) -> None:
        self.operators: list[Operator] = []
        self._draft, self._graph, self._twin = draft, graph, draft.twin(graph.subgraph)
        self._forms: dict[Tensor, dict[QParams | None, Tensor]] = {}  # by grid, None for float; the first is as written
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
                source = self._within_reach(tensor, source, qparams)
            forms[qparams] = self.convert(source, qparams)
        return forms[qparams]

    def convert(self, source: Tensor, qparams: QParams | None, unsigned: bool = False) -> Tensor:
        result = self.like(source, "float" if qparams is None else f"int{qparams.bits}")
        if qparams is None:
            self.operators.append(dequantize(source, result))
        else:
            self.operators.append(quantize(source, set_qparams(result, qparams, unsigned)))
        return result

    def bound(self, source: Tensor, code: int, limit: float, version: int = 1) -> Tensor:
        """The MAXIMUM or MINIMUM of a tensor and a number."""
        qparams, result = stored_qparams(source), self.like(source, "bounded")
        values = np.array(limit, np.float32) if qparams is None else qparams.encode(np.array(limit))
        constant = self._twin.add(Tensor.constant(self._draft.name("bound"), values, source.quantization))
        result.type, result.quantization = source.type, source.quantization
        self.operators.append(Operator(code, [source, constant], [result], version=version))
        return result

    def like(self, tensor: Tensor, kind: str) -> Tensor:
        return self._twin.add(Tensor(self._draft.name(kind), tensor.shape, shape_signature=tensor.shape_signature))

    def _known(self, tensor: Tensor) -> dict[QParams | None, Tensor]:
        if tensor not in self._forms:
            source = coded_source(self._graph, tensor)
            coded = {stored_qparams(source): self.written(source)} if source else {}
            self._forms[tensor] = {**coded, None: self._draft.twin(tensor)}
        return self._forms[tensor]

    def _within_reach(self, tensor: Tensor, source: Tensor, qparams: QParams) -> Tensor:
        seen, reach = self._graph.seen(tensor), _ROUNDABLE * qparams.scale
        if seen.has_infinity or seen.low < -reach:
            source = self.bound(source, Op.MAXIMUM, qparams.low)
        return self.bound(source, Op.MINIMUM, qparams.high) if seen.high > reach else source
