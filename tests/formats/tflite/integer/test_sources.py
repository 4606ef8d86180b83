"""Models that are not plain float32 graphs to begin with."""

import numpy as np
import pytest

import quantizer
from support import litert
from support.builder import Builder, quantization
from support.integer import (
    assert_no_redundant_conversions,
    graph_of,
    kinds,
    only,
    qparams,
    quantize,
    samples,
    worst_snr,
)
from support.integer_cases import lstm, stored, svdf
from tflite_schema.enums import DimensionType, Op, TensorType
from tflite_schema.reader import read_model
from tflite_schema.tables import Record
from tflite_schema.writer import to_bytes


def small_network():
    b = Builder()
    inputs = [b.conv(b.input((1, 8, 8, 16)), 16, name="conv"), b.random((8, 16), 0.25), b.random((8,), 0.1)]
    return b.build(b.op(Op.FULLY_CONNECTED, inputs, (1, 8, 8, 8), "FullyConnected", name="dense", keep_num_dims=True))


@pytest.mark.parametrize("target", ["litert", "micro"])
@pytest.mark.parametrize("skip", [(), "op:CONV_2D"])
@pytest.mark.parametrize("first", ["float16", "hybrid", "weight-only"])
def test_a_model_with_smaller_weights_becomes_integer(first, skip, target):
    model = small_network()
    result = quantize(quantizer.quantize(model, scheme=first, min_elements=0).to_bytes(), skip=skip, target=target)
    assert only(result, Op.FULLY_CONNECTED).outputs[0].type == TensorType.INT8
    assert skip or kinds(result) == ["QUANTIZE", "CONV_2D", "FULLY_CONNECTED", "DEQUANTIZE"]
    assert worst_snr(model, result, kernel_sets=["micro"] if target == "micro" else litert.REQUIRED) > 30


def test_int8_weights_are_not_rounded_again():
    hybrid = quantizer.quantize(small_network(), granularity="tensor")
    before, after = (only(each, Op.CONV_2D).inputs[1] for each in (hybrid, quantize(hybrid.to_bytes())))
    assert before.data.tobytes() == after.data.tobytes()


def test_a_half_integer_model_is_finished_without_conversions_in_between():
    model = small_network()
    for skip in ("conv", "dense"):
        result = quantize(quantize(model, skip=skip).to_bytes())
        assert kinds(result) == ["QUANTIZE", "CONV_2D", "FULLY_CONNECTED", "DEQUANTIZE"]
        assert worst_snr(model, result) > 30


def test_an_integer_model_can_be_given_integer_ends():
    model = small_network()
    result = quantize(quantize(model).to_bytes(), input_type="int8", output_type="int8")
    assert kinds(result) == ["CONV_2D", "FULLY_CONNECTED"]
    assert worst_snr(model, result) > 30


def test_scales_from_quantization_aware_training_are_kept():
    b = Builder()
    codes = b.tensor((4, 8), np.int8, quantization=quantization(0.04, 3))
    b.op(Op.QUANTIZE, [b.dense(b.input((4, 8)), 8)], codes)
    model = b.build(b.dense(b.op(Op.DEQUANTIZE, [codes], (4, 8), version=2), 8))
    result = quantize(model)
    assert kinds(result) == ["QUANTIZE", "FULLY_CONNECTED", "FULLY_CONNECTED", "DEQUANTIZE"]
    assert qparams(graph_of(result).operators[1].outputs[0]) == (np.float32(0.04), 3)
    assert worst_snr(model, result) > 30


@pytest.mark.parametrize("target", ["litert", "micro"])
def test_sparse_weights_stay_sparse_where_the_target_can_densify(target):
    b = Builder()
    columns = np.sort([b.rng.choice(64, 6, replace=False) for _ in range(8)]).astype(np.int32)
    rows = Record("DimensionMetadata", format=DimensionType.DENSE, dense_size=8)
    ones = [Record("DimensionMetadata", format=DimensionType.DENSE, dense_size=1)] * 2
    listed = Record(
        "DimensionMetadata",
        format=DimensionType.SPARSE_CSR,
        array_segments=Record("Int32Vector", values=tuple(range(0, 49, 6))),
        array_indices=Record("Int32Vector", values=tuple(columns.ravel().tolist())),
    )
    sparse = b.random((48,))
    sparse.shape = (8, 1, 1, 64)
    sparse.sparsity = Record("SparsityParameters", traversal_order=(0, 1, 2, 3), dim_metadata=[rows, *ones, listed])
    model = b.build(b.conv(b.input((1, 3, 3, 64)), b.op(Op.DENSIFY, [sparse], sparse.shape)))
    result = quantize(model, target=target)
    assert ("DENSIFY" in kinds(result)) == (target == "litert")
    assert worst_snr(model, result, kernel_sets=["micro"] if target == "micro" else litert.REQUIRED) > 34


