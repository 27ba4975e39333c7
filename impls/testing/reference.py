"""Reference implementations along the last axis, with the documented error bounds.

Float arrays arrive in higher precision than the dtype under test, and parameters have the names
of the public functions. As in the docs, `d` is `(max(x) - x) / temperature`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import inf, ndarray

from .accuracy import Expected, HighPrecisionArray, to_float64

_CAP_EPS_COUNT = 4
"""The relative error of a capped logit. A function's bound applies given such logits."""
_FILTER_TOLERANCE = 1e-6
"""A draw, `top_p` or `min_p` this close to a boundary may fall on either side of it."""


def _sum_rows(terms: HighPrecisionArray) -> HighPrecisionArray:
    return terms.sum(-1, keepdims=True)


def _compute_row_max(x: HighPrecisionArray) -> ndarray:
    return to_float64(x).max(-1, keepdims=True)


def _apply_mask(x: HighPrecisionArray, where: ndarray | None) -> HighPrecisionArray:
    return x if where is None else np.where(where, x, -inf)


def cap_logits(
    x: HighPrecisionArray, softcap: float | None, where: ndarray | None = None
) -> tuple[HighPrecisionArray, HighPrecisionArray | float]:
    """Return the masked and capped logits, and their derivatives.

    The logits are rounded to float64, so that subtracting a row's maximum gives exactly 0.
    """
    x = _apply_mask(x, where)
    if softcap is None:
        return x, 1
    tanh = np.tanh(x / softcap)
    return np.where(x == -inf, x, to_float64(softcap * tanh)), 1 - tanh * tanh


def _compute_cap_error(
    capped: HighPrecisionArray, softcap: float | None, temperature: HighPrecisionArray | float
) -> ndarray:
    """Return how many `eps` the cap's rounding can add to a difference of two scaled logits."""
    if softcap is None:
        return np.zeros((*capped.shape[:-1], 1))
    scaled = to_float64(capped) / to_float64(temperature)
    return 2 * _CAP_EPS_COUNT * _compute_row_max(np.where(np.isfinite(scaled), abs(scaled), 0))


def _shift_logits(
    x: HighPrecisionArray, temperature: HighPrecisionArray | float = 1, where: ndarray | None = None
) -> HighPrecisionArray:
    """Return `(x - max(x)) / temperature`, with masked elements at -inf."""
    x, temperature = _apply_mask(x, where), to_float64(temperature)
    row_max = _compute_row_max(x)
    if (temperature == 1).all():
        z = x - row_max
    else:
        # A high temperature can bring a difference that overflows back into range.
        scale = np.where(temperature > 1, 0.5, 1)
        z = (x * scale - row_max * scale) / (temperature * scale)
    if np.isinf(row_max).any():
        z = np.where(np.isinf(row_max), np.where(x == inf, 0, -inf), z)
    return z


def _compute_denominator(terms: HighPrecisionArray) -> HighPrecisionArray:
    """Return each row's sum, or 1 for a fully masked row so that its probabilities are 0."""
    total = _sum_rows(terms)
    return np.where(total == 0, 1, total)


def softmax(
    x: HighPrecisionArray, temperature: HighPrecisionArray | float = 1, where: ndarray | None = None
) -> Expected:
    z = _shift_logits(x, temperature, where)
    terms = np.exp(z)
    y = terms / _compute_denominator(terms)
    return Expected(y, to_float64(y), 8 - 2 * to_float64(z))


def naive_softmax(x: HighPrecisionArray) -> Expected:
    return softmax(x)._replace(rounding_count=2)


def log_softmax(
    x: HighPrecisionArray, temperature: HighPrecisionArray | float = 1, where: ndarray | None = None
) -> Expected:
    z = _shift_logits(x, temperature, where)
    log_y = z - np.log(_compute_denominator(np.exp(z)))
    return Expected(log_y, np.maximum(1, abs(to_float64(log_y))))


