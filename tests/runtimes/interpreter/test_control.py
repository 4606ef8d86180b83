"""Subgraphs, resources, and the custom operator that ends a detector."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

from quantizer.api.interpreter import Interpreter
from support import litert
from support.builder import Builder
from support.graphs import accumulator, loop
from support.kernels import assert_same, normal
from tflite_schema.enums import Op, TensorType


def check(model, *runs):
    oracle, ours = litert.load(model), Interpreter(model)
    for inputs in runs:
        for expected, actual in zip(litert.invoke(oracle, inputs), ours.run(inputs).values(), strict=True):
            assert_same(expected, actual)


def branch(b, op):
    inner = b.subgraph()
    inner.finish(inner.op(op, [inner.input((4,))], (4,)))
    return inner.index


def test_if_takes_either_branch():
    b = Builder()
    branches = {"then_subgraph_index": branch(b, Op.ABS), "else_subgraph_index": branch(b, Op.NEG)}
    model = b.build(b.op(Op.IF, [b.input((1,), bool), b.input((4,))], (4,), "If", **branches))
    check(model, [np.array([True]), normal(4)], [np.array([False]), normal(4)])


def test_case_takes_its_last_branch_for_an_index_out_of_range():
    b = Builder()
    branches = (branch(b, Op.ABS), branch(b, Op.NEG), branch(b, Op.SIN))
    inputs = [b.input((), np.int32), b.input((4,))]
    model = b.build(b.op(Op.STABLEHLO_CASE, inputs, (4,), "StablehloCase", branch_subgraph_indices=branches))
    check(model, *([np.array(index, np.int32), normal(4)] for index in (0, 1, 7, -1)))


def test_a_composite_runs_its_decomposition():
    b = Builder()
    y = b.op(
        Op.STABLEHLO_COMPOSITE, [b.input((4,))], (4,), "StableHLOComposite", composite_attributes=np.zeros(4, "u1")
    )
    b.graph.operators[0].options.update(name="test.sine", decomposition_subgraph_index=branch(b, Op.SIN))
    check(b.build(y), [normal(4)])


def test_while_runs_any_number_of_times():
    check(loop(), *([np.int32([count]), normal(4)] for count in (0, 1, 5)))


def test_a_variable_is_initialized_once_and_kept():
    check(accumulator(), [normal(4)], [normal(4, seed=1)], [normal(4, seed=2)])


def test_a_hash_table_is_filled_and_searched():
    b = Builder()
    table = b.op(
        Op.HASHTABLE, [], (1,), "Hashtable", dtype=TensorType.RESOURCE,
        table_id=1, key_dtype=TensorType.STRING, value_dtype=TensorType.INT64,
    )  # fmt: skip
    b.op(Op.HASHTABLE_IMPORT, [table, b.input((3,), TensorType.STRING), np.int64([5, 6, 7])], [])
    found = b.op(Op.HASHTABLE_FIND, [table, b.input((2,), TensorType.STRING), np.int64([-1])], (2,), dtype=np.int64)
    model = b.build(found, b.op(Op.HASHTABLE_SIZE, [table], (1,), dtype=np.int64))
    inputs = [np.array([b"a", b"bc", b"d"]), np.array([b"bc", b"zz"])]
    check(model, inputs)
    with Interpreter(model, engine="litert") as interpreter:
        assert [x.tolist() for x in interpreter.run(inputs).values()] == [[6, -1], [3]]


@pytest.mark.parametrize("regular", [False, True])
def test_detection_post_process(regular):
    b = Builder()
    anchors = np.concatenate([normal(80, 2) / 2, np.ones((80, 2), np.float32)], 1)
    outputs = [b.tensor(shape) for shape in ((1, 10, 4), (1, 10), (1, 10), (1,))]
    b.op("TFLite_Detection_PostProcess", [b.input((1, 80, 4)), b.input((1, 80, 4)), anchors], outputs)
    options = {
        "max_detections": 10, "max_classes_per_detection": 1, "detections_per_class": 4, "use_regular_nms": regular,
        "nms_score_threshold": 0.3, "nms_iou_threshold": 0.5, "num_classes": 3,
        "y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0,
    }  # fmt: skip
    b.graph.operators[0].custom_options = np.frombuffer(flexbuffers.Dumps(options), np.uint8)
    check(b.build(*outputs), [normal(1, 80, 4), normal(1, 80, 4, seed=1)])
