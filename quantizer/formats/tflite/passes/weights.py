"""The rewrite for hybrid, weight-only and float16 layers."""

from dataclasses import replace

import numpy as np

from quantizer.core.encoding import FLOAT16, Encoding
from quantizer.core.layers import Layer
from quantizer.core.plan import Plan
from quantizer.formats.tflite.layers import Place, bias_of
from quantizer.formats.tflite.passes.draft import Draft
from quantizer.formats.tflite.sites import Site, Use
from quantizer.numerics import Array
from quantizer.numerics.encoded import Encoded
from quantizer.targets.tflite import versions
from quantizer.targets.tflite import weights as rules
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Blocks, Operator, Quantization, Subgraph, Tensor
from tflite_schema.tables import Record

TYPES = {2: TensorType.INT2, 4: TensorType.INT4, 8: TensorType.INT8, 16: TensorType.FLOAT16}
_FLAG = "asymmetric_quantize_inputs"
_OPTIONS_WITH_FLAG: dict[int, str] = {
    Op.FULLY_CONNECTED: "FullyConnectedOptions",
    Op.BATCH_MATMUL: "BatchMatMulOptions",
    Op.SVDF: "SVDFOptions",
    Op.RNN: "RNNOptions",
    Op.UNIDIRECTIONAL_SEQUENCE_RNN: "SequenceRNNOptions",
    Op.BIDIRECTIONAL_SEQUENCE_RNN: "BidirectionalSequenceRNNOptions",
    Op.LSTM: "LSTMOptions",
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: "UnidirectionalSequenceLSTMOptions",
    Op.BIDIRECTIONAL_SEQUENCE_LSTM: "BidirectionalSequenceLSTMOptions",
}


def dequantize(source: Tensor, result: Tensor) -> Operator:
    return Operator(Op.DEQUANTIZE, [source], [result], version=versions.dequantize_version(source))


def symmetric(scales: Array, axis: int = 0) -> Quantization:
    return Quantization(scales, np.zeros(len(scales), np.int64), axis if len(scales) > 1 else 0)


def _fits_float16(values: Array) -> bool:
    return bool(np.abs(values).max() <= np.finfo(np.float16).max)


