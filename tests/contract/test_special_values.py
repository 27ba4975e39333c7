"""NaN, infinities and masks, injected into one row of each layout."""

from functools import lru_cache

import numpy as np
import pytest
from numpy import inf, nan

from impls.testing.logits import LARGE_LAYOUTS, LAYOUTS
from tests.support import (
    DTYPES,
    assert_close,
    assert_log_softmax,
    assert_softmax,
    make_random_logits,
    to_float32,
)


class RowBatch:
    """Random logits. `row` is a view of the second row, which a test modifies."""

    def __init__(self, backend, layout):
        self.backend, self.layout = backend, layout
        shape, self.axis = LAYOUTS[layout]
        self.x, self.g = make_random_logits(shape), make_random_logits(shape, seed=1)
        self.row_length = shape[self.axis]
        self.row = self.get_test_row(self.x)

    def get_test_row(self, array):
        if array.ndim == self.x.ndim:
            array = np.moveaxis(array, self.axis, -1)
        return array[(0,) * (self.x.ndim - 2) + (1,)]

    def compute_all_results(self):
        backend, x, axis = self.backend, self.x, self.axis
        labels = np.zeros(np.delete(x.shape, axis), int)
        y, log_y = backend.softmax(x, axis), backend.log_softmax(x, axis)
        loss, grad = backend.cross_entropy_and_grad(x, labels, axis, reduction="none")
        return {
            "softmax": y,
            "log_softmax": log_y,
            "logsumexp": backend.logsumexp(x, axis),
            "vjp": backend.softmax_vjp(y, self.g, axis),
            "log_vjp": backend.log_softmax_vjp(log_y, self.g, axis),
            "loss": loss,
            "grad": grad,
        }

    def compute_row_results(self):
        """Assert that the other rows' results are unchanged, and return those of `row`."""
        is_other_row = np.ones(np.delete(self.x.shape, self.axis), bool)
        is_other_row[(0,) * (self.x.ndim - 2) + (1,)] = False
        results, baseline = self.compute_all_results(), compute_baseline(self.backend, self.layout)
        for name, result in results.items():
            is_unchanged = result == baseline[name]
            if is_unchanged.ndim > is_other_row.ndim:
                is_unchanged = is_unchanged.all(self.axis)
            assert is_unchanged[is_other_row].all(), name
        return {name: self.get_test_row(result) for name, result in results.items()}


@lru_cache(maxsize=len(LAYOUTS))  # pytest runs one backend's tests together
def compute_baseline(backend, layout):
    """Return the results for the unmodified logits, copied out of the package's memory pool."""
    results = RowBatch(backend, layout).compute_all_results()
    return {name: result.copy() for name, result in results.items()}


@pytest.fixture(params=LAYOUTS)
def batch(backend, request):
    if backend.name == "python" and request.param in LARGE_LAYOUTS:
        pytest.skip("pure Python has one path for every size")
    return RowBatch(backend, request.param)


@pytest.mark.parametrize("index", [0, -1])
@pytest.mark.parametrize("fill_value", [None, -inf, inf])
def test_nan_propagates_to_its_whole_row(batch, index, fill_value):
    if fill_value:
        batch.row[:] = fill_value
    batch.row[index] = nan
    for name, result in batch.compute_row_results().items():
        assert np.isnan(result).all(), name


