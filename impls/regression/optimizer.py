"""The optimizer: L-BFGS while it makes progress, then Newton's method, until convergence.

The gradient norm and the step size depend on the scale of the features, so neither tests
convergence. The tests are the duality gap and, if the penalty is too weak for that, the Newton
decrement. SciPy's optimizers can neither rebuild a preconditioner midway nor use these tests.
"""

from collections.abc import Iterator
from typing import NamedTuple

from numpy import ndarray

from impls.regression import newton
from impls.regression.lbfgs import InitialState, LbfgsSolver
from impls.regression.line_search import RELATIVE_ROUNDING_ERROR
from impls.regression.objective import FLOAT64, Objective


class OptimizeResult(NamedTuple):
    point: ndarray
    iteration_count: int
    has_converged: bool


def minimize_objective(
    objective: Objective, initial: InitialState, tol: float, max_iter: int
) -> OptimizeResult:
    """Search for a point whose value exceeds the optimum by at most `tol` times that value."""
    result = OptimizeResult(initial.iterate.point, 0, False)
    iterations = _run_iterations(objective, initial, max(tol, RELATIVE_ROUNDING_ERROR[FLOAT64]))
    for count, (point, has_converged) in zip(range(1, max_iter + 1), iterations, strict=False):
        result = OptimizeResult(point, count, has_converged)
        if has_converged:
            break
    return result


def _run_iterations(
    objective: Objective, initial: InitialState, tol: float
) -> Iterator[tuple[ndarray, bool]]:
    """Yield `(point, has_converged)` after each iteration, until a line search fails."""
    lbfgs = LbfgsSolver(objective, initial, tol)
    yield from lbfgs
    current = lbfgs.current
    del lbfgs
    while True:
        next_iterate, has_converged = newton.run_iteration(objective, current, tol * current.value)
        yield next_iterate.point, has_converged or objective.has_converged(next_iterate, tol)
        if next_iterate is current:
            return
        current = next_iterate
