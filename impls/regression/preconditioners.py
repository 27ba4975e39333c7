"""Two preconditioners: a cheap approximate inverse of the Hessian, and a costly exact one."""

from collections.abc import Callable
from itertools import combinations

import numpy as np
from numpy import ndarray
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from impls.regression.hessian import Hessian
from impls.regression.objective import LossBlock, subtract_class_mean

type Preconditioner = Callable[[ndarray], ndarray]
"""Multiplies an array of a point's shape by an estimate of the inverse Hessian."""

MAX_MATRIX_ORDER = 2000
"""The number of rows of the largest square matrix that is formed."""
_MIN_PASSES_TO_EXCEED_BUDGET = 64
"""A fit that takes this many passes may form a covariance matrix beyond the memory budget."""
_SUMMATION_ERROR = {4: 1e-5, 8: 1e-12}
"""The relative rounding error of a long sum, by itemsize."""
_MAX_SCALE_AMPLIFICATION = 3
"""Limits how much decorrelation amplifies the differences between the classes' feature scales."""


def build_approximate(hessian: Hessian, pass_count: int, damping: float = 0) -> Preconditioner:
    """Standardize the features for each class, weighting each row by that logit's curvature.

    It also decorrelates the features, if that costs at most about `pass_count` passes over `X`.
    `damping` is added to the curvature of every logit.
    """
    point, l2_penalty = hessian.iterate.point, hessian.objective.l2_penalty
    column_count, logit_count = point.shape
    decorrelate = _should_decorrelate(hessian, pass_count)
    if decorrelate and logit_count == 1:
        return _build_binary(hessian, damping)
    sums, square_sums = np.zeros((2, column_count, logit_count), point.dtype)
    gram = np.zeros((column_count, column_count) if decorrelate else (), point.dtype)
    for block in hessian.compute_blocks():
        curvatures = _compute_logit_curvatures(block, logit_count, damping)
        sums += block.features.multiply_transposed(curvatures)
        square_sums += block.features.get_squared_elements().multiply_transposed(curvatures)
        if decorrelate:
            block.features.add_gram(curvatures.sum(1), gram)
    class_curvatures = _replace_nonpositive(sums[-1])
    means = sums[:-1] * ((sums[-1] > 0) / class_curvatures)  # centering needs an intercept
    shrunk_sums = sums[:-1] * (1 - _SUMMATION_ERROR[point.itemsize])  # keeps variances >= 0
    variances = square_sums[:-1] - means * shrunk_sums + l2_penalty
    if decorrelate:
        covariance = gram[:-1, :-1]
        covariance -= means @ shrunk_sums.T
        pooled_variances = covariance.diagonal() + logit_count * l2_penalty
        factor = _factorize_inverse_correlation(covariance, pooled_variances)
        shared_variances = np.outer(pooled_variances, class_curvatures / class_curvatures.sum())
        scales = 1 / np.sqrt(_shrink_variances(variances, shared_variances, factor))
    else:
        scales = 1 / _replace_nonpositive(variances)
    ones = np.ones(column_count - 1, point.dtype)

    def apply_inverse(gradient: ndarray) -> ndarray:
        step = np.empty_like(gradient)
        coefficient_step = np.multiply(means, -gradient[-1], out=step[:-1])
        coefficient_step += gradient[:-1]
        coefficient_step *= scales
        if decorrelate:
            np.multiply(
                _multiply_by_inverse(factor, coefficient_step), scales, out=coefficient_step
            )
        step[-1] = gradient[-1] / class_curvatures - ones @ (means * coefficient_step)
        return subtract_class_mean(step)

    return apply_inverse


def _shrink_variances(variances: ndarray, shared_variances: ndarray, factor: ndarray) -> ndarray:
    """Shrink each class's `variances` toward `shared_variances`, more so for collinear features.

    Decorrelation by `factor` multiplies an error in a feature's scale by the square root of its
    variance inflation factor. Collinear features therefore need the same ratios in every class.
    """
    inflation_factors = np.einsum("ij,ij->j", factor, factor)[:, None]
    exponents = np.minimum(1, _MAX_SCALE_AMPLIFICATION / np.sqrt(inflation_factors))
    shared_variances = _replace_nonpositive(shared_variances)
    # Decorrelation mixes the features, so no scale may be far larger than the others.
    ratios = _replace_nonpositive(variances / shared_variances + 0.01)
    return shared_variances * ratios**exponents


def _compute_logit_curvatures(block: LossBlock, logit_count: int, damping: float) -> ndarray:
    """Return `(p * (1 - p) + damping) * weight`: the loss's second derivative by each logit."""
    errors = np.abs(block.grad_logits[:, -logit_count:])
    return (errors * (1 - errors) + damping) * block.weights[:, None]


