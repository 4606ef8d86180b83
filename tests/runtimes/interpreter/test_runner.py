"""Taps, `compute` and `resume`, on both engines."""

from contextlib import closing

import numpy as np
import pytest

from quantizer.formats.opening import entry_point, open_model
from quantizer.runtimes.interpreter import limits
from quantizer.runtimes.interpreter.step import Step
from support import graphs
from support.builder import Builder
from support.kernels import assert_same, normal
from support.runners import open_runner
from tflite_schema.enums import Op

X = normal(1, 4)


def runner_of(model, engine="reference"):
    document = open_model(model)
    return closing(open_runner(document, entry_point(document), engine))


def tapped(runner, feeds, *labels):
    seen = []
    return runner.run(feeds, labels, lambda label, value: seen.append((label, value))), seen


@pytest.fixture(scope="module", params=["reference", "litert"])
def diamond(request):
    with runner_of(graphs.diamond(), request.param) as runner:
        yield runner


@pytest.fixture
def executed(monkeypatch):
    """The kinds of the operators that the reference interpreter runs."""
    kinds, call = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda step, *rest: kinds.append(step.operator.kind) or call(step, *rest))
    return kinds


def test_taps_reach_inputs_constants_and_activations(diamond):
    outputs, seen = tapped(diamond, {"x": X}, "x", "a", "weights", "sin", "y", "unknown")
    assert sorted(label for label, _ in seen) == ["a", "sin", "weights", "x", "y"]
    values = dict(seen)
    assert_same(np.sin(values["a"]), values["sin"])
    assert_same(outputs["y"], values["y"])
    assert values["weights"].shape == (4, 4)


def test_the_batch_may_change(diamond):
    batch = diamond.run({"x": np.concatenate([X, -X, X])})["y"]
    assert_same(diamond.run({"x": X})["y"], batch[2:])


def test_compute_runs_only_what_lies_between(diamond, executed):
    assert_same(np.sin(X) + 1, diamond.compute("y", {"a": X, "cos": np.ones((1, 4))}))
    assert executed == ["SIN", "ADD"]


def test_compute_gives_none_for_what_is_not_determined(diamond):
    assert diamond.compute("y", {"sin": X}) is None
    assert diamond.compute("unknown", {"x": X}) is None


def test_resume_runs_only_what_is_downstream(diamond, executed):
    outputs, seen = tapped(diamond, {"x": X}, "x", "a", "sin", "cos", "y", "z")
    executed.clear()
    resumed = diamond.resume(dict(seen), "sin", X)
    assert executed == ["ADD"]
    assert_same(X + dict(seen)["cos"], resumed["y"])
    assert_same(outputs["z"], resumed["z"])


def test_resume_works_out_what_was_not_tapped(diamond):
    _, seen = tapped(diamond, {"x": X}, "cos")
    assert_same(X + seen[0][1], diamond.resume({"x": X}, "sin", X)["y"])


def test_an_error_in_a_tap_is_the_callers_own(diamond):
    with pytest.raises(ZeroDivisionError):
        diamond.run({"x": X}, ["a"], lambda label, value: 1 / 0)


@pytest.mark.parametrize("engine", ["reference", "litert"])
def test_inside_a_loop(engine):
    with runner_of(graphs.loop(), engine) as runner:
        feeds = {"count": np.int32([3]), "x": X[0]}
        outputs, seen = tapped(runner, feeds, "sine")
        assert len(seen) == 3
        assert_same(outputs["y"], seen[-1][1])
        assert_same(np.sin(X[0]), runner.compute("sine", {"inner": X[0]}))
        assert runner.resume(feeds, "sine", X[0]) is None


def test_state_is_tapped_at_every_step_and_parts_start_afresh():
    with runner_of(graphs.rnn()) as runner:
        feeds = {"x": normal(1, 5, 4)}
        first, seen = tapped(runner, feeds, "state")
        assert_same(first["y"], np.stack([value for _, value in seen], 1))
        assert_same(first["y"], runner.compute("y", feeds | {"state": seen[-1][1]}))
        assert not np.allclose(runner.run(feeds)["y"], first["y"])


def test_resume_follows_a_value_through_a_variable():
    with runner_of(graphs.accumulator()) as runner:
        outputs, seen = tapped(runner, {"x": X[0]}, "x", "new", "sum")
        assert_same(-X[0], runner.resume(dict(seen), "new", -X[0])["sum"])
        assert_same(outputs["sum"], runner.compute("sum", {"x": X[0]}))


def test_resume_keeps_one_replaced_output_of_several():
    b = Builder()
    halves = b.op(
        Op.SPLIT, [1, b.input((1, 4), name="x")], [b.tensor((1, 2), name=n) for n in "lr"], "Split", num_splits=2
    )
    with runner_of(b.build(b.op(Op.ADD, halves, (1, 2), "Add", name="y"))) as runner:
        assert_same(X[:, 2:], runner.resume({"x": X}, "l", np.zeros((1, 2)))["y"])


def test_constants_are_decoded_once_and_only_when_needed(executed):
    with runner_of(graphs.diamond()) as runner:
        runner.compute("z", {"x": X})
        assert executed == ["NEG"]
        runner.run({"x": X})
        runner.run({"x": X})
    assert executed.count("DEQUANTIZE") == 1


def test_constants_past_the_limit_are_decoded_again(executed, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_CONSTANT_BYTES", 0)
    with runner_of(graphs.diamond()) as runner:
        assert_same(runner.run({"x": X})["y"], runner.run({"x": X})["y"])
    assert executed.count("DEQUANTIZE") == 2
