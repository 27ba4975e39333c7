"""Compare the speed of two installations, with one process of each alternating on the same call.

On a shared machine, speed drifts within seconds, and two processes with the same code can differ
by 20% for their whole lifetime. Alternating cancels the first effect, and using many new process
pairs cancels the second.
"""

import itertools
import json
import math
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, Literal

import psutil

from ..harness.timing import GATE_ROUND_COUNT

MIN_PAIRS = 3
"""Enough to pass, if no ratio exceeds `RETEST_RATIO`."""
PAIR_BATCH_SIZE = 5
"""A benchmark is judged after each batch of this many process pairs."""
RETEST_RATIO, MAX_RETEST_PAIRS = 1.05, 30
"""A median ratio above the first gets further batches, up to the second."""
EXTENDED_RETEST_RATIO, MAX_PAIRS = 1.10, 60
"""The same, for larger ratios. A benchmark that ends above this ratio fails even if unclear."""
SLOWDOWN_RATIO, MIN_LOWER_BOUND = 1.07, 1.02
"""HEAD is slower if the median ratio exceeds the first, and the whole interval the second."""
_SIGNIFICANCE_LEVEL = 0.001
"""The probability that the true ratio is below the interval, from ten pairs on."""

_SECONDS_PER_BENCHMARK = 0.08
"""A slow benchmark gets fewer rounds in each pair."""
_TIMEOUT_SECONDS = 255
"""On a busy machine, some threaded benchmarks never become conclusive."""
_EXTENDED_TIMEOUT_SECONDS = 600
"""For the benchmarks that would fail as unclear: a false failure costs more than a longer run."""

_WORKER_SCRIPT = """
import sys, impls
sys.path.insert(0, {checkout!r})
from benchmarks.gate_worker import serve_requests
serve_requests()
"""
"""It imports `impls` first, so that this is the installed commit and not the checkout."""

type Verdict = Literal["ok", "slower", "unclear", "added", "broken", "skipped"]


@dataclass
class PairedResult:
    name: str
    pairs: list[tuple[float, float]] = field(default_factory=list)
    """For each process pair, the base's time, and the ratio of HEAD's time to it."""
    setup_statuses: tuple[str, str] = ("ready", "ready")
    """For the base and HEAD: "ready", "skipped", or an error message."""

    @property
    def is_ready(self) -> bool:
        return self.setup_statuses == ("ready", "ready")

    @property
    def base_seconds(self) -> float:
        return median(seconds for seconds, _ in self.pairs)

    @property
    def ratio(self) -> float:
        return median(ratio for _, ratio in self.pairs)

    @property
    def interval(self) -> tuple[float, float]:
        """The sign test's confidence interval for the ratio, which is distribution-free."""
        ratios, count = sorted(ratio for _, ratio in self.pairs), len(self.pairs)
        trimmed = 0
        while (
            sum(math.comb(count, k) for k in range(trimmed + 2)) <= _SIGNIFICANCE_LEVEL * 2**count
        ):
            trimmed += 1
        return ratios[trimmed], ratios[-1 - trimmed]

    @property
    def verdict(self) -> Verdict:
        base, head = self.setup_statuses
        if head != "ready":
            return "skipped" if head == "skipped" and base != "ready" else "broken"
        if base != "ready":
            return "added"
        if self.ratio <= RETEST_RATIO:
            return "ok"
        is_significant = self.ratio > SLOWDOWN_RATIO and self.interval[0] > MIN_LOWER_BOUND
        return "slower" if is_significant and len(self.pairs) > PAIR_BATCH_SIZE else "unclear"

    @property
    def is_suspected_slower(self) -> bool:
        """True if the result is inconclusive, but its median ratio is too high to pass."""
        return bool(self.pairs) and self.verdict == "unclear" and self.ratio > EXTENDED_RETEST_RATIO

    @property
    def is_finished(self) -> bool:
        pair_count = len(self.pairs)
        if not self.is_ready or pair_count >= MAX_PAIRS:
            return True
        if pair_count == MIN_PAIRS:
            return self.interval[1] <= RETEST_RATIO
        if pair_count not in range(PAIR_BATCH_SIZE, MAX_PAIRS, PAIR_BATCH_SIZE):
            return False
        if self.verdict != "unclear":
            return True
        return pair_count >= MAX_RETEST_PAIRS and not self.is_suspected_slower


