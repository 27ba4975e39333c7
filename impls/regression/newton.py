"""Newton-CG in float64. The Newton decrement tests convergence at any scale of the features.

Here `decrement` is the squared Newton decrement, `gradient @ inv(hessian) @ gradient`, and
`max_gap` is the absolute tolerance on the objective's distance from its optimum.
"""

import numpy as np
from numpy import ndarray

from impls.regression import preconditioners
from impls.regression.hessian import Hessian
from impls.regression.line_search import search_line
from impls.regression.objective import Iterate, Objective
from impls.regression.preconditioners import Preconditioner

_MAX_CG_ITERATIONS = 1000
_MAX_MASKING_ROUNDS = 8
_WOLFE_C2 = 0.25


def run_iteration(objective: Objective, current: Iterate, max_gap: float) -> tuple[Iterate, bool]:
    """Return the next iterate, and whether its value is within `max_gap` of the optimum.

    A small decrement shows that only if the step keeps every probability positive. An outlier
    whose incorrect classes have vanishing probabilities can supply all of the curvature, which
    makes the decrement small far from the optimum. Masking those logits gives a lower bound on
    the objective that has no such curvature.
    """
    hessian = Hessian(objective, current)
    step, decrement = _compute_newton_step(hessian, max_gap)
    next_iterate = search_line(objective, current, step, _WOLFE_C2)
    for _ in range(_MAX_MASKING_ROUNDS):
        if not current.value - hessian.iterate.value + decrement <= max_gap:
            break
        masks = hessian.find_vanishing_logits(step)
        if not any(len(row_indices) for row_indices, _ in masks):
            return next_iterate, True
        if hessian.masks:
            masks = [tuple(np.hstack(pair)) for pair in zip(hessian.masks, masks, strict=True)]
        hessian = Hessian(objective, objective.evaluate(current.point, masks), masks)
        step, decrement = _compute_newton_step(hessian, max_gap)
    if hessian.masks:
        masked_iterate = search_line(objective, current, step, _WOLFE_C2)
        next_iterate = min(next_iterate, masked_iterate, key=lambda iterate: iterate.value)
    return next_iterate, False


def certify_convergence(
    objective: Objective,
    current: Iterate,
    rows: ndarray,
    precondition: Preconditioner,
    max_gap: float,
) -> bool:
    """Return True if the decrement is at most `max_gap` with the Hessian of `rows` alone.

    The other rows only add curvature, so the true decrement is smaller. Rows with a vanishing
    logit would invalidate the test, and are dropped too.
    """
    hessian = Hessian(objective, current, rows=rows)
    if preconditioners.can_build_exact(hessian):
        precondition = preconditioners.build_exact(hessian)
    for _ in range(_MAX_MASKING_ROUNDS):
        step, decrement = _solve_cg(hessian, precondition, max_gap, _MAX_CG_ITERATIONS // 5, np.inf)
        if not decrement <= max_gap:
            break
        vanishing = zip(hessian.get_blocks(), hessian.find_vanishing_logits(step), strict=True)
        dropped_rows = np.concatenate(
            [np.r_[block.rows][row_indices] for block, (row_indices, _) in vanishing]
        )
        if not len(dropped_rows):
            return True
        rows = np.setdiff1d(rows, dropped_rows)
        if not len(rows):
            break
        hessian = Hessian(objective, current, rows=rows)
    return False


def _compute_newton_step(hessian: Hessian, max_gap: float) -> tuple[ndarray, float]:
    """Return the step and its decrement, which is infinite if CG did not converge."""
    approximate = preconditioners.build_approximate(hessian, _MAX_CG_ITERATIONS)
    parameter_count = hessian.iterate.point.size
    if parameter_count > preconditioners.MAX_MATRIX_ORDER:
        return _solve_cg(hessian, approximate, max_gap, _MAX_CG_ITERATIONS, 1e-2)
    # Forming the Hessian costs about this many CG iterations, so try those first.
    step, decrement = _solve_cg(hessian, approximate, max_gap, parameter_count // 8, 1e-6)
    if decrement < np.inf:
        return step, decrement
    exact = preconditioners.build_exact(hessian)
    return _solve_cg(hessian, exact, max_gap, _MAX_CG_ITERATIONS // 10, 1e-6)


def _solve_cg(
    hessian: Hessian,
    precondition: Preconditioner,
    max_gap: float,
    max_iterations: int,
    squared_rtol: float,
) -> tuple[ndarray, float]:
    """Solve `hessian @ step = -gradient` by preconditioned CG, and return `(step, decrement)`.

    It stops once the residual's squared norm has shrunk by the factor `squared_rtol`. That
    underestimates the decrement, so it solves in full while the decrement is at most `max_gap`.
    """
    objective, current = hessian.objective, hessian.iterate
    step, decrement = np.zeros_like(current.point), 0.0
    residual = _remove_class_sum(-current.gradient)
    direction = precondition(residual)
    squared_norm = initial_squared_norm = np.vdot(residual, direction)
    for _ in range(max_iterations):
        if _is_rounding_error(objective, current, residual, squared_norm):
            return step, decrement
        product = hessian.multiply(direction)
        step_size = squared_norm / np.vdot(direction, product)
        if not 0 < step_size < np.inf:
            break
        step += step_size * direction
        residual = _remove_class_sum(residual - step_size * product)
        decrement += step_size * squared_norm
        preconditioned = precondition(residual)
        squared_norm, previous_squared_norm = np.vdot(residual, preconditioned), squared_norm
        can_truncate = decrement > max_gap and squared_norm <= squared_rtol * initial_squared_norm
        if can_truncate or objective.compute_duality_gap(residual) <= max_gap / 2:
            return step, decrement
        direction = preconditioned + squared_norm / previous_squared_norm * direction
    return step, np.inf


def _remove_class_sum(residual: ndarray) -> ndarray:
    """Make each row sum to 0, by changing its elements in proportion to their magnitudes.

    The sum is rounding error in the Hessian's null space, which no step can cancel.
    """
    if residual.shape[1] == 1:
        return residual
    magnitudes = np.abs(residual)
    return residual - magnitudes * np.nan_to_num(residual.sum(1) / magnitudes.sum(1))[:, None]


def _is_rounding_error(
    objective: Objective, current: Iterate, residual: ndarray, squared_norm: float
) -> bool:
    """Return True if `residual` is negligible both in the preconditioned norm and elementwise.

    Outliers can make a significant residual pass the first test, and collinearity the second.
    """
    return abs(squared_norm) <= 1e-18 * current.value and bool(
        np.all(np.abs(residual) <= 1e-7 * current.value * objective.feature_scales)
    )
