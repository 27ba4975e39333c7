"""Timers, and the samplers that decide how often a timer runs a call.

A benchmark advances one sampler for each implementation in turn, so that drift in the machine's
speed affects all of them equally.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat

type Call = Callable[[], object]
type Timer = Callable[[Call, int], float]
"""Run a call `count` times, and return the mean seconds per call."""
type Sampler = Iterator[list[float]]
"""Each item runs one round, and holds its samples in seconds per call."""

ROUND_COUNT = 5
SAMPLES_PER_ROUND = 3
SAMPLE_SECONDS = 0.002
WARMUP_SECONDS = 0.01
_SINGLE_SAMPLE_SECONDS = 0.02
"""A slower call is sampled once per round."""
_WARMUP_ONLY_SECONDS = 0.25
"""For a slower call, the warmup call is the sample."""

GATE_ROUND_COUNT = 8
"""The maximum number of rounds that one worker of the speed gate runs on a benchmark."""
_GATE_SAMPLE_SECONDS = 0.0008


def measure_wall_time(call: Call, count: int = 1) -> float:
    """The default `Timer`. `call` must not return before its result is complete."""
    start = time.perf_counter()
    for _ in repeat(None, count):
        call()
    return (time.perf_counter() - start) / count


def wait_for_idle_threads() -> None:
    """Wait up to half a second for the previous library's worker threads to stop spinning."""
    for _ in range(100):
        cpu_seconds = time.process_time()
        time.sleep(0.005)
        if time.process_time() - cpu_seconds < 0.001:
            return


def repeat_for(seconds: float, call: Call, timer: Timer = measure_wall_time) -> list[float]:
    """Time single calls until `seconds` have passed, and at least one."""
    deadline = time.perf_counter() + seconds
    samples = [timer(call, 1)]
    while time.perf_counter() < deadline:
        samples.append(timer(call, 1))
    return samples


def warm_up(call: Call, timer: Timer = measure_wall_time) -> float:
    """Fill the caches and wake the thread pool. Return the seconds that the last call took."""
    wait_for_idle_threads()
    return repeat_for(WARMUP_SECONDS, call, timer)[-1]


def _count_calls(sample_seconds: float, call_seconds: float) -> int:
    return math.ceil(sample_seconds / max(call_seconds, 1e-7))


def sample_after_warmup(call: Call, timer: Timer = measure_wall_time) -> Sampler:
    """Warm up before each round, because another library ran in this process in between."""
    while True:
        estimate = warm_up(call, timer)
        if estimate > _WARMUP_ONLY_SECONDS:
            yield [estimate]
        else:
            sample_count = 1 if estimate > _SINGLE_SAMPLE_SECONDS else SAMPLES_PER_ROUND
            call_count = _count_calls(SAMPLE_SECONDS, estimate)
            yield [timer(call, call_count) for _ in range(sample_count)]


def sample_briefly(call: Call, timer: Timer = measure_wall_time) -> Sampler:
    """Run rounds of a few milliseconds, for the speed gate. The first sample refills the caches."""
    samples = [timer(call, 1)]
    while True:
        estimate = min(samples)
        sample_count = max(1, SAMPLES_PER_ROUND - int(estimate / _GATE_SAMPLE_SECONDS / 3))
        call_count = _count_calls(_GATE_SAMPLE_SECONDS, estimate)
        samples = [timer(call, call_count) for _ in range(sample_count)]
        yield samples


def run_calls(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def sample_sequence(
    calls: Sequence[Call], round_count: int, run_warmup: Call, timer: Timer = measure_wall_time
) -> Sampler:
    """Run each of `calls` exactly once, in `round_count` strided batches.

    A round has one sample per call, equal to the batch's mean, so all samples average to the mean
    of the sequence.
    """

    def run_round(index: int) -> list[float]:
        batch = calls[index::round_count]
        run_warmup()
        return [timer(lambda: run_calls(batch), 1) / len(batch)] * len(batch)

    return map(run_round, range(round_count))
