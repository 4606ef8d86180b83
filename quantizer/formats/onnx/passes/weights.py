"""Giving layers their encoded weights."""

from collections.abc import Mapping

import numpy as np

from quantizer.core.encoding import Encoding
from quantizer.formats.onnx.constants import Constants
from quantizer.formats.onnx.layers import Place
from quantizer.formats.onnx.operators import BIAS
from quantizer.formats.onnx.passes.draft import Draft
from quantizer.formats.onnx.passes.headroom import with_headroom
from quantizer.formats.onnx.passes.products import Products
from quantizer.formats.onnx.passes.storage import Plain, Rows
from quantizer.formats.onnx.sites import Site, Use
from quantizer.numerics import Array
from quantizer.numerics.encoded import Encoded
from quantizer.targets.onnxruntime import is_dense, takes_blocks


class WeightsPass:
    """Layers that are not planned keep reading the float tensor, so any mix is right."""

    def __init__(self, draft: Draft, planned: Mapping[Place, Encoding], encoded: Mapping[Site, Encoded]) -> None:
        self._draft, self._planned, self.encoded = draft, planned, encoded
        self._encodings = {use: encoding for place, encoding in planned.items() for use in place.uses}
        self._stored: dict[Site, Plain | Rows] = {}
        self._products = Products(draft)

    def stored(self, site: Site) -> Plain | Rows:
        if site not in self._stored:
            encoded, uses = self.encoded[site], [use for use in site.uses if use in self._encodings]
            if encoded.scales is not None and (encoded.codec.per_byte > 1 or encoded.scales.ndim == 2):
                has_kernel = any(takes_blocks(use, self._encodings[use]) for use in uses)
                self._stored[site] = Rows(self._draft, encoded, has_kernel)
            else:
                self._stored[site] = self._plain(site, uses)
        return self._stored[site]

    def _plain(self, site: Site, uses: list[Use]) -> Plain:
        multiplied = [use for use in uses if self._encodings[use].scheme in ("hybrid", "int8")]
        all_dense = all(self._encodings[use].scheme == "hybrid" and is_dense(use) for use in multiplied)
        if multiplied and all_dense and (found := with_headroom(site, self.encoded[site])):
            return Plain(self._draft, found[0], False, found[1])
        return Plain(self._draft, self.encoded[site], is_unsigned=bool(multiplied))

    def bias(self, place: Place) -> Array | None:
        """With the correction that rounding asks for."""
        if place.bias is None:
            return None
        values, shift = place.bias.load().astype(np.float32).reshape(-1), self.encoded[place.uses[0].weight].bias_shift
        return values if shift is None else values + shift

    def apply(self, place: Place) -> None:
        """For any encoding but full-integer."""
        edit, encoding = self._draft.edit(place.node), self._planned[place]
        for use in place.uses:
            weight = self.stored(use.weight)
            if weight.encoded.bias_shift is not None and place.bias and (bias := self.bias(place)) is not None:
                edit.core.input[BIAS] = self._draft.floats(bias, place.bias.type)
            if isinstance(weight, Rows) and len(place.uses) == 1 and takes_blocks(use, encoding):
                self._products.in_blocks(edit, use, weight, encoding.scheme == "hybrid")
            elif isinstance(weight, Plain) and encoding.scheme == "hybrid":
                self._products.in_integers(edit, use, weight)
            elif place.node.operator != "Gather" or not weight.gather(edit, use):
                edit.core.input[use.position] = weight.real(use.order, use.constant.type)

    def drop_float_weights(self, constants: Constants) -> None:
        draft = self._draft
        draft.release(value for place in self._planned for value in place.node.reads if value in constants)
        for site, encoded in self.encoded.items():
            for source, order in site.copies.items() if encoded.input_factors is None else ():
                # What reads it as something other than a weight would keep the float tensor in the file.
                is_spare = all(use in self._encodings for use in site.uses if use.constant.source is source)
                if is_spare and source.value not in draft.dropped:
                    draft.redefine(source.value, self.stored(site).real(order, source.type))
