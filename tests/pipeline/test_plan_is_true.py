"""What the plan says of each layer, against what the written file holds."""

import numpy as np
import pytest

import quantizer
from quantizer.formats.opening import open_model
from support import integer, onnx_graphs
from support.builder import Builder
from support.layers import LAYERS, gather, layer_model
from tflite_schema.enums import Op
from tflite_schema.reader import read_model

OPTIONS = [
    {},
    {"bits": 4},
    {"bits": 4, "granularity": "block"},
    {"granularity": "tensor"},
    {"scheme": "weight-only"},
    {"scheme": "float16"},
    {"scheme": "int8"},
    {"scheme": "int8", "bits": 4},
    {"scheme": "int16x8"},
]


def assert_sizes_are_true(result):
    """The plan counts one scale for each that was chosen. A kernel may need that repeated for every channel."""
    written = [layer for layer in open_model(result.to_bytes()).layers if layer.weights]
    planned = [layer for layer in result.plan if layer.elements]
    weights = {weight for layer in written for weight in layer.weights}
    repeated = sum(4 * (weight.channels if weight.kernel_axes else 1) for weight in weights)
    assert len(planned) == len(written)
    assert 0 <= sum(w.stored_bytes for w in weights) - sum(layer.bytes_after for layer in planned) <= repeated


@pytest.mark.parametrize("name", LAYERS)
def test_planned_bytes_are_those_of_the_file(name):
    model = layer_model(name)
    data = integer.samples(model, 2)
    for options in OPTIONS:
        samples = {"data": data, "eval_data": data[:1]} if options.get("scheme", "").startswith("int") else {}
        assert_sizes_are_true(
            quantizer.quantize(model, min_elements=0, check=False, rounding="nearest", **options, **samples)
        )


@pytest.mark.parametrize("options", OPTIONS[:-1], ids=str)
def test_planned_bytes_are_those_of_an_onnx_file(options):
    model, feeds = onnx_graphs.dense()
    result = quantizer.quantize(model, data=[feeds], eval_data=[feeds], **options)
    (layer,) = (layer for layer in open_model(result.to_bytes()).layers if layer.weights)
    # Zero points of QDQ weights are the only bytes that the plan leaves out.
    assert 0 <= layer.weights[0].stored_bytes - result.plan[0].bytes_after <= layer.weights[0].channels


def test_an_int16_table_counts_two_bytes_for_each_value():
    b = Builder()
    (layer,) = integer.quantize(b.build(gather(b)), scheme="int16x8").plan
    assert (layer.bytes_after, layer.rounding) == (2 * 40 * 64 + 4, "nearest")


@pytest.mark.parametrize(("count", "rounding"), [(2, "balanced"), (64, "calibrated")])
def test_the_plan_names_the_rounding_that_too_few_samples_fall_back_to(count, rounding):
    b = Builder()
    model = b.build(b.dense(b.input((1, 64)), 64))
    assert integer.quantize(model, integer.samples(model, count), scheme="hybrid", bits=4).plan[0].rounding == rounding


def test_a_weight_that_an_integer_layer_reads_along_another_axis_is_rounded_to_nearest():
    b = Builder()
    x, weights = b.input((16, 48)), b.random((48, 48))
    product = b.op(Op.BATCH_MATMUL, [x, weights], (16, 48), "BatchMatMul")
    turned = b.op(Op.TRANSPOSE, [weights, [1, 0]], (48, 48))
    result = integer.quantize(b.build(product, b.dense(x, turned)), rounding="balanced")
    assert [layer.rounding for layer in result.plan] == ["balanced", "nearest"]
    stored = [t for t in read_model(result.to_bytes()).tensors() if t.data is not None and t.shape == (48, 48)]
    assert sum(layer.bytes_after for layer in result.plan) == sum(t.data.size + 4 for t in stored)
    assert not np.array_equal(*(tensor.data for tensor in stored))


def test_ranges_are_found_where_an_opset_upgrade_renames_an_activation():
    node, feeds = onnx_graphs.node, {"x": onnx_graphs.normal(1, 8, 4, 4)}
    nodes = [node("Upsample", ["x", "factors"], ["large"]), node("Conv", ["large", "w"], ["y"])]
    weights = {"factors": np.float32([1, 1, 2, 2]), "w": onnx_graphs.normal(16, 8, 3, 3)}
    model = onnx_graphs.model(nodes, feeds, opset=9, **weights)
    result, written = onnx_graphs.quantized(model, scheme="int8", data=[feeds])
    assert result.plan[-1].encoding.scheme == "int8"
    assert onnx_graphs.worst_snr(model, written, feeds) > 30
