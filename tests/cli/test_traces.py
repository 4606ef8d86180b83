"""What a run leaves behind, in files, processes and the caller's own state, and how it ends on a bug."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import quantizer
from quantizer.numerics.lanes import in_lanes
from support import onnx_graphs
from support.networks import perceptron, vectors
from support.onnx_graphs import info, node, normal

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
START = "from quantize_model.__main__ import start; start()"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.tflite").write_bytes(perceptron())
    Path("scratch").mkdir()


def python(code, *arguments, **settings):
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, **settings)


def soon(condition):
    deadline = time.monotonic() + 30
    while not (outcome := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return outcome


def processes():
    """The command line of each process that works in this test's folder."""
    found = {}
    for each in Path("/proc").glob("[0-9]*"):
        try:
            if each.joinpath("cwd").resolve().is_relative_to(Path.cwd()) and int(each.name) != os.getpid():
                found[int(each.name)] = each.joinpath("cmdline").read_bytes()
        except OSError:
            continue
    return found


def assert_leaves_nothing(code, arguments, is_under_way, name, kill=os.kill):
    environment = os.environ | {"TMPDIR": str(Path("scratch").absolute())}
    before = set(Path().rglob("*"))
    with subprocess.Popen([sys.executable, "-c", code, *arguments], env=environment, start_new_session=True) as job:
        try:
            assert soon(is_under_way)
        finally:
            kill(job.pid, getattr(signal, name))
    assert job.returncode == -getattr(signal, name)
    assert soon(lambda: not processes()) and set(Path().rglob("*")) == before


def endless_loop():
    ends = [info("i", (), np.int64), info("go", (), np.bool_), info("v", (5, 48))]
    steps = [node("Identity", ["go"], ["again"]), node("Tanh", ["v"], ["next"])]
    body = onnx_graphs.graph(steps, ends, [info("again", (), np.bool_), info("next", (5, 48))])
    model, _ = onnx_graphs.dense()
    model.graph.node.extend([onnx_graphs.constant("yes", True), node("Loop", ["", "yes", "y"], ["z"], body=body)])
    model.graph.output[0].name = "z"
    return model.SerializeToString()


@linux
@pytest.mark.parametrize(
    ("code", "name"), [(START, "SIGTERM"), ("import quantizer, sys; quantizer.quantize(sys.argv[1])", "SIGKILL")]
)
def test_a_signal_during_the_check_leaves_no_copy_and_no_child(code, name):
    Path("model.onnx").write_bytes(endless_loop())

    def is_running():
        children = [pid for pid, line in processes().items() if b"InferenceSession" in line]
        return children and "onnxruntime" in Path(f"/proc/{children[0]}/maps").read_text()

    assert_leaves_nothing(code, ["model.onnx"], is_running, name)


@linux
@pytest.mark.parametrize(("name", "kill"), [("SIGTERM", "kill"), ("SIGHUP", "killpg"), ("SIGKILL", "killpg")])
def test_a_signal_during_compilation_leaves_no_folder_and_no_child(name, kill):
    """A stand-in for Vela takes as long as a large model would."""
    Path("ethosu/vela").mkdir(parents=True)
    for package in ("ethosu", "ethosu/vela"):
        Path(package, "__init__.py").touch()
    Path("ethosu/vela/vela.py").write_text("import time\ndef main(_):\n    open('begun', 'w')\n    time.sleep(100)")
    code = f"import os, sys; os.environ['PYTHONDONTWRITEBYTECODE'] = sys.dont_write_bytecode = '1'; {START}"
    np.save("samples.npy", vectors(4))
    arguments = ["model.tflite", "--target", "ethos-u", "--data", "samples.npy"]
    assert_leaves_nothing(code, arguments, lambda: list(Path("scratch").glob("*/begun")), name, getattr(os, kill))


@linux
def test_a_signal_leaves_no_unfinished_output_where_files_cannot_be_nameless():
    code = """import os, time
del os.O_TMPFILE
from quantizer.core.files import replacing
from pathlib import Path
with replacing(Path("out")):
    time.sleep(100)"""
    assert_leaves_nothing(code, [], lambda: list(Path().glob(".*.partial")), "SIGTERM")


