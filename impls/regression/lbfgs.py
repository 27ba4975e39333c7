"""Preconditioned L-BFGS. Each iteration builds a preconditioner from sampled rows, then steps."""

from collections import deque
from collections.abc import Iterator
from itertools import chain, count, repeat
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from impls.regression import newton, preconditioners
from impls.regression.hessian import Hessian
from impls.regression.lbfgs_history import LbfgsHistory
from impls.regression.line_search import RELATIVE_ROUNDING_ERROR, search_line
from impls.regression.objective import FLOAT64, Iterate, Objective, subtract_class_mean
from impls.regression.preconditioners import Preconditioner

_STEP_COUNTS = (1, 5, 12, 24, 32, 64)
"""For successive iterations. The first are short because the Hessian changes fastest then."""
_WARM_START_STEP_COUNTS = (7, 16, 32, 64)
_MAX_EXTRA_ITERATIONS = 16
_MIN_SAMPLE_SIZE = 1000
_STEPS_PER_PRECONDITIONER_PASS = 64
"""A preconditioner samples `step_count / 64` of the rows. Each costs what 20 steps spend on it."""
_MIN_STEPS_FOR_EXACT_PRECONDITIONER = 12
"""A fit that reaches an iteration this long needs the Hessian's blocks between classes."""
_MIN_ROWS_PER_PARAMETER = 32
"""The full Hessian of a smaller sample is too noisy to precondition with."""
_LARGE_GAP_FACTOR = 100
"""A duality gap this many times the tolerance is not about to show convergence."""
_GAP_RATE_STEPS = 4
"""The duality gap is not monotonic, so its rate is a geometric mean over up to this many steps."""
_MAX_REMAINING_STEPS = 10
"""This close to convergence, neither a new preconditioner nor the Newton decrement saves time."""
_MAX_GAP_RATE = 0.6
"""Unless each step shrinks the duality gap by this factor, its rate is not extrapolated."""
_WOLFE_C2 = 0.9


class InitialState(NamedTuple):
    iterate: Iterate
    history: LbfgsHistory
    is_warm_start: bool = False


