"""PyTorch's thread pool. Its threads spin between ops, so a second pool would be short of cores."""

import ctypes
import sys
from typing import TYPE_CHECKING

import llvmlite.binding as llvm

from impls.backends.numba.codegen.cache import compile_function
from impls.backends.numba.launch import numba_threads
from impls.backends.numba.launch.thread_pool import ThreadPool
from impls.core import loading

if TYPE_CHECKING:
    from impls.backends.numba.launch import parallel_for
else:  # only a cache miss needs the code generator
    parallel_for = loading.LazyModule(f"{__package__}.parallel_for")

_STABLE_ABI_FUNCTIONS = ("torch_parallel_for", "torch_get_num_threads")


class _TorchThreadPool(ThreadPool):
    def load_parallel_for(self) -> int:
        library = ctypes.CDLL(sys.modules["torch._C"].__file__)
        if not all(hasattr(library, name) for name in _STABLE_ABI_FUNCTIONS):
            # An older PyTorch, or Windows, where these functions are in another library.
            return numba_threads.thread_pool.get_parallel_for()
        for name in _STABLE_ABI_FUNCTIONS:
            llvm.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)
        address = compile_function(
            "torch parallel_for", lambda *args: parallel_for.emit_torch_parallel_for(*args)
        )
        return self.cache_parallel_for(address)


thread_pool = _TorchThreadPool()
