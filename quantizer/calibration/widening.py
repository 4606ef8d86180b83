"""Room for real samples in activation ranges that were taken from generated ones.

Generated samples hold nothing that a model knows, so they excite it less. On eight picture models, photographs reached
about as far as generated pictures in the first layers, and up to two or three times as far in the last.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from quantizer.core.layers import Layer
from quantizer.numerics.ranges import Distribution

#: What the last layer's range is multiplied by. It grows to this from 1. A quarter more measured up to 3 dB worse.
_LAST = 2.0
#: An end where this share of the values lies, and more than a few, is a bound such as ReLU6's, which nothing passes.
_AT_BOUND, _FEW = 1e-4, 8


def widened(found: Mapping[str, Distribution], layers: Sequence[Layer], samples: int) -> dict[str, Distribution]:
    """What comes before the first weights keeps its range."""
    depths = np.cumsum([bool(layer.weights) for layer in layers])
    factors = {
        label: 1 + (_LAST - 1) * depth / depths[-1]
        for layer, depth in zip(layers, depths.tolist(), strict=True)
        if depth
        for label in layer.outputs
    }
    return {label: _stretched(each, factors.get(label, 1), samples) for label, each in found.items()}


def _stretched(found: Distribution, factor: float, samples: int) -> Distribution:
    if factor == 1 or found.is_whole or found.is_masked or not len(found.values):
        return found
    many = max(_AT_BOUND * found.counts.sum(), _FEW / samples)
    down, up = (1 if found.counts[end] > many else float(factor) for end in (0, -1))
    values = found.values * np.where(found.values < 0, down, up)
    low, high = (end * (down if end < 0 else up) for end in (found.low, found.high))
    return replace(found, values=values.astype(found.values.dtype), low=low, high=high)
