"""Layers inside loops are measured and calibrated on every turn, since the last is often only padding."""

import numpy as np
import pytest

import quantizer
from support import onnx_graphs
from support.builder import Builder
from support.onnx_graphs import constant, graph, info, node, normal
from tflite_schema.enums import Op

STEPS, WIDTH = 6, 48
#: The first and last steps are padding, and the first feature is always zero.
SEQUENCES = normal(32, STEPS, WIDTH) * np.outer(np.arange(STEPS) % (STEPS - 1) > 0, np.arange(WIDTH) > 0)
SEQUENCES = SEQUENCES.astype(np.float32)
RECURRENT, GUILTY = normal(WIDTH, WIDTH) / 7, normal(WIDTH, WIDTH, seed=1) / 7
GUILTY[:, 0] = 30  # which sets each row's scale
STATE = np.zeros((1, WIDTH), np.float32)


def tflite_loop():
    b = Builder()
    condition, body = b.subgraph(), b.subgraph()
    carried = [((1,), np.int32), ((1, WIDTH), np.float32), ((STEPS, WIDTH), np.float32)]
    count, _, _ = (condition.input(*each) for each in carried)
    condition.finish(condition.op(Op.LESS, [count, [STEPS]], (1,), dtype=np.bool_))
    count, h, x = (body.input(*each) for each in carried)
    entry = body.dense(body.op(Op.GATHER, [x, count], (1, WIDTH), "Gather"), body.constant(GUILTY), "guilty", False)
    total = body.op(Op.ADD, [entry, body.dense(h, body.constant(RECURRENT))], (1, WIDTH), "Add")
    body.finish(body.op(Op.ADD, [count, [1]], (1,), "Add", dtype=np.int32), body.op(Op.TANH, [total], (1, WIDTH)), x)
    results = [b.tensor(*each) for each in carried]
    inputs = [[0], STATE, b.input((STEPS, WIDTH), name="x")]
    b.op(Op.WHILE, inputs, results, "While", cond_subgraph_index=1, body_subgraph_index=2)
    return b.build(b.dense(results[1], 32))


def onnx_loop(kind):
    cell = [
        node("MatMul", ["rows", "guilty_w"], ["entries"], "guilty"),
        node("ReduceSum", ["entries", "first"], ["entry"]),
        node("MatMul", ["h", "recurrent_w"], ["carried"]),
        node("Add", ["entry", "carried"], ["total"]),
        node("Tanh", ["total"], ["next"]),
    ]
    state, result = info("h", STATE.shape), info("next", STATE.shape)
    if kind == "Scan":
        body = graph([node("Unsqueeze", ["row", "first"], ["rows"]), *cell], [state, info("row", [WIDTH])], [result])
        nodes = [node("Scan", ["start", "x"], ["last"], body=body, num_scan_inputs=1)]
    else:  # a growing loop reads all the steps from this one on
        window = [node("Unsqueeze", ["i", "first"], ["at"]), node("Gather", ["x", "at"], ["rows"])]
        if kind == "shrinking Loop":
            window[1:] = [constant("end", [STEPS]), node("Slice", ["x", "at", "end"], ["rows"])]
        inputs, going = [info("i", [], np.int64), info("go", [], bool), state], info("on", [], bool)
        body = graph([*window, *cell, node("Identity", ["go"], ["on"])], inputs, [going, result])
        nodes = [constant("turns", STEPS), node("Loop", ["turns", "", "start"], ["last"], body=body)]
    weights = {"guilty_w": GUILTY.T, "recurrent_w": RECURRENT, "w": normal(WIDTH, 32), "start": STATE, "first": [0]}
    return onnx_graphs.model([*nodes, node("MatMul", ["last", "w"], ["y"])], {"x": SEQUENCES[0]}, **weights)


@pytest.fixture(params=["WHILE", "Loop", "shrinking Loop", "Scan"])
def model(request):
    return tflite_loop() if request.param == "WHILE" else onnx_loop(request.param).SerializeToString()


def test_the_guilty_layer_gets_the_blame(model):
    report = quantizer.compare(model, quantizer.quantize(model, check=False).to_bytes(), data=SEQUENCES)
    assert report.snr_db < 12 and report.layers[0].name == "guilty" and report.layers[0].error_share > 0.95
    assert report.layers[0].cumulative_snr_db == pytest.approx(report.layers[0].local_snr_db, abs=0.1)
    assert not report.warnings


def test_calibration_sees_the_turns_that_are_not_padding(model):
    result = quantizer.quantize(model, data=SEQUENCES, bits=8)
    assert {layer.name: layer.rounding for layer in result.plan}["guilty"] == "calibrated"


def test_a_budget_raises_the_guilty_layer_alone(model):
    result = quantizer.quantize(model, data=SEQUENCES, rounding="nearest", bits=8, min_snr=25)
    assert [layer.name for layer in result.plan if not layer.encoding.has_integer_weights] == ["guilty"]


def test_a_loss_that_no_layer_explains_is_said_to_be_so():
    def leaky(alpha):
        b = Builder()
        return b.build(b.op(Op.LEAKY_RELU, [b.dense(b.input((1, WIDTH)), 64)], (1, 64), "LeakyRelu", alpha=alpha))

    report = quantizer.compare(leaky(0.1), quantizer.quantize(leaky(0.5)).to_bytes(), data=normal(16, 1, WIDTH))
    assert any("the layers do not explain the loss" in warning for warning in report.warnings)
