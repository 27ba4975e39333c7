"""The objective that `SoftmaxRegression` minimizes, its gradient and its convergence tests."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy import ndarray
from scipy import sparse

from impls.regression.backend_kernels import BackendKernels, FusedLoss
from impls.regression.features import (
    DenseFeatures,
    FeatureBlock,
    Matrix,
    RowIndex,
    SparseFeatures,
    select_rows,
)

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)

type LogitIndices = tuple[ndarray, ...]
"""`(row_indices, class_indices)` into the logits of one block."""

_MIN_WORK_FOR_FLOAT32 = 2**20
"""Multiply-adds to compute all logits. Below this, other costs dominate and float32 saves none."""
_MAX_INTERCEPT_DISTANCE = 1000
"""The assumed bound on the distance from an intercept to its optimum."""
_SAMPLING_SEED = 0x5EED_50F7
"""Uncommon on purpose: rows sampled with the seed that generated the labels share one class."""


class Iterate(NamedTuple):
    """A point with the objective's value and gradient there, computed in the point's dtype."""

    point: ndarray
    value: float
    gradient: ndarray


class LossBlock(NamedTuple):
    """A block of rows, with its unweighted losses and their gradient at one point."""

    rows: RowIndex
    features: FeatureBlock
    labels: ndarray
    weights: ndarray
    losses: ndarray
    grad_logits: ndarray
    """The probabilities minus the one-hot labels, accurate in confident rows too."""

    @property
    def label_indices(self) -> LogitIndices:
        return np.arange(len(self.labels)), self.labels


class Objective:
    """`normalized_weights @ losses + l2_penalty * sum(coefficients ** 2) / 2`.

    A point has shape `(feature_count + 1, logit_count)`: the coefficients of the centered features,
    then a row of intercepts. `logit_count` is `class_count`, except that two classes have one
    logit, and that of class 0 is fixed at 0. A row is active if its weight is positive.
    """

    def __init__(
        self,
        kernels: BackendKernels,
        X: Matrix,
        labels: ndarray,
        class_count: int,
        normalized_weights: ndarray,
        l2_penalty: float,
        fit_intercept: bool,
    ) -> None:
        self._kernels, self._X, self._labels = kernels, X, labels
        self.class_count = class_count
        self.logit_count = 1 if class_count == 2 else class_count
        self.point_shape = (X.shape[1] + 1, self.logit_count)
        self.l2_penalty, self._fit_intercept = l2_penalty, fit_intercept
        self.normalized_weights = normalized_weights
        self._class_frequencies = np.bincount(labels, normalized_weights, class_count)
        active_rows = np.flatnonzero(normalized_weights > 0)
        self.active_row_count, self.is_sparse = len(active_rows), sparse.issparse(X)

        self.latest_losses = normalized_weights
        """Each row's weighted loss in the latest call of `evaluate`."""
        self._fused_loss: tuple[ndarray, FusedLoss] | None = None
        """The buffer from which the fused kernel reads its point, and the kernel."""
        self.features: DenseFeatures | SparseFeatures
        if self.is_sparse:
            self.features = SparseFeatures(
                X, active_rows, class_count, fit_intercept, kernels.multiply_sparse
            )
        else:
            self.features = DenseFeatures(X, active_rows, class_count, fit_intercept)
        is_float32_faster = (
            kernels.has_native_kernels
            and X.size * self.logit_count >= _MIN_WORK_FOR_FLOAT32
            and (class_count > 2 or X.dtype == FLOAT32)
        )
        self.initial_dtype = FLOAT32 if is_float32_faster else FLOAT64

    def unpack_point(self, point: ndarray) -> tuple[ndarray, ndarray]:
        """Return `coef_` and `intercept_`, which apply to the uncentered features."""
        point = point.astype(FLOAT64, copy=False)
        return point[:-1].T.copy(), point[-1] - self.features.center @ point[:-1]

    def pack_point(self, coefficients: ndarray, intercepts: ndarray) -> ndarray:
        """The inverse of `unpack_point`."""
        centered_intercepts = intercepts + coefficients @ self.features.center
        point = np.vstack([coefficients.T, centered_intercepts * self._fit_intercept])
        return subtract_class_mean(point)

    def evaluate_null_model(self) -> Iterate:
        """Evaluate the best point whose coefficients are all 0."""
        point = np.zeros(self.point_shape, self.initial_dtype)
        if self._fit_intercept:
            frequencies = self._class_frequencies
            logits = np.log(frequencies.clip(frequencies[frequencies > 0].min()))
            point[-1] = logits[1] - logits[0] if self.class_count == 2 else logits - logits.mean()
        return self.evaluate(point)

    def evaluate(self, point: ndarray, masks: list[LogitIndices] | None = None) -> Iterate:
        """Compute the value and the gradient at `point`.

        `masks` lists, for each block, logits of incorrect classes to replace with -inf. That gives
        a lower bound on the objective.
        """
        gradient = self.compute_penalty_gradient(point)
        penalty = float(np.vdot(gradient, point)) / 2
        if self._kernels.has_native_kernels and not self.is_sparse and not masks:
            losses, dw, dbias = self._compute_fused_loss(point)
            gradient[:-1] += dw.T
            gradient[-1] = dbias * self._fit_intercept
        else:
            losses = np.zeros(len(self.normalized_weights))
            for block in self.iter_loss_blocks(point, masks):
                losses[block.rows] = block.losses * block.weights
                gradient += self.compute_vjp(block, block.grad_logits)
        self.latest_losses = losses
        return Iterate(point, penalty + float(losses.sum()), gradient)

    def compute_penalty_gradient(self, point: ndarray) -> ndarray:
        gradient = self.l2_penalty * point
        gradient[-1] = 0
        return gradient

    def _compute_fused_loss(self, point: ndarray) -> tuple[ndarray, ndarray, ndarray]:
        if not self._fused_loss or self._fused_loss[0].dtype != point.dtype:
            self._fused_loss = None  # free the old workspace before allocating the new one
            buffer = np.empty(self.point_shape, point.dtype)
            data = (self._X, self._labels, self.normalized_weights, self.features.center)
            kernel = self._kernels.prepare_fused_loss(*data, w=buffer[:-1].T, bias=buffer[-1])
            self._fused_loss = buffer, kernel
        buffer, kernel = self._fused_loss
        buffer[:] = point
        return kernel()

    def iter_loss_blocks(
        self,
        point: ndarray,
        masks: list[LogitIndices] | None = None,
        rows: ndarray | None = None,
        row_weights: ndarray | None = None,
    ) -> Iterator[LossBlock]:
        """`rows` defaults to all active rows, and `row_weights` to `normalized_weights`."""
        row_weights = self.normalized_weights if row_weights is None else row_weights
        feature_blocks = self.features.iter_blocks(point.dtype, rows)
        for block_index, (block_rows, features) in enumerate(feature_blocks):
            logits, labels = self.compute_logits(features, point), self._labels[block_rows]
            if masks:
                logits[masks[block_index]] = -np.inf
            losses, grad_logits = self._kernels.cross_entropy_and_grad(
                logits, labels, reduction="none", out=logits
            )
            weights = row_weights[block_rows].astype(point.dtype, copy=False)
            yield LossBlock(block_rows, features, labels, weights, losses, grad_logits)

    def compute_logits(self, features: FeatureBlock, point: ndarray) -> ndarray:
        """Return an array of shape `(rows, class_count)`, for two classes too."""
        scores = features.multiply(point)
        if self.class_count > 2:
            return scores
        logits = np.zeros((len(scores), 2), scores.dtype, order="F")
        logits[:, 1:] = scores
        return logits

    def compute_vjp(self, block: LossBlock, grad_logits: ndarray) -> ndarray:
        """Backpropagate `grad_logits`, times the block's row weights, to the point."""
        weighted = grad_logits[:, -self.logit_count :] * block.weights[:, None]
        return block.features.multiply_transposed(weighted)

    def sample_rows(self, importances: ndarray, sample_size: int) -> tuple[ndarray, ndarray]:
        """Sample up to about `sample_size` rows, with probabilities proportional to `importances`.

        Returns their indices, and weights that make a sum over them an unbiased estimate.
        """
        threshold = importances.sum() / sample_size
        rows = np.flatnonzero(importances > threshold * self._uniform_samples)
        return rows, self.normalized_weights[rows] * (threshold / importances[rows]).clip(1)

    @cached_property
    def _uniform_samples(self) -> ndarray:
        rng = np.random.default_rng(_SAMPLING_SEED)
        return rng.random(len(self.normalized_weights), np.float32)

    def make_subsampled(self, sample_size: int) -> Objective:
        """Estimate this objective from a copy of some rows, oversampling rare classes."""
        class_factors = np.where(self._class_frequencies > 0, self._class_frequencies, 1) ** -0.5
        rows, weights = self.sample_rows(
            self.normalized_weights * class_factors[self._labels], sample_size
        )
        subsampled = Objective(
            self._kernels,
            select_rows(self._X, rows),
            self._labels[rows],
            self.class_count,
            weights,
            self.l2_penalty,
            self._fit_intercept,
        )
        subsampled.features.center = self.features.center
        subsampled.initial_dtype = self.initial_dtype
        return subsampled

    @cached_property
    def feature_scales(self) -> ndarray:
        """Each feature's geometric mean magnitude in the first block, which resists outliers."""
        matrix = next(self.features.iter_blocks(FLOAT64))[1].to_csr()
        matrix.eliminate_zeros()
        counts = np.bincount(matrix.indices, minlength=self.point_shape[0])
        log_sums = np.bincount(matrix.indices, np.log(np.abs(matrix.data)), self.point_shape[0])
        return np.where(counts, np.exp(log_sums / counts.clip(1)), np.inf)[:, None]

    def compute_duality_gap(self, gradient: ndarray) -> float:
        """Bound how far above its optimum the objective is at a point with this `gradient`.

        The coefficients' term is the duality gap. The unpenalized intercepts add the decrease
        from moving each of them by 1.
        """
        if not self.l2_penalty:
            return np.inf
        squared_norm = float(np.vdot(gradient[:-1], gradient[:-1]))
        return squared_norm / (2 * self.l2_penalty) + float(np.abs(gradient[-1]).sum())

    def has_converged(self, iterate: Iterate, tol: float) -> bool:
        """Test convergence to the relative tolerance `tol` from the value and gradient alone."""
        max_gap = tol * iterate.value
        if self.compute_duality_gap(iterate.gradient) <= max_gap:
            return self._sum_underpredicted_weights(iterate) * _MAX_INTERCEPT_DISTANCE <= max_gap
        # Separable classes have no optimum without a penalty: stop once every loss is below tol.
        return iterate.value <= tol and iterate.value <= tol * self._min_weight_if_infimum_is_zero

    def _sum_underpredicted_weights(self, iterate: Iterate) -> float:
        """Sum the frequencies of classes with a mean probability under 3/4 of their frequency.

        Their intercepts may be far from the optimum although the gradient is small.
        """
        overprediction = iterate.gradient[-1] * ([-1, 1] if self.class_count == 2 else 1)
        return self._class_frequencies[overprediction < -self._class_frequencies / 4].sum()

    @cached_property
    def _min_weight_if_infimum_is_zero(self) -> float:
        """The smallest weight of an active row, or 0 if the objective cannot approach 0."""
        can_approach_zero = not self.l2_penalty or np.count_nonzero(self._class_frequencies) == 1
        weights = self.normalized_weights
        return weights[weights > 0].min() if can_approach_zero else 0.0


def subtract_class_mean(step: ndarray) -> ndarray:
    """Center each row of `step` in place, which keeps the losses and minimizes the penalty."""
    logit_count = step.shape[1]
    if logit_count > 1:
        step -= step @ np.full((logit_count, 1), 1 / logit_count, step.dtype)
    return step
