"""Each op in NumPy. Rows lie along the last axis, and `out` may be any of the inputs."""

import numpy as np
from numpy import inf, ndarray

from impls.backends.numpy.sums import split_columns, sum_rows, sum_terms
from impls.backends.sampling import filter_by_sorting, invert_distribution
from impls.ops.divergence_terms import (
    HUGE,
    MAX_OFFSET,
    SERIES_LIMIT,
    compute_huge_term,
    evaluate_series,
    subtract_shifted,
)

type PerRowParameter = float | ndarray


def softmax(
    x: ndarray,
    out: ndarray,
    where: ndarray | None = None,
    temperature: PerRowParameter | None = None,
    logsumexp: ndarray | None = None,
) -> None:
    row_max = _shift_logits(x, where, temperature, out)
    if logsumexp is not None:
        log_total = np.log1p(_sum_exp_minus_one(out))
        logsumexp[...] = _divide_by_temperature(row_max, temperature) + log_total
    np.exp(out, out=out)
    # The largest term is 1, so only a fully masked row sums to less.
    np.divide(out, np.maximum(sum_rows(out), 1), out=out)


def log_softmax(
    x: ndarray,
    out: ndarray,
    where: ndarray | None = None,
    temperature: PerRowParameter | None = None,
    logsumexp: ndarray | None = None,
) -> None:
    row_max = _shift_logits(x, where, temperature, out)
    log_total = np.log1p(_sum_exp_minus_one(out))
    if logsumexp is not None:
        logsumexp[...] = _divide_by_temperature(row_max, temperature) + log_total
    np.subtract(out, log_total, out=out)


def naive_softmax(x: ndarray, out: ndarray) -> None:
    np.exp(x, out=out)
    np.divide(out, sum_rows(out), out=out)


def logsumexp(
    x: ndarray,
    result: ndarray,
    where: ndarray | None = None,
    b: ndarray | None = None,
    sign: ndarray | None = None,
) -> None:
    z = np.empty_like(x)
    if b is None:
        row_max = _shift_logits(x, where, None, z)
        result[...] = row_max + np.log1p(_sum_exp_minus_one(z))
        if sign is not None:
            sign[...] = np.where(np.isnan(row_max), np.nan, row_max != -inf)
        return

    def split_terms(z: ndarray, b: ndarray) -> tuple[ndarray, ndarray]:
        terms = np.where(z == -inf, 0, b * np.exp(z))
        return np.where(z == 0, terms, 0), np.where(z == 0, 0, terms)

    row_max = _shift_logits(x, b != 0 if where is None else where & (b != 0), None, z)
    max_sum, remainder = sum_terms(split_terms, z, b)
    total = max_sum + remainder
    excess = (max_sum * np.sign(total) - 1) + remainder * np.sign(total)  # abs(total) - 1
    log_total = np.where(abs(excess) < 0.5, np.log1p(excess), np.log(abs(total)))
    if sign is None:
        log_total[total < 0] = np.nan
    else:
        sign[...] = np.sign(total)
    result[...] = row_max + log_total


def jacobian(
    x: ndarray,
    out: ndarray,
    where: ndarray | None = None,
    temperature: PerRowParameter | None = None,
) -> None:
    softmax(x, y := np.empty_like(x), where, temperature)
    factor = _divide_by_temperature(y, temperature)
    np.multiply(factor[..., None], 0 - y[..., None, :], out=out, casting="unsafe")
    # For a confident class, 1 - y would cancel, so it is computed as the sum of the others.
    is_confident, diagonal = y > 0.75, np.arange(x.shape[-1])
    out[..., diagonal, diagonal] = factor * np.where(
        is_confident, sum_rows(y * ~is_confident), 1 - y
    )


def softmax_vjp(y: ndarray, g: ndarray, out: ndarray, temperature: PerRowParameter = 1.0) -> None:
    # In a confident row, the top class's g cancels against the mean. The mean of the centered
    # values is the rounding error of that subtraction, and so the gradient that would be lost.
    [mean] = sum_terms(lambda y, g: (_multiply_or_zero(y, g),), y, g)
    [residual] = sum_terms(lambda y, g: (_multiply_or_zero(y, g - mean),), y, g)
    for y_slice, g_slice, out_slice in split_columns(y, g, out):
        np.divide(_multiply_or_zero(y_slice, g_slice - mean - residual), temperature, out=out_slice)


