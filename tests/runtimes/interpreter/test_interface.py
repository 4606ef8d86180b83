"""`quantizer.Interpreter`, user kernels and `quantize-model run`."""

import numpy as np
import pytest
from click.testing import CliRunner

from quantize_model.run import command
from quantizer import Interpreter, compare, quantize, register_kernel
from quantizer.core.errors import DataError, ModelError, OptionError, OutputError
from support import graphs, litert
from support.builder import Builder
from support.kernels import assert_same, normal
from tflite_schema.enums import Op

ENGINES = pytest.mark.parametrize("engine", ["reference", "litert"])
X = normal(1, 4)
CODES = np.int8([[-3, 0, 1, 10]])


def test_inputs_may_be_a_dict_a_list_or_an_array():
    interpreter = Interpreter(graphs.diamond())
    assert [port.name for port in interpreter.inputs + interpreter.outputs] == ["x", "y", "z"]
    for inputs in ({"x": X}, [X], X, X[0].astype(np.float64)):
        assert_same(-X, interpreter.run(inputs)["z"])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [({"count": [1]}, "no array for input 'x'"), ([[1]], "takes 2 input"), ([[1], [1, 2]], r"takes \(4\)")],
)
def test_wrong_inputs_are_named(inputs, message):
    with pytest.raises(DataError, match=message):
        Interpreter(graphs.loop()).run(inputs)


@ENGINES
def test_codes_come_out_if_codes_went_in(engine):
    codes, real = np.int8([[-128, -128, -126, -108]]), np.float32([[0, 0, 0.5, 5]])
    with Interpreter(graphs.int8_relu(), engine=engine) as interpreter:
        assert_same(codes, interpreter.run(CODES)["y"])
        assert_same(real, interpreter.run(CODES / 2)["y"])
        assert_same(real, interpreter.run(CODES, raw=False)["y"])
        assert_same(codes, interpreter.run(CODES / 2, raw=True)["y"])


def test_taps_follow_the_outputs():
    interpreter = Interpreter(graphs.diamond())
    results = interpreter.run(X, taps=["a", "sin"])
    assert list(results) == ["y", "z", "a", "sin"]
    assert_same(np.sin(results["a"]), results["sin"])
    with pytest.raises(OptionError, match="nearest: 'sin'"):
        interpreter.run(X, taps="sine")


@ENGINES
def test_signatures_share_variables_until_reset(engine):
    with Interpreter(graphs.accumulator(), engine=engine) as interpreter:
        assert list(interpreter.signatures) == ["add", "read"]
        interpreter.run(np.ones(4))["sum"][:] = 0  # the caller's own copy
        assert interpreter.run({"by": [2]}, signature="read")["scaled"].tolist() == [22] * 4
        interpreter.reset()
        assert interpreter.run({"by": [2]}, signature="read")["scaled"].tolist() == [20] * 4


@ENGINES
def test_recurrent_state_is_kept_until_reset(engine):
    with Interpreter(graphs.rnn(), engine=engine) as interpreter:
        first, second = (interpreter.run(normal(1, 5, 4))["y"] for _ in range(2))
        interpreter.reset()
        assert_same(first, interpreter.run(normal(1, 5, 4))["y"])
        assert not np.allclose(first, second)


@pytest.fixture
def scaled():
    b = Builder()
    y = b.op("Scale", [b.input((1, 4))], (1, 4), name="y")
    b.graph.operators[0].custom_options = np.uint8([3])
    yield b.build(y)
    register_kernel("Scale", None)


def test_a_registered_kernel_works_in_run_and_compare(scaled):
    register_kernel("Scale", lambda x, *, options: x * options[0])
    assert_same(3 * X, Interpreter(scaled).run(X)["y"])
    assert compare(scaled, scaled, data=X).snr_db == 200


def test_a_registered_kernel_works_in_calibration(scaled):
    register_kernel("Scale", lambda x: 3 * x)
    b = Builder()
    model = b.build(b.dense(b.op("Scale", [b.input((1, 64))], (1, 64)), 32))
    samples = normal(16, 64)
    assert compare(model, quantize(model, scheme="int8", data=samples).to_bytes(), data=samples).snr_db > 30


def test_a_registered_kernel_cannot_change_its_inputs(scaled):
    register_kernel("Scale", lambda x: np.negative(x, out=x))
    with pytest.raises(ModelError, match=r"Scale 'y'.*read-only"):
        Interpreter(scaled).run(X)


def test_every_missing_operator_is_named_at_load():
    b = Builder()
    y = b.op(Op.SKIP_GRAM, [b.op("First", [b.op("Second", [b.input((4,))], (4,))], (4,))], (4,))
    with pytest.raises(ModelError, match=r"First, SKIP_GRAM, Second.*--engine auto or litert"):
        Interpreter(b.build(y))


@pytest.fixture
def run(tmp_path):
    def invoke(model, samples, *options, output="out.npz"):
        (tmp_path / "m.tflite").write_bytes(model)
        np.savez(tmp_path / "in.npz", x=samples)
        arguments = [tmp_path / "m.tflite", "--data", tmp_path / "in.npz", "-o", tmp_path / output, *options]
        assert CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
        with np.load(tmp_path / output) as arrays:
            return dict(arrays)

    return invoke


@ENGINES
def test_run_writes_each_output_in_order(run, engine):
    samples = normal(3, 1, 4)
    arrays = run(graphs.diamond(), samples, "--engine", engine)
    assert list(arrays) == ["y", "z"]
    assert_same(np.stack([litert.run(graphs.diamond(), [x])[0] for x in samples]), arrays["y"])


def test_run_resets_between_samples_unless_stateful(run):
    ones = np.ones((3, 4), np.float32)
    assert run(graphs.accumulator(), ones)["sum"][:, 0].tolist() == [11, 11, 11]
    assert run(graphs.accumulator(), ones, "--stateful")["sum"][:, 0].tolist() == [11, 12, 13]


def test_run_writes_codes_for_codes(run):
    assert run(graphs.int8_relu(), CODES)["y"].tolist() == [[[-128, -128, -126, -108]]]
    assert run(graphs.int8_relu(), CODES, "--real")["y"].tolist() == [[[0, 0, 0.5, 5]]]


def test_run_never_overwrites_its_input(run):
    with pytest.raises(OutputError, match="it is an input"):
        run(graphs.diamond(), X, output="in.npz")


def test_a_failed_run_leaves_the_old_file(run, tmp_path):
    b = Builder()
    model = b.build(b.op(Op.WHERE, [b.input((3,))], (1, 1), dtype=np.int64))
    (tmp_path / "out.npz").write_text("old")
    with pytest.raises(DataError, match="one array cannot hold"):
        run(model, np.float32([[1, 0, 0], [1, 1, 0]]))
    assert (tmp_path / "out.npz").read_text() == "old"
    assert len(list(tmp_path.iterdir())) == 3
