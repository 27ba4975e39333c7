import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from impls.bench.cases.fit import make_fit_case


@pytest.mark.parametrize("is_sparse", [False, True])
def test_every_solver_is_tried(monkeypatch, is_sparse):
    solvers, original_fit = set(), LogisticRegression.fit

    def record_solver(estimator, *arguments):
        solvers.add(estimator.solver)
        return original_fit(estimator, *arguments)

    monkeypatch.setattr(LogisticRegression, "fit", record_solver)
    x = np.random.default_rng(0).standard_normal((60, 4))
    if is_sparse:
        x = sparse.csr_array(x)
        x.indices, x.indptr = x.indices.astype(np.int64), x.indptr.astype(np.int64)
    case = make_fit_case((x, np.arange(60) % 3))
    assert case.check(case.get_fastest_sklearn_fit()())[1]
    assert solvers == {"lbfgs", "newton-cholesky", "newton-cg", "newton-cd", "newton-cd-gram"}


def test_fit_in_a_child_process_is_stopped_at_its_timeout():
    x = np.random.default_rng(0).standard_normal((2000, 20))
    case = make_fit_case((x, np.arange(2000) % 3))
    slow_estimator = LogisticRegression(solver="saga", tol=0, max_iter=2000)
    assert case._is_fit_slower_than(slow_estimator, 1e-4)
    assert not case._is_fit_slower_than(LogisticRegression(max_iter=1), 600)