def log_softmax_vjp(
    log_y: ndarray, g: ndarray, out: ndarray, temperature: PerRowParameter = 1.0
) -> None:
    def subtract_totals(log_y: ndarray, g: ndarray, *totals: ndarray) -> ndarray:
        """Return g - y * total, for each of `totals` in turn, and 0 where y is masked."""
        for total in totals:
            g = g - np.exp(log_y) * total
        return np.where(log_y == -inf, 0, g).astype(log_y.dtype, copy=False)

    [total] = sum_terms(lambda log_y, g: (subtract_totals(log_y, g),), log_y, g)
    [residual] = sum_terms(lambda log_y, g: (subtract_totals(log_y, g, total),), log_y, g)
    for log_y_slice, g_slice, out_slice in split_columns(log_y, g, out):
        np.divide(
            subtract_totals(log_y_slice, g_slice, total, residual), temperature, out=out_slice
        )


def cross_entropy(
    x: ndarray,
    scale: float,
    losses: ndarray,
    labels: ndarray | None = None,
    probabilities: ndarray | None = None,
    weight: ndarray | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    temperature: PerRowParameter | None = None,
    where: ndarray | None = None,
    out: ndarray | None = None,
) -> None:
    """Write each row's loss to `losses` and its gradient to `out`, both multiplied by `scale`."""
    x = _apply_mask(x, where)
    labels = None if labels is None else _normalize_labels(labels, ignore_index)
    if labels is not None and not label_smoothing:
        _write_label_loss(
            x, labels, _gather_weights(weight, labels), temperature, scale, losses, out
        )
    else:
        _write_soft_loss(
            x, labels, probabilities, weight, label_smoothing, temperature, scale, losses, out
        )
    if out is not None and temperature is not None:
        np.divide(out, temperature, out=out)


def mean_denominator(
    total: ndarray,
    labels: ndarray | None = None,
    probabilities: ndarray | None = None,
    weight: ndarray | None = None,
    ignore_index: int | None = None,
    **unused: object,
) -> None:
    """Write each row's contribution to the denominator of a mean loss."""
    if labels is not None:
        labels = _normalize_labels(labels, ignore_index)
        total[...] = np.where(labels < 0, 0, _gather_weights(weight, labels))
        return
    assert probabilities is not None
    if weight is None:
        np.add.reduce(probabilities, -1, np.float64, total, keepdims=True)
    else:
        np.einsum("...i,...i->...", probabilities, weight, out=total[..., 0], dtype=np.float64)


def entropy(
    x: ndarray,
    result: ndarray,
    where: ndarray | None = None,
    temperature: PerRowParameter | None = None,
) -> None:
    _shift_logits(x, where, temperature, z := np.empty_like(x))
    excess = _sum_exp_minus_one(z)
    [moment] = sum_terms(lambda z: (_multiply_or_zero(np.exp(z), z),), z)
    result[...] = np.log1p(excess) - moment / (1 + excess)


def kl_divergence(
    x: ndarray,
    other: ndarray,
    result: ndarray,
    where: ndarray | None = None,
    temperature: PerRowParameter | None = None,
) -> None:
    """See `impls.ops.divergence_terms`. Here p and q are both multiplied by `total`."""
    x, other = _apply_mask(x, where), _apply_mask(other.astype(x.dtype, copy=False), where)
    z, other_z = np.empty_like(x), np.empty_like(x)
    x_max = _shift_logits(x, None, temperature, z)
    other_max = _shift_logits(other, None, temperature, other_z)
    total, other_total = 1 + _sum_exp_minus_one(z), 1 + _sum_exp_minus_one(other_z)
    log_ratio = np.log(ratio := total / other_total)
    has_small_offsets = (
        _divide_by_temperature(abs(x_max - other_max), temperature).max() < MAX_OFFSET
    )

    def subtract_logits(x: ndarray, other: ndarray) -> ndarray:
        if temperature is None:
            return subtract_shifted(x, x_max, other, other_max)
        prescale = np.where(temperature > 1, 0.25, 1).astype(x.dtype)  # as in `_shift_logits`
        logits = (value * prescale for value in (x, x_max, other, other_max))
        return subtract_shifted(*logits) / (temperature * prescale)

    def compute_terms(x: ndarray, other: ndarray, z: ndarray, other_z: ndarray) -> tuple[ndarray]:
        # Outside the series, d must have the rounding errors of p and q, for those to cancel.
        rounded_d, p, q = z - other_z - log_ratio, np.exp(z), np.exp(other_z) * ratio
        is_ordinary = has_small_offsets and abs(rounded_d).max() <= HUGE  # masking gives NaN
        if is_ordinary:
            gap = subtract_shifted(x, other, x_max, other_max)
            d, p_times_d = _divide_by_temperature(gap, temperature) - log_ratio, p * rounded_d
        else:
            gap = subtract_logits(x, other)
            d = np.where(np.isnan(gap), rounded_d, gap - log_ratio)
            p_times_d = np.where(abs(rounded_d) <= HUGE, p * rounded_d, 0)
        series_terms = p * evaluate_series(d, 8 * x.itemsize)
        terms = np.where(abs(d) < SERIES_LIMIT, series_terms, p_times_d + (q - p)) / total
        if is_ordinary:
            return (terms,)
        is_huge = rounded_d > HUGE
        is_infinite = _find_support(x, x_max) & ~_find_support(other, other_max)
        if is_huge.any() or is_infinite.any():
            scale = _divide_by_temperature(2 / total, temperature)
            huge_terms = compute_huge_term(np.exp(z / 4), other_max / 2 - other / 2, scale)
            terms += np.where(is_infinite, inf, np.where(is_huge, huge_terms, 0))
        return (terms,)

    [divergence] = sum_terms(compute_terms, x, other, z, other_z)
    result[...] = np.where(x_max == -inf, 0 * ratio, np.maximum(divergence, 0))


