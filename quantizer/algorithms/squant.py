"""Rounding without data whose errors cancel, after SQuant (Guo et al. 2022).

A layer's inputs are alike across a kernel's positions, and mostly share a sign across channels. So what reaches the
output is mostly the sum of the rounding errors, and a few flipped roundings can bring that sum to about zero.
"""

import numpy as np

from quantizer.numerics import Array
from quantizer.numerics.codecs import Codec


def squant(scaled: Array, codec: Codec) -> Array:
    """Codes, as floats, for weights in units of their scale: (channels, kernels, kernel positions)."""
    channels, kernels, positions = scaled.shape
    # A row for each position, since NumPy is slow along an axis as short as a kernel.
    planes = np.ascontiguousarray(np.moveaxis(scaled, 2, 0)).reshape(positions, -1)
    held = planes.clip(codec.lowest, codec.limit)
    codes: Array = np.rint(held)
    sums = (codes - planes).sum(0)
    error = np.subtract(codes, held, out=held)  # none where a weight was clipped, since that cannot be flipped
    if positions > 1:
        _balance_kernels(codes, error, sums)
    if kernels > 1:
        _balance_channels(codes, error, sums.reshape(channels, kernels))
    return np.moveaxis(codes.reshape(positions, channels, kernels), 0, 2)


def _flip(codes: Array, error: Array, kernels: Array, direction: Array) -> Array:
    """In each kernel, flip the rounding that went furthest in that direction. Returns which kernels had one."""
    gains = error.take(kernels, axis=1)
    gains *= direction
    largest = gains.max(0)
    # The first position that has the largest, several times quicker than argmax along this axis.
    countdown = np.arange(len(gains), 0, -1, dtype=np.min_scalar_type(len(gains)))
    position = len(gains) - ((gains == largest) * countdown[:, None]).max(0).astype(np.intp)
    possible: Array = largest > 0
    places, steps = position * codes.shape[1] + kernels, direction * possible
    codes.reshape(-1)[places] -= steps
    error.reshape(-1)[places] -= steps
    return possible


def _balance_kernels(codes: Array, error: Array, sums: Array) -> None:
    kernels = np.flatnonzero(np.abs(sums) > 0.5)
    excess = np.rint(sums[kernels])
    while len(kernels):
        direction = np.sign(excess)
        possible = _flip(codes, error, kernels, direction)
        sums[kernels] -= direction * possible
        excess -= direction
        again = np.flatnonzero(possible & (excess != 0))
        kernels, excess = kernels[again], excess[again]


def _balance_channels(codes: Array, error: Array, sums: Array) -> None:
    """Flip one more rounding in the kernels whose sums lean furthest the way of their channel's."""
    excess = np.rint(sums.sum(1))
    most = int(min(np.abs(excess).max(), sums.shape[1]))
    order = np.argsort(sums * -np.sign(excess)[:, None], axis=1)[:, :most]
    channel, rank = np.nonzero(np.arange(most) < np.abs(excess)[:, None])
    _flip(codes, error, channel * sums.shape[1] + order[channel, rank], np.sign(excess)[channel])
