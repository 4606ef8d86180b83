"""Rounding that minimizes a layer's output error, after GPTQ (Frantar et al. 2022).

Columns are rounded one at a time, and those still to come make up for the errors so far as far as the inputs'
correlations allow. With the Hessian factored as U D U', U unit upper triangular, column k is rounded after adding
`errors[:k] @ U[:k, k]`, and the output error is the sum of D times each column's own squared rounding error.

It takes the covariance of a layer's input. `factorize` turns that into the factors once for all the weights that share
the input, `gptq` or `block_gptq` rounds each of them, and `bias_shift` takes what is left of the mean error.

A block's scale is chosen only when its turn comes, since the errors before it have moved its weights by then. Each
candidate is tried by really rounding the block, and the one that adds the least output error is kept.
"""

from dataclasses import dataclass

import numpy as np

from quantizer.numerics import Array, scaling
from quantizer.numerics.codecs import Codec
from quantizer.numerics.headroom import PAIR_LIMIT
from quantizer.numerics.hessian import Hessian
from quantizer.numerics.solvers import lower_factors

#: Added to the Hessian's diagonal so that few samples are not overfitted: the paper's 1% of the diagonal's mean, and
#: a share of each entry itself, which is this when there are as many rows of samples as columns and falls with more.
_DAMPING, _SHRINKAGE = 0.01, 0.1
#: From this many columns an estimate ranks a row's scales well. From four times as many, half the finalists will do.
#: Rounding under all the others too gained under 0.02 dB in any layer of ResNet-18 and MiniLM.
_SCREENED_COLUMNS = 1024
_BATCH = 64  # columns that take in all earlier errors with one matrix product
_BLOCK_ROWS = 1024  # at a time, so that a block's errors under every candidate stay in the processor's cache
_PIECE_ELEMENTS = 1 << 24  # weights rounded at a time: 64 MiB for each scratch array


@dataclass(frozen=True)
class Cholesky:
    """The damped Hessian's Cholesky factor, as U and D."""

    order: Array  # (groups, columns), most important first
    upper: Array  # (groups, columns, columns): U, in that order
    pivots: Array  # (groups, columns): D
    importance: Array  # (groups, columns): the diagonal, in the weights' own order
    level: Array  # (groups, 1): the unit of `pivots` and `importance`


def factorize(hessian: Hessian, about_mean: bool, block: int = 0) -> Cholesky | None:
    """None if the inputs hardly vary. With `about_mean` the mean error is ignored, since the bias will cancel it.

    With `block`, each run of that many columns stays together in the order.
    """
    mean, covariance = hessian.mean, hessian.covariance
    if covariance.ndim != 3 or not np.einsum("gii->", covariance) > 1e-10 * np.einsum("gi,gi->", mean, mean):
        return None
    centre = np.zeros_like(mean) if about_mean else mean
    diagonal = (hessian.variance + centre * centre).clip(0)
    level = np.maximum(diagonal.mean(1, keepdims=True), max(1e-6 * diagonal.mean(), 1e-30))
    shrinkage = _SHRINKAGE * diagonal.shape[1] / hessian.rows
    importance = (diagonal * (1 + shrinkage) / level + _DAMPING * (1 + 3 * shrinkage)).astype(np.float32)
    # The Cholesky factor of the matrix in reverse order, reversed again, is upper triangular.
    rising = _rising(importance, block or importance.shape[1])
    matrix = _reordered(covariance, None if about_mean else mean, rising, level)
    np.einsum("gii->gi", matrix)[:] = np.take_along_axis(importance, rising, 1)
    try:
        lower = lower_factors(matrix)
    except np.linalg.LinAlgError:
        return None
    roots = np.einsum("gii->gi", lower).copy()
    upper = np.divide(lower[:, ::-1, ::-1], roots[:, None, ::-1], order="C")
    return Cholesky(rising[:, ::-1], upper, roots[:, ::-1] ** 2, importance, level)


def _reordered(covariance: Array, mean: Array | None, orders: Array, level: Array) -> Array:
    """The Hessian over its level, in that order. A few rows at a time stay in the processor's cache."""
    matrix = np.empty_like(covariance)
    for group, order in enumerate(orders):
        for start in range(0, len(order), _BATCH):
            chosen, rows = order[start : start + _BATCH], matrix[group, start : start + _BATCH]
            covariance[group].take(chosen, 0).take(order, 1, rows, "clip")
            if mean is not None:
                rows += mean[group, chosen, None] * mean[group, order]
            rows /= level[group]
    return matrix


def _rising(importance: Array, block: int) -> Array:
    runs = importance.reshape(len(importance), -1, block)
    within = np.argsort(runs, axis=2, kind="stable") + np.arange(0, importance.shape[1], block)[:, None]
    return np.take_along_axis(within, np.argsort(runs.sum(2), 1, kind="stable")[..., None], 1).reshape(len(runs), -1)