def _find_support(x: ndarray, row_max: ndarray) -> ndarray:
    """Return whether each element's exact probability is above 0, even if it underflows."""
    return x >= np.where(row_max == inf, inf, np.finfo(x.dtype).min)


def top_log_probs(
    x: ndarray,
    k: int,
    log_probs: ndarray,
    indices: ndarray,
    where: ndarray | None = None,
    temperature: PerRowParameter | None = None,
) -> None:
    x = _apply_mask(x, where)
    log_softmax(x, log_y := np.empty_like(x), None, temperature)
    x = np.where(np.isnan(log_y), 0, x)
    # `np.partition` breaks ties arbitrarily, so it is used only to find the k-th largest value.
    threshold = np.partition(x, -k)[..., -k, None]
    is_above, is_tied = x > threshold, x == threshold
    is_tied &= is_tied.cumsum(-1) <= k - is_above.sum(-1, keepdims=True)
    unsorted = np.nonzero(is_above | is_tied)[-1].reshape(indices.shape)
    order = np.argsort(-np.take_along_axis(x, unsorted, -1), kind="stable")
    indices[...] = np.take_along_axis(unsorted, order, -1)
    log_probs[...] = np.take_along_axis(log_y, indices, -1)


def sample(
    x: ndarray,
    draws: ndarray,
    indices: ndarray,
    log_probs: ndarray | None = None,
    where: ndarray | None = None,
    temperature: PerRowParameter | None = None,
    top_k: PerRowParameter | None = None,
    top_p: PerRowParameter | None = None,
    min_p: PerRowParameter | None = None,
    num_samples: int | None = None,
) -> None:
    is_kept, weights = _filter_logits(_apply_mask(x, where), temperature, top_k, top_p, min_p)
    indices[...] = invert_distribution(np, weights, draws, x.ndim - 1)
    if log_probs is not None:
        log_softmax(x, log_y := np.empty_like(x), is_kept, _replace_zero(x, temperature))
        log_probs[...] = np.take_along_axis(log_y, indices, -1)


def sampling_mask(
    x: ndarray,
    mask: ndarray,
    where: ndarray | None = None,
    temperature: PerRowParameter | None = None,
    top_k: PerRowParameter | None = None,
    top_p: PerRowParameter | None = None,
    min_p: PerRowParameter | None = None,
) -> None:
    mask[...] = _filter_logits(_apply_mask(x, where), temperature, top_k, top_p, min_p)[0]


def _replace_zero(x: ndarray, temperature: PerRowParameter | None) -> PerRowParameter | None:
    return None if temperature is None else np.maximum(temperature, np.finfo(x.dtype).tiny)


def _filter_logits(
    x: ndarray,
    temperature: PerRowParameter | None,
    top_k: PerRowParameter | None,
    top_p: PerRowParameter | None,
    min_p: PerRowParameter | None,
) -> tuple[ndarray, ndarray]:
    def get_weights(logits: ndarray) -> ndarray:
        _shift_logits(logits, None, _replace_zero(x, temperature), z := np.empty_like(logits))
        return np.exp(z, out=z).astype(float, copy=False)

    return filter_by_sorting(np, x, get_weights, temperature, top_k, top_p, min_p, x.ndim - 1)


DTYPE_PRESERVING_FORMULAS = (naive_softmax, mean_denominator)
"""All others need logits in the working dtype. `naive_softmax` must round to the logits' own."""


def _normalize_labels(labels: ndarray, ignore_index: int | None) -> ndarray:
    """Return `labels` as `intp`, with -1 for ignored rows."""
    indices = labels.astype(np.intp, copy=False)
    return indices if ignore_index is None else np.where(labels == ignore_index, -1, indices)


def _gather_weights(weight: ndarray | None, labels: ndarray) -> ndarray:
    return np.ones(1) if weight is None else np.take_along_axis(weight, labels, -1).astype(float)