class WeightsPass:
    def __init__(self, draft: Draft, plan: Plan) -> None:
        self._draft = draft
        self._plan = plan
        self._stored: dict[tuple[Site, Subgraph], Tensor] = {}
        self._restored: set[Site] = set()
        self._dequantized: dict[Tensor, Tensor] = {}

    def apply(self, layer: Layer, place: Place, encoding: Encoding) -> None:
        draft, runtime = self._draft, self._plan.target.runtime_version
        operator = draft.twin(place.operator)
        for use in place.uses:
            if not use.weight.is_folded:
                self._restore_roots(use.weight)
            if rules.gathers_rows(layer, encoding, runtime):
                self._gather_rows(use)
            elif encoding.scheme == "hybrid":
                operator.inputs[use.position] = self._hybrid_weights(use)
            elif use.weight.is_folded:
                operator.inputs[use.position] = self._dequantized_for(use)
        self._fix_bias(layer, place, encoding)
        if encoding.scheme == "hybrid":
            self._make_hybrid(place, encoding)

    def _encoded(self, use: Use) -> Encoded:
        return self._plan.weights[use.weight]

    def _store(self, site: Site, graph: Subgraph, root: Tensor) -> Tensor:
        """Return the tensor that holds the encoded weight in one subgraph. All subgraphs share its bytes."""
        if (site, graph) not in self._stored:
            encoded = self._plan.weights[site]
            name = root.name if site.is_folded else self._draft.name("codes")
            tensor = Tensor(name, encoded.shape, TYPES[encoded.bits], encoded.data)
            tensor.rest = root.rest.replace(quantization=None)
            if encoded.scales is not None and encoded.scales.ndim == 2:
                scales = self._draft.constant(graph, "scales", encoded.scales.astype(np.float16))
                tensor.blocks = Blocks(scales, None, site.size // encoded.scales.size)
            elif encoded.scales is not None:
                tensor.quantization = symmetric(encoded.scales, encoded.channel_axis)
            self._stored[site, graph] = self._draft.succeed(self._draft.twin(root), tensor)
        return self._stored[site, graph]

    def _stored_for(self, use: Use) -> Tensor:
        return self._store(use.weight, use.graph, use.constant.root)

    def _with_scales(self, use: Use, scales: Array) -> Tensor:
        """Return a tensor with the weight's bytes under other scales."""
        stored = self._stored_for(use)
        name = stored.name if len(use.weight.uses) == 1 and use.weight.is_folded else self._draft.name("codes")
        variant = replace(stored, name=name, quantization=symmetric(scales, use.channel_axis), consumers=[])
        return self._draft.succeed(self._draft.twin(use.constant.root), variant)

    def _restore_roots(self, site: Site) -> None:
        """Give the readers that need floats their tensor back, from the one stored copy."""
        if site in self._restored:
            return
        self._restored.add(site)
        for graph, root in site.roots:
            if root.type == TensorType.FLOAT16:
                for widen in map(self._draft.twin, root.consumers):
                    stored = self._store(site, graph, root)
                    widen.inputs[0], widen.version = stored, versions.dequantize_version(stored)
            elif root.consumers:
                restored = self._draft.twin(root)
                restored.data = None
                self._draft.put_before(self._draft.twin(graph), dequantize(self._store(site, graph, root), restored))
            else:
                self._draft.twin(root).data = None

    def _dequantized_for(self, use: Use) -> Tensor:
        stored = self._stored_for(use)
        if stored not in self._dequantized:
            result = self._draft.twin(use.graph).add(Tensor(self._draft.name("float"), stored.shape))
            first_reader = next(each.node for each in use.weight.uses if each.graph is use.graph)
            # The GPU may leave float16's DEQUANTIZE to the CPU, and amid the layers that would cut its part in two.
            # Others wait for their reader, since a microcontroller keeps the result in its arena.
            start, reader = self._draft.twin(use.graph), self._draft.twin(first_reader)
            self._draft.put_before(start if stored.type == TensorType.FLOAT16 else reader, dequantize(stored, result))
            self._dequantized[stored] = result
        return self._dequantized[stored]

    def _hybrid_weights(self, use: Use) -> Tensor:
        scales, channels = self._encoded(use).scales, use.tensor.shape[use.channel_axis]
        assert scales is not None
        if use.node.code == Op.DEPTHWISE_CONV_2D and len(scales) < channels:
            return self._with_scales(use, np.repeat(scales, channels))
        if versions.is_grouped(use.node) and (scales == scales[0]).all():
            # Equal scales select a built-in kernel that cannot do groups. Changing one's last bit avoids it.
            return self._with_scales(use, np.append(scales[:-1], np.nextafter(scales[-1], np.float32(np.inf))))
        if len(scales) == 1 and (len(use.weight.uses) > 1 or not use.weight.is_folded):
            # XNNPACK spreads a lone scale along its reader's axis, in place, so no other reader may see it.
            return self._with_scales(use, scales)
        return self._stored_for(use)

    def _make_hybrid(self, place: Place, encoding: Encoding) -> None:
        operator = self._draft.twin(place.operator)
        if table := _OPTIONS_WITH_FLAG.get(operator.code):
            options = Record(table) if operator.options is None else operator.options
            if options.table == table:
                operator.options = options.replace(**{_FLAG: encoding.granularity != "tensor"})
        operator.version = max(operator.version, versions.hybrid_version(operator, encoding))

    def _fix_bias(self, layer: Layer, place: Place, encoding: Encoding) -> None:
        """Correct the bias, and beside integer weights make it a stored float32.

        XNNPACK takes no other for a hybrid layer, nor in ai-edge-litert 1.2 for a weight-only one.
        """
        if place.facts is None or place.facts.bias is None:
            return
        operator, use = self._draft.twin(place.operator), place.uses[0]
        bias, shift = bias_of(place, self._draft.constants), self._encoded(use).bias_shift
        is_hybrid = encoding.scheme == "hybrid"
        if bias is not None and encoding == FLOAT16 and rules.halves_bias(layer) and _fits_float16(bias.values()):
            halved = self._draft.constant(place.graph, "bias", bias.values().astype(np.float16).reshape(-1))
            tensor = self._draft.like(place.graph, halved, "float")
            self._draft.put_before(self._draft.twin(place.graph), dequantize(halved, tensor))
        elif bias is not None and (shift is not None or (encoding.has_integer_weights and bias.steps)):
            values = bias.values().astype(np.float32).reshape(-1) + (np.float32(0) if shift is None else shift)
            name = bias.root.name if len(bias.root.consumers) == 1 else self._draft.name("bias")
            tensor = self._draft.succeed(self._draft.twin(bias.root), Tensor.constant(name, values))
        elif is_hybrid and place.facts.needs_bias and operator.input(place.facts.bias) is None:
            zeros = np.zeros(use.tensor.shape[use.channel_axis], np.float32)
            tensor = self._draft.constant(place.graph, "bias", zeros)
        else:
            return
        operator.inputs[place.facts.bias : place.facts.bias + 1] = [tensor]

    def _gather_rows(self, use: Use) -> None:
        """Gather codes and dequantize them. With a scale for each row, gather those as well and multiply."""
        draft, gather, scales = self._draft, self._draft.twin(use.node), self._encoded(use).scales
        has_row_scales = scales is not None and len(scales) > 1
        table = self._with_scales(use, np.ones(1, np.float32)) if has_row_scales else self._stored_for(use)
        result, codes = gather.outputs[0], self._draft.like(use.graph, gather.outputs[0], "rows")
        codes.type, codes.quantization = table.type, table.quantization
        lookup = replace(gather, inputs=list(gather.inputs), outputs=[])
        gather.inputs[0], gather.outputs[0] = table, codes
        gather.version = max(gather.version, versions.GATHER.get(self._encoded(use).bits, 1))
        if scales is None or not has_row_scales:
            draft.put_after(gather, dequantize(codes, result))
            return

        def collapsed(shape: tuple[int, ...]) -> tuple[int, ...]:
            indexed = range(use.channel_axis, len(shape) - (len(table.shape) - 1 - use.channel_axis))
            return tuple(size if axis in indexed else 1 for axis, size in enumerate(shape))

        unscaled, factors = self._draft.like(use.graph, result, "float"), self._draft.like(use.graph, result, "factors")
        factors.shape = collapsed(result.shape)
        factors.shape_signature = result.shape_signature and collapsed(result.shape_signature)
        all_scales = draft.constant(use.graph, "scales", scales.reshape(collapsed(table.shape)))
        lookup.inputs[0], lookup.outputs = all_scales, [factors]
        draft.put_after(gather, dequantize(codes, unscaled))
        draft.put_after(gather, lookup)
        draft.put_after(gather, Operator(Op.MUL, [unscaled, factors], [result], Record("MulOptions")))
