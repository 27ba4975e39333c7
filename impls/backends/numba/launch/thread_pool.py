"""The base class of thread pools, and the state that the launcher keeps for each.

A thread pool provides `parallel_for(body, arguments, phase_count, task_count, max_workers)`. For
each phase in turn, it divides the tasks among its workers and waits for all their calls of
`body(arguments, phase, worker, first_task, last_task)`.
"""

import os
import sys
from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from impls.backends.numba.launch.forks import can_use_thread_pools


class ThreadPoolState[Word](NamedTuple):
    """The state that all calls on one thread pool share."""

    parallel_for: Word
    """The function's address, or 0 if each call must get it from `ThreadPool.get_parallel_for`."""
    clock: Word
    """The address of a function that returns nanoseconds, or 0 for Python's performance counter."""
    is_in_use: Word
    backoff_deadline: Word
    backoff_ns: Word


_PARALLEL_FOR_INDEX = ThreadPoolState._fields.index("parallel_for")


def allocate_thread_pool_state() -> np.ndarray:
    return np.zeros(len(ThreadPoolState._fields), np.int64)


class ThreadPool(ABC):
    """The threads of one library."""

    def __init__(self) -> None:
        self.state = allocate_thread_pool_state()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=lambda: self.cache_parallel_for(0))

    def get_parallel_for(self) -> int:
        """Return the address of `parallel_for`, or 0 if this call must run serially."""
        if not can_use_thread_pools():
            return 0
        return self.state.item(_PARALLEL_FOR_INDEX) or self.load_parallel_for()

    @abstractmethod
    def load_parallel_for(self) -> int: ...

    def cache_parallel_for(self, address: int) -> int:
        """Store `address` where machine code reads it without calling Python, and return it."""
        self.state[_PARALLEL_FOR_INDEX] = address
        return address
