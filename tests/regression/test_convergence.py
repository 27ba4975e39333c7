"""`fit` reaches the optimum on ill-conditioned problems, or warns."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_digits, load_iris, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from impls import SoftmaxRegression
from tests.regression.datasets import (
    ILL_CONDITIONED_FEATURES,
    add_labels,
    load_standardized,
    make_word_counts,
)
from tests.regression.reference import compute_optimum, evaluate_objective, fit_and_evaluate

pytestmark = pytest.mark.filterwarnings("error:The fit stopped")


def assert_reaches_optimum(X, y, weights=None, C=1.0, fit_intercept=True):
    weights = np.ones(len(y)) if weights is None else weights
    expected = pytest.approx(compute_optimum(X, y, weights, C, fit_intercept), rel=1e-3, abs=0)
    for container in (np.asarray, sparse.csr_array):
        assert (
            fit_and_evaluate(container(X), y, weights, C=C, fit_intercept=fit_intercept) == expected
        )


def test_unpenalized_fit_is_invariant_to_feature_scale_and_offset():
    X, y = load_standardized(load_wine)
    X = X[:, :2]
    baseline = SoftmaxRegression(C=np.inf).fit(X, y).predict_proba(X)
    rescaled = np.column_stack([X * [1e6, 1e-4] + [0, 1e4], np.full(len(X), 0.1)])
    actual = SoftmaxRegression(C=np.inf).fit(rescaled, y).predict_proba(rescaled)
    np.testing.assert_allclose(actual, baseline, atol=1e-4)


def test_outlier_does_not_stop_the_fit_early(backend):
    X, y = load_iris(return_X_y=True)
    X[149] = 999999
    model = SoftmaxRegression(backend=backend.name).fit(X, y)
    actual = evaluate_objective(model.decision_function(X), model.coef_, y, np.ones(150), 1)
    assert actual == pytest.approx(compute_optimum(X, y, np.ones(150), 1, True), rel=1e-3)
    assert model.score(X, y) > 0.97


@pytest.mark.parametrize("C", [1, np.inf])
@pytest.mark.parametrize("outlier", [999999, -999999, 1e9])
@pytest.mark.parametrize("index", [149, 50, (149, 0), (50, 2), ([60, 120], 1)], ids=str)
def test_fit_with_outliers_reaches_the_optimum(index, outlier, C):
    X, y = load_iris(return_X_y=True)
    X[index] = outlier
    assert_reaches_optimum(X, y, C=C)


@pytest.mark.parametrize("C", [1, np.inf])
@pytest.mark.parametrize("outlier", [1e6, 1e12, 1e20, 1e100])
def test_correctly_classified_outlier_keeps_the_optimum(outlier, C):
    X, y = add_labels(np.random.default_rng(0).standard_normal((200, 1)), 2)
    expected = compute_optimum(X, y, np.ones(200), C, True)
    label = SoftmaxRegression().fit(X, y).predict([[outlier]])
    actual = fit_and_evaluate(np.vstack([X, [outlier]]), np.append(y, label), np.ones(201), C=C)
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("distribution", ILL_CONDITIONED_FEATURES)
@pytest.mark.parametrize(
    "options", [{}, {"C": 1e-8}, {"C": 1e8}, {"C": np.inf}, {"fit_intercept": False}], ids=str
)
def test_ill_conditioned_features(distribution, class_count, options):
    assert_reaches_optimum(
        *add_labels(
            ILL_CONDITIONED_FEATURES[distribution](np.random.default_rng(0), (200, 5)), class_count
        ),
        **options,
    )


@pytest.mark.parametrize("C", [1, np.inf])
def test_redundant_columns_uneven_weights_and_a_rare_class(C):
    rng = np.random.default_rng(0)
    X, y = add_labels(rng.lognormal(0, 3, (200, 3)), 3)
    y[:2] = 3
    X = np.column_stack([X, X[:, 0], np.zeros(200), np.full(200, 1e6)])
    assert_reaches_optimum(X, y, rng.lognormal(0, 2, 200), C)


def test_more_features_than_rows():
    assert_reaches_optimum(*add_labels(np.random.default_rng(0).pareto(0.5, (20, 40)), 3))


@pytest.mark.parametrize("offset", [1e4, 1e9])
def test_sparse_column_with_a_large_offset(offset):
    X = (offset + np.linspace(-2, 2, 100))[:, None]
    y = (X[:, 0] > offset).astype(int)
    assert_reaches_optimum(X, y)
    assert SoftmaxRegression().fit(sparse.csr_array(X), y).score(X, y) == 1


@pytest.mark.parametrize("load", [load_breast_cancer, load_wine, load_digits])
def test_unscaled_datasets(load):
    X, y = load(return_X_y=True)
    ones = np.ones(len(y))
    reference = LogisticRegression(solver="newton-cholesky", tol=1e-10).fit(X, y)
    expected = evaluate_objective(reference.decision_function(X), reference.coef_, y, ones, 1)
    assert fit_and_evaluate(X, y, ones) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("C", [1, 1e4])
def test_too_many_coefficients_to_form_the_hessian(C):
    X, y = make_word_counts(600, 3000, 4)
    X.data[::1000] = 1e3
    ones = np.ones(len(y))
    reference = LogisticRegression(alpha=1 / C, solver="newton-cg", tol=1e-11, max_iter=1000).fit(
        X, y
    )
    expected = evaluate_objective(reference.decision_function(X), reference.coef_, y, ones, C)
    assert fit_and_evaluate(X, y, ones, C=C) == pytest.approx(expected, rel=1e-3)


def test_separable_classes_with_no_penalty():
    X, y = load_wine(return_X_y=True)
    model = SoftmaxRegression(C=np.inf).fit(X, y)
    assert model.predict_proba(X)[np.arange(len(y)), y].min() > 1 - model.tol


def test_tiny_C_gives_accurate_coefficients():
    X, y = load_standardized(load_breast_cancer)
    actual = SoftmaxRegression(C=1e-12).fit(X, y).coef_[0]
    np.testing.assert_allclose(actual, 1e-12 * X.T @ y, rtol=1e-2)


def test_reaching_max_iter_warns():
    with pytest.warns(ConvergenceWarning, match="raise max_iter") as records:
        SoftmaxRegression(max_iter=2).fit(*load_standardized(load_wine))
    assert records[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "advice"), [({"alpha": 2}, "raise alpha"), ({"C": 2}, "lower C")]
)
def test_convergence_warning_names_the_penalty_parameter_in_use(options, advice):
    with pytest.warns(ConvergenceWarning, match=advice):
        SoftmaxRegression(max_iter=1, **options).fit(*load_standardized(load_wine))


def test_features_whose_squares_overflow_warn():
    X, y = load_iris(return_X_y=True)
    with pytest.warns(ConvergenceWarning, match="optimum: clip"):
        model = SoftmaxRegression().fit(X * 1e200, y)
    assert np.isfinite(model.coef_).all()


def test_max_iter_zero_takes_no_step():
    with pytest.warns(ConvergenceWarning):
        model = SoftmaxRegression(max_iter=0).fit(*load_wine(return_X_y=True))
    assert not model.coef_.any()
    assert not model.intercept_.any()
    assert model.n_iter_.tolist() == [0]
