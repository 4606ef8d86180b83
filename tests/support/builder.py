"""Small .tflite models in a few lines.

b = Builder()
x = b.input((1, 8))
y = b.op(Op.FULLY_CONNECTED, [x, b.random((4, 8)), None], (1, 4), "FullyConnected", keep_num_dims=True)
data = b.build(y)
"""

import numpy as np

from quantizer.numerics.codecs import INT4
from tflite_schema.enums import Op, Padding, TensorType
from tflite_schema.graph import Model, Operator, Quantization, Signature, Subgraph, Tensor
from tflite_schema.tables import Record
from tflite_schema.writer import to_bytes


def tensor_type(dtype):
    return dtype if isinstance(dtype, TensorType) else TensorType[np.dtype(dtype).name.upper()]


def quantization(scale, zero_point=0, axis=0):
    scale = np.atleast_1d(np.asarray(scale, np.float32))
    return Quantization(scale, np.broadcast_to(np.asarray(zero_point, np.int64), scale.shape).copy(), axis)


class Builder:
    """Builds one subgraph. `subgraph()` gives a builder for another in the same model."""

    def __init__(self, seed=0, model=None):
        self.rng = np.random.default_rng(seed)
        self.graph = Subgraph()
        self.model = model or Model([])
        self.index = len(self.model.subgraphs)
        self.model.subgraphs.append(self.graph)

    def subgraph(self):
        return Builder(len(self.model.subgraphs), self.model)

    def _name(self, name, kind):
        return f"{kind}{self.index}_{len(self.graph.tensors)}" if name is None else name

    def tensor(self, shape, dtype=np.float32, name=None, **fields):
        return self.graph.add(Tensor(self._name(name, "t"), tuple(shape), tensor_type(dtype), **fields))

    def input(self, shape, dtype=np.float32, name=None, **fields):
        self.graph.inputs.append(self.tensor(shape, dtype, self._name(name, "x"), **fields))
        return self.graph.inputs[-1]

    def constant(self, values, dtype=None, name=None, quantization=None):
        """Plain Python numbers become float32 or int32. `TensorType.INT4` packs the values."""
        if dtype is TensorType.INT4:
            data = INT4.pack(np.asarray(values))
            return self.tensor(np.shape(values), dtype, name, data=data, quantization=quantization)
        if dtype is None and not isinstance(values, np.ndarray | np.generic):
            dtype = {"f": np.float32, "i": np.int32}.get(np.asarray(values).dtype.kind)
        return self.graph.add(Tensor.constant(self._name(name, "c"), np.asarray(values, dtype), quantization))

    def random(self, shape, scale=1.0, name=None):
        return self.constant((scale * self.rng.standard_normal(shape)).astype(np.float32), name=name)

    def op(self, code, inputs, output, table=None, /, *, name=None, dtype=np.float32, version=1, **options):
        """`output` is a shape, a tensor, or a list of tensors. Inputs that are not tensors become constants.

        `table` names the options without the word "Options". A string for `code` makes a custom operator.
        """
        inputs = [x if x is None or isinstance(x, Tensor) else self.constant(x) for x in inputs]
        result = self.tensor(output, dtype, name) if isinstance(output, tuple) else output
        record = Record(f"{table}Options", **options) if table else None
        operator = Operator(code, inputs, result if isinstance(result, list) else [result], record, version)
        if isinstance(code, str):
            operator.code, operator.custom_code = Op.CUSTOM, code
        self.graph.operators.append(operator)
        return result

    def dense(self, x, weights, name=None, bias=True, **options):
        """`weights` is a tensor, or the number of outputs."""
        if isinstance(weights, int):
            weights = self.random((weights, x.shape[-1]), x.shape[-1] ** -0.5)
        inputs = [x, weights, self.random(weights.shape[:1], 0.1) if bias is True else bias or None]
        shape = (x.size // weights.shape[1], weights.shape[0])
        return self.op(Op.FULLY_CONNECTED, inputs, shape, "FullyConnected", name=name, **options)

    def conv(self, x, weights, size=3, stride=1, name=None, bias=True, **options):
        """A CONV_2D with SAME padding. `weights` is a tensor, or the number of output channels."""
        if isinstance(weights, int):
            weights = self.random((weights, size, size, x.shape[3]), (size * size * x.shape[3]) ** -0.5)
        return self._window(Op.CONV_2D, "Conv2D", x, weights, weights.shape[0], stride, name, bias, options)

    def depthwise(self, x, weights=None, size=3, stride=1, name=None, bias=True, **options):
        weights = weights or self.random((1, size, size, x.shape[3]), 1 / size)
        options["depth_multiplier"] = weights.shape[3] // x.shape[3]
        return self._window(
            Op.DEPTHWISE_CONV_2D, "DepthwiseConv2D", x, weights, weights.shape[3], stride, name, bias, options
        )

    def _window(self, code, table, x, weights, channels, stride, name, bias, options):
        inputs = [x, weights, self.random((channels,), 0.1) if bias is True else bias or None]
        shape = (x.shape[0], -(-x.shape[1] // stride), -(-x.shape[2] // stride), channels)
        options = {"padding": Padding.SAME, "stride_w": stride, "stride_h": stride, **options}
        return self.op(code, inputs, shape, table, name=name, **options)

    def finish(self, *outputs, signature=None):
        """Set this subgraph's outputs, and return the linked model."""
        self.graph.outputs = list(outputs)
        if signature:
            ends = ([(t.name, t) for t in end] for end in (self.graph.inputs, outputs))
            self.model.signatures.append(Signature(signature, self.graph, *ends))
        return self.model.link()

    def build(self, *outputs, signature=None):
        return to_bytes(self.finish(*outputs, signature=signature))
