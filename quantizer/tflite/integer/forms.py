"""The forms in which an activation exists, and the conversions between them. Each is made once, when first read."""

import numpy as np

from quantizer.numerics.ranges import Grid
from quantizer.tflite.draft import Draft
from quantizer.tflite.integer.graph import Graph
from quantizer.tflite.integer.grids import coded_source, stored_grid
from quantizer.tflite.weights_pass import dequantize
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Operator, Quantization, Tensor

_ROUNDABLE = 2.0**30  # QUANTIZE rounds to an int32 before it clamps, so more steps than this can wrap around


def put_on_grid(tensor: Tensor, grid: Grid, unsigned: bool = False) -> Tensor:
    tensor.type = TensorType.UINT8 if unsigned else TensorType.INT8 if grid.bits == 8 else TensorType.INT16
    zero_point = grid.zero_point + 128 * unsigned
    tensor.quantization = Quantization(np.array([grid.scale], np.float32), np.array([zero_point], np.int64))
    return tensor


def quantize(source: Tensor, result: Tensor) -> Operator:
    return Operator(Op.QUANTIZE, [source], [result], version=2 if TensorType.INT16 in (source.type, result.type) else 1)


class Forms:
    """Takes tensors of the original graph and gives tensors of the draft. `operators` is the new run order."""

    def __init__(self, draft: Draft, graph: Graph) -> None:
        self.operators: list[Operator] = []
        self._draft, self._graph, self._twin = draft, graph, draft.twin(graph.subgraph)
        self._forms: dict[Tensor, dict[Grid | None, Tensor]] = {}  # by grid, None for float; the first is as written
        self._unsigned: dict[Tensor, Grid] = {}

    def write(self, tensor: Tensor, grid: Grid, unsigned: bool = False) -> None:
        """Declare that the tensor is written as codes."""
        twin = put_on_grid(self._draft.twin(tensor), grid, unsigned)
        if unsigned:
            self._forms[tensor], self._unsigned[tensor] = {}, grid
        else:
            self._forms[tensor] = {grid: twin}

    def alias(self, tensor: Tensor, form: Tensor) -> None:
        """Declare that a quantized tensor of the original is held by another in the draft."""
        self._forms[tensor] = {stored_grid(tensor): form}

    def written(self, tensor: Tensor) -> Tensor:
        return next(iter(self._known(tensor).values()), None) or self._draft.twin(tensor)

    def read(self, tensor: Tensor, grid: Grid | None) -> Tensor:
        forms = self._known(tensor)
        if grid not in forms:
            if not forms and grid is not None:  # unsigned codes convert to nothing but signed ones
                signed = self._unsigned[tensor]
                forms[signed] = self.convert(self._draft.twin(tensor), signed)
                return self.read(tensor, grid)
            source = self.written(tensor)
            if grid is not None and source.type == TensorType.FLOAT32:
                source = self._within_reach(tensor, source, grid)
            forms[grid] = self.convert(source, grid)
        return forms[grid]

    def convert(self, source: Tensor, grid: Grid | None, unsigned: bool = False) -> Tensor:
        result = self.like(source, "float" if grid is None else f"int{grid.bits}")
        if grid is None:
            self.operators.append(dequantize(source, result))
        else:
            self.operators.append(quantize(source, put_on_grid(result, grid, unsigned)))
        return result

    def bound(self, source: Tensor, code: int, limit: float, version: int = 1) -> Tensor:
        """The MAXIMUM or MINIMUM of a tensor and a number."""
        grid, result = stored_grid(source), self.like(source, "bounded")
        values = np.array(limit, np.float32) if grid is None else grid.encode(np.array(limit))
        constant = self._twin.add(Tensor.constant(self._draft.name("bound"), values, source.quantization))
        result.type, result.quantization = source.type, source.quantization
        self.operators.append(Operator(code, [source, constant], [result], version=version))
        return result

    def like(self, tensor: Tensor, kind: str) -> Tensor:
        return self._twin.add(Tensor(self._draft.name(kind), tensor.shape, shape_signature=tensor.shape_signature))

    def _known(self, tensor: Tensor) -> dict[Grid | None, Tensor]:
        if tensor not in self._forms:
            source = coded_source(self._graph, tensor)
            coded = {stored_grid(source): self.written(source)} if source else {}
            self._forms[tensor] = {**coded, None: self._draft.twin(tensor)}
        return self._forms[tensor]

    def _within_reach(self, tensor: Tensor, source: Tensor, grid: Grid) -> Tensor:
        seen, reach = self._graph.seen(tensor), _ROUNDABLE * grid.scale
        if seen.has_infinity or seen.low < -reach:
            source = self.bound(source, Op.MAXIMUM, grid.low)
        return self.bound(source, Op.MINIMUM, grid.high) if seen.high > reach else source