class LbfgsSolver:
    """Iterates until it converges, or until Newton's method is expected to do better."""

    def __init__(self, objective: Objective, initial: InitialState, tol: float) -> None:
        self._objective, self._tol = objective, tol
        self.current, self._history = initial.iterate, initial.history
        self._step_counts = _WARM_START_STEP_COUNTS if initial.is_warm_start else _STEP_COUNTS
        self._has_converged = self._should_stop = False
        self._gaps: deque[float] = deque(maxlen=_GAP_RATE_STEPS + 1)
        """The relative duality gaps after the latest steps."""
        self._can_form_hessian = self.current.point.size <= preconditioners.MAX_MATRIX_ORDER
        column_count, class_count = objective.point_shape[0], objective.class_count
        rows_in_budget = objective.features.memory_budget // (16 * (column_count + class_count))
        self._certificate_sample_size = max(rows_in_budget, 4 * column_count, 4 * class_count)
        sampled_fraction = self._certificate_sample_size / objective.active_row_count
        self._max_decrease_to_certify = tol * min(sampled_fraction, 0.1) / 2
        """A step with a smaller relative decrease triggers `_try_certify_convergence`."""

    def __iter__(self) -> Iterator[tuple[ndarray, bool]]:
        """Yield `(point, has_converged)` after each iteration. `current` ends in float64."""
        extra_count = min(self.current.point.size // 256, _MAX_EXTRA_ITERATIONS)
        for step_count in chain(self._step_counts, repeat(_STEP_COUNTS[-1], extra_count)):
            self._run_iteration(step_count)
            yield self.current.point, self._has_converged
            if self._should_stop:
                break
        self._promote_to_float64()

    def _run_iteration(self, step_count: int) -> None:
        """Take `step_count` steps with a new preconditioner, or a few more to converge."""
        objective, tol = self._objective, self._tol
        precondition = self._build_preconditioner(step_count)
        for step_number in count(1):
            was_float64 = self.current.point.dtype == FLOAT64
            decrease = self._run_step(precondition)
            min_decrease = max(1e-4 * tol, RELATIVE_ROUNDING_ERROR[self.current.point.dtype])
            is_gap_closing = self._estimate_remaining_steps() <= _MAX_REMAINING_STEPS
            is_stalled = not (decrease > min_decrease or is_gap_closing)
            if is_stalled or objective.has_converged(self.current, tol):
                self._promote_to_float64()
                self._has_converged = objective.has_converged(self.current, tol)
                self._should_stop = self._has_converged or (is_stalled and was_float64)
            is_gap_large = self._gaps[-1] > _LARGE_GAP_FACTOR * tol and not is_gap_closing
            stops_unconverged = self._should_stop and not self._has_converged
            if stops_unconverged or (is_gap_large and decrease <= self._max_decrease_to_certify):
                self._try_certify_convergence(precondition)
            if self._should_stop or (is_stalled and not decrease > 0):
                return
            if step_number >= step_count and not is_gap_closing:
                return

    def _estimate_remaining_steps(self) -> float:
        """Extrapolate how many steps bring the duality gap to `tol`. Infinite if unpredictable."""
        gaps = self._gaps
        if len(gaps) <= _GAP_RATE_STEPS // 2 or not gaps[-1] > self._tol:
            return np.inf
        rate = np.divide(gaps[-1], gaps[0]) ** (1 / (len(gaps) - 1))
        return np.log(self._tol / gaps[-1]) / np.log(rate) if rate < _MAX_GAP_RATE else np.inf

    def _build_preconditioner(self, step_count: int) -> Preconditioner:
        """Build a preconditioner that costs a fraction of `step_count` steps."""
        objective, current = self._objective, self.current
        parameter_count, column_count = current.point.size, objective.point_shape[0]
        # A row costs `parameter_count` times as much in a full Hessian as in a step.
        sample_size = objective.active_row_count * step_count // parameter_count
        if (
            sample_size >= _MIN_ROWS_PER_PARAMETER * parameter_count
            and not objective.is_sparse
            and step_count >= _MIN_STEPS_FOR_EXACT_PRECONDITIONER
            and 2 < objective.class_count <= column_count
        ):
            hessian = Hessian.from_sample(objective, current, sample_size)
            if hessian.rows is not None and preconditioners.can_build_exact(hessian):
                return preconditioners.build_exact(hessian)
        sample_size = objective.active_row_count * step_count // _STEPS_PER_PRECONDITIONER_PASS
        sample_size = max(_MIN_SAMPLE_SIZE, 4 * column_count, sample_size)
        hessian = Hessian.from_sample(objective, current, sample_size)
        # Without damping, gradients in the history would be divided by vanished curvature.
        return preconditioners.build_approximate(hessian, step_count, damping=1e-4 * current.value)

    def _run_step(self, precondition: Preconditioner) -> float:
        """Advance `current` by one step, and return the objective's relative decrease."""
        previous = self.current
        step = self._history.compute_step(previous.gradient, precondition)
        self.current = search_line(self._objective, previous, step, _WOLFE_C2)
        self._history.record_step(previous, self.current)
        if self.current is previous:  # the line search failed, so the rate no longer holds
            self._gaps.clear()
        gap = self._objective.compute_duality_gap(self.current.gradient)
        self._gaps.append(np.divide(gap, self.current.value))
        return np.divide(previous.value - self.current.value, previous.value)

    def _promote_to_float64(self) -> None:
        """Re-evaluate `current` in float64, which the convergence tests need.

        Steps have a zero mean over classes, so the mean that float32 rounding left is removed here.
        """
        if self.current.point.dtype != FLOAT64:
            point = subtract_class_mean(self.current.point.astype(FLOAT64))
            self.current = self._objective.evaluate(point)

    def _try_certify_convergence(self, precondition: Preconditioner) -> None:
        """Test convergence with the Newton decrement on a row sample.

        Unlike the duality gap, this is valid without a penalty.
        """
        objective = self._objective
        self._max_decrease_to_certify /= 30
        rows = Hessian.from_sample(objective, self.current, self._certificate_sample_size).rows
        if rows is None:  # too few rows to sample, or sparse: leave it to Newton's method
            self._should_stop |= self._can_form_hessian
            return
        self._promote_to_float64()
        self._has_converged = newton.certify_convergence(
            objective, self.current, rows, precondition, max_gap=self._tol * self.current.value
        )
        self._should_stop |= self._has_converged
