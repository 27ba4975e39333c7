"""Measure the peak resident memory of a call."""

import re
import sys
from collections.abc import Callable
from pathlib import Path

import impls

from ...testing import UnsupportedError


def _read_peak_resident_bytes() -> int:
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def measure_peak_bytes(call: Callable[[], object]) -> int:
    """Return the rise in peak resident memory. Unlike tracemalloc, it includes JAX's buffers."""
    if sys.platform != "linux":
        raise UnsupportedError("only Linux can reset a process's peak memory")
    call()  # compiles
    impls.release_memory()
    Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    baseline = _read_peak_resident_bytes()
    call()
    return max(0, _read_peak_resident_bytes() - baseline)
