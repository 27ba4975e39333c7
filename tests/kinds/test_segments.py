"""The segment functions on Dask, xarray and pandas."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import impls
from tests.segments import FUNCTIONS, NORMALIZERS, assert_matches_dense
from tests.support import make_random_logits

IDS, EDGES = np.array([2, 0, 2, 4, 2, 0]), list("abcdef")
X = make_random_logits((6, 3))

each_function = pytest.mark.parametrize("function", FUNCTIONS)


@pytest.mark.parametrize("chunks", [(6, 2), (4, 1)])
@each_function
def test_dask(function, chunks):
    call, x = getattr(impls, function), da.from_array(X, chunks)
    for ids, num_segments in [(IDS, None), (da.from_array(IDS, 5), 8)]:
        result = call(x, ids, num_segments)
        assert isinstance(result, da.Array) and result.shape == result.compute().shape
        assert_matches_dense(function, result.compute(), X, IDS, num_segments)


def test_lazy_ids_are_not_read_at_the_call():
    x, ids = da.from_array(X, 2), da.from_array(IDS - 1, 2)
    result = impls.segment_softmax(x, ids)
    with pytest.raises(ValueError, match="id -1"):
        result.compute()
    with pytest.raises(TypeError, match="needs num_segments"):
        impls.segment_logsumexp(x, ids)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("num_segments", [None, 6])
@each_function
def test_xarray_aligns_ids_and_labels_no_segment_as_an_element(function, num_segments, is_lazy):
    x = xr.DataArray(X.T, {"head": [7, 8, 9], "edge": EDGES})
    ids = xr.DataArray(IDS, {"edge": EDGES})[::-1]
    result = getattr(impls, function)(x.chunk(2) if is_lazy else x, ids, num_segments, "edge")
    assert result.dims == x.dims
    assert list(result.coords) == (["head", "edge"] if function in NORMALIZERS else ["head"])
    assert_matches_dense(function, result, X.T, IDS, num_segments, 1)


@each_function
def test_pandas_aligns_ids(function):
    call, ids = getattr(impls, function), pd.Series(IDS, EDGES)[::-1]
    assert_matches_dense(function, call(pd.Series(X[:, 0], EDGES), ids), X[:, 0], IDS)
    assert_matches_dense(function, call(pd.DataFrame(X, EDGES), ids), X, IDS)
