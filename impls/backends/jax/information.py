"""Entropy and the Kullback-Leibler divergence, with custom JVPs. `z` is the shifted logits."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from impls.backends.jax.normalizers import (
    compute_log_softmax,
    compute_log_sum,
    compute_softmax,
    replace_inf_with_zero,
    shift_logits,
)
from impls.backends.jax.reductions import ArrayPair, compute_row_max, sum_rows, sum_with_jnp
from impls.backends.jax.rules import define_jvp
from impls.core.types import Axes
from impls.ops.divergence_terms import (
    HUGE,
    MAX_OFFSET,
    SERIES_LIMIT,
    compute_huge_term,
    evaluate_series,
    subtract_shifted,
)

type _ArrayTriple = tuple[Array, Array, Array]
_MIN_BRANCH_SIZE = 2048
"""For fewer elements, a conditional costs more than it saves."""
_UNDERFLOWING_LOGIT = -3000.0
"""A finite shifted logit for which even exp(z / 4) is 0 in float64."""


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def compute_entropy(z: Array, axes: Axes) -> Array:
    log_sum = compute_log_sum(z, axes)
    return log_sum - sum_rows(compute_softmax(z, axes) * replace_inf_with_zero(z), axes)


@define_jvp(compute_entropy)
def _compute_entropy_jvp(axes: Axes, primals: tuple[Array], tangents: tuple[Array]) -> ArrayPair:
    result = compute_entropy(*primals, axes)
    log_p = replace_inf_with_zero(compute_log_softmax(*primals, axes))
    gradient = -compute_softmax(*primals, axes) * (log_p + result)
    return result, sum_with_jnp(gradient * tangents[0], axes)


def compute_kl_divergence(x: Array, other: Array, temperature: Array | None, axes: Axes) -> Array:
    """See `impls.ops.divergence_terms`. `x` and `other` are masked, but not shifted."""
    x_max, other_max = compute_row_max(x, axes), compute_row_max(other, axes)
    divisor = jnp.ones((), x.dtype) if temperature is None else temperature

    def sum_moderate_terms() -> Array:
        z = shift_logits(x, x_max, temperature)
        other_z = shift_logits(other, other_max, temperature)
        gaps = lax.stop_gradient(subtract_shifted(x, other, x_max, other_max) / divisor)
        return _sum_ordinary_terms(z, other_z, gaps, axes, False)

    def sum_any_terms() -> Array:
        z = shift_logits(x, x_max, temperature)
        other_z = shift_logits(other, other_max, temperature)
        is_finite = (
            jnp.isfinite(x_max) & jnp.isfinite(other_max) & (z >= -HUGE) & (other_z >= -HUGE)
        )
        prescale = jnp.where(divisor > 1, 0.25, 1).astype(x.dtype)  # as in `shift_logits`
        logits = (
            jnp.where(is_finite, value, 0) * prescale for value in (x, x_max, other, other_max)
        )
        gaps = jnp.where(is_finite, subtract_shifted(*logits) / (divisor * prescale), jnp.inf)

        # After this, a shifted logit is -inf only where the exact probability is 0.
        z = jnp.where(_is_huge(x, x_max, z), _UNDERFLOWING_LOGIT, z)
        is_huge = _is_huge(other, other_max, other_z)
        other_z = jnp.where(is_huge, _UNDERFLOWING_LOGIT, other_z)
        log_p = jnp.where(is_huge, compute_log_softmax(z, axes), -jnp.inf)
        half_gap = jnp.where(is_huge, replace_inf_with_zero(other_max) / 2 - other / 2, 1)
        total = _sum_ordinary_terms(z, other_z, lax.stop_gradient(gaps), axes, True)
        return total + sum_rows(_compute_huge_terms(log_p, half_gap, divisor), axes)

    if isinstance(x.size, int) and x.size < _MIN_BRANCH_SIZE:
        total = sum_any_terms()
    else:
        # Together these bound every shifted logit by HUGE, and exclude masked elements.
        lowest = -compute_row_max(-jnp.minimum(x, other), axes)
        is_moderate = jnp.maximum(x_max, other_max) - lowest <= HUGE * jnp.minimum(divisor, 1)
        is_moderate &= abs(x_max - other_max) < MAX_OFFSET * divisor
        total = lax.cond(is_moderate.all(), sum_moderate_terms, sum_any_terms)
    return jnp.where(jnp.isinf(total), lax.stop_gradient(total), total)


def _is_huge(x: Array, x_max: Array, z: Array) -> Array:
    """Return where the exact shifted logit is finite and below `-HUGE`. `z` may have overflowed."""
    return jnp.isfinite(x) & jnp.isfinite(x_max) & (z < -HUGE)


@jax.custom_jvp
def _compute_huge_terms(log_p: Array, half_gap: Array, temperature: Array) -> Array:
    """Return -p log(q) for elements whose shifted `other` logit is below `-HUGE`."""
    return compute_huge_term(jnp.exp(log_p / 4), half_gap, 2 / temperature)


@define_jvp(_compute_huge_terms)
def _compute_huge_terms_jvp(primals: _ArrayTriple, tangents: _ArrayTriple) -> ArrayPair:
    # The logarithmic derivative, since those of the partial products can overflow.
    (_, half_gap, temperature), (d_log_p, d_half_gap, d_temperature) = primals, tangents
    terms = _compute_huge_terms(*primals)
    relative_tangent = d_log_p + d_half_gap / half_gap - d_temperature / temperature
    return terms, replace_inf_with_zero(terms) * relative_tangent


def _compute_log_ratios(z: Array, other_z: Array, gaps: Array, axes: Axes) -> Array:
    """Return log(p / q), or 0 where either probability is 0."""
    is_defined = (z != -jnp.inf) & (other_z != -jnp.inf)
    rounded_gaps = jnp.where(is_defined, z, 0) - jnp.where(is_defined, other_z, 0)
    # The value of gaps with the derivative of rounded_gaps.
    has_gap = jnp.isfinite(gaps)
    gaps = jnp.where(has_gap, gaps + (rounded_gaps - lax.stop_gradient(rounded_gaps)), rounded_gaps)
    log_sum_gap = compute_log_sum(z, axes) - compute_log_sum(other_z, axes)
    return jnp.where(is_defined, gaps - log_sum_gap, 0)


@partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _sum_ordinary_terms(
    z: Array, other_z: Array, gaps: Array, axes: Axes, may_be_masked: bool
) -> Array:
    """`gaps` is `z - other_z` to full precision, or `inf` where that is not available."""
    p, q = compute_softmax(z, axes), compute_softmax(other_z, axes)
    if may_be_masked:
        log_ratios = _compute_log_ratios(z, other_z, gaps, axes)
    else:
        log_ratios = gaps - (compute_log_sum(z, axes) - compute_log_sum(other_z, axes))
    is_unmasked = z != -jnp.inf
    is_near = is_unmasked & (abs(log_ratios) < SERIES_LIMIT)
    near_terms = p * evaluate_series(jnp.where(is_near, log_ratios, 0), 8 * z.dtype.itemsize)
    terms = jnp.where(is_near, near_terms, p * log_ratios + (q - p))
    if not may_be_masked:
        return sum_rows(terms, axes)
    total = sum_rows(terms + jnp.where(is_unmasked & (other_z == -jnp.inf), jnp.inf, 0), axes)
    is_fully_masked = ~jnp.any(is_unmasked, axes, keepdims=True) & ~jnp.isnan(total)
    return jnp.where(is_fully_masked, 0, total)


@define_jvp(_sum_ordinary_terms)
def _sum_ordinary_terms_jvp(
    axes: Axes, may_be_masked: bool, primals: _ArrayTriple, tangents: _ArrayTriple
) -> ArrayPair:
    (z, other_z, _), (dz, d_other_z, _) = primals, tangents
    result = _sum_ordinary_terms(*primals, axes, may_be_masked)
    log_ratios = _compute_log_ratios(*primals, axes)
    p, q = compute_softmax(z, axes), compute_softmax(other_z, axes)
    is_near = (z != -jnp.inf) & (other_z != -jnp.inf) & (abs(log_ratios) < SERIES_LIMIT)
    # A direct subtraction would cancel where p is close to q.
    q_minus_p = jnp.where(is_near, p * jnp.expm1(-jnp.where(is_near, log_ratios, 0)), q - p)
    tangent_terms = p * (log_ratios - replace_inf_with_zero(result)) * dz + q_minus_p * d_other_z
    has_zero_tangent = jnp.isinf(result) | jnp.all(z == -jnp.inf, axes, keepdims=True)
    return result, jnp.where(has_zero_tangent, 0, sum_with_jnp(tangent_terms, axes))