def test_minus_infinity_masks_an_element(batch):
    is_masked = np.arange(batch.row_length) >= max(2, batch.row_length // 3)
    batch.row[is_masked] = -inf
    batch.get_test_row(batch.g)[is_masked] = nan
    results = batch.compute_row_results()
    assert_softmax(results["softmax"], batch.row)
    assert_log_softmax(results["log_softmax"], batch.row)
    assert_close(results["logsumexp"], np.logaddexp.reduce(batch.row.astype(float)))
    for name in ("vjp", "log_vjp", "grad"):
        assert (results[name][is_masked] == 0).all() and np.isfinite(results[name]).all(), name


def test_a_fully_masked_row(batch):
    batch.row[:] = -inf
    batch.get_test_row(batch.g)[:2] = [nan, inf]
    expected = {"log_softmax": -inf, "logsumexp": -inf, "loss": inf}
    for name, result in batch.compute_row_results().items():
        assert (result == expected.get(name, 0)).all(), name


def test_infinite_logits_split_the_probability_equally(batch):
    batch.row[[0, -1]] = inf
    y = (batch.row == inf) / 2
    g = batch.get_test_row(batch.g)
    g[:] = np.arange(batch.row_length) == 0
    results = batch.compute_row_results()
    assert_close(results["softmax"], y)
    assert_close(results["log_softmax"], np.where(y, -np.log(2), -inf))
    assert results["logsumexp"] == inf
    assert_close(results["vjp"], y * (g - 0.5))
    assert_close(results["log_vjp"], g - y)
    assert_close(results["loss"], np.log(2))
    assert_close(results["grad"], y - g)


def test_a_masked_element_acts_as_minus_infinity_for_any_value(batch):
    where = np.random.default_rng(0).random(batch.x.shape) < 0.7
    batch.get_test_row(where)[:] = False
    corrupted = np.where(where, batch.x, np.resize(to_float32([nan, inf, 1e30]), batch.x.shape))
    for function in (batch.backend.softmax, batch.backend.log_softmax, batch.backend.logsumexp):
        expected = function(np.where(where, batch.x, -inf), batch.axis)
        assert_close(function(corrupted, batch.axis, where=where), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("temperature", [1.0, 0.5, 4.0])
def test_every_dtype_and_temperature(backend, dtype, temperature):
    x = np.array([[nan, 0], [-inf, 0], [-inf, -inf], [inf, 0], [inf, inf], [inf, -inf]], dtype)
    y = np.array([[nan, nan], [0, 1], [0, 0], [1, 0], [0.5, 0.5], [1, 0]])
    assert_close(backend.softmax(x, temperature=temperature), y)
    with np.errstate(divide="ignore"):
        log_y = np.log(y).astype(dtype)
    assert_close(backend.log_softmax(x, temperature=temperature), log_y, 1e-6)
    assert_close(backend.logsumexp(x), [nan, 0, -inf, inf, inf, inf])
    jacobian = y[..., None] * (np.eye(2) - y[:, None]) / temperature
    assert_close(backend.jacobian(x, temperature=temperature), jacobian)


def test_no_floating_point_error_under_errstate_raise(backend):
    x = np.array([[6e4, -6e4, 0], [-inf, -inf, -inf], [inf, nan, 1]], np.float16)
    with np.errstate(all="raise"):
        assert backend.log_softmax(x)[0, 1] == -inf
        assert backend.jacobian(x, temperature=1e-30)[0].sum() == 0
        assert backend.logsumexp(x, b=-1.0, return_sign=True)[1][0] == -1
        assert backend.cross_entropy_and_grad(x[:1], [1], dtype=x.dtype)[0] == inf


@pytest.mark.parametrize(
    ("dtype", "safe_logit", "overflowing_logit"),
    [(DTYPES[0], 10, 11.2), (DTYPES[1], 87, 89), (DTYPES[2], 88, 89), (DTYPES[3], 708, 710)],
)
def test_the_naive_formula_overflows_in_its_own_dtype(
    backend, dtype, safe_logit, overflowing_logit
):
    x = np.array([[safe_logit, safe_logit], [overflowing_logit, 0], [-800, -800], [0, -inf]], dtype)
    assert_close(backend.naive_softmax(x), [[0.5, 0.5], [nan, 0], [nan, nan], [1, 0]])
    # Here each exponential fits, and only their sum overflows.
    assert (backend.naive_softmax(np.full(100, safe_logit, dtype)) == 0).all()
