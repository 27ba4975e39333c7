"""DataArray input returns DataArrays. See also `tests/contract/test_label_alignment.py`."""

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr

import impls
from impls.core.types import unpack_results
from impls.testing import FUNCTIONS, make_op_input
from tests.support import assert_close, make_random_logits

COORDS = {
    "site": ["p", "q"],
    "kind": ("kind", ["a", "b", "c"], {"long_name": "land cover"}),
    "code": ("kind", [7, 8, 9]),
    "height": (("site", "time"), np.arange(8).reshape(2, 4)),
    "run": 5,
}
X = xr.DataArray(
    make_random_logits((2, 3, 4)), COORDS, ("site", "kind", "time"), "score", {"units": "m"}
)


def fail_on_compute():
    return dask.config.set(
        scheduler=lambda *_, **__: pytest.fail("the call triggered a computation")
    )


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_every_function_returns_data_arrays(name, is_lazy):
    op_input = make_op_input(name, X.data, 1)
    x = X.copy(data=op_input.x)
    with fail_on_compute():
        actual = getattr(impls, name)(x.chunk(2) if is_lazy else x, *op_input.arguments[1:], "kind")
    for result, expected in zip(
        unpack_results(actual), unpack_results(op_input.run(impls)), strict=True
    ):
        assert isinstance(result.data, da.Array if is_lazy else np.ndarray)
        assert (result.name, result.dtype, result.run) == ("score", expected.dtype, 5)
        assert_close(result, expected)


def test_coordinates_are_kept_and_attributes_are_not(backend):
    expected = X.copy(data=backend.softmax(X.data, (1, 2)))
    expected.attrs = {}
    xr.testing.assert_identical(backend.softmax(X, ("time", 1)), expected)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axis", ["kind", ("site", "time"), None])
def test_reduced_dims_match_xarray_reductions(axis, keepdims):
    result, sign = impls.logsumexp(X, axis, keepdims=keepdims, return_sign=True)
    expected = np.log(np.exp(X).sum(axis, keepdims=keepdims))
    xr.testing.assert_allclose(result, expected)
    xr.testing.assert_equal(sign, xr.ones_like(expected))


def test_losses_have_the_dims_of_their_rows():
    labels = xr.zeros_like(X.isel(kind=0, drop=True), int).T
    losses, grad = impls.cross_entropy_and_grad(X, labels, "kind", reduction="none")
    xr.testing.assert_allclose(
        losses, -impls.log_softmax(X, "kind").sel(kind="a").drop_vars(["kind", "code"])
    )
    assert grad.dims == X.dims and grad.coords.equals(X.coords)
    xr.testing.assert_allclose(impls.cross_entropy(X, labels, "kind"), losses.mean())


def test_a_jacobian_has_a_second_dim_of_classes():
    jacobian, y = impls.jacobian(X, "kind"), impls.softmax(X, "kind")
    assert jacobian.dims == ("site", "time", "kind", "kind_wrt")
    assert jacobian.code_wrt.values.tolist() == [7, 8, 9]
    assert_close(jacobian.sel(kind="a", kind_wrt="c"), -y.sel(kind="a") * y.sel(kind="c"))
    assert impls.jacobian(jacobian, "kind").dims[-3:] == ("kind_wrt", "kind", "kind_wrt_wrt")


def test_a_stacked_dim_keeps_its_index():
    x = X.stack(cell=("site", "kind"))
    assert impls.softmax(x, "cell").unstack().sizes == X.sizes
    assert impls.logsumexp(x, "time").indexes["cell"].equals(x.indexes["cell"])
    assert impls.jacobian(x, "cell").indexes["cell_wrt"].names == ["site_wrt", "kind_wrt"]


def test_a_scalar_is_a_row_of_length_one():
    x = X[0, 0, 0]
    xr.testing.assert_equal(impls.softmax(x), xr.ones_like(x))
    assert impls.jacobian(x).values.tolist() == [[0]]


