"""Token ids, and the masks that go with them."""

import numpy as np
from numpy.random import Generator

from quantizer.numerics import Array

#: How many times likelier the first id is than the last. Vocabularies put common words early, but their very first
#: ids are often reserved or single characters, which Zipf's own law would draw most of the time.
_SKEW = 17


def token_ids(rng: Generator, shape: tuple[int, ...], vocabulary: int) -> Array:
    return ((_SKEW ** rng.random(shape) - 1) / (_SKEW - 1) * vocabulary).astype(np.int64)


def padding_mask(shape: tuple[int, ...], filled: float) -> Array:
    """True for that share of the last axis, and for one position at least: an empty row would divide by zero."""
    length = shape[-1] if shape else 1
    return np.broadcast_to(np.arange(length) < max(filled * length, 1), shape or (1,)).reshape(shape)


def causal_mask(shape: tuple[int, ...]) -> Array:
    """What is added to attention scores, so that each position sees those up to itself."""
    return np.broadcast_to(np.where(np.tri(*shape[-2:], dtype=np.bool_), 0, -np.inf), shape)
