"""Memory-bandwidth limits: one read and one write of the logits."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import numpy as np

from ...testing import OpInput
from ..harness.implementation import Implementation
from ..harness.machine import count_cores
from ..harness.timing import Call

_MIN_THREADED_COPY_BYTES = 4_000_000


def make_host_copy() -> Implementation:
    """Return a copy into existing memory, which no softmax can beat by much."""
    get_executor = cache(lambda: ThreadPoolExecutor(count_cores()))

    def stop_threads() -> None:
        # With the workqueue threading layer, numba runs serially while another Python thread lives.
        get_executor().shutdown()
        get_executor.cache_clear()

    def bind_case(case: OpInput) -> Call:
        source = case.x.ravel("K")
        destination = np.zeros_like(source)
        if source.nbytes < _MIN_THREADED_COPY_BYTES:
            return partial(np.copyto, destination, source)
        chunks = [np.array_split(array, count_cores()) for array in (destination, source)]
        return lambda: list(get_executor().map(np.copyto, *chunks))

    return Implementation("copy", "limit", bind_case, release_resources=stop_threads)
