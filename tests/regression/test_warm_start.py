"""`warm_start=True` continues from the previous fit, if that is compatible."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_wine

from impls import SoftmaxRegression
from tests.regression.datasets import add_labels, load_standardized
from tests.regression.reference import compute_optimum, evaluate_objective

pytestmark = pytest.mark.filterwarnings("error:The fit stopped")


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer], ids=["three", "two"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_warm_start_continues_from_the_previous_fit(load, container):
    X, y = load_standardized(load)
    X = container(X + 100)
    model = SoftmaxRegression(warm_start=True, tol=1e-8).fit(X, y)
    cold_iteration_count, expected = model.n_iter_[0], model.predict_proba(X)
    assert model.set_params(tol=1e-4).sparsify().fit(X, y).n_iter_[0] == 1 < cold_iteration_count
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-3)


@pytest.mark.parametrize("change", ["features", "classes", "labels", "scale"])
def test_incompatible_warm_start_is_ignored(change):
    X, y = load_wine(return_X_y=True)
    model = SoftmaxRegression(warm_start=True).fit(X, y)
    changed = {"features": (X[:, :5], y), "classes": (X, y > 0), "labels": (X, y + 1)}
    data = changed.get(change, (X * -1e6, y))
    np.testing.assert_array_equal(model.fit(*data).coef_, SoftmaxRegression().fit(*data).coef_)


def test_warm_start_that_underpredicts_a_rare_class():
    X, y = add_labels(np.random.default_rng(0).standard_normal((300, 2)), 2)
    y[0], weights = 2, np.append(5e-3, np.ones(299))
    model = SoftmaxRegression(warm_start=True).fit(X, y, weights)
    model.intercept_[2] -= 500
    model.fit(X, y, weights)
    actual = evaluate_objective(model.decision_function(X), model.coef_, y, weights, 1)
    assert actual == pytest.approx(compute_optimum(X, y, weights, 1, True), rel=1e-4)