def test_lazy_operands_are_aligned_and_stay_lazy():
    where = (X > -2).isel(time=0, drop=True)
    permuted = where.isel(kind=[2, 0, 1]).T.chunk(1)
    expected = impls.softmax(X, "kind", where=where)
    with fail_on_compute():
        lazy = impls.softmax(X.chunk(2), "kind", where=permuted)
        unlabeled = impls.softmax(X.chunk(2).data, 1, where=where.broadcast_like(X).chunk(1))
    xr.testing.assert_allclose(lazy, expected)
    assert_close(unlabeled, expected)
    xr.testing.assert_equal(impls.softmax(X, "kind", where=permuted), expected)


@pytest.mark.parametrize("function", [impls.softmax, impls.logsumexp, impls.jacobian])
def test_an_unnamed_lazy_array_returns_an_unnamed_result(function):
    assert function(xr.DataArray(X.data).chunk(2)).name is None


def test_a_non_dimension_index_is_used_for_alignment():
    x = X.drop_vars("kind").set_xindex("code")
    where = xr.DataArray([True, True, False], {"code": ("kind", [9, 8, 7])}, "kind")
    y = impls.softmax(x, "kind", where=where.set_xindex("code"))
    assert_close(y, impls.softmax(X.data, 1, where=[[False], [True], [True]]))
    with pytest.raises(ValueError, match="same labels for 'code'"):
        impls.softmax(x, out=x[:, ::-1].copy())


def test_conflicting_indexes_are_rejected():
    x = X.set_xindex("code")
    where = (X > 0).assign_coords(code=("kind", [9, 8, 7])).set_xindex("code")
    with pytest.raises(ValueError, match="where has other labels for 'code'"):
        impls.softmax(x, where=where)


def test_a_non_pandas_index_is_accepted():
    class CustomIndex(xr.Index):
        @classmethod
        def from_variables(cls, variables, *, options):
            return cls()

    x = X.set_xindex("height", CustomIndex)
    where, out = x.copy(data=X.data > 0).T, x.copy()
    impls.softmax(x, where=where, out=out)
    assert_close(out, impls.softmax(X.data, where=X.data > 0))


def test_a_stacked_dim_is_aligned():
    x = X.stack(cell=("site", "kind"))
    y = impls.softmax(x, where=(x > 0).roll(cell=2, roll_coords=True))
    assert_close(y, impls.softmax(x.data, where=x.data > 0))


def test_unlabeled_operands_broadcast_by_position():
    g = np.ma.array(make_random_logits(4), mask=False)
    assert_close(impls.softmax_vjp(X, g), impls.softmax_vjp(X.data, g))
    b = np.ma.array(np.ones((2, 1, 4)), mask=np.arange(8).reshape(2, 1, 4) == 1)
    broadcast = impls.logsumexp(X[:1], b=b)
    assert_close(broadcast, impls.logsumexp(X.data[:1], b=b))
    assert "site" not in broadcast.coords and "kind" in broadcast.coords


def test_out_is_filled_and_returned():
    expected = impls.softmax(X)
    unlabeled, transposed, x = np.empty_like(X.data), xr.zeros_like(X.T), X.copy()
    for out in (unlabeled, transposed, x):
        assert impls.softmax(x, out=out) is out
    for filled in (unlabeled, transposed.T, x):
        assert_close(filled, expected)
    loss, grad = impls.cross_entropy_and_grad(x, np.zeros((2, 3), int), out=x)
    assert grad is x and loss.dims == ()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: impls.softmax(X, "depth"), "'depth' is not among the dims"),
        (lambda: impls.softmax(X, ("kind", 1)), "twice"),
        (lambda: impls.softmax(X, ["kind"]), "axis must be an integer"),
        (lambda: impls.jacobian(X, ("kind", "time")), "axis must be an integer"),
        (lambda: impls.logsumexp(X, b=np.ones((2, *X.shape))), "b has more axes"),
        (lambda: impls.softmax(X, out=X.rename(time="day")), "out must have the dims"),
        (lambda: impls.softmax(X, out=X[::-1].copy()), "out must have the same labels"),
        (lambda: impls.softmax(X, out=X.chunk()), "out must be"),
        (lambda: impls.softmax(X.chunk(), out=X.copy()), "out must be None"),
    ],
)
def test_errors_name_the_invalid_argument(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
