"""`linear_cross_entropy` on pandas, xarray and Dask arrays."""

import dask.array
import jax
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import impls
from impls.testing import linear
from tests.linear_loss import ARRAYS, OPTIONS, TARGET, W, X


def test_pandas_arguments_are_aligned_or_rejected():
    x, target = pd.DataFrame(X), pd.Series(TARGET)
    expected = impls.linear_cross_entropy(X, W, TARGET)
    assert impls.linear_cross_entropy(x, W, target[::-1]) == pytest.approx(expected, rel=1e-14)
    assert impls.linear_cross_entropy(x, pd.DataFrame(W), target) == expected
    with pytest.raises(ValueError, match=r"w has the features \[2, 1, 0\]"):
        impls.linear_cross_entropy(x, pd.DataFrame(W).iloc[:, ::-1], target)


def make_data_arrays():
    features, classes = {"feature": list("abc")}, {"kind": list("pqrs")}
    return (
        xr.DataArray(X, {"row": range(7)} | features),
        xr.DataArray(W, classes | features),
        xr.DataArray(TARGET, {"row": range(7)}),
        xr.DataArray(ARRAYS[2], classes),
    )


@pytest.mark.parametrize("is_lazy", [False, True])
def test_data_arrays_are_aligned_and_give_labeled_results(is_lazy):
    x, w, target, bias = make_data_arrays()
    x = x.chunk(row=3) if is_lazy else x
    losses, gradients = impls.linear_cross_entropy_and_grad(
        x, w.T, target[::-1], bias=bias, reduction="none"
    )
    expected = linear.compute_reference(X, W, TARGET, bias.data, reduction="none")
    xr.testing.assert_allclose(losses, target.copy(data=expected[0]))
    for actual, argument, data in zip(gradients, (x, w, bias), expected[1], strict=True):
        xr.testing.assert_allclose(actual, argument.copy(data=data).transpose(*actual.dims))
    assert gradients[1].dims == w.T.dims and (losses.chunks is not None) == is_lazy


def test_unlabeled_weights_of_a_data_array_and_mismatched_labels():
    x, w, target, bias = make_data_arrays()
    dw = impls.linear_cross_entropy_and_grad(x, W, target)[1][1]
    assert dw.dims == ("classes", "feature") and list(dw.feature) == list("abc")
    with pytest.raises(ValueError, match="bias has the classes"):
        impls.linear_cross_entropy(x, w, target, bias=bias[::-1])
    with pytest.raises(ValueError, match=r"w has the dims .* 'feature'"):
        impls.linear_cross_entropy(x, w.rename(feature="other"), target)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_dask_arrays_stay_lazy_and_match_numpy(reduction, dtype):
    x, w, bias, weight = (array.astype(dtype) for array in ARRAYS)
    options = OPTIONS | {"bias": bias, "weight": weight, "reduction": reduction}
    expected = impls.linear_cross_entropy_and_grad(x, w, TARGET, **options)
    lazy = dask.array.from_array(x, (3, 2)), dask.array.from_array(w, 2)
    actual = impls.linear_cross_entropy_and_grad(*lazy, dask.array.from_array(TARGET, 4), **options)
    for result, array in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert (result.shape, result.dtype) == (array.shape, array.dtype)
        np.testing.assert_allclose(result.compute(), array, 8 * np.finfo(array.dtype).eps, 1e-15)


def test_dask_call_is_validated():
    x = dask.array.from_array(X, 3)
    with pytest.raises(ValueError, match="w must have shape"):
        impls.linear_cross_entropy(x, W.T, TARGET)
    loss = impls.linear_cross_entropy(x, W, dask.array.from_array(TARGET + 4), weight=ARRAYS[3])
    with pytest.raises(ValueError, match="out of range for 4 classes"):
        loss.compute()
