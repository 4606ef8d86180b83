"""Whatever a model asks for, the outcome is a result or a ModelError."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantizer.api.interpreter import Interpreter
from quantizer.core.errors import ModelError
from quantizer.runtimes.interpreter import limits
from support import graphs
from support.builder import Builder
from support.kernel_cases import CASES
from support.kernels import Case, normal
from tflite_schema.enums import Op

HUGE = 2**30
ONE = np.ones((1, 1, 1, 1), np.float32)


@pytest.mark.parametrize(
    "case",
    [
        Case(Op.FILL, [[HUGE, 4], 0.0]),
        Case(Op.TILE, [ONE, [1, HUGE, HUGE, 1]]),
        Case(Op.PAD, [ONE, [[HUGE, 0]] * 4]),
        Case(Op.BROADCAST_TO, [ONE, [1, 1, 2, HUGE]]),
        Case(Op.RESIZE_BILINEAR, [ONE, [HUGE, 2]]),
        Case(Op.RANGE, [0.0, 1e12, 1.0]),
        Case(Op.ADD, [np.ones((2**16, 1), np.float32), np.ones(2**16, np.float32)]),
        Case(Op.TRANSPOSE_CONV, [[1, HUGE, 2, 1], ONE, ONE], "TransposeConv", stride_h=1, stride_w=1),
        Case(Op.MAX_POOL_2D, [ONE], "Pool2D", filter_height=HUGE, filter_width=1, stride_h=1, stride_w=1),
    ],
    ids=lambda case: case.code.name,
)
def test_an_enormous_tensor_is_refused(case):
    with pytest.raises(ModelError, match="limit"):
        Interpreter(case.model()).run(case.feeds)


def test_memory_is_limited_but_tensors_are_freed(monkeypatch):
    monkeypatch.setattr(limits, "LIVE_BYTES", 1000)
    b = Builder()
    chain = [b.input((100,))]
    for _ in range(10):
        chain.append(b.op(Op.NEG, [chain[-1]], (100,)))
    assert len(Interpreter(b.build(chain[-1])).run(normal(100))) == 1
    with pytest.raises(ModelError, match="limit"):
        Interpreter(b.build(*chain[1:])).run(normal(100))


def test_an_endless_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "WHILE_ITERATIONS", 50)
    interpreter = Interpreter(graphs.loop())
    for _ in range(2):  # the limit is for each run
        interpreter.run([[50], normal(4)])
    with pytest.raises(ModelError, match="limit of 50 loop iterations"):
        interpreter.run([[HUGE], normal(4)])


def nested(depth, calls=1, innermost=None):
    builders = [Builder()]
    builders += [builders[0].subgraph() for _ in range(depth)]
    for b in reversed(builders):
        y, callee = b.input((1,)), b.index + 1 if b.index < depth else innermost
        for _ in range(0 if callee is None else calls):
            y = b.op(Op.STABLEHLO_COMPOSITE, [y], (1,), "StableHLOComposite", decomposition_subgraph_index=callee)
        b.finish(y)
    return b.build(y)


def test_nesting_is_limited():
    assert [y.item() for y in Interpreter(nested(limits.NESTING)).run([[2]]).values()] == [2]
    for model in (nested(limits.NESTING + 1), nested(2, innermost=1)):
        with pytest.raises(ModelError, match="nest deeper"):
            Interpreter(model)
    with pytest.raises(ModelError, match="subgraph"):
        Interpreter(nested(0, innermost=5))


def test_calls_that_multiply_are_stopped(monkeypatch):
    monkeypatch.setattr(limits, "SUBGRAPH_CALLS", 100)
    with pytest.raises(ModelError, match="limit of 100"):
        Interpreter(nested(30, calls=2)).run([[2]])


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_is_named(index):
    case = Case(Op.GATHER, [normal(4), np.int32([index])], "Gather")
    with pytest.raises(ModelError, match=r"GATHER.*outside a length of 4"):
        Interpreter(case.model()).run(case.feeds)


def test_a_tensor_that_nothing_writes_is_named():
    b = Builder()
    with pytest.raises(ModelError, match="'lost' is read"):
        Interpreter(b.build(b.op(Op.ADD, [b.input((4,)), b.tensor((4,), name="lost")], (4,)))).run(normal(4))


@settings(max_examples=300)
@given(st.sampled_from(CASES), st.sampled_from(CASES), st.sampled_from(Op), st.booleans(), st.randoms())
def test_any_operator_on_any_operands(first, second, code, keep_code, random):
    inputs = [random.choice([x, x, None, random.choice(second.inputs)]) for x in first.inputs]
    case = Case(first.code if keep_code else code, inputs, second.table, first.outputs, **second.options)
    feeds = [x.copy() for x in case.feeds]
    with suppress(ModelError):
        Interpreter(case.model()).run(feeds)
    assert all(map(np.array_equal, feeds, case.feeds)), "a kernel changed its input"
