"""The arena that is reported for `--target micro`, against what the real TFLite Micro loads in."""

import numpy as np
import pytest
from flatbuffers import flexbuffers
from hypothesis import given, settings
from hypothesis import strategies as st

from quantizer.targets.tflite.arena import arena_bytes
from quantizer.targets.tflite.operators import facts_for
from support.builder import Builder
from support.children import succeeds
from support.corpus import corpus_file, needs_corpus
from support.integer import quantize, samples
from support.integer_cases import CASES
from support.networks import perceptron
from support.random_networks import random_network
from tflite_schema.enums import Op, TensorType
from tflite_schema.reader import read_model

runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
DEPEND_ON_WIDTH = (Op.SOFTMAX, Op.TRANSPOSE_CONV, Op.MEAN, Op.BATCH_MATMUL)
FORMS = [
    {"scheme": "int8", "input_type": "int8", "output_type": "int8"},
    {"scheme": "int16x8", "input_type": "int16", "output_type": "int16"},
    {"scheme": "int8", "bits": 4},
    {"scheme": "weight-only", "min_elements": 0},
]


def assert_close_and_never_under(model, arena):
    """The smallest arena that loads lies between the two that are tried. Too small a one can crash the runtime."""
    runtime.Interpreter.from_bytes(model, arena_size=arena)
    assert not succeeds(lambda: runtime.Interpreter.from_bytes(model, arena_size=int(arena / 1.1)))


def runs(case):
    facts = facts_for(case.code)
    return facts.integer and facts.micro and case.code != Op.SPACE_TO_BATCH_ND  # its cases pad


def check(model, data, form):
    result = quantize(model, data, target="micro", rounding="nearest", **form)
    assert_close_and_never_under(result.to_bytes(), result.arena_bytes)


@pytest.mark.parametrize("case", {case.code: case for case in reversed(CASES) if runs(case)}.values(), ids=repr)
def test_each_operator_alone(case):
    model = case.model([output.shape for output in case.expected()])
    for form in FORMS[: 1 + (case.code in DEPEND_ON_WIDTH)]:
        check(model, [case.feeds], form)


@settings(max_examples=16)
@given(st.integers(0, 10**6), st.sampled_from(FORMS))
def test_random_networks(seed, form):
    model = random_network(seed)
    check(model, samples(model, 1), form)


@needs_corpus
@pytest.mark.parametrize("name", ["anomaly", "resnet8", "vww", "mnist_lstm"])
@pytest.mark.parametrize("form", FORMS[:2], ids=lambda form: form["scheme"])
def test_real_models(name, form):
    model = corpus_file(f"real/{name}.tflite").read_bytes()
    check(model, [[64 * abs(x) if name == "resnet8" else x for x in samples(model, 1)[0]]], form)


def branches():
    b = Builder()
    x, sides = b.input((1, 12, 12, 4)), [b.subgraph(), b.subgraph()]
    for side, channels in zip(sides, (24, 16), strict=True):
        side.finish(side.conv(side.conv(side.input(x.shape), channels), 4))
    chooses = b.input((1,), np.bool_)
    y = b.op(Op.IF, [chooses, b.conv(x, 4)], x.shape, "If", then_subgraph_index=1, else_subgraph_index=2)
    return b.build(b.op(Op.ADD, [x, y], x.shape, "Add"))


def state():
    b = Builder()
    x, start = b.input((1, 512)), b.subgraph()
    for graph in (start, b):
        handle = graph.op(Op.VAR_HANDLE, [], (), "VarHandle", dtype=TensorType.RESOURCE, container="", shared_name="s")
        if graph is start:
            graph.op(Op.ASSIGN_VARIABLE, [handle, graph.random(x.shape)], [], "AssignVariable")
            graph.finish()
            b.op(Op.CALL_ONCE, [], [], "CallOnce", init_subgraph_index=1)
    y = b.op(Op.ADD, [x, b.op(Op.READ_VARIABLE, [handle], x.shape, "ReadVariable")], x.shape, "Add")
    b.op(Op.ASSIGN_VARIABLE, [handle, y], [], "AssignVariable")
    return b.build(y)


def detector():
    b = Builder()
    inputs = [b.input((1, 200, 4)), b.input((1, 200, 4)), b.random((200, 4))]
    outputs = [b.tensor(shape) for shape in ((1, 10, 4), (1, 10), (1, 10), (1,))]
    b.op("TFLite_Detection_PostProcess", inputs, outputs)
    options = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": 3, "nms_iou_threshold": 0.5}
    b.graph.operators[0].custom_options = np.frombuffer(bytes(flexbuffers.Dumps(options)), np.uint8)
    return b.build(*outputs)


@pytest.mark.parametrize("make", [branches, state, detector])
def test_subgraphs_variables_and_the_detection_operator(make):
    assert_close_and_never_under(make(), arena_bytes(read_model(make())))


def test_the_result_and_its_json_give_it_only_where_there_is_an_arena():
    result = quantize(perceptron(), target="micro")
    assert result.to_dict()["arena_bytes"] == result.arena_bytes
    assert any(f"{result.arena_bytes:,} bytes" in note for note in result.notes)
    assert quantize(perceptron()).to_dict()["arena_bytes"] is None
