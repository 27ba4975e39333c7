"""One function for each op, which returns the op's outputs in their declared order.

Inputs and outputs are in the working dtype and broadcast against the logits, so a per-row array
keeps the reduced axes. An operand that the call omits is None.
"""

from functools import partial
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from impls.backends.jax import information, losses
from impls.backends.jax.normalizers import (
    DOMINANT_PROBABILITY,
    compute_log_softmax,
    compute_log_softmax_vjp,
    compute_log_sum,
    compute_softmax,
    compute_softmax_vjp,
    replace_inf_with_zero,
    shift_by_row_max,
    shift_logits,
)
from impls.backends.jax.reductions import (
    ArrayPair,
    can_slice,
    compute_row_max,
    sum_rows,
    sum_with_jnp,
)
from impls.backends.jax.rules import define_jvp
from impls.backends.sampling import filter_by_sorting, invert_distribution
from impls.core.spec import INVALID_INDEX
from impls.core.types import Axes


@overload
def clamp_temperature(temperature: Array, dtype: np.dtype) -> Array: ...
@overload
def clamp_temperature(temperature: None, dtype: np.dtype) -> None: ...
def clamp_temperature(temperature: Array | None, dtype: np.dtype) -> Array | None:
    """Clamp `temperature` to the normal range of `dtype`.

    Traced code cannot raise, so a temperature that is not positive and finite becomes NaN.
    """
    if temperature is None:
        return None
    limits = jnp.finfo(dtype)
    is_valid = (temperature > 0) & (temperature < jnp.inf)
    # The cast may give 0 or inf. jnp.clip would halve the derivative at either limit.
    clamped = jnp.asarray(temperature).astype(dtype)
    clamped = jnp.where(clamped < limits.tiny, limits.tiny, clamped)
    return _set_nan_if_invalid(is_valid, jnp.where(clamped > limits.max, limits.max, clamped))


def _set_nan_if_invalid(is_valid: Array, value: Array) -> Array:
    """Unlike `where`, this creates no NaN for valid input, which `jax.debug_nans` would report."""
    infinite = jnp.where(is_valid, 0, jnp.inf).astype(value.dtype)
    return value + (infinite - infinite)


def _apply_mask(x: Array, where: Array | None) -> Array:
    return x if where is None else jnp.where(where, x, -jnp.inf)


def _mask_and_shift(
    axes: Axes, x: Array, where: Array | None = None, temperature: Array | None = None
) -> Array:
    x = _apply_mask(x, where)
    return shift_by_row_max(x, axes, clamp_temperature(temperature, x.dtype))


def _divide_by_temperature(value: Array, temperature: Array | None) -> Array:
    divisor = clamp_temperature(temperature, value.dtype)
    return value if divisor is None else _divide_without_underflow(value, divisor)


def _divide_without_underflow(value: Array, divisor: Array) -> Array:
    # XLA multiplies by 1 / divisor, which it would flush to 0 if that were subnormal.
    prescale = jnp.where(divisor > 1, 0.25, 1).astype(value.dtype)
    return value * prescale / (divisor * prescale)


def softmax(
    axes: Axes,
    x: Array,
    requested_outputs: set[str],
    where: Array | None = None,
    temperature: Array | None = None,
) -> tuple[Array, Array | None]:
    row_logsumexp = None
    if "logsumexp" in requested_outputs:
        row_logsumexp = _compute_logsumexp(axes, _apply_mask(x, where), temperature)
    return compute_softmax(_mask_and_shift(axes, x, where, temperature), axes), row_logsumexp


def log_softmax(
    axes: Axes,
    x: Array,
    requested_outputs: set[str],
    where: Array | None = None,
    temperature: Array | None = None,
) -> tuple[Array, Array | None]:
    row_logsumexp = None
    if "logsumexp" in requested_outputs:
        row_logsumexp = _compute_logsumexp(axes, _apply_mask(x, where), temperature)
    return compute_log_softmax(_mask_and_shift(axes, x, where, temperature), axes), row_logsumexp