def gptq(
    matrix: Array, cholesky: Cholesky, codec: Codec, granularity: str, partners: Array | None = None, spans: int = 1
) -> tuple[Array, Array]:
    """int8 codes for a matrix view, and a scale for each row: all equal if the granularity is "tensor".

    With `partners`, each column's code and its partner's add up to no more than PAIR_LIMIT.
    With `spans`, the groups are parts of the same rows, and so share their scales.
    """
    groups, columns = cholesky.order.shape
    weights = matrix.reshape(groups, -1, columns)
    if partners is None:
        candidates = _candidate_scales(weights, cholesky, codec, granularity)
        if spans == 1 and columns >= _SCREENED_COLUMNS and 0 < codec.finalists < len(candidates):
            candidates = _finalists(weights, candidates, cholesky, codec)
    else:
        candidates = _paired_scales(weights, partners, codec, granularity)
    if spans > 1:
        candidates = np.broadcast_to(candidates.max(1, keepdims=True), candidates.shape)
    codes, scales = np.empty(weights.shape, np.int8), np.empty(candidates.shape[1:], np.float32)
    step = max(_PIECE_ELEMENTS // (groups * columns * len(candidates)), 1)
    for start in range(0, weights.shape[1], step):
        rows = slice(start, start + step)
        tried = candidates[:, :, rows]
        codes[:, rows], scales[:, rows] = _best_of(weights[:, rows], tried, cholesky, codec, partners, spans > 1)
    return codes.reshape(matrix.shape), scales.reshape(-1)


def _candidate_scales(weights: Array, cholesky: Cholesky, codec: Codec, granularity: str) -> Array:
    """The scales to try for each row, shaped (candidates, groups, rows)."""
    if granularity == "tensor":
        flat = np.broadcast_to(cholesky.importance[:, None], weights.shape).reshape(1, -1)
        scale = scaling.search_scales(weights.reshape(1, -1), codec, False, flat)
        return np.broadcast_to(scale, (1, *weights.shape[:2]))
    peak = scaling.peaks(weights)
    return np.stack([scaling.scales_for(peak * np.float32(share), codec) for share in codec.clippings])


def _finalists(weights: Array, candidates: Array, cholesky: Cholesky, codec: Codec) -> Array:
    """The candidates with the least estimated error: even rounding noise and clipping, times each column's pivot."""
    pivots = np.take_along_axis(cholesky.pivots, np.argsort(cholesky.order, 1), 1)[..., None]
    steps, losses = candidates / candidates[0], np.empty(candidates.shape, np.float32)
    for start in range(0, weights.shape[1], _BATCH):
        rows = slice(start, start + _BATCH)
        sizes = np.abs(weights[:, rows]) / candidates[0, :, rows, None]
        for step, loss in zip(steps[:, :, rows], losses[:, :, rows], strict=True):
            # Earlier errors push a weight about, so it starts to clip a little short of the last code.
            beyond = np.maximum(sizes - (codec.limit - 0.25) * step[..., None], 0)
            loss[:] = (beyond * beyond @ pivots)[..., 0] + pivots.sum(1) * step * step / 12
    count = max(codec.finalists // (1 + (weights.shape[2] >= 4 * _SCREENED_COLUMNS)), 1)
    return np.take_along_axis(candidates, np.argsort(losses, 0, kind="stable")[:count], 0)


def _paired_scales(weights: Array, partners: Array, codec: Codec, granularity: str) -> Array:
    """The same, from the largest weight or sum of a pair."""
    peak = scaling.peaks(weights)
    if len(first := np.flatnonzero(partners > np.arange(len(partners)))):
        peak = np.maximum(peak, scaling.peaks(weights[..., first] + weights[..., partners[first]]))
    if granularity == "tensor":
        return np.broadcast_to(scaling.scales_for(peak.max(keepdims=True), codec), (1, *peak.shape))
    return np.stack([scaling.scales_for(peak * np.float32(share), codec) for share in codec.clippings])


def _best_of(
    weights: Array, candidates: Array, cholesky: Cholesky, codec: Codec, partners: Array | None, are_spans: bool
) -> tuple[Array, Array]:
    """Round each row under every candidate's scales, and keep what leaves it the least output error."""
    groups, rows, columns = weights.shape
    every_group = np.arange(groups)[:, None]
    # In units of each row's first scale, since squares of tiny or huge weights leave float32's range.
    unit = candidates[0]
    ordered = (weights / unit[..., None]).mT[every_group, cholesky.order]
    steps = (candidates / unit).swapaxes(0, 1).reshape(groups, 1, -1)
    places = np.argsort(cholesky.order, 1)
    partners = None if partners is None else places[every_group, partners[cholesky.order]]
    codes, loss = _round_in_order(np.tile(ordered, len(candidates)), steps, cholesky, codec, partners)
    if are_spans:
        loss = np.broadcast_to((loss * cholesky.level).sum(0), loss.shape)
    best = loss.reshape(groups, len(candidates), rows).argmin(1)
    chosen = np.take_along_axis(codes.reshape(groups, columns, -1, rows), best[:, None, None], 2)[:, :, 0]
    return chosen[every_group, places].mT, candidates[best, every_group, np.arange(rows)]


def _round_in_order(
    weights: Array, steps: Array, cholesky: Cholesky, codec: Codec, partners: Array | None
) -> tuple[Array, Array]:
    """`weights` is (groups, columns, rows) and becomes the errors. Gives the codes, and each row's output error."""
    groups, columns, rows = weights.shape
    steps, inverse = np.broadcast_to(steps, weights.shape), np.broadcast_to(1 / steps, weights.shape)
    codes, loss, errors = np.zeros(weights.shape, np.int8), np.zeros((groups, rows), np.float32), weights
    every_group = np.arange(groups)
    for start in range(0, columns, _BATCH):
        stop = min(start + _BATCH, columns)
        wanted = weights[:, start:stop] + cholesky.upper[:, :start, start:stop].mT @ errors[:, :start]
        within = np.ascontiguousarray(cholesky.upper[:, start:stop, start:stop].mT)
        for offset, column in enumerate(range(start, stop)):
            value = wanted[:, offset]
            value += (within[:, offset, None, :offset] @ errors[:, start:column])[:, 0]
            code = np.rint(value * inverse[:, column])
            np.minimum(np.maximum(code, codec.lowest, out=code), codec.limit, out=code)
            if partners is not None:  # the second of a pair gets the room that the first left; until then that is 0
                taken = codes[every_group, partners[:, column]].astype(np.float32)
                np.minimum(np.maximum(code, -PAIR_LIMIT - taken, out=code), PAIR_LIMIT - taken, out=code)
            codes[:, column] = code
            code *= steps[:, column]
            errors[:, column] -= code
            value -= code
        loss += np.einsum("gc,gcr->gr", cholesky.pivots[:, start:stop], wanted * wanted)
    return codes, loss


def block_gptq(matrix: Array, cholesky: Cholesky, codec: Codec, block: int) -> tuple[Array, Array]:
    """int8 codes for a matrix view, and (channels, blocks) scales. The factor's order must keep blocks together."""
    groups, columns = cholesky.order.shape
    weights = matrix.reshape(groups, -1, columns)
    codes, scales = np.empty(weights.shape, np.int8), np.empty((*weights.shape[:2], columns // block), np.float32)
    for group, order in enumerate(cholesky.order):
        places, block_places = np.argsort(order), np.argsort(order[::block])
        for start in range(0, weights.shape[1], _BLOCK_ROWS):
            rows = group, slice(start, start + _BLOCK_ROWS)
            found = _round_blocks(weights[rows].T[order], cholesky.upper[group], cholesky.pivots[group], codec, block)
            codes[rows], scales[rows] = found[0][places].T, found[1][block_places].T
    return codes.reshape(matrix.shape), scales.reshape(len(matrix), -1)


def _round_blocks(weights: Array, upper: Array, pivots: Array, codec: Codec, block: int) -> tuple[Array, Array]:
    """`weights` is (columns, rows), in the order of rounding, and becomes the errors."""
    (columns, rows), shares = weights.shape, np.array(codec.clippings, np.float32)[:, None]
    codes, scales = np.empty(weights.shape, np.int8), np.empty((columns // block, rows), np.float32)
    errors, code = np.empty((block, len(shares) * rows), np.float32), np.empty((len(shares), rows), np.float32)
    for start in range(0, columns, block):
        own = slice(start, start + block)
        wanted = weights[own] + upper[:start, own].T @ weights[:start]
        within = np.ascontiguousarray(upper[own, own].T)
        steps = scaling.scales_for(scaling.peaks(wanted, 0) * shares, codec, is_block=True)
        inverse, loss = 1 / steps, np.zeros(steps.shape, np.float32)
        for offset in range(block):
            value = (within[offset, :offset] @ errors[:offset]).reshape(steps.shape)
            value += wanted[offset]
            np.rint(np.multiply(value, inverse, out=code), out=code)
            np.minimum(np.maximum(code, codec.lowest, out=code), codec.limit, out=code)
            code *= steps
            np.subtract(weights[start + offset], code, out=errors[offset].reshape(steps.shape))
            value -= code
            value *= value
            value *= pivots[start + offset]
            loss += value
        best = loss.argmin(0) * rows + np.arange(rows)
        scales[start // block], left = steps.reshape(-1)[best], errors[:, best]
        codes[own] = np.rint((weights[own] - left) / scales[start // block])
        weights[own] = left
    return codes, scales


def bias_shift(error: Array, hessian: Hessian) -> Array:
    """What to add to the bias for a matrix view's `error`: the float weights minus the rounded ones."""
    mean, variance = hessian.whole_rows(hessian.mean), hessian.whole_rows(hessian.variance)
    groups, columns = mean.shape
    # The shift is scaled down by the share of the measured mean that sampling noise alone could explain.
    size = np.maximum((mean.astype(np.float64) ** 2).sum(1), 1e-300)
    trust = (1 - variance.sum(1) / hessian.rows / size).clip(0, 1)
    shift: Array = np.einsum("grc,gc->gr", error.reshape(groups, -1, columns), mean) * trust[:, None]
    return shift.reshape(-1).astype(np.float32)
