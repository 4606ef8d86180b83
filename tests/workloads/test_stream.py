"""A model with state is measured as a stream, or warned of."""

import numpy as np
import pytest

import quantizer
from quantizer.core.model import EntryPoint, Port
from quantizer.data.state import state_pairs
from support import litert, onnx_graphs
from support.builder import Builder
from support.onnx_graphs import node
from tflite_schema.enums import Activation, Op

UNITS, STEPS = 64, 320
RNG = np.random.default_rng(0)
# The state fades by a fraction of a percent a step, so that an error in it lasts.
ENTRY, HEAD = np.float32(RNG.standard_normal((UNITS, 16)) / 800), np.float32(RNG.standard_normal((16, UNITS)) / 8)
RECURRENT = np.float32(np.linalg.qr(RNG.standard_normal((UNITS, UNITS)))[0] * 0.998)
STREAM, FRESH = RNG.standard_normal((2, STEPS, 1, 16)).astype(np.float32)


def cell_with_ports():
    b = Builder()
    x, h = b.input((1, 16), name="x"), b.input((1, UNITS), name="h_in")
    terms = [b.dense(source, b.constant(w), bias=False) for source, w in ((x, ENTRY), (h, RECURRENT))]
    h = b.op(Op.TANH, [b.op(Op.ADD, terms, (1, UNITS), "Add")], (1, UNITS), name="h_out")
    return b.build(b.dense(h, b.constant(HEAD), bias=False, name="y"), h)


def onnx_cell():
    nodes = [
        node("MatMul", ["x", "entry"], ["a"]), node("MatMul", ["h_in", "recurrent"], ["b"]),
        node("Add", ["a", "b"], ["sum"]), node("Tanh", ["sum"], ["h_out"]), node("MatMul", ["h_out", "head"], ["y"]),
    ]  # fmt: skip
    feeds = {"x": STREAM[0], "h_in": np.zeros((1, UNITS), np.float32)}
    weights = {"entry": ENTRY.T, "recurrent": RECURRENT.T, "head": HEAD.T}
    return onnx_graphs.model(nodes, feeds, ("y", "h_out"), **weights).SerializeToString()


def cell_with_variable(code=Op.RNN, table="RNN", steps=()):
    b = Builder()
    x, state = b.input((1, *steps, 16), name="x"), b.tensor((1, UNITS), is_variable=True)
    inputs = [x, ENTRY, RECURRENT, np.zeros(UNITS, np.float32), state]
    h = b.op(code, inputs, (1, *steps, UNITS), table, fused_activation_function=Activation.TANH)
    return b.build(b.dense(h, b.constant(HEAD), bias=False, name="y"))


def streamed(model, stream):
    """y on the stock runtime."""
    if model[4:8] == b"TFL3":
        interpreter = litert.load(model)
        count = len(interpreter.get_input_details())
        step = lambda x, h: litert.invoke(interpreter, [x, h][:count])  # noqa: E731
    else:
        session = onnx_graphs.session(model)
        step = lambda x, h: session.run(None, {"x": x, "h_in": h})  # noqa: E731
    results = [[None, np.zeros((1, UNITS), np.float32)]]
    for x in stream:
        results.append(step(x, results[-1][-1]))
    return np.stack([each[0] for each in results[1:]])


CELLS = pytest.mark.parametrize(
    ("model", "options"),
    [
        (cell_with_ports(), {"state": {"h_in": "h_out"}}),
        (onnx_cell(), {"state": ["h_in=h_out"]}),
        (cell_with_variable(), {"stateful": True}),
    ],
    ids=["ports", "onnx", "variable"],
)