def _compute_logsumexp(axes: Axes, x: Array, temperature: Array | None = None) -> Array:
    row_max = compute_row_max(x, axes)
    z = shift_logits(x, row_max, clamp_temperature(temperature, x.dtype))
    scaled_max = _divide_by_temperature(replace_inf_with_zero(row_max), temperature)
    return jnp.where(jnp.isinf(row_max), row_max, scaled_max) + compute_log_sum(z, axes)


def naive_softmax(axes: Axes, x: Array, dtype: np.dtype) -> Array:
    def round_to_dtype(value: Array) -> Array:
        # Without the barrier, XLA would remove the round trip through dtype.
        return lax.optimization_barrier(value.astype(dtype)).astype(x.dtype)

    terms = round_to_dtype(jnp.exp(x))
    return _divide_without_underflow(terms, round_to_dtype(sum_rows(terms, axes)))


def logsumexp(
    axes: Axes,
    x: Array,
    requested_outputs: set[str],
    where: Array | None = None,
    b: Array | None = None,
) -> ArrayPair:
    if b is None:
        result = _compute_logsumexp(axes, _apply_mask(x, where))
        sign = jnp.where(jnp.isnan(result), result, result != -jnp.inf)
    else:
        x, b = jnp.broadcast_arrays(x, b)
        result, sign = _compute_weighted_logsumexp(_apply_mask(x, where), b, axes)
        result = result if "sign" in requested_outputs else _set_nan_if_invalid(~(sign < 0), result)
    return result, lax.stop_gradient(sign)


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _compute_weighted_logsumexp(x: Array, b: Array, axes: Axes) -> ArrayPair:
    """Return log(abs(sum(b * exp(x)))) and the sign of the sum."""
    x = jnp.where(b == 0, -jnp.inf, x)
    row_max = compute_row_max(x, axes)
    z = shift_logits(x, row_max, None)
    # b * exp(z / 2) * exp(z / 2) can be nonzero for a large b where exp(z) underflows.
    sqrt_exp = jnp.exp(z / 2)
    terms = jnp.where(z < -80, jnp.where(z == -jnp.inf, 0, b * sqrt_exp) * sqrt_exp, b * jnp.exp(z))
    max_sum, other_sum = (sum_rows(jnp.where(mask, terms, 0), axes) for mask in (z == 0, z != 0))
    sign = jnp.sign(max_sum + other_sum)
    sum_minus_one = (max_sum * sign - 1) + other_sum * sign
    # XLA's float64 log1p is up to 130 eps off near -0.41.
    is_near_one = abs(sum_minus_one) < 0.25
    log_near_one = jnp.log1p(jnp.where(is_near_one, sum_minus_one, 0))
    return row_max + jnp.where(is_near_one, log_near_one, jnp.log(abs(max_sum + other_sum))), sign


@define_jvp(_compute_weighted_logsumexp)
def _compute_weighted_logsumexp_jvp(
    axes: Axes, primals: ArrayPair, tangents: ArrayPair
) -> tuple[ArrayPair, ArrayPair]:
    (x, b), (dx, db) = primals, tangents
    result, sign = _compute_weighted_logsumexp(x, b, axes)
    # b = 0 masks x, but the derivative with respect to that b is kept wherever it is finite.
    row_max = compute_row_max(jnp.where(b == 0, -jnp.inf, x), axes)
    has_derivative = (b != 0) | jnp.isfinite(jnp.exp(x - row_max))
    terms = jnp.exp(shift_logits(jnp.where(has_derivative, x, -jnp.inf), row_max, None))
    b = jnp.where(terms == 0, 0, b)
    total = sum_rows(b * terms, axes)
    b_gradient = terms / jnp.where(total == 0, jnp.inf, total)
    return (result, sign), (sum_with_jnp(b_gradient * (b * dx + db), axes), jnp.zeros_like(sign))


def jacobian(
    axes: Axes, x: Array, where: Array | None = None, temperature: Array | None = None
) -> Array:
    """Written as one elementwise product, so that XLA needs no temporary of the result's size."""
    y = compute_softmax(_mask_and_shift(axes, x, where, temperature), axes)
    scaled_y = jnp.moveaxis(_divide_by_temperature(y, temperature), axes[0], -1)
    y = jnp.moveaxis(y, axes[0], -1)
    is_dominant = y > DOMINANT_PROBABILITY
    other_sum = sum_rows(jnp.where(is_dominant, 0, y), (y.ndim - 1,))
    complement = jnp.where(is_dominant, other_sum, 1 - y)
    factors = jnp.where(jnp.eye(y.shape[-1], dtype=bool), complement[..., None], -y[..., None, :])
    return scaled_y[..., None] * factors


