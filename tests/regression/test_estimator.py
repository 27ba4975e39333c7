"""Input validation, labels, predictions and the storage of coefficients."""

import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.exceptions import NotFittedError

from impls import SoftmaxRegression
from tests.regression.datasets import add_labels, load_standardized

pytestmark = pytest.mark.filterwarnings("error:The fit stopped")


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
@pytest.mark.parametrize("weight", [0, 1])
@pytest.mark.parametrize("index", [(5, 1), (slice(None), 0)], ids=["one", "all"])
@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_non_finite_features_raise(value, name, index, weight, container):
    X, y = add_labels(np.random.default_rng(0).standard_normal((30_000, 2)), 2)
    X[index], weights = value, np.where(np.arange(len(y)) == 5, weight, 1)
    with pytest.raises(ValueError, match=name):
        SoftmaxRegression().fit(container(X), y, weights)


def test_all_zero_class_weights_raise():
    with pytest.raises(ValueError, match="weight"):
        SoftmaxRegression(class_weight={0: 0, 1: 0}).fit([[0], [1]], [0, 1])


def test_setting_both_alpha_and_C_raises():
    model = SoftmaxRegression(alpha=2, C=0.5)
    with pytest.raises(ValueError, match=r"not both: got alpha=2 and C=0\.5"):
        model.fit([[0], [1]], [0, 1])
    with pytest.raises(NotFittedError):
        model.predict([[0]])


@pytest.mark.parametrize("alpha", [-1, np.inf, np.nan, None])
def test_invalid_alpha_raises(alpha):
    with pytest.raises(ValueError, match="'alpha' parameter"):
        SoftmaxRegression(alpha=alpha).fit([[0], [1]], [0, 1])


@pytest.mark.parametrize(
    "class_labels", [[False, True], np.uint8([3, 9]), [-1, 1], [0, 2**40]], ids=str
)
def test_integer_and_boolean_labels(class_labels):
    X, y = load_standardized(load_breast_cancer)
    model = SoftmaxRegression().fit(X, np.take(class_labels, y))
    baseline = SoftmaxRegression().fit(X, y)
    np.testing.assert_array_equal(model.classes_, class_labels, strict=True)
    np.testing.assert_array_equal(model.predict(X), np.take(class_labels, baseline.predict(X)))


def test_log_probabilities_stay_finite(backend):
    model = SoftmaxRegression(backend=backend.name).fit([[1], [0], [-1]], [0, 1, 2])
    model.coef_, model.intercept_ = np.array([[800.0], [0], [-800]]), np.zeros(3)
    model = pickle.loads(pickle.dumps(model))
    assert model.predict_log_proba([[1]]).tolist() == [[0, -800, -1600]]


@pytest.mark.parametrize("load", [load_wine, load_breast_cancer], ids=["three", "two"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_sparsify_and_densify(load, container):
    X, y = load_standardized(load)
    with pytest.raises(NotFittedError):
        SoftmaxRegression().sparsify()
    model = SoftmaxRegression().fit(X, y)
    coefficients, expected = model.coef_, model.predict_proba(X)
    assert sparse.issparse(model.sparsify().sparsify().coef_)
    np.testing.assert_allclose(model.predict_proba(container(X)), expected, rtol=1e-12, strict=True)
    np.testing.assert_array_equal(model.densify().densify().coef_, coefficients, strict=True)


def test_pickle_without_warm_start_and_alpha_gets_their_defaults():
    X, y = load_iris(return_X_y=True)
    model = SoftmaxRegression().fit(X, y)
    expected = model.predict_proba(X)
    del model.warm_start, model.alpha
    model = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(model.predict_proba(X), expected)
    assert model.fit(X, y).get_params() == SoftmaxRegression().get_params()
