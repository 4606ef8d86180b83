"""Small picture networks whose first layer is fitted to a pixel range, as batch normalization leaves it."""

import numpy as np
from scipy import ndimage

from support.builder import Builder
from tflite_schema.enums import Activation

SIDE = 24


def photographs(count, low=0.0, high=1.0, seed=0):
    """Blurred noise with a brightness of its own: smooth like a photograph, and unlike the product's pictures."""
    rng = np.random.default_rng([7, seed])
    noise = rng.standard_normal((count, 1, SIDE, SIDE, 1)) + 0.4 * rng.standard_normal((count, 1, SIDE, SIDE, 3))
    smooth = ndimage.gaussian_filter(noise, (0, 0, 1.5, 1.5, 0))
    unit = np.clip(0.2 * smooth / smooth.std() + rng.normal(0.45, 0.1, (count, 1, 1, 1, 1)), 0, 1)
    return (low + (high - low) * unit).astype(np.float32)


def fitted_layer(low, high, channels=32):
    """Filters (channels, 3, 3, 3) and biases that give those pictures a deviation of 1 and a mean near 0."""
    rng = np.random.default_rng(1)
    filters = rng.standard_normal((channels, 3, 3, 3)) + rng.normal(0, 0.3, (channels, 1, 1, 1))
    patches = np.lib.stride_tricks.sliding_window_view(photographs(16, low, high)[:, 0], (3, 3, 3), (1, 2, 3))
    responses = patches.reshape(-1, 27) @ filters.reshape(channels, 27).T
    biases = rng.normal(0.3, 0.7, channels) - responses.mean(0) / responses.std(0)
    return (filters / responses.std(0)[:, None, None, None]).astype(np.float32), biases.astype(np.float32)


def network(low=0.0, high=1.0, outlier=1.0, finish=None):
    """With a large `outlier`, one channel is that much louder than the rest, and the layer `fragile` makes up for it.

    The float model is the same, but a hybrid kernel then rounds the other channels away.
    """
    b = Builder()
    relu = {"fused_activation_function": Activation.RELU}
    filters, biases = fitted_layer(low, high)
    x = b.conv(b.input((1, SIDE, SIDE, 3), name="x"), b.constant(filters), 3, 2, "first", b.constant(biases), **relu)
    gains = np.ones(48, np.float32)
    gains[0] = outlier
    loud = b.rng.standard_normal((48, 3, 3, 32)).astype(np.float32) / 17 * gains[:, None, None, None]
    x = b.conv(x, b.constant(loud), 3, 2, "loud", **relu)
    x = b.conv(x, b.constant(b.rng.standard_normal((32, 1, 1, 48)).astype(np.float32) / 7 / gains), name="fragile")
    y = b.dense(b.conv(x, 64, 3, 2, "last", **relu), 32, name="y")
    return b.build(finish(b, y) if finish else y, signature="main")