def softmax_vjp(axes: Axes, y: Array, g: Array, temperature: Array | None = None) -> Array:
    return _divide_by_temperature(compute_softmax_vjp(y, g, axes), temperature)


def log_softmax_vjp(axes: Axes, log_y: Array, g: Array, temperature: Array | None = None) -> Array:
    dx = compute_log_softmax_vjp(jnp.where(log_y != -jnp.inf, g, 0), jnp.exp(log_y), axes)
    return _divide_by_temperature(dx, temperature)


def cross_entropy(
    axes: Axes,
    x: Array,
    scale: Array | float,
    requested_outputs: set[str],
    labels: Array | None = None,
    probabilities: Array | None = None,
    weight: Array | None = None,
    label_smoothing: Array | None = None,
    ignore_index: int | None = None,
    temperature: Array | None = None,
    where: Array | None = None,
) -> tuple[Array, Array | None]:
    [axis], x = axes, _apply_mask(x, where)
    target = _expand_target(axis, x, labels, probabilities, ignore_index)
    if labels is not None:
        is_counted, labels = _is_not_ignored(labels, ignore_index), labels.astype(int)
        is_valid = ~is_counted | ((labels >= 0) & (labels < x.shape[axis]))
        scale = _set_nan_if_invalid(is_valid, jnp.asarray(scale, x.dtype))
        x = x if ignore_index is None else _apply_mask(x, is_counted)

    is_unmasked = x != -jnp.inf
    if temperature is not None:
        # A finite logit whose shifted value overflows to -inf must not be treated as masked.
        z, lowest = _mask_and_shift(axes, x, None, temperature), jnp.finfo(x.dtype).min
        has_overflowed = is_unmasked & (z == -jnp.inf)
        x = jnp.where(has_overflowed, lowest, z)

    is_one_hot = weight is None and label_smoothing is None
    if labels is not None and is_one_hot and can_slice(x) and x.size:
        row_losses = jnp.where(is_counted, losses.compute_label_loss(x, labels, axis), 0)
        compute_gradient = partial(losses.compute_wrap_gradient, x, labels, axis)
    else:
        if label_smoothing is not None:
            unmasked = is_unmasked.astype(x.dtype)
            uniform_mass = label_smoothing / jnp.maximum(sum_rows(unmasked, axes), 1)
            target = (1 - label_smoothing) * target + unmasked * uniform_mass
        target = target if weight is None else target * weight
        row_losses = losses.compute_soft_loss(x, target, axis)
        compute_gradient = partial(losses.compute_soft_gradient, x, target, axis)
    if temperature is not None:
        is_infinite = jnp.any(has_overflowed & (target != 0), axes, keepdims=True)
        row_losses = jnp.where(is_infinite, row_losses + jnp.inf, row_losses)
    row_losses = row_losses * scale
    if "out" not in requested_outputs:
        return row_losses, None
    return row_losses, _divide_by_temperature(compute_gradient() * scale, temperature)


def mean_denominator(
    axes: Axes,
    x: Array,
    labels: Array | None = None,
    probabilities: Array | None = None,
    weight: Array | None = None,
    ignore_index: int | None = None,
    **unused_operands: ArrayLike,
) -> Array:
    """The prepass of a mean loss: return terms whose sum is the mean's denominator."""
    if labels is not None and weight is None:
        return _is_not_ignored(labels, ignore_index).astype(x.dtype)
    target = _expand_target(axes[0], x, labels, probabilities, ignore_index)
    return target if weight is None else target * weight


def entropy(
    axes: Axes, x: Array, where: Array | None = None, temperature: Array | None = None
) -> Array:
    return information.compute_entropy(_mask_and_shift(axes, x, where, temperature), axes)


