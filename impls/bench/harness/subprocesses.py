"""Measurements that need child processes: start-up time, and time under CPU contention."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from statistics import fmean

from .timing import Call, repeat_for

_FIRST_CALL_SCRIPT = """
import sys, time, numpy, impls
x = numpy.ones((256, 1000), "float32")
start = time.perf_counter()
impls.backend(sys.argv[1]).softmax(x)
print(time.perf_counter() - start)
"""
_DECODE_SCRIPT = """
import sys, time, numpy, impls
max_length = int(sys.argv[1])
x = numpy.random.default_rng(0).standard_normal(256 * max_length, "float32")
def time_loop():
    start = time.perf_counter()
    for n in range(1, max_length + 1):
        impls.softmax(x[: 256 * n].reshape(8, 32, 1, n))
    return time.perf_counter() - start
print(max(0, time_loop() - time_loop()))
"""
# The loop ends when the parent does, even if the parent is killed.
_BUSY_LOOP_SCRIPT = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent: pass
"""


def _run_timing_script(script: str, argument: str, run_count: int = 1) -> float:
    """Return the seconds that the last run prints. The first run has an empty kernel cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        command = [sys.executable, "-P", "-c", script, argument]
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        outputs = [subprocess.check_output(command, env=environment) for _ in range(run_count)]
    return float(outputs[-1])


def measure_first_call(backend: str, is_cached: bool) -> float:
    """Return the seconds to load `backend` and run one softmax in a new process."""
    return _run_timing_script(_FIRST_CALL_SCRIPT, backend, run_count=2 if is_cached else 1)


def measure_decode_stalls(max_length: int) -> float:
    """Return how many seconds longer the first decode loop takes than the second."""
    return _run_timing_script(_DECODE_SCRIPT, str(max_length))


def measure_under_contention(call: Call, process_count: int, duration: float = 2.0) -> float:
    """Return the mean seconds per call while `process_count` other processes spin."""
    call()
    with ExitStack() as stack:
        for _ in range(process_count):
            command = [sys.executable, "-c", _BUSY_LOOP_SCRIPT]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            assert process.stdout
            process.stdout.readline()
        return fmean(repeat_for(duration, call))