def add_logsumexp_option(
    function: Callable[..., Expected],
) -> Callable[..., Expected | tuple[Expected, Expected]]:
    """Wrap the reference `function` so that it accepts `return_logsumexp`."""

    def wrapper(
        x: HighPrecisionArray,
        temperature: HighPrecisionArray | float = 1,
        where: ndarray | None = None,
        return_logsumexp: bool = False,
    ) -> Expected | tuple[Expected, Expected]:
        result = function(x, temperature, where)
        if not return_logsumexp:
            return result
        return result, logsumexp(_apply_mask(x, where) / temperature)

    return wrapper


def logsumexp(
    x: HighPrecisionArray,
    b: HighPrecisionArray | None = None,
    keepdims: bool = False,
    where: ndarray | None = None,
) -> Expected:
    """`b` must be positive."""
    x = _apply_mask(x, where)
    row_max, terms = _compute_row_max(x), np.exp(_shift_logits(x))
    result = row_max + np.log(_compute_denominator(terms if b is None else b * terms))
    scale = np.maximum(1, np.maximum(abs(to_float64(result)), abs(row_max)))
    return Expected(result, scale) if keepdims else Expected(result[..., 0], scale[..., 0])


def _divide_by_temperature(expected: Expected, temperature: HighPrecisionArray | float) -> Expected:
    """`temperature` is a scalar, or has the shape of the logits and is constant along each row."""
    divisor = to_float64(temperature)
    if (divisor == 1).all():
        return expected
    if divisor.ndim and expected.value.ndim > divisor.ndim:
        divisor = divisor[..., None]
    return expected._replace(value=expected.value / divisor, scale=expected.scale / divisor)


def jacobian(
    x: HighPrecisionArray, temperature: HighPrecisionArray | float = 1, where: ndarray | None = None
) -> Expected:
    y, y_float64, row_eps_count, *_ = softmax(x, temperature, where)
    eps_count = np.asarray(row_eps_count)
    eye = np.eye(x.shape[-1])
    scale = y_float64[..., None] * (eye + y_float64[..., None, :])
    # Each element is a product of two probabilities, so their relative errors add.
    eps_count = eps_count[..., None] + eps_count[..., None, :]
    expected = Expected(y[..., None] * (eye - y[..., None, :]), scale, eps_count)
    return _divide_by_temperature(expected, temperature)


def softmax_vjp(
    y: HighPrecisionArray, g: HighPrecisionArray, temperature: HighPrecisionArray | float = 1
) -> Expected:
    g = np.where(y == 0, 0, g)
    y_float64, abs_g = to_float64(y), abs(to_float64(g))
    scale = y_float64 * (abs_g + _sum_rows(y_float64 * abs_g))
    # A 16-bit y sums to 1 only within its rounding error, which carries over to the VJP.
    expected = Expected(y * (g - _sum_rows(y * g)), scale, rounding_count=4)
    return _divide_by_temperature(expected, temperature)


def log_softmax_vjp(
    log_y: HighPrecisionArray, g: HighPrecisionArray, temperature: HighPrecisionArray | float = 1
) -> Expected:
    y, g = np.exp(log_y), np.where(log_y == -inf, 0, g)
    scale = abs(to_float64(g)) + to_float64(y) * _sum_rows(abs(to_float64(g)))
    # As in softmax_vjp, but the error in log_y scales with its magnitude, typically log(n).
    rounding_count = 1 + math.log(g.shape[-1])
    expected = Expected(g - y * _sum_rows(g), scale, 8 - to_float64(log_y), rounding_count)
    return _divide_by_temperature(expected, temperature)


def compute_row_losses(x: HighPrecisionArray, labels: ndarray) -> HighPrecisionArray:
    """Return each row's cross-entropy. The last axis of `labels` has length 1."""
    return -np.take_along_axis(log_softmax(x).value, labels, -1)


