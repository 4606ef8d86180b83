"""Firmware copies a state's codes from the output to the input, so both need one scale and zero point."""

import numpy as np
import pytest

import quantizer
from support import litert
from support.builder import Builder
from support.integer import on_micro, qparams
from tflite_schema.enums import Op
from tflite_schema.reader import read_model

STEPS = np.random.default_rng(0).standard_normal((128, 1, 24)).astype(np.float32)


def add_cell(b, curve, names, signature, gain=0.5):
    x, h = b.input((1, 24), name=f"{signature}_x"), b.input((1, 32), name=f"{signature}_h")
    turn = b.constant((0.9 * np.linalg.qr(b.rng.standard_normal((32, 32)))[0]).astype(np.float32))
    total = b.op(Op.ADD, [b.dense(x, b.random((32, 24), gain / 5)), b.dense(h, turn)], (1, 32), "Add")
    state = b.op(curve, [total], (1, 32)) if curve else total
    b.finish(y := b.dense(state, 8), state, signature=signature)
    ports = b.model.signatures[-1]
    ports.inputs, ports.outputs = [("x", x), (names[0], h)], [("y", y), (names[1], state)]


def recurrent(curve=Op.TANH, names=("h_in", "h_out"), second=False):
    add_cell(b := Builder(), curve, names, "step")
    if second:
        add_cell(b.subgraph(), curve, names, "louder", gain=0.7)
    return b.build(*b.graph.outputs)


def float_stream(model):
    state, states, outputs = np.zeros((1, 32), np.float32), [], []
    for x in STEPS:
        states.append(state)
        y, state = litert.run(model, [x, state], "builtin")
        outputs.append(y)
    return np.array(states), np.array(outputs)


def firmware_snr(model, result):
    graph, outputs = read_model(result.to_bytes()).subgraphs[0], []
    (scale, zero), (y_scale, y_zero), kind = (
        qparams(graph.inputs[0]),
        qparams(graph.outputs[0]),
        graph.inputs[0].type_name,
    )
    state, limits = np.full((1, 32), qparams(graph.inputs[1])[1], kind), np.iinfo(kind)
    for x in STEPS:
        codes = np.clip(np.rint(x / scale) + zero, limits.min, limits.max).astype(kind)
        y, state = on_micro(result.to_bytes(), [codes, state])
        outputs.append((y.astype(np.float64) - y_zero) * y_scale)
    return litert.snr(float_stream(model)[1], np.array(outputs))


def state_parameters(result):
    graphs = read_model(result.to_bytes()).subgraphs
    return {qparams(end[1]) for graph in graphs for end in (graph.inputs, graph.outputs)}


@pytest.mark.parametrize("curve", [Op.TANH, Op.RELU, None])
@pytest.mark.parametrize(("scheme", "kind"), [("int8", "int8"), ("int16x8", "int16")])
def test_firmware_that_copies_the_codes_gets_the_measured_accuracy(curve, scheme, kind):
    model = recurrent(curve, ("a", "b"))
    ends = {"target": "micro", "scheme": scheme, "input_type": kind, "output_type": kind}
    result = quantizer.quantize(model, data={"x": STEPS}, state="a=b", **ends)
    assert len(state_parameters(result)) == 1
    assert firmware_snr(model, result) > max(result.snr_db - 3, 25)


@pytest.mark.parametrize("states", ["recorded", "shuffled", "zeros"])
def test_a_pair_that_nobody_named_is_tied(states):
    model = recurrent()
    recorded = float_stream(model)[0]
    given = {"recorded": recorded, "shuffled": recorded[::-1], "zeros": 0 * recorded}[states]
    ends = {"target": "micro", "input_type": "int8", "output_type": "int8"}
    result = quantizer.quantize(model, data={"x": STEPS, "h_in": given}, **ends)
    assert len(state_parameters(result)) == 1 and firmware_snr(model, result) > 25


def test_signatures_that_share_a_state_share_its_scale():
    data = {name: {"x": STEPS} for name in ("step", "louder")}
    ends = {"scheme": "int8", "input_type": "uint8", "output_type": "uint8"}
    result = quantizer.quantize(recurrent(None, second=True), data=data, state="h_in=h_out", **ends)
    assert len(state_parameters(result)) == 1 and result.snr_db > 20


def test_an_input_of_another_size_is_not_taken_for_state():
    data = {"x": STEPS, "a": 100 * np.random.default_rng(1).standard_normal((128, 1, 32)).astype(np.float32)}
    ends = {"scheme": "int8", "input_type": "int8", "output_type": "int8"}
    assert len(state_parameters(quantizer.quantize(recurrent(names=("a", "b")), data=data, **ends))) == 2
