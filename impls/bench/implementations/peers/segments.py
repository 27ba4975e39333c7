"""The segment functions as users write them in NumPy, PyTorch and JAX, none of which has them.

A peer is told whether the ids are sorted. Everything that it derives from them is timed.
"""

from collections.abc import Callable
from functools import partial
from math import inf, prod
from typing import Any, NamedTuple

import numpy as np

from ....testing import OpInput, UnsupportedError
from ...harness.packages import import_or_skip
from ...harness.timing import Call
from ..jax_binding import JaxArray, JaxFunction
from .inputs import reject_bfloat16

type _Function = Callable[[Any], Any]


class _Segments(NamedTuple):
    """A library's operations along axis 0."""

    find_max: _Function
    """Autodiff treats its result as a constant."""
    sum: _Function
    expand: _Function
    """Repeats each segment's value for each of its elements."""


def _apply_formula(name: str, xp: Any, segments: _Segments, x: Any) -> Any:
    maxima = segments.find_max(x)
    z = x - segments.expand(maxima)
    terms = xp.exp(z)
    totals = segments.sum(terms)
    if name == "segment_softmax":
        return terms / segments.expand(totals)
    if name == "segment_log_softmax":
        return z - segments.expand(xp.log(totals))
    return maxima + xp.log(totals)


def _apply_formula_in_place(name: str, segments: _Segments, x: np.ndarray) -> np.ndarray:
    """NumPy neither fuses nor differentiates, so it gains from reusing its temporaries."""
    maxima = segments.find_max(x)
    z = np.subtract(x, offsets := segments.expand(maxima), out=offsets)
    terms = np.exp(z, out=None if name == "segment_log_softmax" else z)
    totals = segments.sum(terms)
    if name == "segment_softmax":
        return np.divide(terms, segments.expand(totals), out=terms)
    with np.errstate(divide="ignore"):  # for empty segments
        log_totals = np.log(totals, out=totals)
    if name == "segment_log_softmax":
        return np.subtract(z, segments.expand(log_totals), out=z)
    return np.add(maxima, log_totals, out=maxima)


def _has_sorted_ids(case: OpInput) -> bool:
    return bool((np.diff(case.arguments[1]) >= 0).all())


def _compute_with_reduceat(
    name: str, is_sorted: bool, x: np.ndarray, ids: np.ndarray, count: int
) -> np.ndarray:
    if not is_sorted:
        order = ids.argsort()
        x, ids = x.take(order, 0), ids.take(order)
    starts = np.append(0, np.flatnonzero(ids[1:] != ids[:-1]) + 1)
    segments = _Segments(
        partial(np.maximum.reduceat, indices=starts),
        partial(np.add.reduceat, indices=starts),
        partial(np.repeat, repeats=np.diff(starts, append=len(x)), axis=0),
    )
    values = _apply_formula_in_place(name, segments, x)
    if name == "segment_logsumexp":
        result = np.full((count, *x.shape[1:]), -inf, x.dtype)
        result[ids[starts]] = values
        return result
    if is_sorted:
        return values
    x[order] = values  # x is a copy
    return x


def _compute_with_ufunc_at(name: str, x: np.ndarray, ids: np.ndarray, count: int) -> np.ndarray:
    """The arrays are flattened, because `ufunc.at` is fast only in one dimension."""
    width = prod(x.shape[1:])
    indices = ids if width == 1 else (ids[:, None] * width + np.arange(width)).ravel()

    def reduce_at(ufunc: np.ufunc, initial: float, values: np.ndarray) -> np.ndarray:
        result = np.full((count, *x.shape[1:]), initial, x.dtype)
        ufunc.at(result.ravel(), indices, values.ravel())
        return result

    segments = _Segments(
        partial(reduce_at, np.maximum, -inf),
        partial(reduce_at, np.add, 0),
        lambda values: values.take(ids, 0),
    )
    return _apply_formula_in_place(name, segments, x)


def _bind_numpy(compute: Callable[..., np.ndarray], case: OpInput) -> Call:
    reject_bfloat16(case)
    if case.options:
        raise UnsupportedError(f"has no {case.op}")
    (x, ids, count), axis = case.arguments, case.axis or 0
    return lambda: compute(x.swapaxes(0, axis), ids, count).swapaxes(0, axis)


def bind_reduceat(case: OpInput) -> Call:
    return _bind_numpy(partial(_compute_with_reduceat, case.function, _has_sorted_ids(case)), case)


def bind_ufunc_at(case: OpInput) -> Call:
    return _bind_numpy(partial(_compute_with_ufunc_at, case.function), case)


def make_torch_binder(case: OpInput) -> Callable[..., Call]:
    """The scatters and gathers that PyTorch Geometric's softmax is made of."""
    torch, name, axis = import_or_skip("torch"), case.function, case.axis

    def compute(x: Any, ids: Any, count: int) -> Any:
        x = x.movedim(axis, 0) if axis else x
        shape, indices = (count, *x.shape[1:]), ids.view(-1, *[1] * (x.ndim - 1)).expand_as(x)
        segments = _Segments(
            lambda x: x.new_full(shape, -inf).scatter_reduce_(0, indices, x.detach(), "amax"),
            lambda terms: terms.new_zeros(shape).scatter_add_(0, indices, terms),
            lambda values: values.index_select(0, ids),
        )
        result = _apply_formula(name, torch, segments, x)
        return result.movedim(0, axis) if axis else result

    return lambda x, ids, count: partial(compute, x, ids, count)


def make_jax_function(case: OpInput) -> JaxFunction:
    jax, axis = import_or_skip("jax"), case.axis or 0
    hints = {"indices_are_sorted": _has_sorted_ids(case), "mode": "promise_in_bounds"}

    def compute(x: JaxArray, ids: JaxArray, count: int) -> JaxArray:
        segments = _Segments(
            lambda x: jax.ops.segment_max(jax.lax.stop_gradient(x), ids, count, **hints),
            lambda terms: jax.ops.segment_sum(terms, ids, count, **hints),
            lambda values: values.at[ids].get(**hints),
        )
        result = _apply_formula(case.function, jax.numpy, segments, x.swapaxes(0, axis))
        return result.swapaxes(0, axis)

    return compute
