"""What is particular to running LiteRT in a child process."""

import importlib.util
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from quantizer.api.interpreter import Interpreter
from quantizer.core.errors import ModelError, OptionError
from quantizer.formats.opening import entry_point, open_model
from support import graphs
from support.builder import Builder
from support.kernels import assert_same, normal
from support.runners import open_runner
from tflite_schema.enums import Op


def test_an_operator_that_the_reference_lacks_is_run_alone():
    b = Builder()
    x = b.input((4,), name="x")
    total = b.op(Op.STABLEHLO_ADD, [b.op(Op.ABS, [x], (4,), name="size"), x], (4,), name="total")
    document = open_model(b.build(b.op(Op.NEG, [total], (4,), name="y")))
    x = normal(4)
    with closing(open_runner(document, entry_point(document), "litert")) as runner:
        assert_same(-np.abs(x) - x, runner.run({"x": x})["y"])
        assert_same(np.abs(x) + x, runner.compute("total", {"x": x}))
        assert_same(-2 * x, runner.resume({"x": x}, "size", x)["y"])


def test_timing_leaves_the_state_alone_and_late_taps_are_refused():
    document, feeds = open_model(graphs.accumulator()), {"x": np.ones(4, np.float32)}
    with closing(open_runner(document, entry_point(document), "litert")) as runner:
        runner.run(feeds)
        assert runner.latency(feeds, 0.001) > 0
        assert runner.run(feeds)["sum"].tolist() == [12] * 4
        with pytest.raises(OptionError, match="reset"):
            runner.run(feeds, ["new"], print)


def test_a_refusal_comes_with_the_runtimes_message(capfd):
    b = Builder()
    with pytest.raises(ModelError, match="unresolved custom op: Mystery"):
        Interpreter(b.build(b.op("Mystery", [b.input((4,))], (4,))), engine="litert")
    assert capfd.readouterr() == ("", "")


def test_a_crash_is_an_error_and_the_next_run_starts_afresh():
    with Interpreter(graphs.diamond(), engine="litert") as interpreter:
        expected = interpreter.run(normal(1, 4))["y"]
        interpreter._executor[None]._session._process._child.kill()
        with pytest.raises(ModelError, match="LiteRT crashed"):
            interpreter.run(normal(1, 4))
        assert_same(expected, interpreter.run(normal(1, 4))["y"])


def test_a_missing_package_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(OptionError, match="pip install ai-edge-litert"):
        Interpreter(graphs.diamond(), engine="litert")


def test_a_script_needs_no_main_guard(tmp_path):
    (tmp_path / "m.tflite").write_bytes(graphs.diamond())
    (tmp_path / "script.py").write_text(
        "from quantizer.api.interpreter import Interpreter\n"
        "print(Interpreter('m.tflite', engine='litert').run({'x': [[1, 2, 3, 4]]})['z'].tolist())"
    )
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("[[-1.0, -2.0, -3.0, -4.0]]\n", "")
