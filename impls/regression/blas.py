"""Limits BLAS to one thread: its idle workers spin after each call, on cores that numba needs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

_limit_lock = threading.Lock()


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Run BLAS on one thread. The limit is process-wide, so only one concurrent caller sets it."""
    if not _limit_lock.acquire(blocking=False):
        yield
        return
    try:
        with _get_blas_controller().limit(limits=1):
            yield
    finally:
        _limit_lock.release()
