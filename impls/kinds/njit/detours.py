"""The name under which compiled callers find the Python fallback.

Code that users have cached with `cache=True` imports this module and calls `take`, so neither name
can change. See `impls.backends.numba_abi`.
"""

from impls.kinds.njit.fallback import run_in_python as take

__all__ = ["take"]
