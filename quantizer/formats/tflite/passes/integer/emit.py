"""Rewrites one subgraph's operators to compute in integers, as the plan says."""

from collections.abc import Mapping

from quantizer.core.layers import Layer
from quantizer.core.plan import Plan
from quantizer.formats.tflite.constants import READS_NO_VALUES, stored_qparams
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.integer.conversions import Conversions
from quantizer.formats.tflite.passes.integer.masks import softened_values
from quantizer.formats.tflite.passes.integer.operands import Operands
from quantizer.formats.tflite.passes.integer.subgraph import integer_facts
from quantizer.graph.float_passes import Schedule
from quantizer.targets.tflite import versions
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Operator, Subgraph, Tensor
from tflite_schema.tables import Record

_SHIFTING_OPTIONS: dict[int, str] = {Op.ADD: "AddOptions", Op.SUB: "SubOptions"}


class Emitter:
    def __init__(self, draft: Draft, subgraph: Subgraph, plan: Plan) -> None:
        self._draft, self._subgraph, self._plan = draft, subgraph, plan
        self._conversions = Conversions(draft, subgraph, plan)
        self._operands = Operands(draft, subgraph, self._conversions.operators)

    def run(self, integer: Mapping[Operator, tuple[Layer, Place]], schedule: Schedule) -> None:
        plan, conversions = self._plan, self._conversions
        for tensor in self._subgraph.inputs:
            if tensor.label in plan.activations:
                conversions.write(tensor, plan.activations[tensor.label], plan.target.input_type == "uint8")
        for operator in self._subgraph.operators:
            if operator in integer:
                self._make_integer(*integer[operator])
                schedule.apply(integer[operator][0])
            else:
                self._keep(operator)
            conversions.operators.append(self._draft.twin(operator))
        self._write_outputs()
        self._draft.twin(self._subgraph).operators = conversions.operators

    def _keep(self, operator: Operator) -> None:
        twin, conversions = self._draft.twin(operator), self._conversions
        takes_any_form = operator.code in READS_NO_VALUES or operator.code == Op.QUANTIZE
        for position, tensor in enumerate(operator.inputs):
            if tensor is None or tensor in self._draft.constants or tensor.is_variable:
                continue
            if takes_any_form or tensor.type != TensorType.FLOAT32:
                twin.inputs[position] = conversions.written(tensor)
            else:
                twin.inputs[position] = conversions.read(tensor, None)
        if operator.code == Op.QUANTIZE and operator.outputs and (source := twin.input(0)):
            result = operator.outputs[0]
            if (
                stored_qparams(source)
                and stored_qparams(source) == stored_qparams(result)
                and result not in self._subgraph.outputs
            ):
                conversions.alias(result, source)  # nothing reads its own result now, so it is pruned
            elif source.type == TensorType.INT16 and result.type == TensorType.UINT8 and operator.inputs[0]:
                twin.inputs[0] = conversions.read(operator.inputs[0], None)

    def _make_integer(self, layer: Layer, place: Place) -> None:
        draft, plan, operator = self._draft, self._plan, place.operator
        twin, inputs, encoding = draft.twin(operator), plan.integer[layer], plan.choices[layer].encoding
        stored = self._operands.stored(place, inputs, plan.activations[operator.outputs[0].label]) if place.uses else {}
        twin.inputs += [None] * (max(stored, default=0) + 1 - len(twin.inputs))
        for position in range(len(twin.inputs)):
            tensor, qparams = operator.input(position), inputs.qparams.get(position)
            if position in stored:
                twin.inputs[position] = stored[position]
            elif tensor and qparams and tensor in draft.constants:
                values = softened_values(draft.constants[tensor], inputs.mask_depth)
                twin.inputs[position] = self._operands.constant(tensor, values, qparams)
            elif tensor and qparams:
                twin.inputs[position] = self._conversions.read(tensor, qparams)
        for tensor in operator.outputs:
            if tensor.label in plan.activations:
                self._conversions.write(tensor, plan.activations[tensor.label])
        width, bits = versions.width_of(encoding), min((encoded.bits for encoded in inputs.weights.values()), default=8)
        twin.version = versions.integer_version(twin, width, bits)
        self._adjust(operator, twin, width)

    def _adjust(self, operator: Operator, twin: Operator, width: int) -> None:
        if twin.options is not None and twin.option("asymmetric_quantize_inputs"):
            twin.options = twin.options.replace(asymmetric_quantize_inputs=False)
        if twin.options is not None and twin.option("quantized_bias_type"):
            twin.options = twin.options.replace(quantized_bias_type=0)
        if width == 16 and twin.code in _SHIFTING_OPTIONS:
            twin.options = (twin.options or Record(_SHIFTING_OPTIONS[twin.code])).replace(pot_scale_int16=False)
        elif twin.code == Op.DIV and operator.inputs[1] not in self._draft.constants and (divisor := twin.inputs[1]):
            # The kernel stops the whole run on a divisor that rounds to zero, so it is kept to one step or more.
            step, version = stored_qparams(divisor), integer_facts(Operator(Op.MAXIMUM, [], [])).version(width)
            twin.inputs[1] = self._conversions.bound(divisor, Op.MAXIMUM, step.scale if step else 0, version)

    def _write_outputs(self) -> None:
        """Set the subgraph's outputs. Each keeps its name, whichever tensor it now is."""
        draft, subgraph = self._draft, self._draft.twin(self._subgraph)
        ports: dict[Tensor, Tensor] = {}
        taken = set(subgraph.inputs)
        for tensor in dict.fromkeys(self._subgraph.outputs):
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
        if tensor.type != TensorType.FLOAT32:
            return self._draft.twin(tensor)
        if (qparams := self._plan.outputs.get(tensor.label)) is None:
            return self._conversions.read(tensor, None)
        port = self._conversions.read(tensor, qparams)
        return (
            self._conversions.convert(port, qparams, unsigned=True)
            if self._plan.target.output_type == "uint8"
            else port
        )
