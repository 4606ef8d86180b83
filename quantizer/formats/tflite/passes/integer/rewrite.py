"""The full-integer rewrite, for any mix of integer and float layers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from quantizer.core.encoding import Choice, Encoding
from quantizer.core.layers import Layer
from quantizer.core.plan import Changes
from quantizer.formats.tflite.constants import Constant
from quantizer.formats.tflite.layers import Node
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.passes.integer.emit import Emitter
from quantizer.formats.tflite.passes.integer.graph import PORT_WIDTHS, Graph, integer_facts, is_activation
from quantizer.formats.tflite.passes.integer.masks import find_masks
from quantizer.formats.tflite.passes.integer.operands import table_scale
from quantizer.formats.tflite.passes.integer.qparams import ActivationParams
from quantizer.formats.tflite.passes.integer.weights import scales_of, weight_codes
from quantizer.formats.tflite.passes.integer.widths import Overrulings, settle_widths
from quantizer.formats.tflite.sites import Use
from quantizer.numerics.encoded import Encoded
from quantizer.targets.litert import LiteRT
from quantizer.targets.tflite import versions
from tflite_schema.enums import Op
from tflite_schema.graph import Model, Operator, Subgraph, Tensor


def activation_labels(model: Model, constants: Mapping[Tensor, Constant]) -> Collection[str]:
    parts: list[Subgraph | Operator] = [*model.subgraphs, *model.operators()]
    ends = (tensor for part in parts for tensor in (*part.inputs, *part.outputs))
    return list(dict.fromkeys(tensor.label for tensor in ends if tensor and is_activation(tensor, constants)))


@dataclass(frozen=True, slots=True)
class _Part:
    graph: Graph
    params: ActivationParams


class IntegerRewrite:
    """Decides everything when it is made, so that the weight pass can be given the layers that stay float."""

    def __init__(
        self, model: Model, nodes: Mapping[Layer, Node], constants: Mapping[Tensor, Constant], changes: Changes
    ) -> None:
        self._changes = changes
        self._nodes = {node.operator: node for node in nodes.values()}
        self._layers = {node.operator: layer for layer, node in nodes.items()}
        self._encodings = {nodes[layer].operator: e for layer, e in changes.encodings.items() if e.is_full_integer}
        self._codes: dict[Use, Encoded] = {}
        self._overrulings = Overrulings()
        entries = {model.subgraphs[0], *(signature.subgraph for signature in model.signatures)}
        self._parts = [self._plan(subgraph, constants, subgraph in entries) for subgraph in model.subgraphs]
        widths = {operator: width for part in self._parts for operator, width in part.graph.widths.items()}
        self.overruled = {
            self._layers[operator]: self._overruled(operator, widths.get(operator), reason)
            for operator, reason in self._overrulings.reasons.items()
        }

    @property
    def changes(self) -> Changes:
        overruled = {layer: choice.encoding for layer, choice in self.overruled.items()}
        return replace(self._changes, encodings={**self._changes.encodings, **overruled})

    def apply(self, draft: Draft) -> None:
        draft.warnings += self._overrulings.warnings
        if ignored := next((seen.ignored for seen in self._changes.activations.values()), ()):
            names = ", ".join(ignored[:5]) + (f" and {len(ignored) - 5} more" if len(ignored) > 5 else "")
            draft.warnings.append(f"ranges leave out samples whose values are far larger than the others': {names}")
        for part in self._parts:
            Emitter(draft, part.graph, part.params, self._nodes, self._codes).run()
            for operator, width in part.graph.widths.items():
                encoding = replace(self._encodings[operator], scheme="int8" if width == 8 else "int16x8")
                draft.release = max(draft.release, versions.integer_release(operator, encoding))

    def _plan(self, subgraph: Subgraph, constants: Mapping[Tensor, Constant], is_entry: bool) -> _Part:
        target = self._changes.target
        assert isinstance(target, LiteRT)
        widths = {o: versions.width_of(self._encodings[o]) for o in subgraph.operators if o in self._encodings}
        graph = Graph(subgraph, constants, self._changes.activations, self._layers, target, widths)
        if is_entry:
            graph.input_width, graph.output_width = PORT_WIDTHS[target.input_type], PORT_WIDTHS[target.output_type]
        masks = find_masks(graph)
        settle_widths(graph, masks, self._overrulings)
        tables, steps = {}, {}
        for operator, width in graph.widths.items():
            for use in self._nodes[operator].uses:
                planned = self._changes.weights.get(use.weight)
                encoded = self._codes[use] = weight_codes(use, self._encodings[operator], planned)
                if graph.shares_qparams(operator):
                    tables[operator] = table_scale(encoded, width)
                else:
                    steps[operator] = float(scales_of(encoded).max())
        params = ActivationParams(graph, masks, tables, steps)
        while refused := [operator for operator in graph.widths if _compares_too_coarsely(graph, params, operator)]:
            for operator in refused:
                self._overrulings.keep_float(graph, operator, "integer comparisons need scales below 1")
            params = ActivationParams(graph, masks, tables, steps)
        return _Part(graph, params)

    def _overruled(self, operator: Operator, width: int | None, reason: str) -> Choice:
        if width:
            return Choice(Encoding("int16x8"), reason)
        layer, target = self._layers[operator], self._changes.target
        assert isinstance(target, LiteRT)
        planned = self._encodings[operator]
        choice = target.in_float(layer, planned, reason)
        # The weights are already encoded, so only the form that was planned will do.
        is_as_planned = choice.encoding == replace(planned, scheme="weight-only")
        has_weights = all(weight in self._changes.weights for weight in layer.weights)
        return choice if is_as_planned and has_weights else Choice(Encoding("unchanged"), reason)


def _compares_too_coarsely(graph: Graph, params: ActivationParams, operator: Operator) -> bool:
    """The runtime aborts the process on such a scale."""
    if integer_facts(operator).rule != "decides" or operator.code in (Op.ARG_MAX, Op.ARG_MIN):
        return False
    return any(tensor and params.as_read(operator, tensor).scale >= 1 for tensor in operator.inputs)
