"""Matrix products and embeddings."""

from dataclasses import replace

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.numerics import Array
from quantizer.runtimes.interpreter.coding import decode
from quantizer.runtimes.interpreter.hybrid import InputRounding
from quantizer.runtimes.interpreter.kernels.indexing import in_range
from quantizer.runtimes.interpreter.limits import checked
from quantizer.runtimes.interpreter.registry import kernel
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Blocks, Operator, Quantization, Tensor
from tflite_schema.tables import Record
from tflite_schema.values import stored_values


def project(x: Array, weights: Array, rounding: InputRounding) -> Array:
    """Every vector along the last axis, times the weights."""
    shape = checked((*x.shape[:-1], len(weights)))
    return np.reshape(rounding(x.reshape(-1, x.shape[-1])) @ weights.T, shape)


@kernel(Op.FULLY_CONNECTED, bias=2, when=lambda operator: not operator.option("weights_format"))
def fully_connected(
    x: Array, weights: Array, bias: Array | None = None, *, keep_num_dims: bool, on_the_fly: InputRounding
) -> Array:
    units, depth = weights.shape
    y = project(x.reshape(-1, depth), weights, on_the_fly)
    if bias is not None:
        y += bias.reshape(units)
    return y.reshape(*x.shape[:-1], units) if keep_num_dims else y


@kernel(Op.BATCH_MATMUL)
def batch_matmul(x: Array, y: Array, *, adj_x: bool, adj_y: bool, on_the_fly: InputRounding) -> Array:
    x, y = x.mT if adj_x else x, y.mT if adj_y else y
    checked((*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-1]))
    rows = on_the_fly(x.reshape(-1, x.shape[-1]))
    product: Array = (rows @ y).reshape(*x.shape[:-1], -1) if y.ndim == 2 else rows.reshape(x.shape) @ y
    return product


@kernel(Op.EMBEDDING_LOOKUP, stored=True)
def embedding_lookup(ids: Array, table: Array, *, operator: Operator) -> Array:
    """Only the rows that are looked up are dequantized."""
    checked((ids.size, *table.shape[1:]))
    rows, tensor = table[in_range(ids, len(table))], operator.inputs[1]
    if tensor is None or operator.outputs[0].type != TensorType.FLOAT32:
        return rows
    if tensor.blocks is not None:
        if tensor.blocks.zero_points is not None:
            raise ModelError("blockwise zero points are not supported")
        height, *others = tensor.blocks.extents(table.shape)
        scales = stored_values(tensor.blocks.scales).reshape(-(-len(table) // height), -1)[ids // height]
        details = Record("BlockwiseQuantization", block_shape=(1, *others))
        tensor = replace(tensor, shape=rows.shape, blocks=Blocks(Tensor.constant("", scales), None, 0, details))
    elif tensor.quantization is not None:
        # The runtime takes every table for symmetric, and unsigned codes for signed.
        scale = tensor.quantization.scale[ids] if tensor.quantization.scale.size > 1 else tensor.quantization.scale
        tensor = replace(tensor, shape=rows.shape, quantization=Quantization(scale, np.zeros(scale.shape, np.int64)))
        rows = rows.view(np.int8) if tensor.type == TensorType.UINT8 else rows
    return decode(rows, tensor)
