"""Any ONNX model through every scheme, against ONNX Runtime: it has to come out right, or be refused clearly."""

import importlib
import warnings

import numpy as np
import onnx
from onnx import helper, numpy_helper, version_converter
from onnx.backend.test.case import node as node_tests

import quantizer
from quantizer.formats.onnx.weights import constants, evaluation
from quantizer.formats.opening import open_model
from support.onnx_graphs import info, node, normal, run, snr

#: The options, and the least SNR of an output that a quantized weight reaches.
SCHEMES = {
    "hybrid": ({}, 25),
    "weight-only": ({"scheme": "weight-only"}, 25),
    "float16": ({"scheme": "float16"}, 45),
    "4 bits": ({"bits": 4}, 8),
    "int8": ({"scheme": "int8"}, 20),
    "int8 per tensor": ({"scheme": "int8", "granularity": "tensor"}, 20),
}
OLD_OPSETS = (9, 10, 11, 12)
_NEWEST_LOADED = 28  # the opset, by ONNX Runtime 1.32
_RANDOM = ("Random", "Bernoulli", "Multinomial")


def operator_cases(*modules):
    """The name, model and feeds of the `onnx` package's tests of operators: all, or those that these modules make."""
    with warnings.catch_warnings(action="ignore"):
        for name in modules:  # its public function makes every test, which takes many seconds
            importlib.import_module(f"{node_tests.__name__}.{name}")
        cases = node_tests._NodeTestCases if modules else node_tests.collect_testcases()
    for case in cases:
        is_too_new = any(entry.version > _NEWEST_LOADED for entry in case.model.opset_import)
        names = [each.name for each in case.model.graph.input]
        arrays = [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in case.data_sets[0][0]]
        yield (
            case.name,
            in_opset(case.model, _NEWEST_LOADED - 1) if is_too_new else case.model,
            {k: np.asarray(x) if np.isscalar(x) else x for k, x in zip(names, arrays, strict=True)},
        )


def in_opset(model, opset):
    """Converted where the package can, and else relabelled. The result is another model, so its meaning may differ."""
    try:
        older = version_converter.convert_version(model, opset)
    except Exception:
        older = onnx.ModelProto.FromString(model.SerializeToString())
        for entry in older.opset_import:
            entry.version = entry.version if entry.domain else opset
    older.ir_version = 6 if opset in OLD_OPSETS else 10
    return older


def with_layers(model, feeds, as_weights):
    """With a convolution and a product beside it, so that every scheme rewrites the file and upgrades its opset.

    With `as_weights`, its inputs after the first become initializers.
    """
    built, feeds = onnx.ModelProto.FromString(model.SerializeToString()), dict(feeds)
    graph = built.graph
    for each in list(graph.input)[1:] if as_weights else ():
        if isinstance(feeds.get(each.name), np.ndarray):
            graph.initializer.append(numpy_helper.from_array(feeds.pop(each.name), each.name))
            graph.input.remove(each)
    feeds["side_x"] = normal(1, 8, 8, 32)
    graph.input.append(info("side_x", feeds["side_x"].shape))
    graph.output.append(info("side_y", (1, 16, 6, 48)))
    graph.node.extend(
        [node("Conv", ["side_x", "side_v"], ["side_h"]), node("MatMul", ["side_h", "side_w"], ["side_y"])]
    )
    graph.initializer.extend(map(numpy_helper.from_array, (normal(16, 8, 3, 3), normal(30, 48)), ("side_v", "side_w")))
    if all(entry.domain for entry in built.opset_import):
        built.opset_import.append(helper.make_opsetid("", 13))
    built.ir_version = max(built.ir_version, 4)
    return built, feeds


def outputs_if_valid(model, feeds):
    """None for a model that the checker or the runtime refuses, or that draws random numbers."""
    try:
        onnx.checker.check_model(model, full_check=True)
        first = run(model, feeds)
    except Exception:
        return None
    is_random = any(each.op_type.startswith(_RANDOM) for each in model.graph.node)
    return None if is_random else first


def folds_alike(model, feeds):
    """With all its inputs stored, whether its outputs are folded. Any that differ from the runtime's raise."""
    built = onnx.ModelProto.FromString(model.SerializeToString())
    built.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in feeds.items())
    built.graph.ClearField("input")
    built.ir_version = max(built.ir_version, 4)
    graph = open_model(built).graph
    folded = dict(evaluation.computed(graph.main.outputs, constants.find_constants(graph), graph.opset))
    for value, expected in zip(graph.main.outputs, run(model, feeds), strict=True):
        if value in folded:
            tolerance = 1e-4 if expected.itemsize > 2 else 1e-2
            np.testing.assert_allclose(folded[value], expected, rtol=tolerance, atol=tolerance / 10, strict=True)
    return bool(folded)


def refusal(model, feeds, expected, scheme, **options):
    """None if the result is right, or the message that refused it. Anything else raises."""
    wanted, least = SCHEMES[scheme]
    data = {"data": [feeds], "rounding": "nearest"} if "int8" in scheme else {"check": False}
    try:
        result = quantizer.quantize(model, min_elements=0, threads=1, **wanted | data | options)
    except quantizer.QuantizerError as error:
        return str(error)
    written = onnx.load_from_string(result.to_bytes())
    onnx.checker.check_model(written, full_check=True)
    is_touched = any(row.encoding.scheme != "unchanged" and "side" not in row.name for row in result.plan)
    for port, before, after in zip(model.graph.output, expected, run(written, feeds), strict=True):
        if isinstance(before, np.ndarray) and before.dtype.kind == "f" and (is_touched or port.name == "side_y"):
            assert not before.any() or snr(before, after) > least, f"{port.name} has {snr(before, after):.1f} dB"
        elif isinstance(before, np.ndarray) and before.dtype.kind == "f":
            np.testing.assert_allclose(after, before, rtol=1e-4, atol=1e-6, strict=True)
        else:
            np.testing.assert_equal(after, before)
    return None