class WorkerProcess:
    """Runs `benchmarks.gate_worker`. It is suspended between requests, so no thread of it spins."""

    def __init__(self, process: psutil.Popen) -> None:
        self._process = process

    def send_request(self, *request: str) -> Any:
        """Return the decoded JSON response."""
        with suppress(BrokenPipeError, psutil.NoSuchProcess):  # reported below, as end of file
            self._process.resume()
            self._process.stdin.write(json.dumps(request) + "\n")
            self._process.stdin.flush()
        if not (line := self._process.stdout.readline()):
            raise ChildProcessError(f"the worker exited with status {self._process.wait()}")
        self._process.suspend()
        return json.loads(line)


@contextmanager
def start_worker(python: str) -> Iterator[WorkerProcess]:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
        "JAX_COMPILATION_CACHE_DIR": str(Path(python).parents[1] / "jax_cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    with psutil.Popen(
        [python, "-P", "-c", _WORKER_SCRIPT.format(checkout=str(Path.cwd()))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
        process_group=0,  # if this process is killed, the orphaned, stopped group gets SIGHUP
    ) as process:
        try:
            yield WorkerProcess(process)
        except BaseException:
            with suppress(psutil.NoSuchProcess):
                process.kill()
            raise
        process.resume()  # it exits when its stdin closes


def _measure_pair(result: PairedResult, base: WorkerProcess, head: WorkerProcess) -> None:
    """Add one pair to `result`, from rounds in ABBA order."""
    first, second = (head, base) if len(result.pairs) % 2 else (base, head)
    # Set up sequentially: a thread pool that finds a core busy backs off to one thread for a while.
    statuses = {worker: worker.send_request("setup", result.name) for worker in (first, second)}
    result.setup_statuses = statuses[base], statuses[head]
    if not result.is_ready:
        return
    times: dict[WorkerProcess, list[float]] = {base: [], head: []}
    deadline = time.monotonic() + _SECONDS_PER_BENCHMARK
    for _ in range(GATE_ROUND_COUNT // 2):
        for worker in (first, second, second, first):
            times[worker].append(worker.send_request("sample"))
        if time.monotonic() > deadline and len(times[base]) > 2:
            break
    ratios = [new / old for old, new in zip(times[base], times[head], strict=True)]
    result.pairs.append((median(times[base]), median(ratios)))


def run_paired_benchmarks(
    pythons: Sequence[str], results: Sequence[PairedResult], log: Callable[[str], None]
) -> None:
    """Fill `results`, starting new process pairs until all are finished or the timeout passes.

    `pythons` holds the interpreters of the base and of HEAD.
    """
    start_time = time.monotonic()
    for pair_number in itertools.count(1):
        if not (pending := [result for result in results if not result.is_finished]):
            return
        # Two batches always run, because "slower" needs more than one.
        if pair_number > 2 * PAIR_BATCH_SIZE:
            suspected = [result for result in pending if result.is_suspected_slower]
            timeout = _EXTENDED_TIMEOUT_SECONDS if suspected else _TIMEOUT_SECONDS
            if time.monotonic() - start_time > timeout:
                log(f"Timed out, with {len(pending)} of {len(results)} benchmarks unclear")
                return
            pending = suspected or pending
        log(f"Pair {pair_number}: {len(pending)} of {len(results)} benchmarks")
        with start_worker(pythons[0]) as base, start_worker(pythons[1]) as head:
            for result in pending:
                try:
                    _measure_pair(result, base, head)
                except ChildProcessError as error:
                    raise ValueError(f"{result.name} could not be timed: {error}") from error
