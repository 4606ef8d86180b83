"""How far one distribution over tokens is from another."""

import numpy as np

from quantizer.numerics import Array


def log_softmax(logits: Array) -> Array:
    """Along the last axis. In float32, a divergence under 1e-6 would be lost in rounding."""
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64)
        shifted -= shifted.max(-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def divergences(expected: Array, actual: Array) -> Array:
    """KL(expected || actual) in nats, for each row of logits. It is infinite for a row that holds NaN."""
    first, second = log_softmax(expected), log_softmax(actual)
    with np.errstate(invalid="ignore"):  # a token that both rule out adds nothing
        found = np.where(np.isneginf(first), 0, np.exp(first) * (first - second)).sum(-1)
    return np.where(np.isnan(found), np.inf, np.maximum(found, 0))
