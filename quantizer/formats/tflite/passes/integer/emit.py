"""Changing one subgraph's operators to their integer forms."""

from collections.abc import Mapping

import numpy as np

from quantizer.formats.tflite.layers import Node
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.integer import lstm
from quantizer.formats.tflite.passes.integer.forms import Forms
from quantizer.formats.tflite.passes.integer.graph import READS_NO_VALUES, Graph, integer_facts, is_activation
from quantizer.formats.tflite.passes.integer.operands import Operands
from quantizer.formats.tflite.passes.integer.qparams import ActivationParams, stored_qparams
from quantizer.formats.tflite.passes.integer.weights import Sum
from quantizer.formats.tflite.sites import Use
from quantizer.numerics.encoded import Encoded
from quantizer.targets.tflite import versions
from quantizer.targets.tflite.operators import FLOAT
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Operator, Tensor
from tflite_schema.tables import Record

_SHIFTING_OPTIONS: dict[int, str] = {Op.ADD: "AddOptions", Op.SUB: "SubOptions"}


class Emitter:
    def __init__(
        self,
        draft: Draft,
        graph: Graph,
        params: ActivationParams,
        nodes: Mapping[Operator, Node],
        codes: dict[Use, Encoded],
    ) -> None:
        self._draft, self._graph, self._params, self._nodes, self._codes = draft, graph, params, nodes, codes
        self._forms = Forms(draft, graph)
        self._operands = Operands(draft, graph, codes, self._forms.operators)

    def run(self) -> None:
        graph, forms = self._graph, self._forms
        for tensor in graph.subgraph.inputs:
            if is_activation(tensor, graph.constants) and graph.written_width(tensor) != FLOAT:
                forms.write(tensor, self._params.of(tensor, graph.input_width), graph.target.input_type == "uint8")
        for operator in graph.subgraph.operators:
            if operator in graph.widths:
                self._make_integer(operator)
            else:
                self._keep(operator)
            forms.operators.append(self._draft.twin(operator))
        self._write_outputs()
        self._draft.twin(graph.subgraph).operators = forms.operators

    def _keep(self, operator: Operator) -> None:
        twin, forms = self._draft.twin(operator), self._forms
        takes_any_form = operator.code in READS_NO_VALUES or operator.code == Op.QUANTIZE
        for position, tensor in enumerate(operator.inputs):
            if tensor is None or tensor in self._graph.constants or tensor.is_variable:
                continue
            if takes_any_form or tensor.type != TensorType.FLOAT32:
                twin.inputs[position] = forms.written(tensor)
            else:
                twin.inputs[position] = forms.read(tensor, None)
        if operator.code == Op.QUANTIZE and operator.outputs and (source := twin.input(0)):
            result = operator.outputs[0]
            if (
                stored_qparams(source)
                and stored_qparams(source) == stored_qparams(result)
                and result not in self._graph.outputs
            ):
                forms.alias(result, source)  # nothing reads its own result now, so it is pruned
            elif source.type == TensorType.INT16 and result.type == TensorType.UINT8 and operator.inputs[0]:
                twin.inputs[0] = forms.read(operator.inputs[0], None)

    def _make_integer(self, operator: Operator) -> None:
        graph, params, forms = self._graph, self._params, self._forms
        twin, node, width = self._draft.twin(operator), self._nodes[operator], graph.width(operator)
        stored = self._stored_inputs(node)
        twin.inputs += [None] * (max(stored, default=0) + 1 - len(twin.inputs))
        for position in range(len(twin.inputs)):
            tensor = operator.input(position)
            if position in stored:
                twin.inputs[position] = stored[position]
            elif tensor is not None and tensor.type == TensorType.FLOAT32:
                qparams = params.as_read(operator, tensor)
                twin.inputs[position] = (
                    self._operands.constant(tensor, params.constant(operator, tensor), qparams)
                    if tensor in graph.constants
                    else forms.read(tensor, qparams)
                )
        for tensor in graph.results(operator):
            forms.write(tensor, params.of(tensor, width))
        twin.version = versions.integer_version(twin, width, min((self._codes[u].bits for u in node.uses), default=8))
        self._adjust(operator, twin, width)

    def _stored_inputs(self, node: Node) -> dict[int, Tensor]:
        operator, width = node.operator, self._graph.width(node.operator)
        if not node.uses or node.facts is None:
            return {}
        if self._graph.shares_qparams(operator):
            return {
                node.uses[0].position: self._operands.table(node.uses[0], self._params.of(operator.outputs[0], width))
            }
        multiplied = operator.inputs[node.facts.activation]
        assert multiplied is not None
        source, result = self._params.as_read(operator, multiplied), self._params.of(operator.outputs[0], width)
        if operator.code in lstm.CODES:
            return self._operands.recurrent(node, source, result)
        if operator.code == Op.SVDF:
            return self._operands.svdf(node)
        return self._operands.weighted(node, Sum(width, source.scale, result.scale))

    def _adjust(self, operator: Operator, twin: Operator, width: int) -> None:
        if twin.options is not None and twin.option("asymmetric_quantize_inputs"):
            twin.options = twin.options.replace(asymmetric_quantize_inputs=False)
        if twin.options is not None and twin.option("quantized_bias_type"):
            twin.options = twin.options.replace(quantized_bias_type=0)
        if width == 16 and twin.code in _SHIFTING_OPTIONS:
            twin.options = (twin.options or Record(_SHIFTING_OPTIONS[twin.code])).replace(pot_scale_int16=False)
        elif twin.code == Op.SQUARE:
            twin.code, twin.inputs, twin.options = Op.MUL, twin.inputs[:1] * 2, Record("MulOptions")
        elif operator in self._graph.means:
            axes = Tensor.constant(self._draft.name("axes"), np.array([1, 2], np.int32))
            twin.code, twin.options = Op.MEAN, Record("ReducerOptions", keep_dims=True)
            twin.inputs = [twin.inputs[0], self._draft.twin(self._graph.subgraph).add(axes)]
        elif twin.code == Op.DIV and operator.inputs[1] not in self._graph.constants and (divisor := twin.inputs[1]):
            # The kernel stops the whole run on a divisor that rounds to zero.
            step, version = stored_qparams(divisor), integer_facts(Operator(Op.MAXIMUM, [], [])).version(width)
            twin.inputs[1] = self._forms.bound(divisor, Op.MAXIMUM, step.scale if step else 0, version)

    def _write_outputs(self) -> None:
        """An output's name stays with the output, whichever tensor that now is."""
        draft, subgraph = self._draft, self._draft.twin(self._graph.subgraph)
        ports: dict[Tensor, Tensor] = {}
        taken = set(subgraph.inputs)
        for tensor in dict.fromkeys(self._graph.subgraph.outputs):
            twin, port = draft.twin(tensor), self._output(tensor)
            if port is not twin and port not in taken and twin not in taken:
                port.name, port.label, twin.name, twin.label = twin.name, twin.label, draft.name("result"), ""
            ports[twin] = port
            taken.add(port)
        subgraph.outputs = [ports[tensor] for tensor in subgraph.outputs]
        for signature in draft.model.signatures:
            if signature.subgraph is subgraph:
                signature.outputs = [(name, ports.get(tensor, tensor)) for name, tensor in signature.outputs]

    def _output(self, tensor: Tensor) -> Tensor:
        graph = self._graph
        if tensor.type != TensorType.FLOAT32:
            return self._draft.twin(tensor)
        if graph.output_width == FLOAT or tensor.label not in graph.distributions or tensor in graph.constants:
            return self._forms.read(tensor, None)
        qparams = self._params.of(tensor, graph.output_width)
        port = self._forms.read(tensor, qparams)
        return self._forms.convert(port, qparams, unsigned=True) if graph.target.output_type == "uint8" else port
