"""Work grows no faster than the graph. It is counted in Python's calls, so no clock is read."""

import cProfile

import numpy as np
import pytest

import quantizer
from support.builder import Builder
from tflite_schema.enums import Op

DATA = np.random.default_rng(0).standard_normal((2, 1, 32)).astype(np.float32)
JOBS = {
    "hybrid": lambda model: quantizer.quantize(model, check=False).to_dict(),
    "int8": lambda model: quantizer.quantize(model, scheme="int8", data=DATA).to_dict(),
    "inspect": quantizer.inspect,
}


def chain(depth):
    b = Builder()
    x = b.input((1, 32))
    for _ in range(depth):
        x = b.op(Op.TANH, [b.dense(x, 32)], (1, 32))
    return b.build(x)


@pytest.mark.parametrize("job", JOBS)
def test_four_times_the_layers_take_four_times_the_calls(job):
    def calls(depth):
        model, profile = chain(depth), cProfile.Profile()
        profile.runcall(JOBS[job], model)
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)  # imports
    assert calls(200) < 4.2 * calls(50)
