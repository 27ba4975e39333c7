"""Detects at run time whether the calling thread is executing its share of a `prange` loop.

A call site cannot know that when it is compiled: it may be in a function that the loop calls.
numba has no such query, so this asks the library behind its threading layer.
"""

import ctypes
import sys
from collections.abc import Callable
from functools import cache

import numba

_QUERIES = {
    "omp": ("omp_get_level", ctypes.c_int),
    "tbb": ("_ZN3tbb6detail2r115current_contextEv", ctypes.c_void_p),  # tbb::task::current_context
}
"""For each layer, a C function that returns 0 outside a parallel region, and its result type.
The workqueue layer runs no iterations on the thread that starts the loop."""


def is_in_parallel_loop() -> bool:
    try:
        layer = numba.threading_layer()
    except ValueError:  # no parallel code has run
        return False
    return any(query() for query in _load_queries(layer))


@cache
def _load_queries(layer: str) -> list[Callable[[], int | None]]:
    if layer not in _QUERIES:
        return []
    symbol, result_type = _QUERIES[layer]
    # A lookup in numba's extension module also searches the libraries that it links to. But its
    # calls bind to a global copy if one was loaded first, as PyTorch's OpenMP is.
    paths = [sys.modules[f"numba.np.ufunc.{layer}pool"].__file__]
    libraries = map(ctypes.CDLL, paths if sys.platform == "win32" else [*paths, None])
    prototype = ctypes.CFUNCTYPE(result_type)
    return [prototype((symbol, library)) for library in libraries if hasattr(library, symbol)]
