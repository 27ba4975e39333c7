"""Lazy imports and compilation, protected from Ctrl-C and from `fork`."""

import importlib
import os
import sys
import threading
from collections.abc import Callable
from contextvars import copy_context
from functools import cache, wraps
from types import FrameType, ModuleType
from typing import Protocol

compile_lock = threading.RLock()
"""Held while importing or compiling. A child forked meanwhile would inherit held locks."""

_DISTRIBUTION_NAMES = {"sklearn": "scikit-learn", "jaxlib": "jax"}
"""The name that pip uses, where it differs from the module's."""

_has_forked = False


class _Lock(Protocol):
    def acquire(self) -> object: ...
    def release(self) -> None: ...
    def is_locked(self) -> bool: ...


def guard_compile[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` run to completion, under `compile_lock`.

    An interrupted import of numba cannot be repeated. Python raises `KeyboardInterrupt` only in
    the main thread, so that thread waits for a worker, and no signal handler has to be replaced.
    """

    @wraps(function)
    def run_guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        def run_locked() -> R:
            with compile_lock:
                return function(*args, **kwargs)

        return _run_in_worker(run_locked) if _can_wait_for_worker() else run_locked()

    return run_guarded


def _can_wait_for_worker() -> bool:
    """Return True in the main thread, unless it holds a lock that the worker may need."""
    if threading.current_thread() is not threading.main_thread():
        return False
    if (numba_lock := _get_numba_lock()) and numba_lock.is_locked():  # by this thread
        return False
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != "<frozen importlib._bootstrap>":
        frame = frame.f_back
    return frame is None


def _run_in_worker[R](function: Callable[[], R]) -> R:
    results: list[R] = []
    errors: list[BaseException] = []

    def run_and_store() -> None:
        try:
            results.append(function())
        except BaseException as error:
            errors.append(error)

    worker = threading.Thread(target=copy_context().run, args=[run_and_store], name="impls-compile")
    try:
        worker.start()
    except RuntimeError:  # the interpreter is shutting down, or has no threads left
        return function()
    worker.join()
    if errors:
        raise errors.pop()
    return results[0]


@cache
@guard_compile
def import_module(name: str) -> ModuleType:
    """Import a module. If a package that it needs is not installed, name that package.

    Use this for third-party modules and within one layer. Across layers, write an `import`
    statement in a function under `guard_compile`, so that import-linter sees it.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise _explain_missing_module(error) from error


class LazyModule:
    """A module that `import_module` imports when one of its attributes is first read.

    Also import the module under `TYPE_CHECKING`, for mypy and import-linter.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        if attribute.startswith("_"):  # probes by `inspect` or `copy` must not cause an import
            raise AttributeError(attribute)
        return getattr(import_module(self._name), attribute)


def _explain_missing_module(error: ModuleNotFoundError) -> ModuleNotFoundError:
    """Return an error that says what to install, or `error` if the package is installed."""
    name = (error.name or "impls").partition(".")[0]
    if sys.modules.get(name):
        return error
    distribution = _DISTRIBUTION_NAMES.get(name, name)
    message = f"{distribution} is not installed. Install it with: pip install {distribution}"
    return ModuleNotFoundError(message, name=name)


def has_forked() -> bool:
    """Return True in a child that was forked after `impls` was imported."""
    return _has_forked


def _get_numba_lock() -> _Lock | None:
    return getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None)


_release_functions: list[Callable[[], None]] = []
"""For the locks that are held across a fork, in the order of acquisition."""


def _acquire_before_fork() -> None:
    compile_lock.acquire()
    _release_functions.append(compile_lock.release)
    if numba_lock := _get_numba_lock():  # another thread may be compiling the user's own code
        numba_lock.acquire()
        _release_functions.append(numba_lock.release)


def _release_after_fork() -> None:
    held, _release_functions[:] = _release_functions[::-1], []
    for release in held:
        release()


def _release_in_child() -> None:
    global _has_forked
    _has_forked = True
    _release_after_fork()


if sys.platform != "win32":
    os.register_at_fork(
        before=_acquire_before_fork,
        after_in_parent=_release_after_fork,
        after_in_child=_release_in_child,
    )
