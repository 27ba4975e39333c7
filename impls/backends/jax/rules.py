"""Registers custom JVP rules, and keeps 64-bit dtypes intact when JAX traces a rule later."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps
from typing import Protocol

import jax
import numpy as np

type _JvpRule[Result] = Callable[..., tuple[Result, Result]]


class _HasDtype(Protocol):
    @property
    def dtype(self) -> np.dtype: ...


def enable_x64_for(arrays: Iterable[_HasDtype]) -> AbstractContextManager[None]:
    """Enable x64 if any of `arrays`, which may be abstract, has a 64-bit dtype.

    JAX may transform or lower a call long after the `jax.enable_x64` block that traced it.
    """
    has_64_bits = any(array.dtype.itemsize == 8 for array in arrays)
    return jax.enable_x64(True) if has_64_bits else nullcontext()


def define_jvp[Result](
    function: jax.custom_jvp[Result], symbolic_zeros: bool = False
) -> Callable[[_JvpRule[Result]], _JvpRule[Result]]:
    """Return a decorator like `function.defjvp`, whose rule runs with x64 if a primal needs it."""

    def register_rule(rule: _JvpRule[Result]) -> _JvpRule[Result]:
        @wraps(rule)
        def run_rule(*arguments: object) -> tuple[Result, Result]:
            *_, primals, _ = arguments
            with enable_x64_for(jax.tree.leaves(primals)):
                return rule(*arguments)

        return function.defjvp(run_rule, symbolic_zeros=symbolic_zeros)

    return register_rule
