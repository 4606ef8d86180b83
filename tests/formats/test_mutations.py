import functools
from collections import Counter

import numpy as np
import pytest

from support.fuzz import TARGETS


@functools.cache
def seeds(name):
    return TARGETS[name][1]()


def mutated(data, rng):
    """A few bytes changed, mostly near the start, where the tables are."""
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(min(len(data), 1200) if rng.random() < 0.8 else len(data)))
        data[at] = rng.choice([0, 1, 2, 3, 9, 255, data[at] ^ 4, rng.integers(256)])
    return bytes(data[: rng.integers(len(data))] if rng.random() < 0.05 else data)


def outcomes(name, count):
    rng = np.random.default_rng(0)
    return [TARGETS[name][0](mutated(seeds(name)[rng.integers(len(seeds(name)))], rng)) for _ in range(count)]


@pytest.mark.parametrize("name", ["recipe", "samples"])
def test_damaged_input_gives_a_result_or_a_quantizer_error(name):
    found = Counter(map(bool, outcomes(name, 1500)))
    assert min(found[True], found[False]) >= 10, found


@pytest.mark.parametrize(("name", "count", "more"), [("tflite", 1500, ["int16x8"]), ("onnx", 600, [])])
def test_a_damaged_model_gives_a_result_or_a_quantizer_error_under_every_scheme(name, count, more):
    written = Counter(scheme for schemes in outcomes(name, count) for scheme in schemes)
    for scheme in ["hybrid", "weight-only", "float16", "int8", *more]:
        assert written[scheme] >= 10, written


def test_a_damaged_bundle_gives_a_result_or_a_quantizer_error():
    """A ZIP's directory is at its end, so half are damaged from there."""
    rng, written = np.random.default_rng(0), 0
    for seed in seeds("bundle") * 25:
        for order in (1, -1):
            written += bool(TARGETS["bundle"][0](mutated(seed[::order], rng)[::order]))
    assert written >= 20
