"""A line search for the strong Wolfe curvature condition."""

import numpy as np
from numpy import ndarray

from impls.regression.objective import FLOAT32, FLOAT64, Iterate, Objective

RELATIVE_ROUNDING_ERROR = {FLOAT32: 1e-7, FLOAT64: 1e-14}
"""Of the objective's value."""
_MAX_EVALUATIONS = {FLOAT32: 12, FLOAT64: 100}
_MAX_GROWTH_TO_BISECT = 16
"""If a step multiplies the value by more than this, bisection would take too many evaluations."""
_MIN_BACKTRACKING_FACTOR = 1e-10


def search_line(objective: Objective, current: Iterate, step: ndarray, wolfe_c2: float) -> Iterate:
    """Double or bisect the step size until the derivative along `step` shrinks by `wolfe_c2`.

    It tests the derivative because the decrease in value may be below the rounding error.
    Returns `current` itself if it finds no acceptable point.
    """
    initial_derivative, dtype = np.vdot(current.gradient, step), current.point.dtype
    best, lower_bound, upper_bound, step_size = current, 0.0, np.inf, 1.0
    for _ in range(_MAX_EVALUATIONS[dtype] if initial_derivative < 0 else 0):
        candidate = objective.evaluate(
            current.point + (step if step_size == 1 else step_size * step)
        )
        derivative = np.vdot(candidate.gradient, step)
        is_no_higher = candidate.value <= current.value * (1 + RELATIVE_ROUNDING_ERROR[dtype])
        if is_no_higher and abs(derivative) <= -wolfe_c2 * initial_derivative:
            return candidate
        if is_no_higher and derivative < 0:
            best, lower_bound = candidate, step_size
        else:
            upper_bound = step_size
        if not lower_bound and candidate.value > _MAX_GROWTH_TO_BISECT * current.value:
            step_size *= max((current.value / candidate.value) ** 0.5, _MIN_BACKTRACKING_FACTOR)
        else:
            step_size = min(2 * step_size, (lower_bound + upper_bound) / 2)
    return best if best.value < current.value else current
