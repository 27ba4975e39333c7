"""The textbook numba loop: the baseline for the numba backend, and a template for new modules."""

import numpy as np
from numba import njit, prange


@njit(parallel=True, cache=True)
def _softmax_kernel(rows: np.ndarray) -> np.ndarray:
    result = np.empty_like(rows)
    for i in prange(len(rows)):
        row_max, total = rows[i].max(), 0.0
        for j in range(rows.shape[1]):
            result[i, j] = np.exp(rows[i, j] - row_max)
            total += result[i, j]
        for j in range(rows.shape[1]):
            result[i, j] /= total
    return result


def softmax(x: np.ndarray, axis: int = -1) -> np.ndarray:
    rows = np.ascontiguousarray(x.swapaxes(axis, -1))
    result = _softmax_kernel(rows.reshape(-1, rows.shape[-1]))
    return result.reshape(rows.shape).swapaxes(axis, -1)
