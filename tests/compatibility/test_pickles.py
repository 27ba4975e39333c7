"""Estimators, backends and functions pickled by released commits."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special
from sklearn import clone
from sklearn.model_selection import GridSearchCV

import impls
from tests.compatibility import FIXTURE_DIRECTORY

FUNCTION_COUNTS = {"dba5149": 9, "78e6e66": 15}
COMMITS = list(FUNCTION_COUNTS)
ESTIMATORS = [
    *((commit, name) for commit in COMMITS for name in ("multiclass", "binary", "named_features")),
    # dba5149 has no `sparsify`.
    ("78e6e66", "sparsified_multiclass"),
    ("78e6e66", "sparsified_binary"),
]


def load_fixture(commit, name):
    return pickle.loads((FIXTURE_DIRECTORY / commit / f"{name}.pickle").read_bytes())


@pytest.fixture(params=ESTIMATORS, ids="-".join)
def record(request):
    """A stored estimator with its training data, parameters and predictions."""
    commit, name = request.param
    record = load_fixture(commit, "estimators")[name]
    assert sparse.issparse(record["estimator"].coef_) == name.startswith("sparsified")
    if name == "named_features":
        record["X"] = pd.DataFrame(record["X"], columns=list("abcd"))
    return record


def test_estimator_predicts_what_it_did(record):
    estimator, X, expected = record["estimator"], record["X"], record["predictions"]
    assert type(estimator) is impls.SoftmaxRegression
    np.testing.assert_array_equal(estimator.predict(X), expected["predict"], strict=True)
    for method in ("decision_function", "predict_proba", "predict_log_proba"):
        actual = getattr(estimator, method)(X)
        np.testing.assert_allclose(actual, expected[method], rtol=1e-12, atol=1e-13, strict=True)


def test_estimator_has_defaults_for_newer_parameters(record):
    expected = impls.SoftmaxRegression().get_params() | record["parameters"]
    assert record["estimator"].get_params() == expected
    assert clone(record["estimator"]).get_params() == expected
    assert pickle.loads(pickle.dumps(record["estimator"])).get_params() == expected


@pytest.mark.parametrize("warm_start", [False, True])
def test_estimator_can_be_refitted(record, warm_start):
    estimator = record["estimator"].set_params(warm_start=warm_start)
    actual = estimator.fit(record["X"], record["y"]).predict_proba(record["X"])
    np.testing.assert_allclose(actual, record["predictions"]["predict_proba"], rtol=0, atol=1e-2)


@pytest.mark.parametrize("commit", COMMITS)
def test_estimator_supports_grid_search_over_alpha(commit):
    record = load_fixture(commit, "estimators")["multiclass"]
    actual, expected = (
        GridSearchCV(estimator, {"alpha": [0.1, 10]}, scoring="neg_log_loss", cv=2)
        .fit(record["X"], record["y"])
        .cv_results_["mean_test_score"]
        for estimator in (record["estimator"], impls.SoftmaxRegression())
    )
    np.testing.assert_array_equal(actual, expected)
    assert actual[0] > actual[1]


@pytest.mark.parametrize("commit", COMMITS)
@pytest.mark.parametrize("name", ["python", "numpy", "numba", "jax"])
def test_backend_loads(commit, name):
    backend = load_fixture(commit, "backends")[name]
    assert backend is impls.backend(name)
    np.testing.assert_allclose(backend.softmax([0.0, 1]), special.softmax([0, 1]), rtol=1e-14)


@pytest.mark.parametrize("commit", COMMITS)
def test_top_level_functions_load(commit):
    functions = load_fixture(commit, "functions")
    assert len(functions) == FUNCTION_COUNTS[commit]
    assert functions == {name: getattr(impls, name) for name in functions}
    np.testing.assert_allclose(functions["softmax"]([0.0, 1]), special.softmax([0, 1]), rtol=1e-14)


@pytest.mark.parametrize("commit", COMMITS)
def test_backend_functions_load(commit):
    functions = load_fixture(commit, "backend_functions")
    assert len(functions) == 4 * FUNCTION_COUNTS[commit]
    for (backend_name, name), function in functions.items():
        assert function == getattr(impls.backend(backend_name), name)
