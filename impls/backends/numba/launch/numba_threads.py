"""numba's thread pool, which kernels call through the C interface of its threading layer.

A threading layer is an extension module that does not depend on the rest of numba. Until the
program imports numba, the default layer is loaded on its own. numba later shares that library.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import llvmlite.binding as llvm

from impls.backends.numba.codegen import jit
from impls.backends.numba.codegen.cache import compile_function
from impls.backends.numba.codegen.settings import needs_numba, read_settings
from impls.backends.numba.launch.thread_pool import ThreadPool
from impls.core import loading

if TYPE_CHECKING:
    from impls.backends.numba.launch import parallel_for
else:  # only a cache miss needs the code generator
    parallel_for = loading.LazyModule(f"{__package__}.parallel_for")

MAX_THREADS = read_settings().numba_num_threads

_LAYER_MODULES = {"tbb": "tbbpool", "omp": "omppool", "workqueue": "workqueue"}
_MIN_TBB_INTERFACE_VERSION = 12060
"""numba rejects an older TBB."""


def _compile_parallel_for(layer: ModuleType) -> int:
    name = layer.__name__.rpartition(".")[2]
    for function in ("get_num_threads", "parallel_for"):
        llvm.add_symbol(f"{name}_{function}", getattr(layer, function))
    return compile_function(
        f"{name} parallel_for", lambda *args: parallel_for.emit_numba_parallel_for(name, *args)
    )


def _run_on_new_thread(function: Callable[[], object]) -> bool:
    """Return False if no thread can start, as during interpreter shutdown.

    Starting a layer sets the calling thread's OpenMP thread count, which PyTorch shares.
    """
    thread = threading.Thread(target=function)
    try:
        thread.start()
    except RuntimeError:
        return False
    thread.join()
    return True


def _load_layer_without_numba() -> ModuleType | None:
    """Return the first of numba's default layers that loads, or None to let numba choose.

    The workqueue layer is left to numba, which may later need another number of threads from it.
    """
    if needs_numba() or not (package := find_spec("numba")) or not package.origin:
        return None
    directory = str(Path(package.origin).parent / "np" / "ufunc")
    for name in (_LAYER_MODULES["tbb"], _LAYER_MODULES["omp"]):
        with suppress(ImportError):
            if spec := PathFinder.find_spec(name, [directory]):
                layer = module_from_spec(spec)
                sys.modules.pop(name, None)
                jit.leak_reference(layer)
                is_usable = name != _LAYER_MODULES["tbb"] or _has_supported_tbb(layer)
                return layer if is_usable else None
    return None


def _has_supported_tbb(layer: ModuleType) -> bool:
    get_version = getattr(ctypes.CDLL(layer.__file__), "TBB_runtime_interface_version", None)
    return get_version is not None and get_version() >= _MIN_TBB_INTERFACE_VERSION


@cache
@loading.guard_compile
def _start_layer_without_numba() -> int:
    """Return the address of `parallel_for`, or 0 if numba must be imported."""
    if not (layer := _load_layer_without_numba()):
        return 0
    launch_threads = ctypes.CFUNCTYPE(None, ctypes.c_int)(layer.launch_threads)
    is_started = _run_on_new_thread(partial(launch_threads, MAX_THREADS))
    return _compile_parallel_for(layer) if is_started else 0


@cache
@loading.guard_compile
def _start_layer_with_numba() -> tuple[int, bool]:
    """Return the address of `parallel_for` or 0, and whether the layer is thread-safe."""
    import multiprocessing

    try:
        import numba
    except Exception:  # a broken installation can raise anything, and so can a very late import
        return 0, True
    was_unset = multiprocessing.get_start_method(allow_none=True) is None
    if read_settings().disable_jit or not _run_on_new_thread(numba.get_num_threads):
        return 0, True
    if was_unset:  # numba has fixed the start method
        multiprocessing.set_start_method(None, force=True)
    numba.get_num_threads()  # if no layer could load, this raises numba's explanation
    name = numba.threading_layer()
    layer = sys.modules[f"numba.np.ufunc.{_LAYER_MODULES[name]}"]
    return _compile_parallel_for(layer), name != "workqueue"


class _NumbaThreadPool(ThreadPool):
    def load_parallel_for(self) -> int:
        # This address is not cached, because the program may yet choose another layer in numba.
        if "numba" not in sys.modules and (address := _start_layer_without_numba()):
            return address
        address, is_thread_safe = _start_layer_with_numba()
        if is_thread_safe:
            return self.cache_parallel_for(address)
        # The workqueue layer aborts the process if two threads are in parallel code at once.
        return address if len(sys._current_frames()) == 1 else 0


thread_pool = _NumbaThreadPool()
