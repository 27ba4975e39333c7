"""The scikit-learn estimator.

Pickles name this module, the class and its attributes, so renaming any of them breaks users' files.
"""

import warnings
from collections.abc import Hashable, Iterator
from contextlib import nullcontext
from numbers import Integral, Real
from types import ModuleType
from typing import Self

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, _fit_context
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, assert_all_finite, gen_batches
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.extmath import safe_sparse_dot
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

import impls
from impls.regression.backend_kernels import BACKEND_NAMES, BackendKernels
from impls.regression.blas import limit_blas_threads
from impls.regression.features import Matrix
from impls.regression.initialization import choose_initial_state
from impls.regression.objective import Objective
from impls.regression.optimizer import minimize_objective

type MatrixLike = ArrayLike | sparse.sparray | sparse.spmatrix

_ELEMENTS_PER_BLOCK = 2**18
_MIN_ROWS_PER_BLOCK = 128


class SoftmaxRegression(ClassifierMixin, BaseEstimator):
    """L2-penalized logistic regression, with the objective of scikit-learn's `LogisticRegression`.

    It minimizes `sum(weighted cross-entropies) + alpha * sum(coef_ ** 2) / 2`. Set either `alpha`
    or its reciprocal `C`. `backend` names the backend that computes the loss, by default the
    fastest. `fit` ends above the optimum by at most `tol` times the objective, or warns.

    >>> model = SoftmaxRegression().fit([[-2], [0], [2]], ["low", "middle", "high"])
    >>> model.predict([[-3], [3]]).tolist()
    ['low', 'high']
    """

    coef_: Matrix

    # Defaults for estimators that were pickled before these parameters existed.
    warm_start = False
    alpha = 1.0

    _parameter_constraints = {
        "alpha": [Interval(Real, 0, None, closed="left")],
        "C": [Interval(Real, 0, None, closed="right")],
        "fit_intercept": ["boolean"],
        "class_weight": [dict, StrOptions({"balanced"}), None],
        "tol": [Interval(Real, 0, None, closed="left")],
        "max_iter": [Interval(Integral, 0, None, closed="left")],
        "backend": [StrOptions(set(BACKEND_NAMES)), None],
        "warm_start": ["boolean"],
    }

    def __init__(
        self,
        C: float = 1.0,
        fit_intercept: bool = True,
        class_weight: dict[Hashable, float] | str | None = None,
        tol: float = 1e-4,
        max_iter: int = 100,
        backend: str | None = None,
        warm_start: bool = False,
        *,
        alpha: float = 1.0,
    ) -> None:
        self.C = C
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.tol = tol
        self.max_iter = max_iter
        self.backend = backend
        self.warm_start = warm_start
        self.alpha = alpha

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    @_fit_context(prefer_skip_nested_validation=True)
    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit `X`, of shape `(n_samples, n_features)`, to the class labels `y`."""
        if self.alpha != 1 and self.C != 1:
            raise ValueError(
                f"set either alpha or C = 1 / alpha, not both: got alpha={self.alpha} "
                f"and C={self.C}"
            )
        features, targets = validate_data(
            self, X, y, accept_sparse="csr", dtype=[np.float64, np.float32], ensure_all_finite=False
        )
        classes, labels = _encode_labels(targets)
        if len(classes) < 2:
            raise ValueError(f"y must hold at least 2 classes, but has one class: {targets[0]!r}")
        weights = self._compute_row_weights(features, classes, labels, sample_weight)
        total_weight = float(weights.sum())
        weights = weights / total_weight
        l2_penalty = float(self.alpha) / (float(self.C) * total_weight)

        kernels = BackendKernels(self.backend)
        blas_limit = limit_blas_threads() if kernels.has_native_kernels else nullcontext()
        with blas_limit, np.errstate(all="ignore"):  # the line search rejects steps that overflow
            objective = Objective(
                kernels, features, labels, len(classes), weights, l2_penalty, self.fit_intercept
            )
            previous_point = self._get_warm_start_point(objective, classes)
            initial = choose_initial_state(objective, previous_point, self.max_iter)
            # A finite gradient implies that all active rows are finite, which saves a pass over X.
            has_inactive_rows = objective.active_row_count < len(labels)
            if has_inactive_rows or not np.isfinite(initial.iterate.gradient).all():
                assert_all_finite(features, estimator_name=type(self).__name__, input_name="X")
            result = minimize_objective(objective, initial, self.tol, self.max_iter)
            coefficients, intercepts = objective.unpack_point(result.point)
        if not result.has_converged:
            message = self._format_convergence_warning(result.iteration_count)
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        self.classes_, self.coef_, self.intercept_ = classes, coefficients, intercepts
        self.n_iter_ = np.array([result.iteration_count])
        return self

    def _format_convergence_warning(self, iteration_count: int) -> str:
        penalty_advice = "raise alpha" if self.C == 1 else "lower C"
        advice = f"clip or log-transform extreme feature values, {penalty_advice}, or raise tol"
        if iteration_count == self.max_iter:
            advice = f"raise max_iter or, if that does not help, {advice}"
        return (
            f"The fit stopped after {iteration_count} iterations, and may be further than "
            f"tol={self.tol} from the optimum: {advice}."
        )

    def _compute_row_weights(
        self, X: Matrix, classes: ndarray, labels: ndarray, sample_weight: ArrayLike | None
    ) -> ndarray:
        """Return each row's `sample_weight` times the `class_weight` of its label."""
        weights = _check_sample_weight(sample_weight, X, dtype=np.float64, ensure_non_negative=True)
        if not weights.any():
            raise ValueError("sample_weight must hold at least one non-zero number")
        if self.class_weight is None:
            return weights
        if self.class_weight == "balanced":  # a class's total weight may be 0
            totals = np.bincount(labels, weights)
            class_weights = np.divide(
                totals.mean(), totals, out=np.zeros_like(totals), where=totals > 0
            )
        else:
            class_weights = compute_class_weight(self.class_weight, classes=classes, y=classes)
        weights = weights * class_weights[labels]
        if weights.min() < 0 or not weights.any():
            raise ValueError(
                f"class_weight={self.class_weight} gives negative or only zero weights"
            )
        return weights

    def _get_warm_start_point(self, objective: Objective, classes: ndarray) -> ndarray | None:
        """Return the previous fit if `warm_start` is set and its classes and shape still match."""
        feature_count, logit_count = objective.point_shape[0] - 1, objective.logit_count
        if not (
            self.warm_start
            and hasattr(self, "coef_")
            and self.coef_.shape == (logit_count, feature_count)
            and np.array_equal(getattr(self, "classes_", classes), classes)
        ):
            return None
        intercepts = getattr(self, "intercept_", np.zeros(logit_count))
        return objective.pack_point(_to_dense(self.coef_), intercepts)

    def sparsify(self) -> Self:
        """Convert `coef_` to the CSR type that scikit-learn's `sparse_interface` selects.

        This saves memory once most coefficients have been set to 0.
        """
        check_is_fitted(self)
        use_matrix = get_config()["sparse_interface"] == "spmatrix"
        self.coef_ = (sparse.csr_matrix if use_matrix else sparse.csr_array)(self.coef_)
        return self

    def densify(self) -> Self:
        """Convert `coef_` to a NumPy array, as `fit` stores it."""
        check_is_fitted(self)
        self.coef_ = _to_dense(self.coef_)
        return self

    def decision_function(self, X: MatrixLike) -> ndarray:
        """Return each class's logit or, with two classes, the log-odds of `classes_[1]`."""
        logits = self._compute_logits(X)
        return logits[:, 1].copy() if len(self.classes_) == 2 else logits

    def predict(self, X: MatrixLike) -> ndarray:
        """Return the most probable class label for each row of `X`."""
        features = self._validate_features(X)
        indices = np.empty(features.shape[0], np.intp)
        for rows, scores in self._iter_score_blocks(features):
            indices[rows] = scores[:, 0] > 0 if scores.shape[1] == 1 else scores.argmax(1)
        return self.classes_[indices]

    def predict_proba(self, X: MatrixLike) -> ndarray:
        """Return probabilities of shape `(n_samples, n_classes)`, in the order of `classes_`."""
        logits = self._compute_logits(X)
        return self._get_namespace().softmax(logits, out=logits)

    def predict_log_proba(self, X: MatrixLike) -> ndarray:
        """Return log-probabilities, which stay finite where a probability underflows."""
        logits = self._compute_logits(X)
        return self._get_namespace().log_softmax(logits, out=logits)

    def _get_namespace(self) -> ModuleType | impls.Backend:
        return impls if self.backend is None else impls.backend(self.backend)

    def _validate_features(self, X: MatrixLike) -> Matrix:
        check_is_fitted(self)
        return validate_data(self, X, accept_sparse="csr", reset=False)

    def _compute_logits(self, X: MatrixLike) -> ndarray:
        """Return an array of shape `(n_samples, n_classes)`. With two classes, column 0 is 0."""
        features = self._validate_features(X)
        dtype = np.result_type(features.dtype, self.coef_.dtype, self.intercept_)
        logits = np.zeros((features.shape[0], max(2, self.coef_.shape[0])), dtype)
        for rows, scores in self._iter_score_blocks(features):
            logits[rows, -scores.shape[1] :] = scores
        return logits

    def _iter_score_blocks(self, X: Matrix) -> Iterator[tuple[slice, ndarray]]:
        """Yield `X @ coef_.T + intercept_` by blocks of rows, so that no cast copies all of `X`."""
        row_count, coefficients = X.shape[0], self.coef_.T
        if sparse.issparse(X) and not sparse.issparse(coefficients):
            coefficients = np.ascontiguousarray(coefficients)  # or SciPy copies them for each block
        elements_per_row = X.size // row_count + coefficients.shape[1]
        rows_per_block = max(_MIN_ROWS_PER_BLOCK, _ELEMENTS_PER_BLOCK // elements_per_row)
        for rows in gen_batches(row_count, rows_per_block):
            block = X[rows] if rows_per_block < row_count else X
            yield rows, safe_sparse_dot(block, coefficients, dense_output=True) + self.intercept_


def _to_dense(matrix: Matrix) -> ndarray:
    return matrix.toarray() if sparse.issparse(matrix) else matrix  # type: ignore[union-attr]


def _encode_labels(y: ndarray) -> tuple[ndarray, ndarray]:
    """Return the sorted classes, and the int64 index among them of each element of `y`."""
    if y.dtype.kind in "biu" and y.min() >= 0 and y.max() < len(y) // 2:
        # Counting small integers is faster than sorting them.
        integers = y.astype(np.intp, copy=False)
        is_present = np.bincount(integers) > 0
        classes = np.flatnonzero(is_present).astype(y.dtype)
        labels = (is_present.cumsum() - 1)[integers]
    else:
        check_classification_targets(y)
        classes = np.unique(y)
        labels = classes.searchsorted(y)
    return classes, labels.astype(np.int64, copy=False)
