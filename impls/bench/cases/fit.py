"""A whole `fit` as a case. scikit-learn's solvers set the objective that must be reached."""

import pickle
import subprocess
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

import impls

from ...testing import OpInput, UnsupportedError, reference
from ..harness import timing
from ..harness.timing import Call
from .datasets import Dataset, sample_labels

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

OP = "fit"

_DENSE_HESSIAN_SOLVERS = ("newton-cholesky", "newton-cd-gram")
_MAX_DENSE_HESSIAN_COEFFICIENTS = 4000
"""A dense Hessian would take 5 GB for the many-classes dataset."""
_MAX_ITER_VALUES = {
    "lbfgs": [100],
    "newton-cholesky": [1, 100],
    "newton-cg": [8, 16, 32, 100],
    "newton-cd-gram": [1, 4, 100],
    "newton-cd": [1, 4, 100],
}
"""Tried in order for each solver, up to the default of 100: a Newton solver can take minutes."""
_MAX_SLOWDOWN = 3
"""A solver is dropped once it is this many times slower than one that has converged."""
_MIN_TIMEOUT_SIZE = 200_000
"""On this many feature values, one iteration of coordinate descent can take minutes."""
_TIMED_FIT_SCRIPT = """
import faulthandler, pickle, sys
estimator, arguments, timeout = pickle.load(sys.stdin.buffer)
faulthandler.dump_traceback_later(timeout, exit=True)
estimator.fit(*arguments)
"""
_OBJECTIVE_TOLERANCE = 1.01
"""A fit has converged if its objective is at most this multiple of the lowest."""


class _SolverRun(NamedTuple):
    call: Call
    seconds: float
    objective: float


