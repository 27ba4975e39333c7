"""The ops with operands or results that have an axis of their own, on Dask, xarray and pandas."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import impls
from tests.support import assert_close, make_random_logits

X, W, OTHER_X, OTHER_W = (
    make_random_logits(shape, np.float64, 1, seed=seed)
    for seed, shape in enumerate([(6, 3), (5, 3), (6, 4), (5, 4)])
)
LABELS, ROWS = np.array([0, 4, -100, 1, 2, 2]), list("abcdef")


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("has_unknown_sizes", [False, True])
def test_lazy_linear_kl_divergence(reduction, has_unknown_sizes):
    x, other_x = (
        da.from_array(X, (4, 2)),
        da.from_array(OTHER_X, (4 if has_unknown_sizes else 1, 3)),
    )
    if has_unknown_sizes:
        x, other_x = (array[da.ones(6, chunks=4, dtype=bool)] for array in (x, other_x))
    options = {"reduction": reduction, "softcap": 2.0, "temperature": 0.5}
    actual = impls.linear_kl_divergence(x, W, other_x, da.from_array(OTHER_W, 2), **options)
    assert_close(actual.compute(), impls.linear_kl_divergence(X, W, OTHER_X, OTHER_W, **options))


def test_lazy_and_labeled_linear_log_probs():
    options = {"ignore_index": -100, "return_entropy": True}
    x = xr.DataArray(X, {"row": ROWS}, ("row", "feature"))
    labels = xr.DataArray(LABELS, {"row": ROWS})[::-1]
    actual = impls.linear_log_probs(x.chunk(2), W, labels, **options)
    for result, expected in zip(actual, impls.log_probs(X @ W.T, LABELS, **options), strict=True):
        assert isinstance(result.data, da.Array) and result.row.values.tolist() == ROWS
        assert_close(result, expected)


def test_other_features_are_aligned_by_row_labels():
    expected = impls.kl_divergence(X @ W.T, OTHER_X @ OTHER_W.T)
    x = xr.DataArray(X, {"row": ROWS, "feature": [0, 1, 2]})
    other_x = xr.DataArray(OTHER_X, {"row": ROWS, "feature": [5, 6, 7, 8]})[::-1].T
    other_w = xr.DataArray(OTHER_W.T, {"feature": [5, 6, 7, 8]}, ("feature", "token"))
    assert_close(impls.linear_kl_divergence(x, W, other_x, other_w, reduction="none"), expected)
    frames = pd.DataFrame(X, ROWS), W, pd.DataFrame(OTHER_X, ROWS)[::-1], OTHER_W
    assert_close(impls.linear_kl_divergence(*frames, reduction="none"), expected)
    with pytest.raises(ValueError, match="other_w has the other_features"):
        impls.linear_kl_divergence(x, W, other_x, other_w[::-1])
    with pytest.raises(ValueError, match="other_x has the dims"):
        impls.linear_kl_divergence(x, W, other_x.rename(row="index"), OTHER_W)


@pytest.mark.parametrize("sample_count", [1, 3, 7])
def test_several_draws_get_a_last_axis(sample_count):
    options = {"num_samples": sample_count, "return_log_prob": True, "top_p": 0.9}
    x = xr.DataArray(X.T, {"token": [7, 8, 9], "row": ROWS}).chunk(2)
    actual, expected = impls.sample(x, 0, "token", **options), impls.sample(X, 0, **options)
    for result, expected_result in zip(actual, expected, strict=True):
        assert (result.dims, list(result.coords)) == (("row", "draw"), ["row"])
        assert isinstance(result.data, da.Array)
        assert_close(result, expected_result)
