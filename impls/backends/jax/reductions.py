"""Row sums and maxima, in the forms that XLA runs fastest. All of them keep the reduced axes.

On the CPU, XLA passes an ordinary reduction to a library. That is slow on short rows, and cannot
fuse a `where`, so masked terms are first stored in a temporary array. `reduce_in_loop` fuses its
terms, but only a short loop is fast, so a long row is first summed in small groups.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from impls.backends.jax import extension
from impls.backends.jax.loops import reduce_in_loop
from impls.backends.jax.rules import define_jvp
from impls.core.types import Axes

type ArrayPair = tuple[Array, Array]
type Terms = Callable[..., Sequence[Array]]
"""An elementwise function, each of whose results is summed."""

_MAX_LOOP_LENGTH = 16
_MAX_UNGROUPED_LENGTH = 4096
"""Up to here, a float64 sum of all terms is faster than one of their groups."""
_GROUP_SIZES = (8, 7, 9, 6, 10, 5)
"""In order of preference. A larger group's rounding errors could exceed softmax's 8 eps bound."""
_VECTOR_LANES = 8
_MIN_UNALIGNED_GROUPS = 64
"""XLA vectorizes across adjacent groups. With fewer than this, a scalar tail would dominate."""


def _return_inputs(*arrays: Array) -> Sequence[Array]:
    return arrays


def compute_row_max(x: Array, axes: Axes) -> Array:
    """Return the maximum, with no gradient. It may skip a NaN, which the row's sum propagates."""
    x = lax.stop_gradient(x)
    if _has_short_rows(x, axes):
        return reduce_in_loop([x], axes, "max")[0]
    return jnp.max(x, axes, keepdims=True, initial=-jnp.inf)


def sum_with_jnp(x: Array, axes: Axes) -> Array:
    """Like `sum_rows`, for tangents: reverse mode can transpose only an ordinary sum."""
    return jnp.sum(x, axes, keepdims=True)


def sum_rows(x: Array, axes: Axes) -> Array:
    [total] = sum_terms([x], axes)
    return total


def sum_terms(
    arrays: Sequence[Array], axes: Axes, compute_terms: Terms = _return_inputs
) -> Sequence[Array]:
    """Sum each result of `compute_terms(*arrays)`, in one pass. `arrays` have the same shape."""
    parts = [_sum_part(part, axes) for part in _sum_groups(arrays, axes, compute_terms)]
    return _add_parts(parts)


def sum_accurately(terms: Array, axes: Axes) -> Array:
    """Sum small positive `terms`. XLA adds dozens of terms sequentially, which can cost 12 eps."""
    can_widen = terms.dtype == jnp.float32 and _uses_library(terms, axes)
    if can_widen and _has_short_rows(terms, axes, _MAX_UNGROUPED_LENGTH):
        return _sum_in_float64(terms, axes)
    parts = []
    for [sums] in _sum_groups([terms], axes):
        if can_widen and _uses_library(sums, axes):
            parts.append([_sum_in_float64(sums, axes)])
        else:
            parts.append([operator.add(*_sum_in_two_parts(sums, axes))])
    [total] = _add_parts(parts)
    return total


def sum_exponentials(z: Array, axes: Axes) -> Sequence[Array]:
    """Return a high and a low part of the sum of exp(z), for `z` of at most 0.

    The low part keeps the terms that adding them to the 1 of a maximum would round away.
    """
    if _choose_groups(z, axes) is None:
        return _sum_in_two_parts(jnp.exp(z), axes)

    def compute_terms(z: Array) -> list[Array]:
        # The maxima are counted separately, or each would absorb its group.
        return [jnp.where(z == 0, 0, jnp.exp(z)), (z == 0).astype(z.dtype)]

    parts = _sum_groups([z], axes, compute_terms)
    return _add_parts([_sum_in_two_parts(terms, axes, counts) for terms, counts in parts])


