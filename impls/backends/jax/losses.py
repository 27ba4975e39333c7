"""Each row's cross-entropy and its gradient with respect to the logits `x`."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from impls.backends.jax.normalizers import (
    compute_log_softmax,
    compute_log_softmax_vjp,
    compute_log_sum,
    compute_softmax,
    replace_inf_with_zero,
    shift_by_row_max,
    shift_logits,
)
from impls.backends.jax.reductions import (
    ArrayPair,
    compute_row_max,
    sum_accurately,
    sum_rows,
    sum_with_jnp,
)
from impls.backends.jax.rules import define_jvp


def make_one_hot_mask(labels: Array, x: Array, axis: int) -> Array:
    """Return a boolean array with the shape of `x` that is True at each row's label."""
    return lax.broadcasted_iota(labels.dtype, x.shape, axis) == labels


def _compute_label_loss_and_gradient(x: Array, labels: Array, axis: int) -> ArrayPair:
    """The label's term is excluded from the sum: near 1, it would absorb the other terms."""
    axes, is_label = (axis,), make_one_hot_mask(labels, x, axis)
    row_max = compute_row_max(x, axes)
    label_x = jnp.take_along_axis(x, labels, axis, mode="clip")
    label_z = shift_logits(label_x, row_max, None)
    terms = jnp.exp(jnp.where(is_label, -jnp.inf, shift_logits(x, row_max, None)))
    other_sum, label_term = sum_accurately(terms, axes), jnp.exp(label_z)
    sum_minus_one = jnp.where(row_max == -jnp.inf, label_term, label_term - 1) + other_sum
    numerators = jnp.where(is_label, jnp.where(label_x == -jnp.inf, 0, -other_sum), terms)
    gradient = numerators / (1 + sum_minus_one)
    return jnp.log1p(sum_minus_one) - label_z, gradient


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def compute_label_loss(x: Array, labels: Array, axis: int) -> Array:
    return _compute_label_loss_and_gradient(x, labels, axis)[0]


def compute_wrap_gradient(x: Array, labels: Array, axis: int) -> Array:
    return _compute_label_loss_and_gradient(x, labels, axis)[1]


@define_jvp(compute_label_loss)
def _compute_label_loss_jvp(axis: int, primals: ArrayPair, tangents: ArrayPair) -> ArrayPair:
    gradient = compute_wrap_gradient(*primals, axis)
    return compute_label_loss(*primals, axis), sum_with_jnp(gradient * tangents[0], (axis,))


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def compute_soft_loss(x: Array, target: Array, axis: int) -> Array:
    """Return -sum(target * log_softmax(x)), in which 0 times -inf is 0."""
    axes = (axis,)
    z = shift_by_row_max(x, axes)
    normalizer_term = sum_rows(target, axes) * compute_log_sum(z, axes)
    return normalizer_term - sum_rows(jnp.where(target == 0, 0, target * z), axes)


def compute_soft_gradient(x: Array, target: Array, axis: int) -> Array:
    y = compute_softmax(shift_by_row_max(x, (axis,)), (axis,))
    return jnp.where(x == -jnp.inf, y, -compute_log_softmax_vjp(target, y, (axis,)))


@define_jvp(compute_soft_loss)
def _compute_soft_loss_jvp(axis: int, primals: ArrayPair, tangents: ArrayPair) -> ArrayPair:
    (x, target), (dx, d_target) = primals, tangents
    log_y = replace_inf_with_zero(compute_log_softmax(shift_by_row_max(x, (axis,)), (axis,)))
    tangent_terms = compute_soft_gradient(x, target, axis) * dx - log_y * d_target
    return compute_soft_loss(x, target, axis), sum_with_jnp(tangent_terms, (axis,))
