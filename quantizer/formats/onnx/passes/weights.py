"""Gives layers their encoded weights."""

from collections.abc import Mapping

from quantizer.core.layers import Layer
from quantizer.core.plan import Plan
from quantizer.formats.onnx.layers import Place
from quantizer.formats.onnx.operators import BIAS
from quantizer.formats.onnx.passes import recurrent
from quantizer.formats.onnx.passes.draft import Draft
from quantizer.formats.onnx.passes.products import Products
from quantizer.formats.onnx.passes.storage import PackedRows, Plain
from quantizer.formats.onnx.weights.constants import Constants
from quantizer.formats.onnx.weights.sites import Site
from quantizer.graph.float_passes import Schedule
from quantizer.numerics.rotation import PLAIN
from quantizer.targets.onnxruntime import NEWEST_OPSET, PER_CHANNEL_OPSET, OnnxRuntime, is_dense, takes_blocks


class WeightsPass:
    """Gives layers their encoded weights. The others keep reading the float tensor, so any mix is right."""

    def __init__(self, draft: Draft, plan: Plan, places: Mapping[Layer, Place], schedule: Schedule) -> None:
        assert isinstance(plan.target, OnnxRuntime)
        self._draft, self._plan, self._target = draft, plan, plan.target
        self._planned = {places[layer]: encoding for layer, encoding in plan.changed()}
        self._encodings = {use: encoding for place, encoding in self._planned.items() for use in place.uses}
        # In an upgraded model the weights are other objects than the plan's.
        uses = {new: (x, old) for x, _ in plan.changed() for old, new in zip(x.uses, places[x].uses, strict=True)}
        self._originals = {new.weight: old.weight for new, (_, old) in uses.items()}
        self.encoded = {site: plan.weights[weight] for site, weight in self._originals.items()}
        self._stored: dict[Site, Plain | PackedRows] = {}
        self._products = Products(draft, schedule, {use: layer for use, (layer, _) in uses.items()}, plan.target)

    def is_unsigned(self, site: Site) -> bool:
        return self._originals[site] in self._plan.unsigned or self._is_in_words(site)

    def _is_in_words(self, site: Site) -> bool:
        lookups = [use for use in site.uses if use.is_lookup and self._target.gathers_words]
        is_as_stored = all(use.order == tuple(range(len(use.order))) and not use.channel_axis for use in lookups)
        return bool(lookups) and is_as_stored and not site.channel_axis

    def stored(self, site: Site) -> Plain | PackedRows:
        if site not in self._stored:
            encoded, uses = self.encoded[site], [use for use in site.uses if use in self._encodings]
            if encoded.scales is not None and (encoded.codec.per_byte > 1 or encoded.scales.ndim == 2):
                has_kernel = any(takes_blocks(use, self._encodings[use]) for use in uses)
                self._stored[site] = PackedRows(self._draft, encoded, has_kernel, self._is_in_words(site))
            else:
                self._stored[site] = Plain(self._draft, encoded, self.is_unsigned(site), self._is_in_words(site))
        return self._stored[site]

    def apply(self, place: Place) -> None:
        """Give a layer its weights, in any encoding but full-integer."""
        edit, encoding = self._draft.edit(place.node), self._planned[place]
        if place.node.operator == "LSTM" and encoding.scheme == "hybrid":
            recurrent.in_integers(edit, {use: self.stored(use.weight) for use in place.uses})
            return
        has_dequantize = PER_CHANNEL_OPSET <= self._draft.model.opset <= NEWEST_OPSET
        for use in place.uses:
            weight = self.stored(use.weight)
            may_gather = weight.stored.in_words or not self._target.gathers_words
            if (
                weight.encoded.bias_shift is not None
                and place.bias
                and (bias := place.corrected_bias(weight.encoded)) is not None
            ):
                edit.core.input[BIAS] = self._draft.floats(bias, place.bias.type)
            if isinstance(weight, PackedRows) and len(place.uses) == 1 and takes_blocks(use, encoding):
                self._products.in_blocks(edit, use, weight, encoding.scheme == "hybrid")
            elif isinstance(weight, Plain) and encoding.scheme == "hybrid":
                self._products.in_integers(edit, use, weight)
            elif isinstance(weight, Plain) and has_dequantize and self._target.decodes_each_run(use, encoding):
                edit.core.input[use.position] = weight.dequantized(edit.before, use)
            elif is_dense(use) and use.decoded_bytes > self._target.max_folded_bytes:
                self._products.in_parts(edit, use, weight)
            elif not (use.is_lookup and may_gather) or not weight.gather(edit, use):
                edit.core.input[use.position] = weight.real(use.order, use.constant.type, None)

    def drop_float_weights(self, constants: Constants) -> None:
        draft = self._draft
        draft.release(value for place in self._planned for value in place.node.reads if value in constants)
        for site, encoded in self.encoded.items():
            for source, order in site.copies.items() if encoded.basis is PLAIN else ():
                # What reads it as something other than a weight would keep the float tensor in the file.
                is_spare = all(use in self._encodings for use in site.uses if use.constant.source is source)
                if is_spare and source.value not in draft.dropped:
                    draft.redefine(source.value, self.stored(site).real(order, source.type, None))