def _sum_in_two_parts(terms: Array, axes: Axes, counts: Array | float = 0) -> ArrayPair:
    """Sum small positive `terms` and integer-valued `counts`, as a high part and a low part.

    The high part sums the terms rounded down to a fixed-point grid, which is exact, and the low
    part sums the small remainders. A term of 1 has no remainder, so it cannot absorb small terms.
    """
    if all(terms.shape[axis] == 1 for axis in axes):
        return jnp.full_like(terms, counts), terms
    grid_scale = 2.0 ** (jnp.finfo(terms.dtype).nmant // 2 + 1)
    high_terms = jnp.floor(terms * grid_scale) + counts * grid_scale
    # The same rounding written with ceil, or XLA would store the rounded terms for both sums.
    low_terms = terms + jnp.ceil(terms * -grid_scale) / grid_scale
    high, low = _sum_part([high_terms, low_terms], axes)
    return high / grid_scale, low


def _sum_part(arrays: Sequence[Array], axes: Axes) -> Sequence[Array]:
    if all(arrays[0].shape[axis] == 1 for axis in axes):
        return arrays
    if _has_short_rows(arrays[0], axes):
        return _sum_in_loop(arrays, axes)
    return [sum_with_jnp(array, axes) for array in arrays]


def _add_parts(parts: Sequence[Sequence[Array]]) -> list[Array]:
    return [reduce(operator.add, sums) for sums in zip(*parts, strict=True)]


class _Groups(NamedTuple):
    """The start of `axis` as `size` slices of `width` elements, which are added elementwise."""

    axis: int
    size: int
    width: int


def _choose_groups(x: Array, axes: Axes) -> _Groups | None:
    """Return None if grouping would be slower."""
    if not axes or not _can_use_loops(x):
        return None
    axis = max(axes, key=lambda axis: x.shape[axis])
    length, inner_size = x.shape[axis], math.prod(x.shape[axis + 1 :])
    if length <= max(_GROUP_SIZES):
        return _Groups(axis, length, 1) if length > 1 else None
    if length * inner_size >= _GROUP_SIZES[0] * _MIN_UNALIGNED_GROUPS:
        size = next((size for size in _GROUP_SIZES if length % size == 0), _GROUP_SIZES[0])
        return _Groups(axis, size, length // size)
    lanes = _VECTOR_LANES if length >= min(_GROUP_SIZES) * _VECTOR_LANES else _VECTOR_LANES // 2
    candidates = [_Groups(axis, size, length // size & -lanes) for size in _GROUP_SIZES]
    groups = max(candidates, key=lambda groups: groups.size * groups.width)
    return groups if groups.width else None


def _sum_groups(
    arrays: Sequence[Array], axes: Axes, compute_terms: Terms = _return_inputs
) -> list[Sequence[Array]]:
    """Return one or two parts, which together have the same totals as `compute_terms(*arrays)`.

    Concatenating the groups' sums and the remaining terms would take another, scalar pass.
    """
    if (groups := _choose_groups(arrays[0], axes)) is None:
        return [compute_terms(*arrays)]
    (axis, size, width), shape = groups, arrays[0].shape
    if size == shape[axis]:
        return [_sum_in_loop(compute_terms(*arrays), (axis,))]
    # Splitting the inputs of `compute_terms`, and not its results, keeps XLA from storing those.
    heads, tails = zip(*(jnp.split(array, [size * width], axis) for array in arrays), strict=True)
    slices = [head.reshape(*shape[:axis], size, width, *shape[axis + 1 :]) for head in heads]
    sums = [array.squeeze(axis) for array in _sum_in_loop(compute_terms(*slices), (axis,))]
    return [sums] if size * width == shape[axis] else [sums, compute_terms(*tails)]


def can_slice(x: Array) -> bool:
    """Return False if `x` has a symbolic size, or may be sharded, where slicing would move data."""
    mesh = jax.typeof(x).sharding.mesh
    is_local = all(size == 1 or name in mesh.manual_axes for name, size in mesh.shape.items())
    return is_local and all(isinstance(length, int) for length in x.shape)


def _can_use_loops(x: Array) -> bool:
    return jax.default_backend() == "cpu" and can_slice(x) and extension.is_available()


def _uses_library(x: Array, axes: Axes) -> bool:
    """Return True if the rows of `x` are reduced by the CPU library, and not by a loop."""
    return _can_use_loops(x) and not _has_short_rows(x, axes)


def _has_short_rows(x: Array, axes: Axes, max_length: int = _MAX_LOOP_LENGTH) -> bool:
    """Return True if each row is innermost, and by default, short enough for one loop."""
    is_innermost = math.prod(x.shape[max(axes, default=0) + 1 :]) == 1
    length = math.prod(x.shape[axis] for axis in axes)
    return _can_use_loops(x) and is_innermost and length <= max_length


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum_in_float64(terms: Array, axes: Axes) -> Array:
    """The library fuses the conversion, so this is one pass. On a GPU or TPU it could be slow."""
    with jax.enable_x64(True):
        return sum_with_jnp(terms.astype(jnp.float64), axes).astype(terms.dtype)


@define_jvp(_sum_in_float64)
def _sum_in_float64_jvp(axes: Axes, primals: tuple[Array], tangents: tuple[Array]) -> ArrayPair:
    return _sum_in_float64(*primals, axes), sum_with_jnp(*tangents, axes)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sum_in_loop(arrays: Sequence[Array], axes: Axes) -> list[Array]:
    return reduce_in_loop(arrays, axes, "sum")


@define_jvp(_sum_in_loop)
def _sum_in_loop_jvp(
    axes: Axes, primals: tuple[Sequence[Array]], tangents: tuple[Sequence[Array]]
) -> tuple[list[Array], list[Array]]:
    return _sum_in_loop(*primals, axes), [sum_with_jnp(tangent, axes) for tangent in tangents[0]]
