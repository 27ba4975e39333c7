"""The forward algorithm of a hidden Markov model in `@njit`, in log space.

Each version takes the emission log-probabilities, of shape (steps, states), and the transition
log-probabilities, indexed by (target, source). It starts from a uniform distribution, and returns
the negative log-likelihood.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numba import njit

import impls

from ...testing import OpInput
from ..harness.benchmark import Benchmark
from ..harness.implementation import Implementation
from ..harness.results import Category
from .case import ProgramCase

STATE_COUNTS = (8, 256)
_STEP_COUNT = 200
_RELATIVE_TOLERANCE = 1e-12


@njit
def _initialize_alpha(emissions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the forward variables of step 0, and a buffer for those of the next step."""
    return emissions[0] - math.log(emissions.shape[1]), np.empty_like(emissions[0])


def _run_with_scalar_loops(emissions: np.ndarray, transitions: np.ndarray) -> float:
    alpha, next_alpha = _initialize_alpha(emissions)
    for step in range(1, len(emissions)):
        for target in range(len(alpha)):
            row_max = alpha[0] + transitions[target, 0]
            for source in range(1, len(alpha)):
                row_max = max(row_max, alpha[source] + transitions[target, source])
            total = 0.0
            for source in range(len(alpha)):
                total += math.exp(alpha[source] + transitions[target, source] - row_max)
            next_alpha[target] = row_max + math.log(total) + emissions[step, target]
        alpha, next_alpha = next_alpha, alpha
    return -alpha.max() - math.log(np.exp(alpha - alpha.max()).sum())


def _run_with_call_per_step(emissions: np.ndarray, transitions: np.ndarray) -> float:
    alpha, scores = _initialize_alpha(emissions)[0], np.empty_like(transitions)
    for step in range(1, len(emissions)):
        for target in range(len(alpha)):
            for source in range(len(alpha)):
                scores[target, source] = alpha[source] + transitions[target, source]
        alpha = impls.logsumexp(scores)
        alpha += emissions[step]
    return -impls.logsumexp(alpha)


def _run_with_call_per_state(emissions: np.ndarray, transitions: np.ndarray) -> float:
    alpha, next_alpha = _initialize_alpha(emissions)
    scores = np.empty_like(alpha)
    for step in range(1, len(emissions)):
        for target in range(len(alpha)):
            for source in range(len(alpha)):
                scores[source] = alpha[source] + transitions[target, source]
            next_alpha[target] = impls.logsumexp(scores) + emissions[step, target]
        alpha, next_alpha = next_alpha, alpha
    return -impls.logsumexp(alpha)


def _compute_reference(case: OpInput) -> float:
    emissions, transitions = case.arguments
    alpha = emissions[0] - math.log(len(transitions))
    for emission in emissions[1:]:
        alpha = np.logaddexp.reduce(alpha + transitions, 1) + emission
    return -np.logaddexp.reduce(alpha)


def _wrap_function(name: str, category: Category, function: Callable[..., float]) -> Implementation:
    return Implementation(name, category, lambda case: partial(function, *case.arguments))


def iter_benchmarks() -> Iterator[Benchmark]:
    implementations = [
        _wrap_function("impls, a 2-D call each time", "backend", njit(_run_with_call_per_step)),
        _wrap_function("impls, a 1-D call each state", "backend", njit(_run_with_call_per_state)),
        _wrap_function("math.exp loop", "peer", njit(_run_with_scalar_loops)),
        _wrap_function(
            "math.exp loop, fastmath", "peer", njit(_run_with_scalar_loops, fastmath=True)
        ),
    ]
    for state_count in STATE_COUNTS:
        rng = np.random.default_rng(0)
        emissions = np.log(rng.random((_STEP_COUNT, state_count)))
        transitions = np.log(rng.dirichlet(np.ones(state_count), state_count).T.copy())
        case = ProgramCase(
            "hmm",
            (emissions, transitions),
            -1,
            compute_reference=_compute_reference,
            relative_tolerance=_RELATIVE_TOLERANCE,
        )
        yield Benchmark(case, implementations, f"{state_count} states")
