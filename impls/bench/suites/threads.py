"""The suite of `compare --threads`: the numba backend's time against its thread count."""

from ...testing import OPS, make_op_input
from ..harness.benchmark import Benchmark
from ..harness.machine import count_cores
from ..harness.workload import Workload
from ..implementations import backends, rooflines
from .selection import Selection
from .suite import Benchmarks, Suite

WORKLOADS = [
    Workload((256, 1000)),
    Workload((64, 50257)),
    Workload((32768, 1024)),
    Workload((1, 2**22)),
]
"""From an array that fits in an L2 cache to one in main memory, and a single long row."""
_DEFAULT_OPS = ("softmax", "cross_entropy_and_grad")


def _list_thread_counts() -> list[int]:
    """Return the powers of two below the maximum, and the maximum."""
    import numba

    maximum = min(count_cores(), numba.config.NUMBA_NUM_THREADS)
    return [*(2**exponent for exponent in range((maximum - 1).bit_length())), maximum]


def _iter_benchmarks(selection: Selection) -> Benchmarks:
    implementations = [
        *map(backends.wrap_numba_with_threads, _list_thread_counts()),
        rooflines.make_host_copy(),
    ]
    for workload in WORKLOADS:
        x = workload.make_logits()
        for op in dict.fromkeys(selection.ops or _DEFAULT_OPS):
            if op in OPS:
                yield Benchmark(make_op_input(op, x), implementations)


SUITE = Suite("comparisons", _iter_benchmarks, "--threads times functions of logits, not {ops}")
