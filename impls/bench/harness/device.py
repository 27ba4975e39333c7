"""Timers and memory accounting for calls that return before their work is complete.

`device` is a PyTorch device type. "cpu" is the dry run, in which only JAX is asynchronous.
"""

import math
import time
from typing import cast

from ...testing import UnsupportedError
from .packages import require_packages
from .timing import Call, measure_wall_time, run_calls

_QUEUED_CALL_COUNT = 32
_DELAY_CYCLES_PER_CALL = 2_000_000
"""About 1 ms, which is longer than the host takes to enqueue a forward and a backward pass."""
_L2_MULTIPLE, _MAX_INPUT_SETS = 4, 1024


def get_torch_device(platform: str) -> str:
    """Map "gpu" or "cpu" to PyTorch's device type, or raise if it cannot be used."""
    require_packages("--device", ["torch", "ml_dtypes"])
    import torch

    if platform == "gpu" and not torch.cuda.is_available():
        raise UnsupportedError("PyTorch finds no CUDA device; --device cpu is a dry run")
    return "cuda" if platform == "gpu" else "cpu"


def describe_device(platform: str) -> str:
    if get_torch_device(platform) == "cpu":
        return "cpu"
    import torch

    return torch.cuda.get_device_name()


def count_input_sets(device: str, input_bytes: int) -> int:
    """Return how many copies of an input to cycle through, so that none stays in the L2 cache."""
    import torch

    if device == "cpu":
        return 2
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    return min(_MAX_INPUT_SETS, math.ceil(_L2_MULTIPLE * cache_bytes / input_bytes))


def wait_for_result(device: str, result: object) -> None:
    """Wait for `result` if JAX computes it, and otherwise for PyTorch's streams."""
    import torch

    output = result[-1] if isinstance(result, tuple) else result
    if hasattr(output, "block_until_ready"):
        output.block_until_ready()
    elif device == "cuda":
        torch.cuda.synchronize()


def measure_event_time(device: str, call: Call, count: int) -> float:
    """A `Timer` for the device time of calls on PyTorch's current stream.

    The calls are enqueued while a delay kernel runs, so the device never waits for the host
    between the two events, unless `call` itself synchronizes.
    """
    import torch

    if device == "cpu":
        return measure_wall_time(call, count)
    count = min(count, _QUEUED_CALL_COUNT)  # a full launch queue would block the host
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(count * _DELAY_CYCLES_PER_CALL)
    start.record()
    run_calls([call] * count)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / count


def measure_queued_time(device: str, call: Call, count: int) -> float:
    """A `Timer` for the wall time of consecutive calls, which waits only for the last result.

    That is the host's or the device's time per call, whichever is longer.
    """
    count = max(count, _QUEUED_CALL_COUNT)  # amortizes the first launch and the final wait
    start = time.perf_counter()
    run_calls([call] * (count - 1))
    wait_for_result(device, call())
    return (time.perf_counter() - start) / count


def measure_working_bytes(call: Call) -> int:
    """Return the peak CUDA memory that PyTorch allocates during `call`, beyond its output tuple."""
    import torch

    baseline = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    outputs = cast("tuple[torch.Tensor, ...]", call())
    result_bytes = sum(output.nbytes for output in outputs)
    return max(0, torch.cuda.max_memory_allocated() - baseline - result_bytes)
