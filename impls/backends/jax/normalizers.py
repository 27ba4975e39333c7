"""The shift by the row maximum, and softmax, logsumexp and log-softmax of shifted logits `z`.

Each has a custom JVP, because autodiff of the plain formulas gives NaN on fully masked rows and
rounds the gradient of a class with probability near 1 to 0. The rules call the functions
themselves, so they hold for higher orders too. Reverse mode is their transpose.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from impls.backends.jax.reductions import (
    ArrayPair,
    compute_row_max,
    sum_accurately,
    sum_exponentials,
    sum_terms,
    sum_with_jnp,
)
from impls.backends.jax.rules import define_jvp
from impls.core.types import Axes

DOMINANT_PROBABILITY = 0.75
"""Above this, 1 - y is computed as the sum of the other probabilities, or it would cancel."""


def replace_inf_with_zero(x: Array) -> Array:
    return jnp.where(jnp.isinf(x), 0, x)


@jax.custom_jvp
def shift_logits(x: Array, row_max: Array, temperature: Array | None) -> Array:
    """Return (x - row_max) / temperature, with 0 for x = +inf and -inf in a fully masked row."""
    offset = jnp.where(row_max == -jnp.inf, 0, row_max)
    if temperature is None:
        return jnp.where(x == jnp.inf, 0, x - offset)
    # x - offset can overflow although its quotient by a temperature above 1 is finite.
    prescale = jnp.where(temperature > 1, 0.25, 1).astype(x.dtype)
    difference = jnp.where(x == jnp.inf, 0, x * prescale - offset * prescale)
    return difference / (temperature * prescale)


@define_jvp(shift_logits, symbolic_zeros=True)
def _shift_logits_jvp(
    primals: tuple[Array, Array, Array | None], tangents: tuple[Array, ...]
) -> ArrayPair:
    # row_max is treated as a constant, since softmax is invariant to a shift of its row.
    z, temperature = shift_logits(*primals), primals[2]
    dx, _, d_temperature = (
        None if isinstance(tangent, SymbolicZero) else tangent for tangent in tangents
    )
    dz = jnp.zeros_like(z) if dx is None else dx
    if d_temperature is not None:
        dz = dz - replace_inf_with_zero(z) * d_temperature
    return z, dz if temperature is None else dz / temperature


def shift_by_row_max(x: Array, axes: Axes, temperature: Array | None = None) -> Array:
    return shift_logits(x, compute_row_max(x, axes), temperature)


def _subtract_mean(tangent: Array, y: Array, axes: Axes) -> Array:
    """Return tangent - sum(y * tangent), with `tangent` taken as 0 where `y` is 0.

    Where y is near 1, the tangent cancels against the mean. A second pass subtracts the rounding
    error of the first, which is that class's entire derivative.
    """
    is_single_row = y.size == math.prod(y.shape[axis] for axis in axes)

    def compute_product(y: Array, tangent: Array) -> Array:
        # XLA:CPU fuses a single row's product into quadratic-time code. The `where` prevents that.
        return jnp.where(y == 0, 0, y * tangent) if is_single_row else y * tangent

    y, tangent = jnp.broadcast_arrays(y, jnp.where(y == 0, 0, tangent))
    for _ in range(2):
        tangent = tangent - sum_with_jnp(compute_product(y, tangent), axes)
    return tangent


def _apply_log_softmax_jacobian(y: Array, tangent: Array, axes: Axes) -> Array:
    """Return tangent - sum(y * tangent). A class keeps its tangent even if `y` underflowed to 0."""
    return _subtract_mean(tangent, y, axes) + jnp.where(y == 0, tangent, 0)


def compute_log_softmax_vjp(g: Array, y: Array, axes: Axes) -> Array:
    """Return g - y * sum(g), as the transpose of log-softmax's JVP at the probabilities `y`."""
    [dx] = jax.linear_transpose(lambda tangent: _apply_log_softmax_jacobian(y, tangent, axes), y)(g)
    return dx


def compute_softmax_vjp(y: Array, g: Array, axes: Axes) -> Array:
    """Return y * (g - sum(y * g)), in two passes. The sums cannot be transposed."""

    def compute_terms(y: Array, g: Array) -> list[Array]:
        product, is_dominant = jnp.where(y == 0, 0, y * g), y > DOMINANT_PROBABILITY
        return [product, jnp.where(is_dominant, 0, product), jnp.where(is_dominant, 0, y)]

    mean, other_mean, complement = sum_terms(jnp.broadcast_arrays(y, g), axes, compute_terms)
    is_dominant = y > DOMINANT_PROBABILITY
    centered = g * jnp.where(is_dominant, complement, 1) - jnp.where(is_dominant, other_mean, mean)
    return y * jnp.where(y == 0, 0, centered)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def compute_softmax(z: Array, axes: Axes) -> Array:
    terms = jnp.exp(z)
    total = sum_accurately(terms, axes)
    return terms * (1 / jnp.where(total == 0, 1, total))


@define_jvp(compute_softmax)
def _compute_softmax_jvp(axes: Axes, primals: tuple[Array], tangents: tuple[Array]) -> ArrayPair:
    y = compute_softmax(*primals, axes)
    return y, y * jnp.where(y == 0, 0, _subtract_mean(*tangents, y, axes))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def compute_log_sum(z: Array, axes: Axes) -> Array:
    """Return log(sum(exp(z))), or 0 for a fully masked row."""
    high, low = sum_exponentials(z, axes)
    return jnp.log1p(jnp.where(high + low == 0, 0, (high - 1) + low))


@define_jvp(compute_log_sum)
def _compute_log_sum_jvp(axes: Axes, primals: tuple[Array], tangents: tuple[Array]) -> ArrayPair:
    y = compute_softmax(*primals, axes)
    return compute_log_sum(*primals, axes), sum_with_jnp(y * jnp.where(y == 0, 0, *tangents), axes)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def compute_log_softmax(z: Array, axes: Axes) -> Array:
    return z - compute_log_sum(z, axes)


@define_jvp(compute_log_softmax)
def _compute_log_softmax_jvp(
    axes: Axes, primals: tuple[Array], tangents: tuple[Array]
) -> ArrayPair:
    log_y = compute_log_softmax(*primals, axes)
    tangent = _apply_log_softmax_jacobian(compute_softmax(*primals, axes), *tangents, axes)
    return log_y, jnp.where(log_y == -jnp.inf, 0, tangent)