def compute_mean_denominator(
    target: HighPrecisionArray,
    weight: HighPrecisionArray | None = None,
    ignore_index: int | None = None,
    reduction: str = "mean",
    **unused_options: object,
) -> dict[str, HighPrecisionArray]:
    """Return the `denominator` argument for `reduction="mean"`, which depends on all rows."""
    if reduction != "mean":
        return {}
    if target.ndim > 1:
        total = (target if weight is None else target * weight).sum()
    else:
        labels = np.asarray(target)[target != ignore_index]
        total = len(labels) if weight is None else weight[labels].sum()
    return {"denominator": np.where(total == 0, 1, total)}


def _compute_weighted_targets(
    x: HighPrecisionArray,
    target: HighPrecisionArray,
    weight: HighPrecisionArray | None = None,
    label_smoothing: float = 0,
) -> HighPrecisionArray:
    """Return the target distribution, smoothed over unmasked classes and times `weight`."""
    t = target if target.ndim == x.ndim else np.arange(x.shape[-1]) == target[..., None]
    if label_smoothing:
        is_unmasked = x != -inf
        ones = np.where(False, x, 1)  # in the precision of x
        uniform = ones * is_unmasked / np.maximum(_sum_rows(is_unmasked), 1)
        t = ones * t + label_smoothing * (uniform - t)
    return t if weight is None else t * weight


def _compute_z_loss(
    x: HighPrecisionArray, temperature: HighPrecisionArray | float, factor: HighPrecisionArray
) -> tuple[Expected, Expected]:
    """Return `factor * logsumexp**2`, and its derivative with respect to the logsumexp."""
    log_total, scale, *_ = logsumexp(x / temperature, keepdims=True)
    is_infinite = abs(log_total) == inf
    log_total, scale = np.where(is_infinite, 0, log_total), np.where(is_infinite, 0, scale)
    term = np.where(is_infinite & (factor != 0), inf, factor * log_total * log_total)
    derivative = Expected(2 * factor * log_total, 2 * to_float64(factor) * scale)
    return Expected(term, derivative.scale * abs(to_float64(log_total))), derivative


def cross_entropy_and_grad(
    x: HighPrecisionArray,
    target: HighPrecisionArray,
    denominator: HighPrecisionArray | float = 1,
    ignore_index: int | None = None,
    reduction: str = "mean",
    temperature: HighPrecisionArray | float = 1,
    where: ndarray | None = None,
    weight: HighPrecisionArray | None = None,
    label_smoothing: float = 0,
    softcap: float | None = None,
    z_loss: float = 0,
) -> tuple[Expected, Expected]:
    is_ignored = None if ignore_index is None else (target == ignore_index)[..., None]
    x, cap_derivative = cap_logits(
        x if is_ignored is None else np.where(is_ignored, 0, x), softcap, where
    )

    def compute_targets(smoothing: float) -> HighPrecisionArray:
        t = _compute_weighted_targets(x, target, weight, smoothing)
        return t if is_ignored is None else np.where(is_ignored, 0, t)

    t, z = compute_targets(label_smoothing), _shift_logits(x, temperature)
    terms = np.exp(z)
    total, target_sum = _compute_denominator(terms), _sum_rows(t)
    loss = target_sum * np.log(total) - _sum_rows(t * np.where(t == 0, 0, z))
    y, cap_error = terms / total, _compute_cap_error(x, softcap, temperature)
    y_factor, y_factor_scale = target_sum, to_float64(target_sum)
    added_error = cap_error * y_factor_scale  # of the loss: absolute, in eps
    if z_loss:
        row_weight = np.where(False, total, _sum_rows(compute_targets(0)))  # in the precision of x
        term, derivative = _compute_z_loss(x, temperature, z_loss * row_weight)
        loss, added_error = loss + term.value, added_error + (8 + cap_error) * term.scale
        y_factor, y_factor_scale = y_factor + derivative.value, y_factor_scale + derivative.scale
    grad = np.where((x == -inf) & ~np.isnan(total), 0, (y * y_factor - t) * cap_derivative)
    scale = to_float64(y) * y_factor_scale + to_float64(t)
    d = np.where(z == -inf, 0, -to_float64(z))
    if label_smoothing and x.shape[-1] > 1:
        # The top class's gradient is then a long sum, with the second class's d, capped at 4.
        d = np.maximum(d, np.minimum(np.partition(-to_float64(z), 1)[..., 1:2], 4))
    loss, divisor = loss[..., 0] / denominator, to_float64(denominator)
    loss_scale = np.maximum(1, to_float64(loss))
    loss_eps_count = 8 + added_error[..., 0] / divisor / loss_scale
    return (
        Expected(loss, loss_scale, loss_eps_count, is_summed=reduction != "none"),
        Expected(
            grad / denominator / temperature,
            scale / divisor / to_float64(temperature),
            8 + 2 * d + cap_error,
        ),
    )


