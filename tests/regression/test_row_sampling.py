"""Problems with enough rows that the optimizer works on row samples."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression

from tests.regression.datasets import ILL_CONDITIONED_FEATURES, add_labels
from tests.regression.reference import compute_optimum, evaluate_objective, fit_and_evaluate

pytestmark = pytest.mark.filterwarnings("error:The fit stopped")


@pytest.mark.parametrize(("feature_count", "class_count"), [(41, 2), (14, 3)])
@pytest.mark.parametrize("distribution", ["lognormal", "scales", "offsets", "collinear"])
def test_tall_float32_data(distribution, feature_count, class_count):
    """The fit starts in float32, on a row sample."""
    X = ILL_CONDITIONED_FEATURES[distribution](np.random.default_rng(0), (26_000, feature_count))
    X, y = add_labels(X, class_count)
    X, ones = X.astype(np.float32), np.ones(len(y))
    X[17, 0] = 1e8
    sparse_X = sparse.csr_array(X.astype(np.float64))  # sparse rows are never sampled
    expected = fit_and_evaluate(sparse_X, y, ones, tol=1e-6)
    assert fit_and_evaluate(X, y, ones) == pytest.approx(expected, rel=1e-4)


def test_tall_unscaled_data_with_few_coefficients():
    """The fit uses a row sample for the full Hessian and for the convergence test."""
    X = ILL_CONDITIONED_FEATURES["lognormal"](np.random.default_rng(0), (100_000, 3))
    X, y = add_labels(X, 3)
    ones = np.ones(len(y))
    expected = fit_and_evaluate(sparse.csr_array(X), y, ones)
    assert fit_and_evaluate(X, y, ones) == pytest.approx(expected, rel=1e-4)


def test_tall_data_with_a_rare_class_and_zero_weight_rows():
    rng = np.random.default_rng(0)
    X, y = add_labels(rng.standard_normal((30_000, 3)), 3)
    y[:3], weights = 3, rng.integers(3, size=len(y)) + (np.arange(len(y)) < 3)
    expected = compute_optimum(X, y, weights, 1, True)
    X[np.flatnonzero(weights == 0)[:5]] = 1e100
    assert fit_and_evaluate(X, y, weights) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("redundant_count", [2, 15])
def test_collinear_features_converge_in_few_iterations(redundant_count, dtype):
    """Decorrelation must not amplify the differences between the classes' feature scales."""
    X, y = make_classification(
        10_000, 40, n_informative=15, n_redundant=redundant_count, n_classes=5, random_state=0
    )
    X, ones = X.astype(dtype), np.ones(len(y))
    reference = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(X.astype(float), y)
    expected = evaluate_objective(reference.decision_function(X), reference.coef_, y, ones, 1)
    assert fit_and_evaluate(X, y, ones, max_iter=3) == pytest.approx(expected, rel=1e-4)
