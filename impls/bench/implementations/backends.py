"""The backends and the top-level functions of impls, on NumPy arrays."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial

import numpy as np

import impls

from ...testing import OpInput, UnsupportedError
from ..harness.implementation import Implementation
from ..harness.names import TOP_LEVEL, format_threads_name
from ..harness.timing import Call
from .signatures import require_options, select_function

MAX_PYTHON_ELEMENTS = 300_000


def list_cpu_backends(excluded: Collection[str] = ()) -> list[str]:
    """Return the installed backends that need no GPU. The others are not even imported."""
    names = []
    for name in impls.backends.CPU_NAMES:
        with suppress(Exception):  # a broken installation can raise anything
            if name not in excluded:
                names.append(impls.backend(name).name)
    return names


def load_backend(name: str) -> impls.Backend:
    try:
        return impls.backend(name)
    except ValueError:  # asv measures old commits too
        raise UnsupportedError(f"has no {name} backend") from None


def skip_large_python_case(backend: str, size: int, max_size: int) -> None:
    if backend == "python" and size > max_size:
        raise UnsupportedError("too slow at this size")


def wrap_backend(name: str) -> Implementation:
    def bind_case(case: OpInput) -> Call:
        skip_large_python_case(name, case.element_count, MAX_PYTHON_ELEMENTS)
        function = require_options(getattr(load_backend(name), case.function, None), case)
        return partial(function, *case.arguments, case.axis, **case.options)

    return Implementation(name, "backend", bind_case)


def wrap_top_level() -> Implementation:
    """Wrap `impls.softmax` and the other top-level functions. A default `axis` is omitted."""

    def bind_case(case: OpInput) -> Call:
        if not hasattr(impls, case.function):
            raise UnsupportedError(f"has no {case.function}")
        x = case.x if case.original_input is None else case.original_input
        options = case.options | ({} if case.axis == case.default_axis else {"axis": case.axis})
        return partial(getattr(impls, case.function), x, *case.arguments[1:], **options)

    return Implementation(TOP_LEVEL, "backend", bind_case)


def wrap_numba_with_threads(thread_count: int) -> Implementation:
    """Its first call sets numba's thread count, and `release_resources` restores it."""
    previous_counts: list[int] = []

    def bind_case(case: OpInput) -> Call:
        import numba

        call = wrap_backend("numba").bind(case)

        def call_with_threads() -> object:
            if not previous_counts:
                previous_counts.append(numba.get_num_threads())
                numba.set_num_threads(thread_count)
            return call()

        return call_with_threads

    def restore_thread_count() -> None:
        import numba

        if previous_counts:
            numba.set_num_threads(previous_counts.pop())

    name = format_threads_name(thread_count)
    return Implementation(name, "variant", bind_case, release_resources=restore_thread_count)


def wrap_naive_softmax() -> Implementation:
    """Wrap the unshifted formula. It is the negative control: it must fail the overflow probes."""

    def softmax(x: np.ndarray, axis: int) -> np.ndarray:
        return impls.backend("numpy").naive_softmax(x, axis)

    def jacobian(x: np.ndarray, axis: int) -> np.ndarray:
        y = np.moveaxis(softmax(x, axis), axis, -1)
        return y[..., None] * (np.eye(y.shape[-1], dtype=y.dtype) - y[..., None, :])

    def entropy(x: np.ndarray, axis: int) -> np.ndarray:
        y = softmax(x, axis)
        return -(y * np.log(y)).sum(axis)

    def bind_case(case: OpInput) -> Call:
        functions = {"softmax": softmax, "jacobian": jacobian, "entropy": entropy}
        return partial(select_function(functions, case), case.x, case.axis)

    return Implementation("naive", "variant", bind_case)
