"""Measure how much of this process's CPUs other processes use."""

import os
import sys
import time

import psutil

MAX_IDLE_LOAD = 0.1
"""Above this load, a time is not reliable."""
_MIN_INTERVAL_SECONDS = 0.25
"""The kernel counts CPU time in ticks of up to 10 ms, so a shorter interval is too imprecise."""
_BUSY_STATES = ("user", "nice", "system", "irq", "softirq", "steal")


def _read_foreign_seconds() -> float:
    """Return the busy time of the CPUs that this process may use, less its own, per CPU."""
    cpu_times = psutil.cpu_times(percpu=True)
    if sys.platform == "linux":
        affinity = os.sched_getaffinity(0)
        cpu_times = [cpu for index, cpu in enumerate(cpu_times) if index in affinity] or cpu_times
    busy_seconds = sum(getattr(cpu, state, 0) for cpu in cpu_times for state in _BUSY_STATES)
    return (busy_seconds - time.process_time()) / len(cpu_times)


class LoadMeter:
    """The load is the fraction of CPU time that other processes and virtual machines take."""

    def __init__(self) -> None:
        self._start_time, self._initial_seconds = time.monotonic(), _read_foreign_seconds()

    def read_load(self) -> float | None:
        """Return the mean load since construction, or None if the interval is too short."""
        interval = time.monotonic() - self._start_time
        if interval < _MIN_INTERVAL_SECONDS:
            return None
        return min(1.0, max(0.0, (_read_foreign_seconds() - self._initial_seconds) / interval))


def sample_load(seconds: float = 1.0) -> float | None:
    meter = LoadMeter()
    time.sleep(seconds)
    return meter.read_load()
