"""Seeded random inputs, which are enough to catch a broken file."""

from collections.abc import Iterator, Sequence

import numpy as np

from quantizer.core.errors import DataError
from quantizer.core.model import Port
from quantizer.core.runner import Call
from quantizer.data import feeds
from quantizer.data.samples import Sample, Samples
from quantizer.numerics import Array

RANDOM_SAMPLES = 16


def random_samples(
    inputs: Sequence[Port],
    count: int = RANDOM_SAMPLES,
    *,
    seed: int = 0,
    stateful: bool = False,
    signature: str | None = None,
) -> Samples:
    """Floats from 0 to 1, a quantized input's whole range, and only 0 and 1 for integers, which may be indices."""
    for port in inputs:
        feeds.check_storage(port.shape, port.dtype, port, "the model")

    def values(port: Port, generator: "np.random.Generator") -> Array:
        if port.quantization:
            limits = np.iinfo(port.dtype)
            return generator.integers(limits.min, limits.max, port.shape, port.dtype, endpoint=True)
        if port.dtype.kind in "fc":
            return generator.random(port.shape, np.float32)
        if port.dtype.kind not in "biu":
            raise DataError(f"input {port.name!r} takes text, which cannot be made up; give samples with --data")
        bits = generator.integers(0, 2, port.shape)
        bits[(..., slice(1)) if bits.ndim else ()] = 1  # a mask that hides a whole row would divide by zero
        return bits

    def read(indices: Sequence[int]) -> Iterator[Sample]:
        for index in indices:
            generator = np.random.default_rng((seed, index))
            made = {port.name: feeds.feed(values(port, generator), port, "random input") for port in inputs}
            yield Sample((Call(signature, made),), None, f"random #{index}")

    return Samples("random inputs", range(count), read, stateful, is_random=True)
