"""Find the fastest backend for an array by benchmarking all of them."""

import sys

import numpy as np
from numpy.typing import ArrayLike

import impls
from impls.core.conversion import convert_to_numpy

from ..testing import UnsupportedError, make_op_input
from .cases.user_data import to_logits
from .harness.benchmark import Benchmark
from .implementations.backends import list_cpu_backends, wrap_backend

_MAX_PYTHON_ELEMENTS = 1000
"""The python backend cannot beat the numpy backend on more, and would take most of the time."""
_ROUND_COUNT = 2


def fastest(x: ArrayLike, op: str = "softmax") -> impls.Backend:
    """Check and time each installed CPU backend's `op` on the rows of `x`, and return the fastest.

    The other arguments of `op` are generated. The python backend is skipped on large input, and
    the jax backend unless JAX is already imported. The default backend does not change: call the
    functions of the returned one.
    """
    array = x if isinstance(x, np.ndarray) else convert_to_numpy("x", x)
    try:
        case = make_op_input(op, to_logits(array))
    except UnsupportedError as reason:
        raise ValueError(f"x is too large to time: {reason}") from None
    case.uses_double_double = False
    # Importing JAX would take longer than all the rest.
    excluded = [] if "jax" in sys.modules else ["jax"]
    excluded += ["python"] if case.element_count > _MAX_PYTHON_ELEMENTS else []
    implementations = [wrap_backend(name) for name in list_cpu_backends(excluded)]
    winner = Benchmark(case, implementations, round_count=_ROUND_COUNT).run().get_winner()
    if winner is None:
        raise ValueError(f"no backend's {op} is correct on x")
    return impls.backend(winner.name)
