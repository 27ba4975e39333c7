"""Inputs and an error measure for the linear functions, and the plain loss in float64."""

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

FUNCTIONS = (
    "linear_cross_entropy",
    "linear_cross_entropy_and_grad",
    "linear_log_probs",
    "linear_kl_divergence",
)


def make_inputs(
    row_count: int, feature_count: int, class_count: int, dtype: DTypeLike, seed: int = 0
) -> tuple[np.ndarray, ...]:
    """Return deterministic `(x, w, labels)`, whose logits have a standard deviation of 2."""
    rng = np.random.default_rng(seed)
    x, w = (rng.standard_normal((n, feature_count), np.float32) for n in (row_count, class_count))
    w *= 2 / np.sqrt(feature_count)
    return x.astype(dtype), w.astype(dtype), rng.integers(class_count, size=row_count)


def compute_reference(
    x: np.ndarray,
    w: np.ndarray,
    target: np.ndarray,
    bias: np.ndarray | None = None,
    weight: np.ndarray | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    reduction: str = "mean",
    wrt: Collection[str] = ("x", "w", "bias"),
) -> tuple[np.ndarray, tuple[np.ndarray | None, ...]]:
    """Return `(loss, (dx, dw, dbias))`. It stores all the logits, which must be finite."""
    rows, w, labels = x.reshape(target.size, -1).astype(float), w.astype(float), target.ravel()
    weights = np.ones(len(w)) if weight is None else weight.astype(float)
    log_y = rows @ w.T + (0 if bias is None else bias.astype(float))
    log_y -= log_y.max(1, keepdims=True)
    log_y -= np.log(np.exp(log_y).sum(1, keepdims=True))
    active_rows = np.flatnonzero(labels != ignore_index)
    targets = np.zeros_like(log_y)
    targets[active_rows] = label_smoothing / len(w)
    targets[active_rows, labels[active_rows]] += 1 - label_smoothing
    targets *= weights / (weights[labels[active_rows]].sum() if reduction == "mean" else 1)
    row_losses = -np.einsum("ij,ij->i", targets, log_y).reshape(target.shape)
    grad_logits = np.exp(log_y) * targets.sum(1, keepdims=True) - targets
    return np.asarray(row_losses if reduction == "none" else row_losses.sum()), (
        (grad_logits @ w).reshape(x.shape) if "x" in wrt else None,
        grad_logits.T @ rows if "w" in wrt else None,
        grad_logits.sum(0) if "bias" in wrt and bias is not None else None,
    )


def compute_max_ulp_error(actual: ArrayLike, expected: np.ndarray, dtype: np.dtype) -> float:
    """Return the maximum error in ULP of the largest element: small ones suffer cancellation."""
    error = np.abs(np.asarray(actual).astype(float) - expected).max()
    largest = np.abs(expected).max().astype(dtype)
    return float(np.nan_to_num(error / float(np.spacing(largest)), nan=2**31, posinf=2**31))
