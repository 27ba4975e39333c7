"""The objective's Hessian at one point as a matrix-free operator, over all rows or a sample."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy import ndarray

from impls.regression.objective import Iterate, LogitIndices, LossBlock, Objective


@dataclass
class Hessian:
    """The optional fields are the arguments of `Objective.iter_loss_blocks`."""

    objective: Objective
    iterate: Iterate
    masks: list[LogitIndices] | None = None
    rows: ndarray | None = None
    row_weights: ndarray | None = None

    @classmethod
    def from_sample(cls, objective: Objective, iterate: Iterate, sample_size: int) -> Hessian:
        """Estimate the Hessian from rows sampled by their losses, which bound their curvature.

        It uses all rows if `X` is sparse, or the sample would be empty or over half of the rows.
        """
        if objective.is_sparse or 2 * sample_size > objective.active_row_count:
            return cls(objective, iterate)
        importances = np.minimum(objective.latest_losses, objective.normalized_weights)
        rows, sample_weights = objective.sample_rows(importances, sample_size)
        if not len(rows):
            return cls(objective, iterate)
        row_weights = importances  # reuse the buffer: only `rows` are read
        row_weights[rows] = sample_weights
        return cls(objective, iterate, rows=rows, row_weights=row_weights)

    @property
    def row_count(self) -> int:
        return self.objective.active_row_count if self.rows is None else len(self.rows)

    def compute_blocks(self) -> Iterable[LossBlock]:
        """Compute the blocks one at a time, without caching them."""
        point = self.iterate.point
        return self.objective.iter_loss_blocks(point, self.masks, self.rows, self.row_weights)

    def get_blocks(self) -> Iterable[LossBlock]:
        """Return the blocks, cached for repeated passes if they fit in the memory budget."""
        return self._cached_blocks or self.compute_blocks()

    @cached_property
    def _cached_blocks(self) -> list[LossBlock] | None:
        objective = self.objective
        copied_column_count = 0 if objective.is_sparse else objective.point_shape[0]
        byte_count = 8 * self.row_count * (objective.class_count + copied_column_count)
        fits_budget = byte_count <= objective.features.memory_budget
        return list(self.compute_blocks()) if fits_budget else None

    def multiply(self, step: ndarray) -> ndarray:
        """Return the Hessian-vector product with `step`."""
        product = self.objective.compute_penalty_gradient(step)
        for block in self.get_blocks():
            tangents, label_indices = self._compute_log_prob_jvp(block, step), block.label_indices
            # Multiply by the probabilities, which are `grad_logits` plus the one-hot labels.
            label_tangents = tangents[label_indices]
            tangents *= block.grad_logits
            tangents[label_indices] += label_tangents
            product += self.objective.compute_vjp(block, tangents)
        return product

    def find_vanishing_logits(self, step: ndarray) -> list[LogitIndices]:
        """Find, in each block, incorrect classes that lose over half their probability to `step`.

        The loss of probability is a first-order estimate. Their curvature vanishes along `step`.
        """
        return [
            np.nonzero((self._compute_log_prob_jvp(block, step) < -0.5) & (block.grad_logits > 0))
            for block in self.get_blocks()
        ]

    def _compute_log_prob_jvp(self, block: LossBlock, step: ndarray) -> ndarray:
        """Return the directional derivatives of the log-probabilities along `step`."""
        tangents = self.objective.compute_logits(block.features, step)
        tangents -= tangents[block.label_indices][:, None]
        tangents -= np.einsum("ij,ij->i", block.grad_logits, tangents)[:, None]
        return tangents