def kl_divergence(
    axes: Axes, x: Array, other: Array, where: Array | None = None, temperature: Array | None = None
) -> Array:
    x, other = (_apply_mask(logits, where) for logits in jnp.broadcast_arrays(x, other))
    temperature = clamp_temperature(temperature, x.dtype)
    return information.compute_kl_divergence(x, other, temperature, axes)


def top_log_probs(
    axes: Axes, x: Array, k: int, where: Array | None = None, temperature: Array | None = None
) -> ArrayPair:
    [axis], x = axes, _apply_mask(x, where)
    log_y = compute_log_softmax(_mask_and_shift(axes, x, None, temperature), axes)
    # lax.top_k orders 0.0 before -0.0, but equal logits must be ordered by index.
    keys = lax.stop_gradient(jnp.where((x == 0) | jnp.isnan(log_y), 0, x))
    indices = jnp.moveaxis(lax.top_k(jnp.moveaxis(keys, axis, -1), k)[1], -1, axis)
    return jnp.take_along_axis(log_y, indices, axis), indices


def sample(
    axes: Axes,
    x: Array,
    draws: Array,
    requested_outputs: set[str],
    where: Array | None = None,
    temperature: Array | None = None,
    top_k: Array | None = None,
    top_p: Array | None = None,
    min_p: Array | None = None,
    num_samples: int | None = None,
) -> tuple[Array, ...]:
    [axis], x = axes, _apply_mask(x, where)
    if not x.size:
        log_probs, indices = jnp.full(draws.shape, jnp.nan), jnp.full(draws.shape, INVALID_INDEX)
    else:
        is_kept, weights = _filter_logits(axes, x, draws.dtype, temperature, top_k, top_p, min_p)
        indices = invert_distribution(jnp, weights, draws, axis)
        z = _mask_and_shift(axes, x, is_kept, _replace_zero(temperature))
        log_probs = jnp.take_along_axis(compute_log_softmax(z, axes), indices, axis)
        log_probs = _set_nan_if_invalid(indices != INVALID_INDEX, log_probs)
    return (log_probs, indices) if "log_probs" in requested_outputs else (indices,)


def sampling_mask(
    axes: Axes,
    x: Array,
    where: Array | None = None,
    temperature: Array | None = None,
    top_k: Array | None = None,
    top_p: Array | None = None,
    min_p: Array | None = None,
) -> Array:
    if not x.size:
        return x
    with jax.enable_x64(True):  # as in `sample`, whose draws are float64
        options = (np.dtype(np.float64), temperature, top_k, top_p, min_p)
        return _filter_logits(axes, _apply_mask(x, where), *options)[0]


def _replace_zero(temperature: Array | None) -> Array | None:
    return None if temperature is None else jnp.where(temperature == 0, 1, temperature)


def _filter_logits(
    axes: Axes,
    x: Array,
    weight_dtype: np.dtype,
    temperature: Array | None,
    top_k: Array | None,
    top_p: Array | None,
    min_p: Array | None,
) -> ArrayPair:
    x, temperature = lax.stop_gradient((x, temperature))

    def compute_weights(logits: Array) -> Array:
        z = _mask_and_shift(axes, logits, None, _replace_zero(temperature))
        return jnp.exp(z).astype(weight_dtype)

    return filter_by_sorting(jnp, x, compute_weights, temperature, top_k, top_p, min_p, axes[0])


def _expand_target(
    axis: int, x: Array, labels: Array | None, probabilities: Array | None, ignore_index: int | None
) -> Array:
    """Return the target probability of each element, which is 0 throughout an ignored row."""
    if labels is None:
        assert probabilities is not None
        return probabilities
    # The labels' own dtype may be too narrow to index every class.
    is_label = losses.make_one_hot_mask(labels.astype(int), x, axis)
    return (is_label & _is_not_ignored(labels, ignore_index)).astype(x.dtype)


def _is_not_ignored(labels: Array, ignore_index: int | None) -> Array:
    limits = jnp.iinfo(labels.dtype)  # with x64 off, narrower than the dtype that was passed
    if ignore_index is None or not limits.min <= ignore_index <= limits.max:
        return jnp.ones_like(labels, bool)
    return labels != jnp.asarray(ignore_index, labels.dtype)
