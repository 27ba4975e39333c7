"""The logits that the tests, `check` and the overflow tests run every implementation on."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy import inf, nan
from numpy.typing import DTypeLike

from .accuracy import get_finfo

type Shape = tuple[int, ...]

# A `(shape, axis)` for each schedule that an implementation may use to iterate over rows.
SMALL_LAYOUTS = {
    "short rows": ((5, 3), -1),
    "many narrow rows": ((133, 6), -1),
    "medium rows": ((37, 77), -1),
    "columns": ((11, 70), 0),
    "middle axis": ((3, 9, 21), 1),
}
LARGE_LAYOUTS = {
    "threaded narrow rows": ((20011, 6), -1),
    "threaded rows": ((131, 1001), -1),
    "split rows": ((5, 140001), -1),
    "many shallow columns": ((6, 6001), 0),
    "threaded columns": ((21, 9001), 0),
    "split columns": ((30001, 5), 0),
}
LAYOUTS = SMALL_LAYOUTS | LARGE_LAYOUTS

_MAGNITUDE_COUNT = 64


def make_random_logits(
    shape: int | Sequence[int], dtype: DTypeLike = np.float32, stddev: float = 3.0, seed: int = 0
) -> np.ndarray:
    """Return normally distributed logits, with a standard deviation of `stddev`."""
    return (np.random.default_rng(seed).standard_normal(shape) * stddev).astype(dtype)


def make_edge_case_logits(shape: Shape, axis: int, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Return random rows mixed with underflowing, masked, tied, inf, NaN and confident rows."""
    rows = np.moveaxis(make_random_logits(shape), axis, -1).copy()
    flat = rows.reshape(-1, shape[axis])
    flat[1::7] *= 100  # most probabilities underflow, though no logit is -inf
    flat[2::7, ::2] = -inf
    flat[3::7, 1::3] = 12  # tied maxima
    flat[4::14, [0, -1]] = inf
    flat[11::14] = -inf
    flat[5::14, -1] = nan
    flat[6::7, -2] = 40
    return np.ascontiguousarray(np.moveaxis(rows, -1, axis), dtype)


def make_overflow_rows(values: np.ndarray) -> np.ndarray:
    """Return the row `[v, v, v - 1]` for each `v` in `values`."""
    return np.stack([values, values, values - 1], -1).astype(values.dtype)


def iter_magnitude_sweeps(dtype: np.dtype) -> Iterator[tuple[np.ndarray, int]]:
    """Yield `(logits, axis)` in three layouts, with magnitudes up to the dtype's maximum.

    Each magnitude occurs with both signs.
    """
    largest = float(get_finfo(dtype).max)
    # The exponents grow geometrically too, so magnitudes are dense where exp first overflows.
    magnitudes = np.append(2 ** np.geomspace(1, np.log2(largest), _MAGNITUDE_COUNT)[:-1], largest)
    rows = make_overflow_rows(np.concatenate([magnitudes, -magnitudes]).astype(dtype))
    yield rows, -1
    yield np.tile(rows, 12), -1
    yield np.ascontiguousarray(rows.T), 0


def make_small_term_rows(dtype: np.dtype, axis: int, length: int = 50_000) -> np.ndarray:
    """Return two long rows along `axis`, of which a naive sum keeps only the first term."""
    rows = np.full((2, length), np.log(float(get_finfo(dtype).eps) / 30), dtype)
    rows[:, 0] = 0
    return np.ascontiguousarray(np.moveaxis(rows, -1, axis))
