"""Error measures: in units in the last place (ULP), and relative to the documented bounds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .double_double import DoubleDouble

type HighPrecisionArray = np.ndarray | DoubleDouble
"""More precise than the dtype under test: `DoubleDouble` for float64, and otherwise float64."""

MAX_ULPS = 1000.0
"""Larger errors and unexpected NaNs or infinities are clamped to this, so asv can track them."""


class Expected(NamedTuple):
    """An expected output and its documented error bound."""

    value: HighPrecisionArray
    scale: np.ndarray
    """The magnitude that each element's error is relative to."""
    eps_count: np.ndarray | float = 8
    """The bound is `eps_count * eps * scale`, with the `eps` of the dtype computed in."""
    rounding_count: float = 0
    """For 16-bit dtypes: rounding errors of `scale` allowed besides the result's own."""
    is_summed: bool = False
    """Whether the function returns only the sum of `value` over the rows."""
    last_index: np.ndarray | None = None
    """For indices or booleans: everything from `value` to `last_index` is correct."""
    uncertainty: np.ndarray | float = 0
    """An absolute error that does not count, because more than one result is correct."""

    def is_index_in_range(self, indices: np.ndarray) -> np.ndarray:
        assert self.last_index is not None
        return (self.value <= indices) & (indices <= self.last_index)


def get_dtype(name: str) -> np.dtype:
    """Like `np.dtype(name)`, with bfloat16 too."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def get_finfo(dtype: np.dtype) -> np.finfo:
    """Like `np.finfo(dtype)`, with bfloat16 too."""
    if dtype.name == "bfloat16":
        import ml_dtypes

        return ml_dtypes.finfo(dtype)
    return np.finfo(dtype)


def get_working_finfo(dtype: DTypeLike) -> np.finfo:
    """Return the `finfo` of the dtype that kernels compute in: float32 unless it is float64."""
    return np.finfo(np.float64 if np.dtype(dtype).itemsize == 8 else np.float32)


def get_ulp_threshold(dtype: np.dtype) -> float:
    """Return the error in ULP from which a result is wrong, not just inexact.

    It is lower for the 16-bit dtypes, whose significands are short.
    """
    return 16 if dtype.itemsize == 2 else MAX_ULPS


def to_high_precision(array: np.ndarray, uses_double_double: bool = True) -> HighPrecisionArray:
    """Convert floats to the reference's precision, in C order so that NumPy sums pairwise."""
    if array.dtype.kind in "iub":
        return array
    copy = array.astype(np.float64, order="C")
    return DoubleDouble(copy) if array.itemsize == 8 and uses_double_double else copy


def to_float64(array: ArrayLike) -> np.ndarray:
    return np.asarray(array, np.float64)


def compute_absolute_error(
    actual: np.ndarray, value: HighPrecisionArray, dtype: np.dtype
) -> np.ndarray:
    """Return `abs(actual - value)`: 0 for two NaNs, equal infinities or flushable values."""
    actual, nearest = to_float64(actual), to_float64(value)
    error = actual - nearest
    if isinstance(value, DoubleDouble):
        error = error - value.low
    is_match = np.maximum(abs(actual), abs(nearest)) < 4 * float(get_working_finfo(dtype).tiny)
    if not np.isfinite(error).all():
        is_match |= np.isnan(actual) & np.isnan(nearest)
        is_match |= np.isinf(actual) & (actual == to_float64(nearest.astype(dtype)))
    return np.where(is_match, 0, abs(error))


def _compute_excess_error(actual: np.ndarray, expected: Expected, dtype: np.dtype) -> np.ndarray:
    error = compute_absolute_error(actual, expected.value, dtype)
    return np.maximum(error - expected.uncertainty, 0)


@np.errstate(all="ignore")
def compute_ulp_errors(actual: np.ndarray, expected: Expected, dtype: np.dtype) -> np.ndarray:
    """Return each element's error, in ULP of a `dtype` number of magnitude `expected.scale`."""
    if expected.last_index is not None:
        return np.where(expected.is_index_in_range(actual), 0, MAX_ULPS)
    finfo = get_finfo(dtype)
    scale = np.clip(expected.scale, float(finfo.tiny), float(finfo.max))
    error = _compute_excess_error(actual, expected, dtype)
    return np.fmin(np.ldexp(error, finfo.nmant + 1 - np.frexp(scale)[1]), MAX_ULPS)


@np.errstate(all="ignore")
def compute_error_to_bound_ratio(actual: np.ndarray, expected: Expected) -> np.ndarray:
    """Return each element's error divided by its bound: at most 1 if correct, and never NaN."""
    if expected.last_index is not None:
        return np.where(expected.is_index_in_range(actual), 0, np.inf)
    scale = to_float64(expected.scale)
    bound = to_float64(expected.eps_count) * float(get_working_finfo(actual.dtype).eps) * scale
    if actual.itemsize == 2:
        finfo = get_finfo(actual.dtype)
        magnitude = np.maximum(abs(to_float64(expected.value)), float(finfo.tiny))
        magnitude = magnitude + expected.rounding_count * _replace_non_finite(scale)
        bound = _replace_non_finite(bound) + magnitude * float(finfo.eps) / 2
    error = _compute_excess_error(actual, expected, actual.dtype)
    return np.where(error == 0, 0, np.nan_to_num(error / _replace_non_finite(bound), nan=np.inf))


def _replace_non_finite(bound: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(bound), bound, 0)
