"""Integer weights and biases."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from quantizer.core.encoding import Encoding
from quantizer.core.errors import ModelError
from quantizer.formats.tflite.constants import Constant
from quantizer.formats.tflite.layers import Place
from quantizer.formats.tflite.passes.weights import TYPES, symmetric
from quantizer.formats.tflite.sites import Use
from quantizer.numerics import Array
from quantizer.numerics.codecs import CODECS
from quantizer.numerics.encoded import Encoded
from quantizer.numerics.scaling import Unencodable, nearest, peaks, scales_for
from tflite_schema.enums import TensorType
from tflite_schema.graph import Tensor
from tflite_schema.values import stored_values

_SMALLEST_MULTIPLIER = 2.0**-31  # below this the runtime multiplies by zero, and the bias is lost
_SMALLEST_PRODUCT = 2.0**-120


def weight_codes(use: Use, encoding: Encoding, planned: Encoded | None) -> Encoded:
    """Return the weight as this operator reads it: as planned, unless that is in a form that its kernel cannot take."""
    root, is_per_channel = use.constant.root, encoding.granularity == "channel"
    if kept := _stored_codes(use, encoding):
        return kept
    if planned is not None and planned.scales is not None and planned.scales.ndim == 1 and root.sparsity is None:
        has_usable_scales = len(planned.scales) == 1 or (is_per_channel and use.is_direct)
        if use.has_stored_layout and has_usable_scales and planned.bits in (encoding.bits, 8):
            return planned
    # Nearest rounding also keeps a sparse weight's zeros, which the other kinds would fill in.
    values = use.constant.values().astype(np.float32, copy=False)
    rows = np.moveaxis(values, use.channel_axis, 0)
    try:
        scales = scales_for(peaks(rows.reshape(len(rows) if is_per_channel else 1, -1)), CODECS[encoding.bits])
    except Unencodable as error:
        raise ModelError(f"the weight '{root.label}' {error}") from error
    return _encoded(nearest(values, _along(scales, use), CODECS[encoding.bits]), scales, use, encoding.bits)


def _stored_codes(use: Use, encoding: Encoding) -> Encoded | None:
    """Return the codes that the weight already has, if the kernel takes them. Rounding again would only add error."""
    root, found = use.constant.root, use.constant.root.quantization
    if root.type != TensorType.INT8 or found is None or encoding.bits != 8 or use.constant.moves:
        return None
    fits = len(found.scale) == 1 or (encoding.granularity == "channel" and found.axis == use.channel_axis)
    codes = stored_values(root)
    if not fits or found.zero_point.any() or codes.min() == -128 or not (found.scale > 0).all():
        return None
    return replace(_encoded(codes, found.scale, use, 8), rounding=None)


def _along(scales: Array, use: Use) -> Array:
    return scales.reshape([-1 if axis == use.channel_axis else 1 for axis in range(len(use.tensor.shape))])


def _encoded(codes: Array, scales: Array, use: Use, bits: int) -> Encoded:
    data = CODECS[bits].pack(codes)
    return Encoded(use.tensor.shape, use.channel_axis, bits, data, scales.astype(np.float32))


def scales_of(encoded: Encoded) -> Array:
    assert encoded.scales is not None
    return encoded.scales


def table_scale(encoded: Encoded, width: int) -> float:
    """Return a table's scale.

    In int16 it gets twice the range, since the search for int8's scale may have clipped it.
    """
    return float(scales_of(encoded)[0]) / (1 if width == 8 else 128)


def finite_values(constants: Mapping[Tensor, Constant], tensor: Tensor) -> Array:
    values = constants[tensor].values().astype(np.float64).reshape(-1)
    if not np.isfinite(values).all():
        raise ModelError(f"the constant '{tensor.label}' holds NaN or infinity; --skip the layer that reads it")
    return values


def bias_values(constants: Mapping[Tensor, Constant], place: Place, encoded: Encoded, width: int) -> Array | None:
    """Return the bias as corrected for rounding, or zeros where the layer has none and its kernel needs one."""
    facts, use = place.facts, place.uses[0]
    if facts is None or facts.bias is None:
        return None
    bias = place.operator.input(facts.bias)
    if bias is None and not facts.needs_bias and width == 8:
        return None
    values = finite_values(constants, bias) if bias else np.zeros(use.shape[use.channel_axis])
    return values if encoded.bias_shift is None else values + encoded.bias_shift


@dataclass(frozen=True, slots=True)
class Sum:
    """Where a layer's products are added up."""

    width: int
    input_scale: float
    output_scale: float
    bits: int = 32  # of the sum. A bias leaves half of its range to the products

    def make_room(self, use: Use, encoded: Encoded, bias: Array | None) -> Encoded:
        """Give a channel with tiny weights a coarser scale, so that its bias fits and is not multiplied away.

        That rounds off only products far smaller than the bias or than a step of the output.
        """
        scales = scales_of(encoded)
        finest = np.full(len(scales), max(self.output_scale * _SMALLEST_MULTIPLIER * 2, _SMALLEST_PRODUCT))
        if bias is not None:
            sizes = np.abs(bias, dtype=np.float64).reshape(len(scales), -1).max(1)
            finest = np.maximum(finest, sizes / 2.0 ** (self.bits - 2))
        wider = np.maximum(scales, (finest / self.input_scale).astype(np.float32))
        if (wider == scales).all():
            return encoded
        codes = np.rint(encoded.codes() * _along(scales / wider, use))
        return replace(
            _encoded(codes, wider, use, encoded.bits), bias_shift=encoded.bias_shift, rounding=encoded.rounding
        )

    def bias(self, values: Array, weights: Encoded) -> Tensor:
        scales = self.input_scale * scales_of(weights).astype(np.float64)
        codes = np.rint(values / scales).astype(np.int32 if self.width == 8 else np.int64)
        return Tensor.constant("", codes, symmetric(scales.astype(np.float32)))


def weight_tensor(name: str, encoded: Encoded) -> Tensor:
    kind = TYPES[encoded.bits]
    return Tensor(name, encoded.shape, kind, encoded.data, symmetric(scales_of(encoded), encoded.channel_axis))


def sparse_count(root: Tensor) -> int:
    """Return how many values a sparse tensor stores."""
    assert root.data is not None
    return len(root.data) // {TensorType.FLOAT32: 4, TensorType.FLOAT16: 2}.get(TensorType(root.type), 1)


def sparse_tensor(root: Tensor, dense: Tensor) -> Tensor:
    """Return the codes of `dense` at the places that `root` stores, in its layout."""
    assert dense.data is not None
    count = sparse_count(root)
    numbers = np.arange(1, count + 1, dtype=np.int32).view(np.uint8)
    places = stored_values(Tensor(root.name, root.shape, TensorType.INT32, numbers, sparsity=root.sparsity))
    codes = np.zeros(count + 1, np.uint8)
    codes[places.reshape(-1)] = dense.data[:]
    return replace(dense, name=root.name, data=codes[1:], sparsity=root.sparsity, consumers=[])
