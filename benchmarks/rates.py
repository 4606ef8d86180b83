"""Nanoseconds for each multiply-add and element on this processor: what the targets' `Rates` are rounded from.

    python -m benchmarks.rates

It also gives TFLite Micro's on this host, and Vela's estimates for the NPU, so it needs the test extra.
Each figure comes from a chain of equal layers, so that the conversions at its ends count for little.
"""

import os
import time

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx import TensorProto, helper, numpy_helper
from tflite_micro.python.tflite_micro import runtime as micro

import quantizer
from quantizer.runtimes import vela
from tflite_schema.enums import Op
from tflite_schema.graph import Model, Operator, Subgraph, Tensor
from tflite_schema.tables import Record
from tflite_schema.writer import to_bytes

DEPTH, SIDE, WIDTH = 6, 28, 96
IMAGE = (1, SIDE, SIDE, WIDTH)
#: The input's shape, and the weights' as .tflite has them.
KINDS = {
    "3x3": (IMAGE, (WIDTH, 3, 3, WIDTH)),
    "1x1": (IMAGE, (WIDTH, 1, 1, WIDTH)),
    "depthwise": (IMAGE, (1, 3, 3, WIDTH)),
    "dense": ((64, 512), (512, 512)),
    "one row": ((1, 1024), (1024, 1024)),
    "add": (IMAGE, None),
}
HYBRID = {"rules": [{"match": "*", "scheme": "hybrid"}]}
FORMS = {
    "float": None,
    "hybrid": {"recipe": HYBRID},
    "hybrid int4": {"recipe": HYBRID, "bits": 4},
    "int8": {"scheme": "int8"},
    "int16x8": {"scheme": "int16x8"},
}
RNG = np.random.default_rng(0)


def normal(shape, scale=1.0):
    return (scale * RNG.standard_normal(shape)).astype(np.float32)


def tflite_chain(kind, shape, weights):
    graph = Subgraph()
    graph.inputs.append(x := graph.add(Tensor("x", shape)))
    for n in range(DEPTH):
        y = graph.add(Tensor(f"y{n}", shape))
        if weights is None:
            graph.operators.append(Operator(Op.ADD, [x, graph.inputs[0]], [y], Record("AddOptions")))
        else:
            w, b = (graph.add(Tensor.constant(f"c{n}", normal(each, 0.05))) for each in (weights, shape[-1:]))
            code, options = Op.FULLY_CONNECTED, Record("FullyConnectedOptions")
            if kind == "depthwise":
                code, options = Op.DEPTHWISE_CONV_2D, Record("DepthwiseConv2DOptions", depth_multiplier=1)
            elif len(shape) == 4:
                code, options = Op.CONV_2D, Record("Conv2DOptions")
            options = options.replace(stride_w=1, stride_h=1) if len(shape) == 4 else options
            graph.operators.append(Operator(code, [x, w, b], [y], options))
        x = y
    graph.outputs.append(x)
    return to_bytes(Model([graph]).link())


def onnx_chain(kind, shape, weights):
    nodes, tensors, names = [], [], ["x", *(f"y{n}" for n in range(DEPTH))]
    for n in range(DEPTH):
        if weights is None:
            nodes.append(helper.make_node("Add", [names[n], "x"], [names[n + 1]]))
            continue
        stored = (WIDTH, 1 if kind == "depthwise" else WIDTH, *weights[1:3]) if len(shape) == 4 else weights
        tensors.append(numpy_helper.from_array(normal(stored, 0.05), f"w{n}"))
        window = {"pads": [weights[1] // 2] * 4, "group": WIDTH // stored[1]} if len(shape) == 4 else {}
        nodes.append(helper.make_node("Conv" if window else "MatMul", [names[n], f"w{n}"], [names[n + 1]], **window))
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)] for name in ("x", names[-1]))
    graph = helper.make_graph(nodes, "chain", *ends, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()


def runner(runtime, model, x):
    if runtime == "onnxruntime":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model, options)
        return lambda: session.run(None, {"x": x})
    kernels = OpResolverType.AUTO if runtime == "xnnpack" else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=model, num_threads=1, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    return interpreter.invoke


def nanoseconds(run):
    times = []
    while len(times) < 3 or sum(times) < 5e7:
        start = time.thread_time_ns()
        run()
        times.append(time.thread_time_ns() - start)
    return min(times)


def on_device(target, scheme, kind):
    """Return the nanoseconds that a chain takes in TFLite Micro on this host, or on the NPU by Vela's estimate."""
    model = tflite_chain(kind, *KINDS[kind])
    if scheme != "float":
        ends = dict.fromkeys(("input_type", "output_type"), scheme.removesuffix("x8"))
        data = normal((2, *KINDS[kind][0]))
        model = quantizer.quantize(
            model, target=target, scheme=scheme, data=data, rounding="nearest", **ends
        ).to_bytes()
    if target == "ethos-u":
        return 1e6 * vela.compile_model(model).milliseconds
    return nanoseconds(micro.Interpreter.from_bytes(model, arena_size=1 << 24).invoke)


def work(kind):
    shape, weights = KINDS[kind]
    return np.prod(shape) * (np.prod(weights) // shape[-1] if weights else 1) * DEPTH


def main():
    print(f"{'':24}" + "".join(f"{kind:>11}" for kind in KINDS))
    for runtime in ("xnnpack", "built-in", "onnxruntime"):
        for form, options in FORMS.items():
            if runtime == "onnxruntime" and form == "int16x8":
                continue
            cells = []
            for kind, (shape, weights) in KINDS.items():
                if runtime == "onnxruntime" and len(shape) == 4:
                    shape = (1, WIDTH, SIDE, SIDE)
                model = (onnx_chain if runtime == "onnxruntime" else tflite_chain)(kind, shape, weights)
                if options:
                    data = normal((2, *shape))
                    model = quantizer.quantize(
                        model, data=data, rounding="nearest", min_elements=0, **options
                    ).to_bytes()
                cells.append(nanoseconds(runner(runtime, model, normal(shape))) / work(kind))
            print(f"{runtime + ' ' + form:24}" + "".join(f"{cell:11.4f}" for cell in cells))
    for target, scheme in [("micro", "float"), *((x, y) for x in ("micro", "ethos-u") for y in ("int8", "int16x8"))]:
        cells = [on_device(target, scheme, kind) / work(kind) for kind in KINDS]
        print(f"{target + ' ' + scheme:24}" + "".join(f"{cell:11.4f}" for cell in cells))


if __name__ == "__main__":
    main()