def _build_binary(hessian: Hessian, damping: float) -> Preconditioner:
    """With one logit, decorrelating the features is the same as inverting the Hessian."""
    point = hessian.iterate.point
    matrix = np.diag(hessian.objective.compute_penalty_gradient(np.ones(len(point), point.dtype)))
    for block in hessian.compute_blocks():
        block.features.add_gram(_compute_logit_curvatures(block, 1, damping)[:, 0], matrix)
    factor = _factorize_inverse(matrix)
    return lambda gradient: factor.T @ (factor @ gradient)


def _should_decorrelate(hessian: Hessian, pass_count: int) -> bool:
    objective, point = hessian.objective, hessian.iterate.point
    (column_count, logit_count), row_count = point.shape, objective.active_row_count
    if objective.is_sparse or column_count > min(max(row_count // 4, 64), MAX_MATRIX_ORDER):
        return False
    fits_budget = 2 * column_count**2 * point.itemsize <= objective.features.memory_budget
    cost = column_count * (hessian.row_count + 2 * column_count)
    is_cheap = cost <= 4 * pass_count * row_count * (logit_count + 10) or column_count <= 64
    return is_cheap and (fits_budget or pass_count >= _MIN_PASSES_TO_EXCEED_BUDGET)


def can_build_exact(hessian: Hessian) -> bool:
    """Return True if three float64 matrices of the Hessian's size fit in the memory budget."""
    order, memory_budget = hessian.iterate.point.size, hessian.objective.features.memory_budget
    return order <= MAX_MATRIX_ORDER and 3 * 8 * order**2 <= memory_budget


def build_exact(hessian: Hessian) -> Preconditioner:
    """Form and invert the Hessian. Summing over class pairs avoids cancellation in `1 - p`."""
    objective = hessian.objective
    (column_count, logit_count), class_count = objective.point_shape, objective.class_count
    grams = np.zeros((class_count, class_count, column_count, column_count))
    for block in hessian.get_blocks():
        probabilities = block.grad_logits.copy("F")
        probabilities[block.label_indices] += 1
        for i, j in combinations(range(class_count), 2):
            pair_weights = probabilities[:, i] * probabilities[:, j] * block.weights
            block.features.add_gram(pair_weights, grams[i, j])
    grams += np.triu(grams, 1).swapaxes(2, 3)
    matrix = np.negative(grams.swapaxes(1, 2), order="C")
    del grams
    matrix += matrix.transpose(2, 1, 0, 3)
    penalty = np.diag(objective.compute_penalty_gradient(np.ones(column_count)))
    for i in range(class_count):
        matrix[i, :, i] = penalty - matrix[i].sum(1)
    free_logits = matrix[-logit_count:, :, -logit_count:]
    factor = _factorize_inverse(free_logits.reshape(column_count * logit_count, -1))

    def apply_inverse(gradient: ndarray) -> ndarray:
        step = (factor.T @ (factor @ gradient.T.ravel())).reshape(logit_count, -1).T
        return subtract_class_mean(step).astype(gradient.dtype, copy=False)

    return apply_inverse


def _multiply_by_inverse(factor: ndarray, operand: ndarray) -> ndarray:
    """Return `factor.T @ factor @ operand`, for a lower triangular `factor` in Fortran order."""
    trmm = get_blas_funcs("trmm", [factor, operand])
    product = trmm(1, factor, operand, lower=True)
    return trmm(1, factor, product, lower=True, trans_a=True, overwrite_b=True)


def _factorize_inverse(matrix: ndarray) -> ndarray:
    """Return `R` such that `R.T @ R` is the inverse of `matrix`, which is overwritten."""
    diagonal = _replace_nonpositive(matrix.diagonal())
    factor = _factorize_inverse_correlation(matrix, diagonal)
    factor /= np.sqrt(diagonal)
    return factor


def _factorize_inverse_correlation(covariance: ndarray, variances: ndarray) -> ndarray:
    """Return `R` such that `R.T @ R` inverts the correlation matrix. Overwrites `covariance`.

    Only the upper triangle of `covariance` is used, and `variances` replaces its diagonal. Jitter
    is added to the unit diagonal until the Cholesky factorization succeeds. If it never does, `R`
    is the identity.
    """
    scales = 1 / np.sqrt(_replace_nonpositive(variances))
    covariance *= scales
    covariance *= scales[:, None]
    cholesky, invert_triangular = get_lapack_funcs(("potrf", "trtri"), [covariance])
    factor = np.empty(covariance.shape, covariance.dtype, order="F")
    for jitter in _SUMMATION_ERROR[covariance.itemsize] * np.array([1e-1, 1, 1e2, 1e6]):
        factor[:] = covariance.T
        np.fill_diagonal(factor, 1 + jitter)
        if not cholesky(factor, lower=True, overwrite_a=True)[1]:
            return invert_triangular(factor, lower=True, overwrite_c=True)[0]
    return np.eye(len(covariance), dtype=covariance.dtype, order="F")


def _replace_nonpositive(curvatures: ndarray) -> ndarray:
    """Replace curvatures that are not positive with 1. The gradient is 0 there: any scale works."""
    return np.where(curvatures > 0, curvatures, 1)
