"""The numba backend's product of a sparse matrix and a dense array."""

import numba
import numpy as np
import pytest
from scipy import sparse

from impls.backends.numba.gemm.sparse import multiply_sparse


def make_operands(
    row_count, depth, column_count, layout="csr", sparse_dtype="f8", dtype="f8", index_dtype="i4"
):
    """Return matrices of small integers, whose sums are exact. Some rows and columns are empty."""
    rng = np.random.default_rng(0)
    a = rng.integers(-3, 4, (row_count, depth)) * (rng.random((row_count, depth)) < 0.2)
    a[::7] = a[:, -1] = 0
    a = sparse.csr_array(a.astype(sparse_dtype)).asformat(layout)
    a.indices, a.indptr = a.indices.astype(index_dtype), a.indptr.astype(index_dtype)
    return a, rng.integers(-3, 4, (depth, column_count)).astype(dtype)


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("column_count", [1, 3, 11, 16, 71])
@pytest.mark.parametrize("size", [(1, 1), (9, 5), (700, 900)], ids=str)
def test_sizes(size, column_count, layout):
    a, b = make_operands(*size, column_count, layout)
    np.testing.assert_array_equal(multiply_sparse(a, b), a @ b, strict=True)


@pytest.mark.parametrize("layout", ["csr", "csc"])
@pytest.mark.parametrize("dtypes", [("f4", "f8", "i8"), ("f8", "f4", "i4"), ("f4", "f4", "i8")])
def test_the_result_has_the_dtype_of_the_array(dtypes, layout):
    a, b = make_operands(40, 30, 5, layout, *dtypes)
    actual = multiply_sparse(a, np.asfortranarray(b))
    np.testing.assert_array_equal(actual, (a @ b).astype(b.dtype), strict=True)


@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_the_result_is_bit_identical_for_any_thread_count(layout):
    a, b = make_operands(700, 900, 16, layout)
    expected, thread_count = multiply_sparse(a, b / 7), numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        np.testing.assert_array_equal(multiply_sparse(a, b / 7), expected)
    finally:
        numba.set_num_threads(thread_count)