@CELLS
def test_the_figure_is_that_of_the_whole_streams_end(model, options):
    result = quantizer.quantize(model, data={"x": STREAM}, **options)
    exact, noisy = (streamed(each, STREAM)[-STEPS // 4 :] for each in (model, result.to_bytes()))
    assert result.outputs[0].snr_db == pytest.approx(litert.snr(exact, noisy), abs=1)
    assert not any("state" in warning for warning in result.warnings)


@CELLS
def test_a_budget_holds_on_a_fresh_stream(model, options):
    result = quantizer.quantize(model, data={"x": STREAM}, min_snr=30, **options)
    assert litert.snr(streamed(model, FRESH), streamed(result.to_bytes(), FRESH)) >= 29
    assert result.plan[-1].encoding.has_integer_weights  # only the state's own layer needs more bits


@pytest.mark.parametrize("model", [cell_with_ports(), onnx_cell()], ids=["ports", "onnx"])
def test_samples_that_hold_a_streams_own_states_are_run_as_that_stream(model):
    states = [np.zeros((1, UNITS), np.float32)]
    for x in STREAM[:63]:
        states.append(np.tanh(x @ ENTRY.T + states[-1] @ RECURRENT.T))
    data = {"x": STREAM[:64], "h_in": np.stack(states)}
    found, told = (quantizer.quantize(model, data=data, state=state) for state in (None, {"h_in": "h_out"}))
    assert (found.snr_db, found.warnings) == (told.snr_db, told.warnings)
    assert any("--state h_in=h_out" in note for note in found.notes)
    assert not any("state" in warning for warning in quantizer.compare(model, found.to_bytes(), data=data).warnings)


@CELLS
def test_samples_that_never_exercise_the_state_are_run_as_a_stream(model, options):
    data = {"x": STREAM[:64], "h_in": np.zeros((64, 1, UNITS), np.float32)}
    found, told = (quantizer.quantize(model, data=data, **each) for each in ({}, options))
    assert found.to_bytes() == told.to_bytes() and found.snr_db == told.snr_db
    assert any("run as one stream" in note for note in found.notes)


@pytest.mark.parametrize("model", [cell_with_ports(), onnx_cell()], ids=["ports", "onnx"])
def test_single_steps_with_their_own_states_are_warned_of(model):
    data = {"x": STREAM[:16], "h_in": np.float32(RNG.standard_normal((16, 1, UNITS)) / 10)}
    result = quantizer.quantize(model, data=data)
    for warnings in (result.warnings, quantizer.compare(model, result.to_bytes(), data=data).warnings):
        assert sum(warning.endswith("--state h_in=h_out") for warning in warnings) == 1


def test_a_layer_that_reads_whole_sequences_gets_only_a_note():
    model = cell_with_variable(Op.UNIDIRECTIONAL_SEQUENCE_RNN, "SequenceRNN", (8,))
    result = quantizer.quantize(model, data=STREAM.reshape(-1, 1, 8, 16), strict=True)
    assert any("--stateful" in note for note in result.notes)


@pytest.mark.parametrize(
    ("inputs", "outputs", "pairs"),
    [
        ({"x": 8, "h0": 4, "c0": 4}, {"y": 8, "cn": 4, "hn": 4}, {"h0": "hn", "c0": "cn"}),
        ({"state_in": 8, "audio": 8}, {"clean": 8, "state_out": 8}, {"state_in": "state_out"}),
        (
            {"a": 3, "cache_0": 4, "cache_1": 4},
            {"b": 2, "new_cache_1": 4, "new_cache_0": 4},
            {"cache_0": "new_cache_0", "cache_1": "new_cache_1"},
        ),
        ({"input_1": 8, "input_2": 4}, {"Identity": 8, "Identity_1": 4}, {"input_2": "Identity_1"}),
        ({"x": 8}, {"y": 8, "z": 8}, {}),
        ({"ids": 8, "attention_mask": 8}, {"start": 8, "end": 8}, {}),
        ({"left": 8, "right": 8}, {"flow": 8}, {}),
    ],
)
def test_pairs_are_told_by_shape_and_name(inputs, outputs, pairs):
    ends = (
        tuple(Port(k, k, (1, n), (False, False), np.dtype("f4")) for k, n in end.items()) for end in (inputs, outputs)
    )
    assert dict(state_pairs(EntryPoint(None, *ends))) == pairs
