"""Count the page faults of timed calls, and configure the allocator to avoid them."""

import ctypes
import platform
import sys
from dataclasses import dataclass, field

import numpy as np
import psutil

from .timing import Call, Timer

if sys.platform != "win32":
    import resource

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
"""Parameters of glibc's `mallopt`."""
_RESERVE_BYTES = 2**31


def count_page_faults() -> int:
    """Return the number of page faults so far, in all threads of this process."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().num_page_faults
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_minflt + usage.ru_majflt


@dataclass
class PageFaultCounter:
    """A `Timer` that also records the page faults per call of each sample of `timer`."""

    timer: Timer
    samples: list[float] = field(default_factory=list)

    def __call__(self, call: Call, count: int) -> float:
        initial_count = count_page_faults()
        seconds = self.timer(call, count)
        self.samples.append((count_page_faults() - initial_count) / count)
        return seconds


def retain_freed_memory() -> None:
    """Make `malloc` reuse freed memory instead of unmapping it, for the rest of this process.

    Call this before a library starts its threads: a thread keeps the arena that it first used, and
    only the main arena can hold an allocation above 64 MB.
    """
    settings = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1, _M_ARENA_MAX: 1}
    is_glibc = platform.libc_ver()[0] == "glibc"
    if not (is_glibc and all(ctypes.CDLL(None).mallopt(*item) for item in settings.items())):
        raise ValueError("--no-page-faults needs the malloc of glibc")
    # Aligned allocations fragment the heap, which grows for about ten calls. Touch that space now.
    np.ones(min(_RESERVE_BYTES, psutil.virtual_memory().available // 4), np.uint8)