@dataclass
class FitCase(OpInput):
    """The arguments are the features and the labels. The reported error is the objective."""

    @cached_property
    def class_count(self) -> int:
        return len(np.unique(self.arguments[1]))

    @property
    def bytes_moved(self) -> int:
        return 0

    def bind_estimator(
        self, estimator: BaseEstimator
    ) -> Callable[[], tuple[np.ndarray, np.ndarray]]:
        """Return a call that fits `estimator` and returns its coefficients and intercepts."""

        def fit() -> tuple[np.ndarray, np.ndarray]:
            with warnings.catch_warnings(action="ignore"):  # the objective shows convergence
                estimator.fit(*self.arguments)
            return estimator.coef_, estimator.intercept_

        return fit

    def compute_objective(self, coefficients: np.ndarray, intercepts: np.ndarray) -> float:
        """Return the L2-penalized loss per row, for `C=1`."""
        x, labels = self.arguments
        coefficients = coefficients.astype(np.float64)
        logits = x @ coefficients.T + intercepts
        if len(coefficients) == 1:
            logits = np.column_stack([np.zeros_like(logits), logits])
        losses = reference.compute_row_losses(logits, labels[:, None])
        return float((losses.sum() + (coefficients**2).sum() / 2) / len(labels))

    def check(self, result: object) -> tuple[float, bool]:
        objective = self.compute_objective(*cast(tuple[np.ndarray, np.ndarray], result))
        return objective, objective <= self._max_objective

    def get_fastest_sklearn_fit(self) -> Call:
        """Return the fastest configuration that is within 1% of scikit-learn's best objective."""
        converged = [run for run in self._sklearn_runs if run.objective <= self._max_objective]
        return min(converged, key=lambda run: run.seconds).call

    @property
    def _max_objective(self) -> float:
        return _OBJECTIVE_TOLERANCE * min(run.objective for run in self._sklearn_runs)

    @cached_property
    def _sklearn_runs(self) -> list[_SolverRun]:
        coefficient_count = self.x.shape[1] * (1 if self.class_count == 2 else self.class_count)
        is_hessian_small = coefficient_count <= _MAX_DENSE_HESSIAN_COEFFICIENTS
        runs: list[_SolverRun] = []
        for solver in _MAX_ITER_VALUES:
            if is_hessian_small or solver not in _DENSE_HESSIAN_SOLVERS:
                runs += self._run_solver(solver, runs)
        return runs

    def _convert_sparse_indices(self) -> FitCase:
        """Return this case with int32 indices if it is sparse: newton-cd rejects int64."""
        from scipy import sparse

        x, labels = self.arguments
        if not sparse.issparse(x):
            return self
        arrays = x.data, *sparse.safely_cast_index_arrays(x, np.int32)
        return make_fit_case((sparse.csr_array(arrays, shape=x.shape), labels))

    def _is_fit_slower_than(self, estimator: BaseEstimator, timeout: float) -> bool:
        """Fit in a child process, because a solver's compiled loop cannot be interrupted."""
        payload = pickle.dumps((estimator, self.arguments, timeout))
        command = [sys.executable, "-P", "-c", _TIMED_FIT_SCRIPT]
        return b"Timeout (" in subprocess.run(command, input=payload, capture_output=True).stderr

    def _get_converged_seconds(self, runs: list[_SolverRun]) -> float:
        """Return the shortest time in which one of `runs` converged, or infinity."""
        converged = (
            run for run in runs if run.objective <= _OBJECTIVE_TOLERANCE * self._numba_objective
        )
        return min((run.seconds for run in converged), default=np.inf)

    def _run_solver(self, solver: str, earlier_runs: list[_SolverRun]) -> list[_SolverRun]:
        """Time `solver` on one thread and on all: scikit-learn's thread pools often contend."""
        from sklearn.linear_model import LogisticRegression
        from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

        converged_seconds = self._get_converged_seconds(earlier_runs)
        case = self._convert_sparse_indices() if solver == "newton-cd" else self
        if solver.startswith("newton-cd") and self.x.size >= _MIN_TIMEOUT_SIZE:
            seconds = min(converged_seconds, max(run.seconds for run in earlier_runs))
            one_iteration = LogisticRegression(solver=solver, max_iter=1)
            if case._is_fit_slower_than(one_iteration, _MAX_SLOWDOWN * seconds):
                return []
        for max_iter in _MAX_ITER_VALUES[solver]:
            estimator = LogisticRegression(solver=solver, max_iter=max_iter)
            threaded_fit = case.bind_estimator(estimator)
            serial_fit = ThreadpoolController().wrap(limits=1)(threaded_fit)
            seconds = _measure_best_time(serial_fit)
            objective = self.compute_objective(estimator.coef_, estimator.intercept_)
            if seconds > _MAX_SLOWDOWN * converged_seconds:
                return []
            if estimator.n_iter_.max() < max_iter:
                break
        return [
            _SolverRun(serial_fit, seconds, objective),
            _SolverRun(threaded_fit, _measure_best_time(threaded_fit), objective),
        ]

    @cached_property
    def _numba_objective(self) -> float:
        """An estimate of the optimum, available before all of scikit-learn's solvers have run."""
        try:
            return self.compute_objective(*self.bind_estimator(make_estimator("numba"))())
        except UnsupportedError, ImportError:
            return 0.0


def _measure_best_time(call: Call) -> float:
    return min(next(timing.sample_after_warmup(call)))


def make_estimator(backend: str) -> BaseEstimator:
    if not hasattr(impls, "SoftmaxRegression"):  # asv measures old commits too
        raise UnsupportedError("has no SoftmaxRegression")
    return impls.SoftmaxRegression(backend=backend)


def make_fit_case(dataset: Dataset) -> FitCase:
    return FitCase(OP, dataset, -1)


def make_fit_case_from_features(x: np.ndarray, class_count: int = 10) -> FitCase:
    """Use the rows of `x` as features, with labels sampled from a random softmax model."""
    x = x.reshape(-1, x.shape[-1]).astype(np.float64)
    return make_fit_case((x, sample_labels(np.random.default_rng(1), x, class_count)))
