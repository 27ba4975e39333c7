"""An independent implementation of the estimator's objective, and its optimum."""

import numpy as np
from scipy import special

from impls import SoftmaxRegression

TIGHT_TOLERANCE = {"tol": 1e-10, "max_iter": 5000}


def to_logits(scores, class_count):
    return np.column_stack([np.zeros(len(scores)), scores]) if class_count == 2 else scores


def evaluate_objective(scores, coefficients, y, weights, C):
    losses = -special.log_softmax(to_logits(scores, y.max() + 1), 1)[np.arange(len(y)), y]
    return weights @ losses + (coefficients**2).sum() / (2 * C)


def compute_optimum(X, y, weights, C, fit_intercept):
    """Minimize by Newton's method, with the SVD of the Hessian's square root, until it stalls."""
    class_count, feature_count = y.max() + 1, X.shape[1]
    logit_count = 1 if class_count == 2 else class_count
    X = np.column_stack([X - fit_intercept * np.median(X, 0), np.full(len(X), fit_intercept)])
    penalty = np.append(np.full(feature_count, 1 / C), 0).repeat(logit_count)

    def evaluate_point(point):
        return evaluate_objective(X @ point, point[:-1], y, weights, C)

    point = np.zeros((feature_count + 1, logit_count))
    for _ in range(500):
        best_value = evaluate_point(point)
        p = special.softmax(to_logits(X @ point, class_count), 1)
        grad_logits = (p - np.eye(class_count)[y]) * weights[:, None]
        gradient = (X.T @ grad_logits[:, -logit_count:]).ravel() + penalty * point.ravel()
        scales = np.sqrt(p * weights[:, None])[..., None]
        logit_root = ((np.eye(class_count) - p[:, None]) * scales)[..., -logit_count:]
        root = np.einsum("ikc,ij->ikjc", logit_root, X).reshape(-1, point.size)
        root = np.vstack([root, np.diag(np.sqrt(penalty))])
        norms = np.linalg.norm(root, axis=0) + 1e-100
        inverse = np.linalg.pinv(np.linalg.qr(root / norms, "r"), 1e-12) / norms[:, None]
        step = (inverse @ (inverse.T @ gradient)).reshape(point.shape)
        candidates = [point - step / 2**k for k in range(50)]
        improved = (candidate for candidate in candidates if evaluate_point(candidate) < best_value)
        if (point := next(improved, None)) is None:
            return best_value
    assert evaluate_point(point) > best_value * (1 - 1e-10), "the reference did not converge"
    return evaluate_point(point)  # without an optimum, the value can keep decreasing


def fit_and_evaluate(X, y, weights, **options):
    """Return the objective that `SoftmaxRegression(**options)` reaches."""
    model = SoftmaxRegression(**options).fit(X, y, weights)
    return evaluate_objective(model.decision_function(X), model.coef_, y, weights, model.C)
