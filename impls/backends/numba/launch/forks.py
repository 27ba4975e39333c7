"""Decides whether a process that may be a forked child can use thread pools.

A child inherits a pool's state without its threads. GNU OpenMP then hangs, and numba's OpenMP layer
terminates the process.
"""

import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from impls.core import loading

_PF_FORKNOEXEC = 0x40
"""Linux's process flag for a child that has not called `exec`."""
_FORK_SERVER_COMMAND = b"from multiprocessing.forkserver import main"
_NUMBA_LAYER = re.compile(rb"/(tbbpool|omppool|workqueue)\.")
_POOL_LIBRARY = re.compile(rb"/lib(gomp|tbb)")


@cache
def can_use_thread_pools() -> bool:
    """Return False in a forked child, unless it is known to have inherited no pool."""
    is_forked = loading.has_forked()
    with suppress(OSError):  # not Linux, or the parent has exited or is hidden
        is_forked = is_forked or _is_forked(Path("/proc/self"))
        return not is_forked or _is_clean_fork_server(os.getppid())
    return not is_forked


if sys.platform != "win32":
    os.register_at_fork(after_in_child=can_use_thread_pools.cache_clear)


def _is_forked(process: Path) -> bool:
    flags = (process / "stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _PF_FORKNOEXEC)


def _is_clean_fork_server(pid: int) -> bool:
    """Return True for multiprocessing's fork server, unless a module that it preloaded used a pool.

    It runs no user code after its first fork, so its present state is the one that was inherited.
    """
    process = Path("/proc", str(pid))
    if _is_forked(process) or _FORK_SERVER_COMMAND not in (process / "cmdline").read_bytes():
        return False
    libraries, thread_count = (process / "maps").read_bytes(), len(os.listdir(process / "task"))
    if _NUMBA_LAYER.search(libraries):
        return False
    return thread_count == 1 or not _POOL_LIBRARY.search(libraries)
