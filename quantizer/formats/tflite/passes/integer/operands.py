"""The stored inputs of integer operators: weights, biases, recurrent state, and plain constants."""

from dataclasses import replace

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.formats.tflite.layers import Node
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.integer import lstm, svdf
from quantizer.formats.tflite.passes.integer.forms import set_qparams
from quantizer.formats.tflite.passes.integer.graph import Graph
from quantizer.formats.tflite.passes.integer.weights import Sum, scales_of, sparse_tensor, weight_tensor
from quantizer.formats.tflite.passes.weights import symmetric
from quantizer.formats.tflite.sites import Use
from quantizer.numerics import Array
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.ranges import QParams
from tflite_schema.enums import Op
from tflite_schema.graph import Operator, Tensor


class Operands:
    def __init__(self, draft: Draft, graph: Graph, codes: dict[Use, Encoded], operators: list[Operator]) -> None:
        self._draft, self._graph, self._codes, self._operators = draft, graph, codes, operators
        self._weights: dict[tuple[Encoded, int], Tensor] = {}
        self._constants: dict[tuple[Tensor, QParams], Tensor] = {}
        self._named: set[Tensor] = set()

    def constant(self, tensor: Tensor, values: Array, qparams: QParams) -> Tensor:
        if (tensor, qparams) not in self._constants:
            coded = set_qparams(Tensor.constant("", qparams.encode(values)), qparams)
            self._constants[tensor, qparams] = self._in_place_of(tensor, coded)
        return self._constants[tensor, qparams]

    def table(self, use: Use, qparams: QParams) -> Tensor:
        """A lookup copies codes, so its table has the grid of its output."""
        encoded = self._codes[use]
        if qparams == QParams(table_scale(encoded, 8), 0):
            return self._weight(use, encoded)
        return self.constant(use.tensor, use.constant.values(), qparams)

    def weighted(self, node: Node, sums: Sum) -> dict[int, Tensor]:
        """By position: the weights of a product, and its bias."""
        use, facts = node.uses[0], node.facts
        assert facts is not None
        encoded = self._codes[use]
        bias = None if facts.bias is None else node.operator.input(facts.bias)
        values = None if bias is None else self._finite(bias)
        if facts.bias is not None and values is None and (facts.needs_bias or sums.width == 16):
            values = np.zeros(use.tensor.shape[use.channel_axis])
        if values is not None and encoded.bias_shift is not None:
            values = values + encoded.bias_shift
        encoded = sums.make_room(use, encoded, values)
        found = {use.position: self._weight(use, encoded)}
        if facts.bias is not None and values is not None:
            found[facts.bias] = self._in_place_of(bias, sums.bias("", values, encoded))
        return found

    def recurrent(self, node: Node, source: QParams, result: QParams) -> dict[int, Tensor]:
        operator, found = node.operator, {}
        inner = lstm.UNPROJECTED if operator.input(lstm.PROJECTION) else result
        gates = Sum(8, source.scale, 2.0**-12)
        biases = {at: (bias, gates) for at, bias in zip(lstm.INPUT_MATRICES, lstm.BIASES, strict=True)}
        biases[lstm.PROJECTION] = lstm.PROJECTION_BIAS, Sum(8, inner.scale, result.scale)
        for use in node.uses:
            encoded = self._codes[use]
            if use.position in lstm.PEEPHOLES:
                values = self._finite(use.tensor)
                qparams = QParams.spanning(float(values.min()), float(values.max()), 16, symmetric=True)
                found[use.position] = self.constant(use.tensor, values, qparams)
                continue
            if use.position in biases and (bias := operator.input(biases[use.position][0])):
                (position, sums), values = biases[use.position], self._finite(bias)
                encoded = sums.make_room(use, encoded, values)
                found[position] = self._in_place_of(bias, sums.bias("", values, encoded))
            found[use.position] = self._weight(use, encoded)
        for position, qparams in ((lstm.STATE, result), (lstm.CELL, lstm.cell_qparams(self._graph, operator))):
            found[position] = self._state(operator.inputs[position], qparams)
        gate_scales = [self._in_place_of(None, Tensor("", (0,))) for _ in range(4)]
        for unused in gate_scales:  # read only with layer normalization, and typed so that no float tensor is left
            set_qparams(unused, QParams(2.0**-12, 0, 16))
        hidden = self._in_place_of(None, set_qparams(Tensor("", (0,)), inner))
        self._draft.twin(operator).intermediates = [*gate_scales, hidden]
        return found

    def svdf(self, node: Node) -> dict[int, Tensor]:
        operator, (features, times) = node.operator, node.uses
        state, bias = operator.inputs[svdf.STATE], operator.input(svdf.BIAS)
        assert state is not None
        memory = self._graph.seen(state).qparams(16, symmetric=True)
        weights = self._finite(times.tensor).reshape(times.tensor.shape)
        offsets = np.zeros(operator.outputs[0].shape[-1]) if bias is None else self._finite(bias)
        qparams = svdf.time_qparams(operator, weights, offsets, memory)
        step = memory.scale * qparams.scale
        codes = Tensor.constant("", np.rint(offsets / step).astype(np.int32), symmetric(np.array([step], np.float32)))
        return {
            svdf.FEATURE_WEIGHTS: self._weight(features, self._codes[features]),
            svdf.TIME_WEIGHTS: self.constant(times.tensor, weights, qparams),
            svdf.BIAS: self._in_place_of(bias, codes),
            svdf.STATE: self._state(state, memory),
        }

    def _state(self, state: Tensor | None, qparams: QParams) -> Tensor:
        assert state is not None
        twin = set_qparams(self._draft.twin(state), qparams)
        twin.data = None
        return twin

    def _finite(self, tensor: Tensor) -> Array:
        values = self._graph.constants[tensor].values().astype(np.float64).reshape(-1)
        if not np.isfinite(values).all():
            raise ModelError(f"the constant '{tensor.label}' holds NaN or infinity; --skip the layer that reads it")
        return values

    def _weight(self, use: Use, encoded: Encoded) -> Tensor:
        # XNNPACK rewrites the scales of a FULLY_CONNECTED's weights in place, so other operators share only the bytes.
        key = encoded, use.node.code
        if key not in self._weights:
            root, tensor = use.constant.root, weight_tensor("", encoded)
            is_sparse = root.sparsity is not None and not use.constant.moves and encoded.bits == 8
            if is_sparse and self._graph.target.folds_constants and not self._graph.target.runtime_version:
                stored = self._in_place_of(use.tensor, sparse_tensor(root, tensor))
                tensor = self._in_place_of(None, replace(tensor, data=None))
                self._operators.append(Operator(Op.DENSIFY, [stored], [tensor]))
            else:
                self._in_place_of(use.tensor, tensor)
            self._weights[key] = tensor
        return self._weights[key]

    def _in_place_of(self, old: Tensor | None, new: Tensor) -> Tensor:
        """The first tensor to stand for a stored one takes its name and its place."""
        root = self._graph.constants[old].root if old else None
        if root is None or root in self._named:
            new.name = self._draft.name("codes")
            return self._draft.twin(self._graph.subgraph).add(new)
        self._named.add(root)
        new.name = root.name
        return self._draft.succeed(self._draft.twin(root), new)


def table_scale(encoded: Encoded, width: int) -> float:
    """An int16 table spans what the int8 one would, and what that one's search may have clipped."""
    return float(scales_of(encoded)[0]) / (1 if width == 8 else 128)
