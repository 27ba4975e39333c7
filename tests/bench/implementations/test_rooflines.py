import threading

import numpy as np

from impls.bench.harness.benchmark import Benchmark
from impls.bench.harness.implementation import Implementation
from impls.bench.implementations.rooflines import make_host_copy
from impls.testing import make_op_input


def test_copy_threads_are_stopped_before_the_next_implementation_runs():
    """With the workqueue threading layer, numba runs serially while another thread lives."""
    initial_threads, observed_threads = set(threading.enumerate()), set()

    def bind_observer(case):
        return lambda: observed_threads.update(threading.enumerate())

    case = make_op_input("softmax", np.zeros((1024, 1024), np.float32))
    implementations = [make_host_copy(), Implementation("observer", "limit", bind_observer)]
    assert all(entry.median for entry in Benchmark(case, implementations).run().entries)
    assert observed_threads and observed_threads <= initial_threads
