"""The stored inputs of integer operators: weights, biases, recurrent state, and plain constants."""

from dataclasses import replace

import numpy as np

from quantizer.core.plan import IntegerInputs
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.integer import lstm, svdf
from quantizer.formats.tflite.passes.integer.conversions import set_qparams
from quantizer.formats.tflite.passes.integer.weights import (
    Sum,
    bias_values,
    finite_values,
    sparse_tensor,
    weight_tensor,
)
from quantizer.formats.tflite.passes.weights import symmetric
from quantizer.formats.tflite.sites import Use
from quantizer.numerics import Array
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.ranges import QParams
from tflite_schema.enums import Op
from tflite_schema.graph import Operator, Subgraph, Tensor


class Operands:
    """Makes the tensors that the plan describes, in one subgraph."""

    def __init__(self, draft: Draft, subgraph: Subgraph, operators: list[Operator]) -> None:
        self._draft, self._subgraph, self._operators = draft, subgraph, operators
        self._weights: dict[tuple[Encoded, int], Tensor] = {}
        self._constants: dict[tuple[Tensor, QParams], Tensor] = {}
        self._named: set[Tensor] = set()

    def constant(self, tensor: Tensor, values: Array, qparams: QParams) -> Tensor:
        if (tensor, qparams) not in self._constants:
            coded = set_qparams(Tensor.constant("", qparams.encode(values)), qparams)
            self._constants[tensor, qparams] = self._in_place_of(tensor, coded)
        return self._constants[tensor, qparams]

    def stored(self, place: Place, inputs: IntegerInputs, result: QParams) -> dict[int, Tensor]:
        """Return the layer's weights, biases and states by position."""
        use = place.uses[0]
        assert place.facts is not None
        if place.operator.code in lstm.CODES:
            return self._recurrent(place, inputs, result)
        if place.operator.code == Op.SVDF:
            return self._svdf(place, inputs)
        if use.position in inputs.qparams:
            return {use.position: self.constant(use.tensor, use.constant.values(), inputs.qparams[use.position])}
        encoded, found = inputs.weights[use.position], {use.position: self._weight(use, inputs)}
        values = bias_values(self._draft.constants, place, encoded, result.bits)
        if place.facts.bias is not None and values is not None:
            total = Sum(result.bits, inputs.qparams[place.facts.activation].scale, result.scale)
            found[place.facts.bias] = self._in_place_of(
                place.operator.input(place.facts.bias), total.bias(values, encoded)
            )
        return found

    def _recurrent(self, place: Place, inputs: IntegerInputs, result: QParams) -> dict[int, Tensor]:
        operator, found = place.operator, {}
        sums = lstm.sums(operator, inputs.qparams[0], result)
        for use in place.uses:
            if use.position in sums:
                (position, bias, total), encoded = sums[use.position], inputs.weights[use.position]
                found[position] = self._in_place_of(bias, total.bias(self._finite(bias), encoded))
            if use.position in lstm.PEEPHOLES:
                found[use.position] = self.constant(use.tensor, self._finite(use.tensor), inputs.qparams[use.position])
            else:
                found[use.position] = self._weight(use, inputs)
        for position in (lstm.STATE, lstm.CELL):
            found[position] = self._state(operator.inputs[position], inputs.qparams[position])
        # The first four are read only with layer normalization. They are typed so that no float tensor is left.
        intermediates = [*[lstm.GATE] * 4, lstm.hidden_qparams(operator, result)]
        self._draft.twin(operator).intermediates = [
            self._in_place_of(None, set_qparams(Tensor("", (0,)), qparams)) for qparams in intermediates
        ]
        return found

    def _svdf(self, place: Place, inputs: IntegerInputs) -> dict[int, Tensor]:
        operator, (features, times) = place.operator, place.uses
        memory, qparams = inputs.qparams[svdf.STATE], inputs.qparams[svdf.TIME_WEIGHTS]
        weights, offsets = svdf.real_values(self._draft.constants, operator)
        step = memory.scale * qparams.scale
        codes = Tensor.constant("", np.rint(offsets / step).astype(np.int32), symmetric(np.array([step], np.float32)))
        return {
            svdf.FEATURE_WEIGHTS: self._weight(features, inputs),
            svdf.TIME_WEIGHTS: self.constant(times.tensor, weights, qparams),
            svdf.BIAS: self._in_place_of(operator.input(svdf.BIAS), codes),
            svdf.STATE: self._state(operator.inputs[svdf.STATE], memory),
        }

    def _state(self, state: Tensor | None, qparams: QParams) -> Tensor:
        assert state is not None
        twin = set_qparams(self._draft.twin(state), qparams)
        twin.data = None
        return twin

    def _finite(self, tensor: Tensor) -> Array:
        return finite_values(self._draft.constants, tensor)

    def _weight(self, use: Use, inputs: IntegerInputs) -> Tensor:
        encoded = inputs.weights[use.position]
        # XNNPACK rewrites the scales of a FULLY_CONNECTED's weights in place, so other operators share only the bytes.
        key = encoded, use.node.code
        if key not in self._weights:
            root, tensor = use.constant.root, weight_tensor("", encoded)
            if use.position in inputs.sparse:
                stored = self._in_place_of(use.tensor, sparse_tensor(root, tensor))
                tensor = self._in_place_of(None, replace(tensor, data=None))
                self._operators.append(Operator(Op.DENSIFY, [stored], [tensor]))
            else:
                self._in_place_of(use.tensor, tensor)
            self._weights[key] = tensor
        return self._weights[key]

    def _in_place_of(self, old: Tensor | None, new: Tensor) -> Tensor:
        """Add a tensor to the draft. The first to stand for a stored one takes its name and its place."""
        root = self._draft.constants[old].root if old else None
        if root is None or root in self._named:
            new.name = self._draft.name("codes")
            return self._draft.twin(self._subgraph).add(new)
        self._named.add(root)
        new.name = root.name
        return self._draft.succeed(self._draft.twin(root), new)