def cross_entropy(x: HighPrecisionArray, target: HighPrecisionArray, **options: Any) -> Expected:
    return cross_entropy_and_grad(x, target, **options)[0]


def entropy(
    x: HighPrecisionArray, temperature: HighPrecisionArray | float = 1, where: ndarray | None = None
) -> Expected:
    z = _shift_logits(x, temperature, where)
    terms = np.exp(z)
    total, z = _compute_denominator(terms), np.where(z == -inf, 0, z)
    # The maximal terms, each 1, are summed separately: they would absorb a confident row's others.
    tie_count = np.maximum(_sum_rows(terms == 1) - 1, 0)
    total_minus_one = tie_count + _sum_rows(np.where(terms == 1, 0, terms))
    result = (np.log1p(total_minus_one) - _sum_rows(terms * z) / total)[..., 0]
    # d is the mean weighted by each element's term. The floor lets tiny terms underflow.
    scale = np.maximum(to_float64(result), 1e-25 if isinstance(x, ndarray) else 1e-280)
    d = (to_float64(terms / total * z) * to_float64(z)).sum(-1) / scale
    return Expected(result, scale, 8 + 2 * d)


def log_probs(
    x: HighPrecisionArray,
    target: ndarray,
    temperature: HighPrecisionArray | float = 1,
    softcap: float | None = None,
    where: ndarray | None = None,
    ignore_index: int | None = None,
    return_entropy: bool = False,
) -> Expected | tuple[Expected, Expected]:
    options = {"temperature": temperature, "softcap": softcap, "where": where}
    loss = cross_entropy(x, target, ignore_index=ignore_index, reduction="none", **options)
    result = loss._replace(value=-loss.value)
    if not return_entropy:
        return result
    capped, _ = cap_logits(x, softcap, where)
    value, scale, eps_count, *_ = entropy(capped, temperature)
    eps_count = eps_count + _compute_cap_error(capped, softcap, temperature)[..., 0]
    is_ignored = target == ignore_index
    return result, Expected(
        np.where(is_ignored, 0, value), np.where(is_ignored, 1, scale), eps_count
    )


def kl_divergence(
    x: HighPrecisionArray,
    other: HighPrecisionArray,
    temperature: HighPrecisionArray | float = 1,
    where: ndarray | None = None,
) -> Expected:
    log_p, log_q = (log_softmax(logits, temperature, where).value for logits in (x, other))
    terms = np.where(log_q == -inf, inf, np.exp(log_p) * (log_p - log_q))
    result = np.where(log_p == -inf, 0, terms).sum(-1)
    result = np.where((np.isnan(log_p) | np.isnan(log_q)).any(-1), np.nan, result)
    return Expected(result, np.maximum(to_float64(result), 1e-7), 400)


def _expect_index_range(first: ndarray, last: ndarray) -> Expected:
    return Expected(first, np.ones(first.shape), last_index=last)


def top_log_probs(
    x: HighPrecisionArray,
    k: int,
    temperature: HighPrecisionArray | float = 1,
    where: ndarray | None = None,
) -> tuple[Expected, Expected]:
    log_y, scale, *_ = log_softmax(x, temperature, where)
    keys = np.where(np.isnan(log_y), 0, to_float64(_apply_mask(x, where)))
    indices = np.argsort(-keys, kind="stable")[..., :k]
    log_y, scale = (np.take_along_axis(array, indices, -1) for array in (log_y, scale))
    return Expected(log_y, scale), _expect_index_range(indices, indices)


