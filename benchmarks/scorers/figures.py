"""The measures that all scorers share."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def snr_db(expected: Iterable[Array], actual: Iterable[Array]) -> float:
    """Return the float model's energy over the error's, across all the samples of one output."""
    signal = noise = 0.0
    for exact, found in zip(expected, actual, strict=True):
        exact = np.ravel(exact).astype(np.float64)
        signal, noise = signal + np.sum(exact**2), noise + np.sum((exact - np.ravel(found)) ** 2)
    return float(np.nan_to_num(10 * np.log10(signal / max(noise, 1e-30)), nan=-200, neginf=-200))


def worst_snr_db(expected: Iterable[Iterable[Array]], actual: Iterable[Iterable[Array]]) -> float:
    """Return the SNR of the worst output, given each sample's outputs."""
    return min(map(snr_db, zip(*expected, strict=True), zip(*actual, strict=True)))


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergence(expected: Array, actual: Array) -> Array:
    """Return the KL divergence of each row of logits from the float model's, in nats."""
    exact, found = log_softmax(expected), log_softmax(actual)
    return (np.exp(exact) * (exact - found)).sum(-1, dtype=np.float64)


def top1(outputs: Iterable[Array], labels: Iterable[int]) -> float:
    return float(np.mean([np.argmax(scores) == label for scores, label in zip(outputs, labels, strict=True)]))


def report(figures: Mapping[str, Any]) -> None:
    print(json.dumps(figures, default=float))
