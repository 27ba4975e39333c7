"""Peak memory use of `fit` and of prediction."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse, special

from impls import SoftmaxRegression
from tests.regression.datasets import add_labels, make_word_counts

pytestmark = pytest.mark.filterwarnings("error:The fit stopped")


def measure_peak_bytes(method, *arguments):
    method(*arguments)  # compile the kernels first
    tracemalloc.start()
    try:
        method(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_sparse_data_stays_sparse():
    X, y = make_word_counts(2000, 20_000, 3)
    assert measure_peak_bytes(SoftmaxRegression().fit, X, y) < 8 * 2000 * 20_000 / 10


@pytest.mark.parametrize("class_count", [2, 5])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_dense_data_is_not_copied(dtype, order, class_count):
    X, y = add_labels(np.random.default_rng(0).standard_normal((40_000, 8)), class_count)
    X, model = np.tile(X, 25).astype(dtype, order), SoftmaxRegression(C=0.01)
    assert measure_peak_bytes(model.fit, X, y) < X.nbytes / 4
    assert measure_peak_bytes(model.predict_proba, X) < X.nbytes / 4


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array], ids=["dense", "sparse"])
def test_predict_does_not_allocate_all_logits(container):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30_001, 3))
    model = SoftmaxRegression().fit(X[:1000], np.arange(1000) % 200)
    logits = X @ model.coef_.T + model.intercept_
    assert measure_peak_bytes(model.predict, container(X)) < logits.nbytes / 4
    np.testing.assert_array_equal(model.predict(container(X)), logits.argmax(1))
    np.testing.assert_allclose(model.predict_proba(container(X)), special.softmax(logits, 1))