def _write_label_loss(
    x: ndarray,
    labels: ndarray,
    weight: ndarray,
    temperature: PerRowParameter | None,
    scale: float,
    losses: ndarray,
    out: ndarray | None,
) -> None:
    """The cross-entropy for integer labels, without smoothing. `weight` is per row."""
    is_label_unmasked = np.take_along_axis(x, labels, -1) != -inf
    z = np.empty_like(x) if out is None else out
    _shift_logits(x, None, temperature, z)
    excess = _sum_exp_minus_one(z)  # adding `0 * excess` propagates NaN
    log_y = np.take_along_axis(z, labels, -1) - np.log1p(excess)
    losses[...] = np.where(labels < 0, 0, _multiply_or_zero(weight, -log_y) + 0 * excess) * scale
    if out is not None:
        np.exp(z, out=out)
        np.multiply(out, (weight * scale / (1 + excess)).astype(out.dtype), out=out)
        at_label = np.where(is_label_unmasked, np.expm1(log_y), 0 * excess) * (weight * scale)
        np.put_along_axis(out, labels, at_label, -1)
        if labels.min() < 0:
            np.copyto(out, 0, where=labels < 0)


def _write_soft_loss(
    x: ndarray,
    labels: ndarray | None,
    probabilities: ndarray | None,
    weight: ndarray | None,
    smoothing: float,
    temperature: PerRowParameter | None,
    scale: float,
    losses: ndarray,
    out: ndarray | None,
) -> None:
    """The cross-entropy for a per-element target. Smoothing covers only unmasked classes."""
    is_unmasked = x != -inf
    target = np.empty_like(x)
    target[...] = np.arange(x.shape[-1]) == labels if probabilities is None else probabilities
    if smoothing:
        target *= 1 - smoothing
        np.add(
            target, smoothing / is_unmasked.sum(-1, keepdims=True), out=target, where=is_unmasked
        )
    if weight is not None:
        target *= weight
    z = np.empty_like(x) if out is None else out
    _shift_logits(x, None, temperature, z)
    excess = _sum_exp_minus_one(z)
    mass, target_dot_z = sum_terms(lambda t, z: (t, _multiply_or_zero(t, z)), target, z)
    is_ignored = np.False_ if labels is None else labels < 0
    losses[...] = np.where(is_ignored, 0, mass * np.log1p(excess) - target_dot_z) * np.float64(
        scale
    )
    if out is not None:
        y = np.divide(np.exp(z, out=out), 1 + excess, out=out)
        # Subtracting the gradient's own sum restores the gradient of a confident class.
        [residual] = sum_terms(lambda y, t: (y * mass - t,), y, target)
        for y_slice, target_slice, mask_slice in split_columns(y, target, is_unmasked):
            gradient = (y_slice * mass - target_slice * mask_slice) - y_slice * residual
            np.multiply(np.where(is_ignored, 0, gradient), scale, out=y_slice)


def _multiply_or_zero(factor: ndarray, value: ndarray) -> ndarray:
    """Return factor * value, or 0 where `factor` is 0, even if `value` is not finite."""
    product = factor * value
    np.copyto(product, 0, where=factor == 0)
    return product


def _apply_mask(x: ndarray, where: ndarray | None) -> ndarray:
    return x if where is None else np.where(where, x, -inf)


def _divide_by_temperature(value: ndarray, temperature: PerRowParameter | None) -> ndarray:
    return value if temperature is None else value / temperature


def _shift_logits(
    x: ndarray, where: ndarray | None, temperature: PerRowParameter | None, out: ndarray
) -> ndarray:
    """Set `out` to (x - max) / temperature, or to 0 where x is +inf. Returns each row's maximum."""
    if where is not None:
        out[...] = x
        np.copyto(out, -inf, where=~where)
        x = out
    row_max = offset = np.maximum.reduce(x, -1, keepdims=True)
    is_infinite = None
    if not np.isfinite(row_max).all():
        offset, is_infinite = np.where(row_max == -inf, 0, row_max), (x == inf) & (row_max == inf)
    if temperature is not None and np.any(is_high := temperature > 1):
        # x - max can overflow although its quotient by such a temperature does not.
        prescale = np.where(is_high, 0.5, 1).astype(x.dtype)
        x = np.multiply(x, prescale, out=out)
        offset, temperature = offset * prescale, temperature * prescale
    np.subtract(x, offset, out=out)
    if temperature is not None:
        np.divide(out, temperature, out=out)
    if is_infinite is not None:
        np.copyto(out, 0, where=is_infinite)
    return row_max


def _sum_exp_minus_one(z: ndarray) -> ndarray:
    """Return sum(exp(z)) - 1, or 0 for a fully masked row.

    The terms that equal 1 are summed separately, so that they do not round the small ones away.
    """

    def split_terms(z: ndarray) -> tuple[ndarray, ndarray]:
        terms = np.exp(z)
        ones = np.floor(terms)
        return ones, np.subtract(terms, ones, out=terms)

    max_count, remainder = sum_terms(split_terms, z)
    return np.maximum(max_count - 1, 0) + remainder
