"""A job with much to compute runs on LiteRT and in lanes, and comes to the same result."""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import quantizer
from quantizer.algorithms import gptq
from quantizer.core.timing import Phase
from quantizer.formats.opening import open_model
from quantizer.numerics.codecs import INT4, INT8
from quantizer.numerics.hessian import HessianAccumulator
from quantizer.runtimes.engines import Runtime
from quantizer.runtimes.litert.process import Process
from support.builder import Builder
from support.networks import FASHION_MODEL, snr_on
from tflite_schema.enums import Activation

SHAPE = 1, 6, 6, 64
#: This is work enough for lanes, and on 128 samples for LiteRT.
LARGE = 1, 68, 68, 64


def network(*custom, shape=SHAPE):
    b = Builder()
    x = b.input(shape, name="x")
    for name in custom:
        x = b.op(name, [x], shape)
    for _ in range(3):
        x = b.conv(x, 64, fused_activation_function=Activation.RELU)
    return b.build(x)


def pictures(count, seed=0, shape=SHAPE):
    return np.random.default_rng(seed).standard_normal((count, *shape)).cumsum(3).astype(np.float32)


@pytest.fixture
def processes(monkeypatch):
    """Gives LiteRT's processes, as they start."""
    started, start = [], Process.__init__
    monkeypatch.setattr(Process, "__init__", lambda self, threads: started.append(self) or start(self, threads))
    return started


@pytest.mark.parametrize("options", [{}, {"bits": 4}, {"scheme": "int8"}, {"min_snr": 25}], ids=str)
def test_litert_gives_what_the_interpreter_does_and_is_ended(options, processes):
    model, data, fresh = network(), pictures(32), pictures(8, seed=1)
    named = quantizer.quantize(model, data=data, eval_data=fresh, engine="reference", threads=2, **options)
    assert not processes
    result = quantizer.quantize(model, data=data, eval_data=fresh, engine="litert", threads=2, **options)
    assert processes and not any(process.is_alive for process in processes)
    assert [layer.encoding for layer in result.plan] == [layer.encoding for layer in named.plan]
    assert result.snr_db == pytest.approx(named.snr_db, abs=0.5)
    assert snr_on(model, result.to_bytes(), fresh) == pytest.approx(result.snr_db, abs=0.01)


def test_the_number_of_threads_does_not_change_the_model():
    def written(threads):
        with threadpool_limits(threads):
            data = pictures(4, shape=LARGE)
            return quantizer.quantize(network(shape=LARGE), data=data, max_size="200kB", threads=threads).to_bytes()

    assert written(1) == written(2)


def run_once(content, samples):
    """Run one picture on the engine that is chosen for a job of that many samples."""
    model = open_model(content)
    with Runtime("auto").for_job(model, [Phase()], samples) as runtime, runtime.load(model) as executor:
        (result,) = executor[None].run({"x": pictures(1, shape=LARGE)[0]}).values()
    assert result.shape == LARGE and result.any()


def test_litert_is_started_only_for_a_job_that_repays_it(processes):
    run_once(network(shape=LARGE), 8)
    assert not processes
    run_once(network(shape=LARGE), 128)
    assert len(processes) == 1 and not processes[0].is_alive


def test_without_litert_the_interpreter_does_it(processes, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x, *rest: None if x == "ai_edge_litert" else find(x, *rest))
    run_once(network(shape=LARGE), 128)
    assert not processes


def test_a_registered_kernel_is_used(processes):
    quantizer.register_kernel("Halve", lambda x: x / 2)
    try:
        run_once(network("Halve", shape=LARGE), 128)
    finally:
        quantizer.register_kernel("Halve", None)
    assert not processes


def test_a_model_that_litert_refuses_runs_on_the_interpreter(processes, monkeypatch):
    def refuse(*_):
        raise quantizer.ModelError("LiteRT says: no")

    monkeypatch.setattr(Process, "load", refuse)
    run_once(network(shape=LARGE), 128)
    assert processes


@pytest.mark.parametrize("codec", [INT8, INT4], ids=lambda codec: codec.bits)
def test_screening_a_long_row_s_scales_loses_nothing(codec, monkeypatch):
    rng, columns = np.random.default_rng(0), 1024
    inputs = (rng.standard_normal((1, 2048, columns)) * rng.lognormal(0, 0.5, columns)).astype(np.float32)
    inputs += np.roll(inputs, 1, 2)
    weights, accumulator = rng.standard_t(5, (32, columns)).astype(np.float32), HessianAccumulator()
    accumulator.add(inputs)
    cholesky = gptq.factorize(accumulator.finish(), about_mean=False)

    def error():
        codes, scales = gptq.gptq(weights, cholesky, codec, "channel")
        return np.square(inputs[0] @ (codes * scales[:, None] - weights).T).sum()

    screened = error()
    monkeypatch.setattr(gptq, "_SCREENED_COLUMNS", 2 * columns)
    assert screened < 1.01 * error()


def test_a_small_job_stays_on_the_interpreter_in_a_fresh_process():
    program = (
        "import sys; from quantizer.formats.opening import open_model; from quantizer.runtimes.engines import Runtime;"
        "print(Runtime('auto').runner_for(open_model(sys.argv[1])))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, FASHION_MODEL], text=True).strip() == "reference"
