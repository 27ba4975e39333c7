"""A sort-based `sample` for array libraries, and the parameter check that all backends share."""

from collections.abc import Callable
from math import inf
from types import ModuleType

from impls.core.spec import INVALID_INDEX
from impls.core.types import Array
from impls.ops.targets import align_with_axis


def are_parameters_valid(
    is_valid: Array,
    temperature: Array | None,
    top_k: Array | None,
    top_p: Array | None,
    min_p: Array | None,
) -> Array:
    """Narrow the per-row mask `is_valid`, for callers that cannot raise. Options may be None."""
    for value in (temperature, top_k):
        is_valid = is_valid if value is None else is_valid & (value >= 0) & (value < inf)
    for value in (top_p, min_p):
        is_valid = is_valid if value is None else is_valid & (value >= 0) & (value <= 1)
    return is_valid


def filter_by_sorting(
    xp: ModuleType,
    x: Array,
    get_weights: Callable[[Array], Array],
    temperature: Array | None,
    top_k: Array | None,
    top_p: Array | None,
    min_p: Array | None,
    axis: int,
) -> tuple[Array, Array]:
    """Return which elements the filters keep, and the weights, which are 0 for the others.

    `xp` is `numpy` or `jax.numpy`. `get_weights` maps logits to their probabilities, divided by the
    row's largest probability.
    """
    n, weights, row_max = x.shape[axis], get_weights(x), x.max(axis, keepdims=True)
    has_nan = xp.isnan(x).any(axis, keepdims=True)
    is_kept = (x > -inf) & ((row_max < inf) | (x == inf))
    is_kept &= are_parameters_valid(~has_nan, temperature, top_k, top_p, min_p)
    if top_k is not None or top_p is not None:
        descending = xp.flip(xp.sort(x, axis), axis)
        count = n if top_k is None else xp.where((top_k > 0) & (top_k < n), top_k, n)
        last_rank = xp.broadcast_to(xp.asarray(count).astype(int) - 1, row_max.shape)
        cutoff = xp.take_along_axis(descending, last_rank, axis)
        if top_p is not None:
            masses = xp.cumsum(xp.where(descending >= cutoff, get_weights(descending), 0), axis)
            last_rank = (masses < top_p * masses.max(axis, keepdims=True)).sum(axis, keepdims=True)
            cutoff = xp.where(top_p < 1, xp.take_along_axis(descending, last_rank, axis), cutoff)
        is_kept &= x >= cutoff
    if min_p is not None:
        is_kept &= weights >= min_p
    if temperature is not None:
        indices = _make_indices(xp, x, axis)  # `argmax` fails to lower if the caller's x64 is off
        is_first_max = indices == xp.where(x == row_max, indices, n).min(axis, keepdims=True)
        is_kept &= (temperature != 0) | is_first_max
    return is_kept, xp.where(is_kept, weights, 0)


def invert_distribution(xp: ModuleType, weights: Array, uniform: Array, axis: int) -> Array:
    """Return where each row's cumulative distribution first exceeds each of its `uniform`."""
    n, ends = weights.shape[axis], xp.cumsum(weights, axis)
    target = uniform * xp.take(ends, xp.asarray([n - 1]), axis)
    indices = xp.zeros(uniform.shape, int)
    for bit in reversed(range((n - 1).bit_length() if isinstance(n, int) else 31)):
        probes = indices + xp.minimum(2**bit, n - 1 - indices)
        indices = xp.where(xp.take_along_axis(ends, probes - 1, axis) <= target, probes, indices)
    # A parallel cumulative sum may rise by a rounding error at an element that was filtered out.
    candidates = xp.where(weights > 0, _make_indices(xp, weights, axis), INVALID_INDEX)
    is_drawable = xp.take_along_axis(weights, indices, axis) > 0
    indices = xp.where(is_drawable, indices, candidates.max(axis, keepdims=True))
    return xp.where((uniform >= 0) & (uniform < 1), indices, INVALID_INDEX)


def _make_indices(xp: ModuleType, x: Array, axis: int) -> Array:
    return align_with_axis(xp.arange(x.shape[axis]), axis, x.ndim)