@pytest.mark.parametrize(("given", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_wherever_onnx_runtime_is_imported_unless_the_user_chose(given, expected):
    """A stand-in for the runtime records the variable, so nothing is sent."""
    Path("model.onnx").write_bytes(onnx_graphs.dense()[0].SerializeToString())
    Path("onnxruntime.py").write_text("""import os
with open("seen", "a") as file:
    print(os.getpid(), os.environ.get("ORT_DISABLE_TELEMETRY"), file=file)
from unittest.mock import MagicMock as SessionOptions, MagicMock as RunOptions, MagicMock as InferenceSession""")
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    python("import quantizer; quantizer.quantize('model.onnx')", env=environment | given)
    seen = dict(map(str.split, Path("seen").read_text().splitlines()))
    assert set(seen.values()) == {expected} and len(seen) > 1  # children try the model first


def test_overlapping_calls_give_blas_its_threads_back():
    inside, leave = [threading.Event() for _ in "ab"], [threading.Event() for _ in "ab"]
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(2) as pool:
        before, jobs = threadpool_info(), []
        for at in range(2):
            jobs.append(pool.submit(in_lanes, lambda n: (inside[n].set(), leave[n].wait(30)), [at, at], 2))
            assert inside[at].wait(30)
        for at in range(2):
            leave[at].set()
            jobs[at].result()
        assert threadpool_info() == before


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("name", ["h;c", "h's $(echo x) `echo y`", "h * $HOME"])
def test_a_suggested_name_reaches_the_command_as_it_is(name):
    def pasted(words):
        printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {words}"], capture_output=True, text=True, check=True)
        return printed.stdout.split("\0")[:-1]

    given, made = f"{name} in", f"{name} out"
    nodes = [node("MatMul", ["x", "w"], ["y"], name), node("Add", ["y", given], [made])]
    feeds = {"x": normal(1, 64), given: normal(1, 48)}
    model = onnx_graphs.model(nodes, feeds, [made, "y"], w=(w := normal(64, 48)))
    for output in model.graph.output:
        output.CopyFrom(info(output.name, (1, 48)))
    x = normal(16, 1, 64)
    unrelated = quantizer.quantize(model, data={"x": x, given: normal(16, 1, 48)})
    recorded = quantizer.quantize(model, data={"x": x, given: np.cumsum(x @ w, axis=0) - x @ w})
    for result in (unrelated, recorded):
        words = re.search(r"with (--state .*?)\.?$", "\n".join(result.warnings + result.notes), re.MULTILINE)[1]
        assert pasted(words) == ["--state", f"{given}={made}"]
    with pytest.raises(quantizer.OptionError) as caught:
        quantizer.quantize(model, skip=name[:-1] + "!")
    assert pasted(re.search(r"did you mean (.*?)[,?]", str(caught.value))[1]) == [name]


@pytest.mark.parametrize(
    ("error", "status"),
    [
        ("ZeroDivisionError('\\x1b[2J')", 70),
        ("BaseException", 70),
        ("EOFError", 70),
        ("click.ClickException('x')", 70),
        ("SystemExit(1)", 70),
        ("SystemExit('x')", 70),
        ("KeyboardInterrupt", 130),
        ("BrokenPipeError(32, 'x')", 141),
    ],
)
@pytest.mark.parametrize(
    ("module", "arguments"),
    [("quantize_model.main", "--help"), ("quantize_model.run", "--help"), ("numpy", "model.tflite")],
    ids=["starting", "parsing", "working"],
)
def test_no_unforeseen_error_looks_like_a_missed_budget(error, status, module, arguments):
    code = f"""import click, sys
class Failing:
    def find_spec(self, name, *_):
        if name == {module!r}:
            sys.meta_path.remove(self)
            raise {error}
sys.meta_path.insert(0, Failing())
{START}"""
    result = python(code, arguments)
    assert result.returncode == status and "\x1b" not in result.stderr
    assert ("this is a bug" in result.stderr) == ("Traceback" in result.stderr) == (status == 70)


def test_a_missed_budget_still_exits_1_and_a_bad_request_for_completion_2():
    np.save("samples.npy", vectors(8))
    quantizer.quantize("model.tflite").save("small.tflite")
    for line in ("model.tflite --max-size 10", "diff model.tflite small.tflite --data samples.npy --min-snr 200"):
        assert python(START, *line.split()).returncode == 1
    assert python(START, env=os.environ | {"_QUANTIZE_MODEL_COMPLETE": "no_such"}).returncode == 2
