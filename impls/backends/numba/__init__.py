"""The numba backend: kernels with explicit SIMD vectors and a polynomial exp, run on a thread pool.

Each subpackage imports only those listed before it: `codegen`, `ir`, `kernels`, `schedules`,
`selection`, `launch`, `gemm`, `linear`, `segments`, `runtimes`. Start reading at
`kernels.definitions`.
"""

from typing import TYPE_CHECKING

from impls.backends.numba.backend import NumbaBackend
from impls.core import loading

if TYPE_CHECKING:
    from impls.backends.numba.launch.explain import explain

BACKEND = NumbaBackend()

__all__ = ["BACKEND", "explain"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "explain":
            return loading.import_module(f"{__name__}.launch.explain").explain
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
