"""The centered feature matrix, split into blocks of rows, and its matrix products.

Each block has an extra last column for the intercept: ones if `fit_intercept`, otherwise zeros.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy import sparse
from scipy.linalg import get_blas_funcs

from impls.regression.backend_kernels import SparseMatmul

type CsrMatrix = sparse.csr_array | sparse.csr_matrix
type Matrix = ndarray | CsrMatrix
type RowIndex = slice | ndarray
type FeatureBlock = DenseBlock | SparseBlock

_MEDIAN_SAMPLE_SIZE = 127
_DENSE_BLOCK_SIZE = 2**16
"""Elements in a dense block and its logits together, so that both stay in the CPU cache."""
_SPARSE_BLOCK_LOGIT_COUNT = 2**22
_MIN_MEMORY_BUDGET = 2**22
_MIN_OFFSET_TO_CENTER = 8
"""A sparse column is centered if its median exceeds this many median absolute deviations."""


class DenseBlock(NamedTuple):
    matrix: ndarray

    def multiply(self, point: ndarray) -> ndarray:
        """Return `matrix @ point` in Fortran order: NumPy is slow along short rows."""
        return (point.T @ self.matrix.T).T

    def multiply_transposed(self, operand: ndarray) -> ndarray:
        return self.matrix.T @ operand

    def get_squared_elements(self) -> DenseBlock:
        return DenseBlock(self.matrix**2)

    def add_gram(self, weights: ndarray, total: ndarray) -> None:
        """Add `matrix.T @ diag(weights) @ matrix` to the upper triangle of the C-order `total`."""
        scaled = self.matrix * np.sqrt(weights)[:, None]
        get_blas_funcs("syrk", [total])(1, scaled.T, 1, total.T, lower=True, overwrite_c=True)

    def to_csr(self) -> sparse.csr_array:
        return sparse.csr_array(self.matrix)


class SparseBlock:
    """The methods of `DenseBlock` for a CSR matrix. The intercept column is implicit."""

    def __init__(self, matrix: sparse.csr_array, fit_intercept: bool, matmul: SparseMatmul) -> None:
        self._matrix, self._transposed = matrix, matrix.T
        self._fit_intercept, self._matmul = fit_intercept, matmul

    def multiply(self, point: ndarray) -> ndarray:
        product = self._matmul(self._matrix, point[:-1])
        product += point[-1]
        return product

    def multiply_transposed(self, operand: ndarray) -> ndarray:
        intercept_row = np.full(len(operand), self._fit_intercept, operand.dtype) @ operand
        return np.vstack([self._matmul(self._transposed, operand), intercept_row])

    def get_squared_elements(self) -> SparseBlock:
        return self._squared

    @cached_property
    def _squared(self) -> SparseBlock:
        matrix = self._matrix
        arrays = (np.square(matrix.data, dtype=float), matrix.indices, matrix.indptr)
        squared = sparse.csr_array(arrays, matrix.shape)
        return SparseBlock(squared, self._fit_intercept, self._matmul)

    def add_gram(self, weights: ndarray, total: ndarray) -> None:
        scaled = self.to_csr() * np.sqrt(weights)[:, None]
        total += np.triu((scaled.T @ scaled).toarray())

    def to_csr(self) -> sparse.csr_array:
        column = sparse.csr_array(np.full((self._matrix.shape[0], 1), float(self._fit_intercept)))
        return sparse.hstack([self._matrix, column], format="csr")


class DenseFeatures:
    """The `active_rows` of a dense `X`. At most one block of `X` is copied at a time."""

    def __init__(
        self, X: ndarray, active_rows: ndarray, class_count: int, fit_intercept: bool
    ) -> None:
        self._X, self._active_rows, self._fit_intercept = X, active_rows, fit_intercept
        cached_row_count = _DENSE_BLOCK_SIZE // (X.shape[1] + class_count)
        self._rows_per_block = max(cached_row_count, min(len(X) // 64, 256), 1)
        if fit_intercept:
            self.center = _compute_medians(X[_select_strided_rows(active_rows)])
        else:
            self.center = np.zeros_like(X[0])
        self.memory_budget = max(X.nbytes // 8, _MIN_MEMORY_BUDGET)
        """Bytes for everything other than one block, the points and per-row vectors."""

    def iter_blocks(
        self, dtype: np.dtype, rows: ndarray | None = None
    ) -> Iterator[tuple[RowIndex, FeatureBlock]]:
        """Yield the blocks of `rows`, by default all active rows, with their indices in `X`."""
        rows = self._active_rows if rows is None else rows
        for start in range(0, len(rows), self._rows_per_block):
            block_rows = _to_slice_if_contiguous(rows[start : start + self._rows_per_block])
            uncentered = select_rows(self._X, block_rows)
            matrix = np.empty((len(uncentered), len(self.center) + 1), dtype)
            working_dtype = np.promote_types(dtype, uncentered.dtype)
            np.subtract(uncentered, self.center, out=matrix[:, :-1], dtype=working_dtype)
            matrix[:, -1] = self._fit_intercept
            yield block_rows, DenseBlock(matrix)


class SparseFeatures:
    """The interface of `DenseFeatures` for a sparse `X`, whose blocks are built once."""

    def __init__(
        self,
        X: CsrMatrix,
        active_rows: ndarray,
        class_count: int,
        fit_intercept: bool,
        matmul: SparseMatmul,
    ) -> None:
        X = sparse.csr_array(X)
        row_count, feature_count = X.shape
        if fit_intercept:
            self.center = _compute_sparse_center(X[_select_strided_rows(active_rows)])
        else:
            self.center = np.zeros(feature_count)
        self.memory_budget = max(X.data.nbytes, _MIN_MEMORY_BUDGET)
        if self.center.any():
            X = X - sparse.csr_array(np.ones((row_count, 1))) @ sparse.csr_array(self.center[None])
        rows_per_block = max(_SPARSE_BLOCK_LOGIT_COUNT // class_count, feature_count)
        self._blocks: list[tuple[RowIndex, FeatureBlock]] = []
        for rows in np.split(active_rows, range(rows_per_block, len(active_rows), rows_per_block)):
            block_rows = _to_slice_if_contiguous(rows)
            matrix = X if len(rows) == row_count else X[block_rows]
            self._blocks.append((block_rows, SparseBlock(matrix, fit_intercept, matmul)))

    def iter_blocks(
        self, dtype: np.dtype, rows: ndarray | None = None
    ) -> Iterator[tuple[RowIndex, FeatureBlock]]:
        assert rows is None, "the rows of a sparse X are never sampled"
        return iter(self._blocks)


def select_rows(X: Matrix, rows: RowIndex) -> Matrix:
    """Return `X[rows]`. `take` is faster for short rows, but copies an `X` in any other layout."""
    can_take = isinstance(X, ndarray) and X.flags.c_contiguous and X.flags.aligned
    return X.take(rows, 0) if can_take and isinstance(rows, ndarray) else X[rows]


def _to_slice_if_contiguous(sorted_rows: ndarray) -> RowIndex:
    first, last = sorted_rows[0], sorted_rows[-1]
    return slice(first, last + 1) if last - first < len(sorted_rows) else sorted_rows


def _select_strided_rows(rows: ndarray) -> ndarray:
    """Return at most `_MEDIAN_SAMPLE_SIZE` evenly spaced elements of `rows`."""
    return rows[:: -(-len(rows) // _MEDIAN_SAMPLE_SIZE)]


def _compute_medians(sample: ndarray) -> ndarray:
    """Return each column's median.

    An outlier can dominate a mean, and subtracting that mean would round away the other rows.
    """
    return np.sort(sample, axis=0)[len(sample) // 2].copy()


def _compute_sparse_center(sample: sparse.csr_array) -> ndarray:
    """Return the median of each mostly dense column whose offset would cost precision, else 0.

    Centering makes a column dense, so the other columns are left as they are.
    """
    row_count, feature_count = sample.shape
    is_dense = np.bincount(sample.indices, minlength=feature_count) > row_count / 2
    columns = sample[:, is_dense].toarray()
    medians, center = _compute_medians(columns), np.zeros(feature_count)
    deviations = _compute_medians(abs(columns - medians))
    center[is_dense] = medians * (abs(medians) > _MIN_OFFSET_TO_CENTER * deviations)
    return center
