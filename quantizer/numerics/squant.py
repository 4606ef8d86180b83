"""Rounding without data whose errors cancel, after SQuant (Guo et al. 2022).

A layer's inputs are alike across a kernel's positions, and mostly share a sign across channels. So what reaches the
output is mostly the sum of the rounding errors, and a few flipped roundings can bring that sum to about zero.
"""

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.codecs import Codec


def squant(scaled: Array, codec: Codec) -> Array:
    """Codes, as floats, for weights in units of their scale: (channels, kernels, kernel positions)."""
    scaled = np.ascontiguousarray(scaled)
    codes: Array = np.rint(scaled).clip(codec.lowest, codec.limit)
    error = codes - scaled
    channels, kernels, positions = codes.shape
    if positions > 1:
        _balance_kernels(codes.reshape(-1, positions), error.reshape(-1, positions), codec)
    if kernels > 1:
        _balance_channels(codes, error, codec)
    return codes.reshape(channels, kernels, positions)


def _gains(codes: Array, error: Array, direction: Array, codec: Codec) -> Array:
    """Each error in the direction of the sum's; the largest is the cheapest to flip. Negative where none can be."""
    gains: Array = error * direction
    gains[codes == np.where(direction > 0, codec.lowest, codec.limit)] = -1
    return gains


def _balance_kernels(codes: Array, error: Array, codec: Codec) -> None:
    excess = np.rint(np.einsum("ij->i", error))
    rows = np.flatnonzero(excess)
    while len(rows):
        direction = np.sign(excess[rows])
        gains = _gains(codes[rows], error[rows], direction[:, None], codec)
        cheapest = gains.argmax(1)
        possible = gains[np.arange(len(rows)), cheapest] > 0
        rows, cheapest, direction = rows[possible], cheapest[possible], direction[possible]
        codes[rows, cheapest] -= direction
        error[rows, cheapest] -= direction
        excess[rows] -= direction
        rows = rows[excess[rows] != 0]


def _balance_channels(codes: Array, error: Array, codec: Codec) -> None:
    """Flip one more rounding in the kernels whose sums lean furthest the way of their channel's."""
    sums = np.einsum("ijk->ij", error)
    excess = np.rint(sums.sum(1))
    most = int(min(np.abs(excess).max(), sums.shape[1]))
    order = np.argsort(sums * -np.sign(excess)[:, None], axis=1)[:, :most]
    channel, rank = np.nonzero(np.arange(most) < np.abs(excess)[:, None])
    kernel, direction = order[channel, rank], np.sign(excess)[channel]
    gains = _gains(codes[channel, kernel], error[channel, kernel], direction[:, None], codec)
    possible = gains.max(1) > 0
    codes[channel[possible], kernel[possible], gains.argmax(1)[possible]] -= direction[possible]
