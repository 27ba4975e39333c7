"""The correction pairs of L-BFGS, and its two-loop recursion."""

from collections import deque
from typing import NamedTuple

from numpy import ndarray
from scipy.linalg import blas

from impls.regression.objective import FLOAT32, FLOAT64, Iterate
from impls.regression.preconditioners import Preconditioner

_HISTORY_SIZE = 4
"""Sizes up to 30 saved no passes over `X`: the preconditioner supplies most of the curvature."""
_AXPY = {FLOAT32: blas.saxpy, FLOAT64: blas.daxpy}
"""`y += a * x`, without a temporary array."""


class _CorrectionPair(NamedTuple):
    point_delta: ndarray
    gradient_delta: ndarray
    curvature: float
    """The dot product of the two."""


class LbfgsHistory:
    def __init__(self) -> None:
        self._pairs: deque[_CorrectionPair] = deque(maxlen=_HISTORY_SIZE)

    def record_step(self, current: Iterate, next_iterate: Iterate) -> None:
        """Append the step's correction pair, or clear the history if its curvature is not > 0."""
        point_delta = (next_iterate.point - current.point).ravel()
        gradient_delta = (next_iterate.gradient - current.gradient).ravel()
        if (curvature := float(point_delta.dot(gradient_delta))) > 0:
            self._pairs.append(_CorrectionPair(point_delta, gradient_delta, curvature))
        else:
            self._pairs.clear()

    def compute_step(self, gradient: ndarray, precondition: Preconditioner) -> ndarray:
        """The initial inverse Hessian is `precondition`, scaled to match the latest pair."""
        if not self._pairs:
            return precondition(-gradient)
        axpy, shape, step, alphas = _AXPY[gradient.dtype], gradient.shape, -gradient.ravel(), []
        for point_delta, gradient_delta, curvature in reversed(self._pairs):
            alphas.append(float(point_delta.dot(step)) / curvature)
            step = axpy(gradient_delta, step, a=-alphas[-1])
        _, gradient_delta, curvature = self._pairs[-1]
        step = precondition(step.reshape(shape)).ravel()
        step *= curvature / gradient_delta.dot(precondition(gradient_delta.reshape(shape)).ravel())
        for point_delta, gradient_delta, curvature in self._pairs:
            beta = float(gradient_delta.dot(step)) / curvature
            step = axpy(point_delta, step, a=alphas.pop() - beta)
        return step.reshape(shape)
