"""Which inputs of each float operator are weights, and what they are multiplied by."""

import math
from collections.abc import Callable

from quantizer.core.layers import Operand
from quantizer.formats.onnx.file.protos import MICROSOFT
from quantizer.formats.onnx.graph import Node
from quantizer.numerics.patches import Rows, Window
from quantizer.targets.onnxruntime import CONVOLUTIONS, PRODUCTS

Shape = tuple[int, ...]
_SMALLEST_MATRIX = 1024  # weights
BIAS = 2  # its position in Conv, ConvTranspose and Gemm


def _gemm_axis(node: Node, position: int, shape: Shape) -> int:
    return position ^ bool(node.attribute("transB" if position else "transA", 0))


def _transposed_convolution_axis(node: Node, position: int, shape: Shape) -> int:
    return 0 if shape[1] == 1 and node.attribute("group", 1) > 1 else 1


def _einsum_axis(node: Node, position: int, shape: Shape) -> int:
    """Return the longest axis that only this operand gives to the result."""
    left, arrow, result = node.attribute("equation", b"").replace(b" ", b"").partition(b"->")
    terms = left.split(b",")
    head, _, tail = (terms.pop(position) if position < len(terms) else b"").partition(b"...")
    axes = dict(zip(head, range(len(shape)), strict=False))
    axes |= zip(tail[::-1], range(len(shape))[::-1], strict=False)
    own = [axis for letter, axis in axes.items() if letter not in b"".join(terms) and (letter in result or not arrow)]
    return max(own, key=lambda axis: shape[axis], default=-1)


def _gather_axis(node: Node, position: int, shape: Shape) -> int:
    """A table has a scale for each row. A stack of matrices, such as experts, has one for each of their columns."""
    axis: int = node.attribute("axis", 0)
    return -1 if axis == 0 and len(shape) > 2 and math.prod(shape[1:]) >= _SMALLEST_MATRIX else axis


def _fused_product_axis(node: Node, position: int, shape: Shape) -> int:
    return (position - 2) if not node.attribute("transB" if position else "transA", 0) else (-1 - position)


def _on(axis: int) -> Callable[[Node, int, Shape], int]:
    return lambda *_: axis


def _scan_axis(node: Node, position: int, shape: Shape) -> int | None:
    """Return the channel axis of a stack that gives the Scan's body one weight in each iteration."""
    inputs = node.graphs[0].inputs if node.graphs else []
    is_scanned = len(inputs) - node.attribute("num_scan_inputs", 0) <= position < len(inputs)
    reader = inputs[position].only_reader if is_scanned and not any(node.attribute("scan_input_axes", ())) else None
    if reader is None or reader.operator not in (*PRODUCTS, "Conv") or len(shape) < 3:
        return None
    at, (positions, axis_of) = reader.inputs.index(inputs[position]), WEIGHTS[reader.operator]
    axis = axis_of(reader, at, shape[1:]) if at in (positions or ()) else None
    return None if axis is None else 1 + axis % len(shape[1:])


Row = tuple[tuple[int, ...] | None, Callable[[Node, int, Shape], int | None]]
#: ONNX Runtime's own operators, as its optimizers write them. See `passes/unfusing.py` for those with integer forms.
_CONTRIB: dict[str, Row] = {
    "Attention PackedAttention DecoderMaskedSelfAttention GemmFastGelu": ((1,), _on(-1)),
    "LongformerAttention": ((1, 4), _on(-1)),
    "DecoderAttention": ((2, 3), _on(-1)),
    "FusedConv NhwcConv NhwcFusedConv CausalConvWithState VarlenCausalConvWithState": ((1,), _on(0)),
    "ConvTransposeWithDynamicPads": ((1,), _transposed_convolution_axis),
    "FusedGemm": ((0, 1), _gemm_axis),
    "FusedMatMul TransposeMatMul FusedMatMulActivation": ((0, 1), _fused_product_axis),
    "CDist": ((0, 1), _on(0)),
    "EmbedLayerNormalization": ((2, 3, 4), _on(0)),
    "WordConvEmbedding": ((1, 3), _on(0)),
    "TorchEmbedding": ((0,), _on(0)),
    "AttnLSTM": ((1, 2, 8, 9, 13), lambda node, position, shape: 1 if position < 3 else -1),
    # QMoE took 1.0 to 2.1 times float's time on a CPU with VNNI, so the stacks are only stored in fewer bits.
    "MoE": ((2, 4, 6), _on(1)),
}
#: For each operator, the positions that can hold weights (None for any), and the axis of their output channels
#: (None if that input is no weight after all).
WEIGHTS: dict[str, Row] = {
    "Conv": ((1,), _on(0)),
    "DeformConv": ((1,), _on(0)),
    "ConvTranspose": ((1,), _transposed_convolution_axis),
    "MatMul": ((0, 1), lambda node, position, shape: position - 2),
    "Gemm": ((0, 1), _gemm_axis),
    "Einsum": (None, _einsum_axis),
    "Gather": ((0,), _gather_axis),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), ((1, 2), _on(1))),
    "Scan": (None, _scan_axis),
    f"{MICROSOFT}.nchwc.Conv": ((1,), _on(0)),
    **{f"{MICROSOFT}.{name}": row for names, row in _CONTRIB.items() for name in names.split()},
}
#: The positions of the inputs whose values can make an operator's output any size.
SIZES = {
    "Range": (0, 1, 2), "ConstantOfShape": (0,), "Expand": (1,), "Tile": (1,), "Pad": (1,), "OneHot": (1,),
    "Resize": (1, 2, 3), "Upsample": (1,),
}  # fmt: skip


def is_depthwise(node: Node, shape: Shape) -> bool:
    return node.operator in CONVOLUTIONS and shape[1] == 1 and node.attribute("group", 1) > 1


def find_operand(node: Node, position: int, shape: Shape, corrects_bias: bool) -> Operand | None:
    source = node.input(1 - position) if position < 2 else None
    if source and node.operator in PRODUCTS and set(shape[:-2]) <= {1}:
        flips = [bool(node.attribute(name, 0)) for name in ("transA", "transB")]
        columns = shape[-1 if flips[position] == bool(position) else -2]
        return Operand(source.label, Rows(columns, flips[1 - position] == bool(position)), 1, corrects_bias)
    if source is None or node.operator not in CONVOLUTIONS:
        return None
    rank, groups, is_transposed = len(shape) - 2, node.attribute("group", 1), node.operator == "ConvTranspose"
    pads, mode = node.attribute("pads", (0,) * 2 * rank), node.attribute("auto_pad", b"")
    strides, dilations = (node.attribute(name, (1,) * rank) for name in ("strides", "dilations"))
    fits = len(pads) == 2 * rank and len(strides) == len(dilations) == rank and min(groups, *strides, *dilations) > 0
    if not rank or not fits or shape[0] % groups or (is_transposed and groups > 1):
        return None
    around = None if mode.startswith(b"SAME") else tuple(zip(pads[:rank], pads[rank:], strict=True))
    window = Window(shape[2:], strides, dilations, around, groups, is_transposed, channels_first=True)
    return Operand(source.label, window, groups, corrects_bias and not is_transposed)
