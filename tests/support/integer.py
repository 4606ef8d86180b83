"""Making full-integer models, and running them on real values."""

import numpy as np
import pytest

import quantizer
from support import litert
from tflite_schema.enums import Op, TensorType
from tflite_schema.reader import read_model


def samples(model, count=16):
    return [litert.random_inputs(model, seed) for seed in range(count)]


def quantize(model, data=None, **options):
    """Calibrated on all of `data`, a list of input lists."""
    data = samples(model) if data is None else data
    return quantizer.quantize(model, **{"scheme": "int8", **options}, data=data, eval_data=data[:1])


def graph_of(result):
    return read_model(result.to_bytes()).subgraphs[0]


def kinds(result):
    return [operator.kind for operator in graph_of(result).operators]


def only(result, code):
    (operator,) = (operator for operator in graph_of(result).operators if operator.code == code)
    return operator


def qparams(tensor):
    return float(tensor.quantization.scale[0]), int(tensor.quantization.zero_point[0])


def on_micro(model, inputs, arena=1 << 21):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(model, arena_size=arena)
    for position, value in enumerate(inputs):
        interpreter.set_input(value, position)
    interpreter.invoke()
    outputs = read_model(model).subgraphs[0].outputs
    return [np.reshape(interpreter.get_output(position), tensor.shape) for position, tensor in enumerate(outputs)]


def run_real(model, inputs, kernels):
    """On a LiteRT kernel set or "micro", with integer inputs and outputs converted by their own scales."""
    graph, coded = read_model(model).subgraphs[0], []
    for tensor, value in zip(graph.inputs, inputs, strict=True):
        if tensor.quantization and value.dtype.kind == "f":
            (scale, zero), limits = qparams(tensor), np.iinfo(tensor.type_name)
            value = np.clip(np.rint(value / scale) + zero, limits.min, limits.max).astype(tensor.type_name)
        coded.append(value)
    outputs = on_micro(model, coded) if kernels == "micro" else litert.run(model, coded, kernels)
    pairs = zip(graph.outputs, outputs, strict=True)
    return [(y.astype(np.float64) - qparams(t)[1]) * qparams(t)[0] if t.quantization else y for t, y in pairs]


def worst_snr(model, result, data=None, kernel_sets=litert.REQUIRED):
    """Over the outputs and the kernel sets, with all samples together."""
    data, quantized = samples(model, 4) if data is None else data, result.to_bytes()
    expected = list(zip(*(run_real(model, inputs, "builtin") for inputs in data), strict=True))
    found = []
    for kernels in kernel_sets:
        actual = zip(*(run_real(quantized, inputs, kernels) for inputs in data), strict=True)
        found += [litert.snr(*pair) for pair in zip(expected, actual, strict=True)]
    return float(np.min(found))


def assert_no_redundant_conversions(result):
    for graph in read_model(result.to_bytes()).subgraphs:
        made = set()
        for operator in (each for each in graph.operators if each.code in (Op.QUANTIZE, Op.DEQUANTIZE)):
            source, target = operator.inputs[0], operator.outputs[0]
            forms = [(tensor.type, tensor.quantization and qparams(tensor)) for tensor in (source, target)]
            assert target.consumers or target in graph.outputs, "unread"
            assert forms[0] != forms[1], "changes nothing"
            assert (source, forms[1]) not in made, "made twice"
            made.add((source, forms[1]))
            is_chained = source.producer is not None and source.producer.code in (Op.QUANTIZE, Op.DEQUANTIZE)
            if is_chained and source.producer.inputs[0].data is None:
                assert TensorType.UINT8 in (source.producer.inputs[0].type, target.type), "one would do"
