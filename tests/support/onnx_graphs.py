"""Small ONNX models in a few lines, and ONNX Runtime as their oracle."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import quantizer

node = helper.make_node


def contrib(operator, inputs, outputs, name=None, **attributes):
    """A node of ONNX Runtime's own."""
    return node(operator, inputs, outputs, name, domain="com.microsoft", **attributes)


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def info(name, shape, dtype=np.float32):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def constant(name, values):
    return node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(values)))


def graph(nodes, inputs, outputs, **weights):
    tensors = [numpy_helper.from_array(np.asarray(values), name) for name, values in weights.items()]
    return helper.make_graph(nodes, "test", inputs, outputs, tensors)


def model(nodes, feeds, outputs=("y",), opset=17, functions=(), **weights):
    """Its inputs are shaped like `feeds`, and its outputs like what it then gives."""
    inputs = [info(name, values.shape, values.dtype) for name, values in feeds.items()]
    body = graph(nodes, inputs, [onnx.ValueInfoProto(name=name) for name in outputs], **weights)
    domains = {each.domain for each in (*functions, *nodes)} - {""}
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(each, 1) for each in sorted(domains))]
    built = helper.make_model(body, opset_imports=opsets, functions=functions, ir_version=10 if opset > 12 else 6)
    for output, values in zip(built.graph.output, run(built, feeds), strict=True):
        output.CopyFrom(info(output.name, [None] * values.ndim, values.dtype))
    return built


def dense(columns=64, channels=48, opset=17):
    feeds = {"x": normal(5, columns)}
    return model([node("MatMul", ["x", "w"], ["y"], "dense")], feeds, opset=opset, w=normal(columns, channels)), feeds


def session(source, optimized_path=None):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if optimized_path:
        options.optimized_model_filepath = str(optimized_path)
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def run(source, feeds):
    return session(source).run(None, feeds)


def snr(expected, actual):
    assert expected.shape == actual.shape and expected.dtype == actual.dtype
    expected = expected.astype(np.float64)
    return 10 * np.log10((expected**2).sum() / max(((expected - actual) ** 2).sum(), 1e-30))


def worst_snr(first, second, feeds):
    return min(map(snr, run(first, feeds), run(second, feeds)))


def quantized(source, **options):
    """The result and its model, which has passed the checker."""
    result = quantizer.quantize(source, threads=1, check=False, **options)
    written = onnx.load_from_string(result.to_bytes())
    onnx.checker.check_model(written, full_check=True)
    assert result.bytes_after == len(result.to_bytes())
    return result, written


def operators(written):
    return [each.op_type for each in written.graph.node]


def large_floats(body):
    """The names of float32 weights anywhere in a graph."""
    tensors = [*body.initializer, *(a.t for each in body.node for a in each.attribute if a.HasField("t"))]
    names = [t.name for t in tensors if t.data_type == TensorProto.FLOAT and np.prod(t.dims) >= 1024]
    return names + [name for each in body.node for a in each.attribute if a.HasField("g") for name in large_floats(a.g)]
