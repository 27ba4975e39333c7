"""The initial point of a fit: the previous fit, a fit of a row sample, or the null model."""

import math
from itertools import islice

import numpy as np
from numpy import ndarray

from impls.regression.lbfgs import InitialState, LbfgsSolver
from impls.regression.lbfgs_history import LbfgsHistory
from impls.regression.objective import Objective

_SUBSAMPLING_FACTOR = 12
_MIN_SAMPLE_SIZE = 2000
_MIN_SAMPLED_ROWS_PER_PARAMETER = 8
_SAMPLE_FIT_ITERATIONS = 2


def choose_initial_state(
    objective: Objective, previous_point: ndarray | None, max_iter: int
) -> InitialState:
    """Start from `previous_point` or else a sample's fit, unless uniform probabilities are better.

    With `max_iter=0` the initial point is the result, so it is `previous_point` or zeros.
    """
    point, history = previous_point, LbfgsHistory()
    if not max_iter:
        point = np.zeros(objective.point_shape) if point is None else point
        return InitialState(objective.evaluate(point), history)
    if point is None:
        point = _fit_row_sample(objective, history)
    if point is not None:
        iterate = objective.evaluate(point.astype(objective.initial_dtype))
        if iterate.value <= np.log(objective.class_count):
            return InitialState(iterate, history, is_warm_start=True)
    return InitialState(objective.evaluate_null_model(), LbfgsHistory())


def _fit_row_sample(objective: Objective, history: LbfgsHistory) -> ndarray | None:
    """Fit a sample roughly, filling `history`. Return None if `X` is sparse or has too few rows."""
    sample_size = objective.active_row_count // _SUBSAMPLING_FACTOR
    parameter_count = math.prod(objective.point_shape)
    min_sample_size = max(_MIN_SAMPLE_SIZE, _MIN_SAMPLED_ROWS_PER_PARAMETER * parameter_count)
    if objective.is_sparse or sample_size < min_sample_size:
        return None
    subsampled = objective.make_subsampled(sample_size)
    initial = InitialState(subsampled.evaluate_null_model(), history)
    solver = LbfgsSolver(subsampled, initial, tol=0.0)
    *_, (point, _) = islice(solver, _SAMPLE_FIT_ITERATIONS)
    return point