def test_a_weight_that_is_read_along_two_axes():
    b = Builder()
    table = b.random((32, 16))
    rows = b.op(Op.GATHER, [table, b.input((6,), np.int32)], (6, 16), "Gather")
    logits = b.dense(rows, table)
    model = b.build(b.dense(logits, b.op(Op.TRANSPOSE, [table, [1, 0]], (16, 32))))
    assert worst_snr(model, quantize(model)) > 30


def test_a_weight_that_two_kinds_of_product_share_is_stored_once():
    b = Builder()
    shared = b.random((64, 64), 1 / 8)
    y = b.op(Op.BATCH_MATMUL, [b.dense(b.input((4, 64)), shared), shared], (4, 64), "BatchMatMul", adj_y=True)
    model = b.build(y)
    result = quantize(model)
    assert len(result.to_bytes()) < 1.5 * shared.size
    assert worst_snr(model, result) > 30


def test_a_branch_that_no_sample_takes_stays_float():
    b = Builder()
    for branch in (b.subgraph(), b.subgraph()):
        branch.finish(branch.dense(branch.input((4, 32)), 32))
    inputs = [b.input((1,), np.bool_), b.dense(b.input((4, 32)), 32)]
    model = b.build(b.op(Op.IF, inputs, (4, 32), "If", then_subgraph_index=1, else_subgraph_index=2))
    data = samples(model, 8)
    result = quantize(model, [[np.array([True]), x] for _, x in data])
    schemes = [(layer.encoding.scheme, layer.reason) for layer in result.plan if layer.elements]
    assert schemes == [("int8", ""), ("int8", ""), ("weight-only", "no sample reaches it")]
    assert_no_redundant_conversions(result)
    assert worst_snr(model, result, [[np.array([index % 2 == 0]), x] for index, (_, x) in enumerate(data)]) > 30


@pytest.mark.parametrize("case", [lstm(Op.LSTM), svdf(2, stored(8))], ids=repr)
def test_state_that_is_carried_between_calls(case):
    model = case.model([output.shape for output in case.expected()])
    data = samples(model, 40)
    runs = [litert.load(each) for each in (model, quantize(model, data, stateful=True).to_bytes())]
    assert litert.snr(*([litert.invoke(run, inputs)[0] for inputs in data] for run in runs)) > 32


def test_a_dynamic_batch_stays_dynamic():
    b = Builder()
    y = b.dense(b.input((1, 8), shape_signature=(-1, 8)), 4)
    y.shape_signature = (-1, 4)
    interpreter = litert.load(quantize(b.build(y)).to_bytes())
    assert interpreter.get_output_details()[0]["shape_signature"].tolist() == [-1, 4]
    interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], (5, 8), strict=True)
    interpreter.allocate_tensors()
    assert litert.invoke(interpreter, [np.ones((5, 8), np.float32)])[0].shape == (5, 4)


def test_integer_ends_are_described_and_stale_metadata_is_named():
    model = read_model(small_network())
    plain = quantize(to_bytes(model), input_type="uint8", output_type="int8")
    scale, zero_point = qparams(graph_of(plain).inputs[0])
    assert f"is uint8: scale {scale:.9g}, zero point {zero_point}" in plain.notes[0]
    assert plain.notes[1].startswith("output 'dense' is int8") and not any("metadata" in w for w in plain.warnings)
    model.metadata.append(("TFLITE_METADATA", np.zeros(16, np.uint8)))
    assert "metadata still describes float" in " ".join(quantize(to_bytes(model), input_type="int8").warnings)
    assert "metadata still describes float" not in " ".join(quantize(to_bytes(model)).warnings)
