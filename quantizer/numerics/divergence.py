"""How far one distribution over tokens is from another."""

import numpy as np

from quantizer.numerics import Array

#: Stands for infinity, which JSON cannot hold. Guessing among a million tokens is only 14 nats.
BROKEN_NATS = 100.0
#: In nats a token: about 5% and 28% more perplexity. They were set by what int8 and plain int4 do to SmolLM2.
GOOD_KL, POOR_KL = 0.05, 0.25


def log_softmax(logits: Array, like: Array | None = None) -> Array:
    """Along the last axis, in float64, where small divergences survive. All NaN if its shape is not `like`'s."""
    if like is not None and logits.shape != like.shape:
        return np.full(like.shape, np.nan)
    with np.errstate(invalid="ignore"):
        shifted = logits.astype(np.float64)
        shifted -= shifted.max(-1, keepdims=True)
        shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def divergences(expected: Array, actual: Array) -> Array:
    """KL(expected || actual) in nats, for each row of logits."""
    return of_logarithms(log_softmax(expected), log_softmax(actual, like=expected))


def of_logarithms(first: Array, second: Array) -> Array:
    """The same, from the logarithms of probabilities. A token that the first rules out adds nothing."""
    with np.errstate(invalid="ignore"):
        found = (np.exp(first) * (first - second)).sum(-1, where=first != -np.inf)
    return np.asarray(np.fmin(np.maximum(found, 0), BROKEN_NATS))


def small_divergence(logits: Array, errors: Array) -> float:
    """The mean divergence that small errors in the logits make: half their variance under the distribution."""
    chances = np.exp(log_softmax(logits))
    centred = errors - (chances * errors).sum(-1, keepdims=True)
    return float((chances * centred * centred).sum(-1).mean() / 2)