def filter_sampling_weights(
    x: HighPrecisionArray,
    tolerance: float,
    temperature: HighPrecisionArray | float = 1,
    where: ndarray | None = None,
    top_k: HighPrecisionArray | int = 0,
    top_p: HighPrecisionArray | float = 1,
    min_p: HighPrecisionArray | float = 0,
) -> tuple[ndarray, ndarray]:
    """Return `exp(-d)`, and the mask of the elements that `sample` can draw.

    A positive `tolerance` moves the thresholds `top_p` and `min_p` so that more elements are kept.
    """
    x = to_float64(_apply_mask(x, where))
    top_k, top_p, min_p = map(to_float64, (top_k, top_p, min_p))
    weights = np.exp(_shift_logits(x, temperature))
    is_kept = np.where(_compute_row_max(x) == inf, x == inf, x > -inf)
    is_kept &= weights >= np.minimum(min_p * (1 - tolerance), 1)
    if (top_k == 0).all() and (top_p == 1).all():
        return weights, is_kept
    order = np.argsort(-x)
    sorted_x = np.take_along_axis(x, order, -1)

    def make_threshold_mask(is_needed: ndarray) -> ndarray:
        """Map `is_needed`, in sorted order, to a mask of `x` that also keeps ties."""
        return x >= np.where(is_needed, sorted_x, sorted_x[..., :1]).min(-1, keepdims=True)

    is_in_top_k = make_threshold_mask((np.arange(x.shape[-1]) < top_k) | (top_k == 0))
    top_weights = weights * is_in_top_k
    sorted_y = np.take_along_axis(top_weights, order, -1) / _sum_rows(top_weights)
    is_needed = (sorted_y.cumsum(-1) - sorted_y < top_p + tolerance) | (top_p == 1)
    return weights, is_kept & is_in_top_k & make_threshold_mask(is_needed)


def sampling_mask(x: HighPrecisionArray, **options: Any) -> Expected:
    is_certain, is_possible = (
        filter_sampling_weights(x, sign * _FILTER_TOLERANCE, **options)[1] for sign in (-1, 1)
    )
    return _expect_index_range(is_certain, is_possible)


def sample(
    x: HighPrecisionArray,
    rng: HighPrecisionArray,
    num_samples: int | None = None,
    return_log_prob: bool = False,
    **options: Any,
) -> Expected | tuple[Expected, Expected]:
    uniforms, candidates, masks = to_float64(rng).reshape(x.shape[0], -1, 1), [], []
    for tolerance in (-_FILTER_TOLERANCE, _FILTER_TOLERANCE):
        weights, is_kept = filter_sampling_weights(x, tolerance, **options)
        masks.append(is_kept)
        cdf = ((weights * is_kept).cumsum(-1) / _sum_rows(weights * is_kept))[:, None]
        for offset in (tolerance, -tolerance):
            candidates.append((cdf <= np.clip(uniforms + offset, 0, 1 - 1e-12)).sum(-1))
    first, last = np.min(candidates, 0), np.max(candidates, 0)
    draws = np.s_[:, 0] if num_samples is None else np.s_[:]
    indices = _expect_index_range(first[draws], last[draws])
    if not return_log_prob:
        return indices
    highest, log_y = (
        np.take_along_axis(log_softmax(x, options.get("temperature", 1), mask).value, first, -1)[
            draws
        ]
        for mask in masks
    )
    # The log-probability depends on the index, and on the elements near a filter's threshold.
    uncertainty = np.where((first == last)[draws], abs(to_float64(highest - log_y)), inf)
    return indices, Expected(log_y, np.maximum(1, abs(to_float64(log_y))), uncertainty=uncertainty)
