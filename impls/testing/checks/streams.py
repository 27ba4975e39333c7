"""Expose work that a function leaves on a CUDA stream other than the current one."""

import sys
from collections.abc import Callable

from .arrays import Array

type Forward = Callable[[], list[Array]]

_DELAY_CYCLES = 400_000_000
"""About 0.2 s, which is far longer than the host takes to launch a kernel."""
_POOL_STREAM_COUNT = 32
"""`torch.cuda.Stream` cycles through a pool of this size."""


def _run_on_stream(stream: object, run_forward: Forward) -> list[Array]:
    """Return the outputs as the next operation on `stream` sees them."""
    cuda = sys.modules["torch"].cuda
    with cuda.stream(stream):
        outputs = run_forward()
        snapshots = [output.clone() for output in outputs]
    cuda.synchronize()
    return snapshots


def _prepare_stream(run_forward: Forward) -> object:
    """Return a stream with a warm memory pool, because `cudaMalloc` could synchronize."""
    cuda = sys.modules["torch"].cuda
    stream = cuda.Stream()
    cuda.synchronize()
    with cuda.stream(stream):
        outputs = run_forward()
        outputs += [output.clone() for output in outputs]
    cuda.synchronize()
    for output in outputs:  # the next call reuses this memory, which must not hold its result
        output.fill_(-1)
    cuda.synchronize()
    return stream


def run_with_late_input(run_forward: Forward, x: Array) -> list[Array]:
    """Write `x` only after a delay on the current stream. Another stream reads zeros instead."""
    cuda = sys.modules["torch"].cuda
    values, stream = x.clone(), _prepare_stream(run_forward)
    x.zero_()
    cuda.synchronize()
    with cuda.stream(stream):
        cuda._sleep(_DELAY_CYCLES)
        x.copy_(values)
    return _run_on_stream(stream, run_forward)


def run_with_busy_streams(run_forward: Forward) -> list[Array]:
    """Delay every other stream, so that work that is not waited for finishes too late."""
    cuda = sys.modules["torch"].cuda
    stream = _prepare_stream(run_forward)
    for other in (cuda.default_stream(), *(cuda.Stream() for _ in range(_POOL_STREAM_COUNT))):
        if other != stream:
            with cuda.stream(other):
                cuda._sleep(_DELAY_CYCLES)
    return _run_on_stream(stream, run_forward)
