"""Parameters, methods and fitted values agree with scikit-learn's `LogisticRegression`."""

import re

import numpy as np
import pytest
from scipy import sparse
from sklearn import clone, config_context
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

from impls import SoftmaxRegression
from tests.regression.datasets import add_labels, load_standardized
from tests.regression.reference import TIGHT_TOLERANCE
from tests.support import ROOT

pytestmark = pytest.mark.filterwarnings("error:The fit stopped")


def assert_matches_scikit_learn(X, y, backend=None, sample_weight=None, C=1.0, **options):
    model = SoftmaxRegression(C=C, backend=backend, **TIGHT_TOLERANCE, **options).fit(
        X, y, sample_weight
    )
    reference = LogisticRegression(alpha=1 / C, **TIGHT_TOLERANCE, **options).fit(
        X, y, sample_weight
    )
    for method in ("predict_proba", "decision_function"):
        tolerance = 1e-4 if method == "predict_proba" else 1e-2
        actual, expected = getattr(model, method)(X), getattr(reference, method)(X)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True)
    assert model.coef_.shape == reference.coef_.shape
    assert model.intercept_.shape == reference.intercept_.shape
    np.testing.assert_array_equal(model.predict(X), reference.predict(X))


@parametrize_with_checks([SoftmaxRegression()])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_wine_matches_scikit_learn(backend):
    assert_matches_scikit_learn(*load_standardized(load_wine), backend.name)


def test_digits_matches_scikit_learn(fast_backend):
    assert_matches_scikit_learn(*load_standardized(load_digits), fast_backend.name)


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer], ids=["three", "two"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csc_array], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "options",
    [{}, {"C": 0.01}, {"fit_intercept": False}, {"class_weight": {"a": 5, "c": 0.5}}],
    ids=str,
)
def test_options_match_scikit_learn(load, container, options):
    X, y = load_standardized(load)
    weights = np.random.default_rng(0).integers(4, size=len(y))
    assert_matches_scikit_learn(
        container(X + 1), np.array(["c", "a", "b"])[y], None, weights, **options
    )


def test_multiple_row_blocks_match_scikit_learn():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((9000, 4))
    y = (X @ rng.standard_normal((4, 9)) + rng.gumbel(size=(9000, 9))).argmax(1)
    assert_matches_scikit_learn(X, y, sample_weight=rng.random(9000))


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer], ids=["three", "two"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csc_array], ids=["dense", "sparse"])
def test_balanced_class_weight_includes_sample_weight(load, container):
    """The reference repeats each row instead of weighting it."""
    X, y = load_standardized(load)
    repeats = np.random.default_rng(0).integers(4, size=len(y)) * (1 + y)
    options = {"class_weight": "balanced", **TIGHT_TOLERANCE}
    model = SoftmaxRegression(**options).fit(container(X), y, repeats)
    reference = LogisticRegression(**options).fit(X.repeat(repeats, 0), y.repeat(repeats))
    np.testing.assert_allclose(
        model.predict_proba(X), reference.predict_proba(X), rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("alpha", [0, 0.25, np.float32(8), 100])
@pytest.mark.parametrize("class_count", [2, 3])
def test_alpha_matches_scikit_learn(alpha, class_count):
    rng = np.random.default_rng(0)
    X, y = add_labels(rng.standard_normal((200, 3)), class_count)
    weights = rng.uniform(0, 5, len(y))
    actual = SoftmaxRegression(alpha=alpha, **TIGHT_TOLERANCE).fit(X, y, weights)
    expected = LogisticRegression(alpha=float(alpha), **TIGHT_TOLERANCE).fit(X, y, weights)
    np.testing.assert_allclose(actual.coef_, expected.coef_, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("alpha", "C"), [(4, 0.25), (0, np.inf)])
def test_alpha_is_the_reciprocal_of_C(alpha, C):
    X, y = load_standardized(load_wine)
    actual, expected = SoftmaxRegression(alpha=alpha).fit(X, y), SoftmaxRegression(C).fit(X, y)
    np.testing.assert_array_equal(actual.coef_, expected.coef_)


def test_alpha_survives_set_params_and_clone():
    model = clone(SoftmaxRegression().set_params(alpha=3))
    assert model.get_params() == SoftmaxRegression().get_params() | {"alpha": 3}


def test_grid_search_over_alpha_or_C_matches_scikit_learn():
    def compute_scores(model, **grid):
        search = GridSearchCV(model, grid, scoring="neg_log_loss", cv=3, error_score="raise")
        return search.fit(*load_standardized(load_wine)).cv_results_["mean_test_score"]

    model, alphas = SoftmaxRegression(**TIGHT_TOLERANCE), np.array([0.1, 1, 10])
    expected = compute_scores(LogisticRegression(**TIGHT_TOLERANCE), alpha=alphas)
    np.testing.assert_allclose(compute_scores(model, alpha=alphas), expected, rtol=1e-4)
    np.testing.assert_allclose(compute_scores(model, C=1 / alphas), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("interface", "expected"), [("sparray", sparse.csr_array), ("spmatrix", sparse.csr_matrix)]
)
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, sparse.csr_matrix])
@pytest.mark.parametrize("load", [load_wine, load_breast_cancer], ids=["three", "two"])
def test_sparsify_follows_sparse_interface(load, container, interface, expected):
    X, y = load_standardized(load)
    model = SoftmaxRegression().fit(X, y)
    scores = model.decision_function(X)
    with config_context(sparse_interface=interface):
        assert type(model.sparsify().coef_) is expected
        actual = model.decision_function(container(X))
    np.testing.assert_allclose(actual, scores, rtol=0, atol=1e-12, strict=True)


def test_docs_list_what_only_logistic_regression_has():
    X, y = load_standardized(load_wine)
    missing = set(dir(LogisticRegression().fit(X, y))) - set(dir(SoftmaxRegression().fit(X, y)))
    page = (ROOT / "docs/classifier.md").read_text()
    [paragraph] = re.findall(r"^- It has no .*?(?=^- )", page, re.MULTILINE | re.DOTALL) or [""]
    documented = set(re.findall(r"`(\w+)`", paragraph))
    assert documented == {name for name in missing if not name.startswith("_")}
