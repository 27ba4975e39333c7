"""The benchmark loop: check each implementation, then time all of them in interleaved rounds."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean, median
from time import perf_counter

import numpy as np

from ...testing import OpInput, UnsupportedError
from . import timing
from .implementation import Implementation, summarize_error
from .load import LoadMeter
from .page_faults import PageFaultCounter
from .results import Comparison, Measurement
from .timing import Call, Sampler, Timer


@dataclass
class MeasurementState:
    """One implementation during a run."""

    implementation: Implementation
    measurement: Measurement
    timer: PageFaultCounter
    call: Call = field(init=False)
    sampler: Sampler = field(init=False)
    samples: list[float] = field(default_factory=list)

    @contextmanager
    def capture_errors(self) -> Iterator[None]:
        """Record an exception in the measurement, so that the other implementations still run."""
        try:
            with np.errstate(all="ignore"):
                yield
        except (UnsupportedError, NotImplementedError) as reason:  # a backend may lack an op
            self.measurement.status, self.measurement.note = "skipped", str(reason)
        except (Exception, SystemExit) as error:
            self.measurement.status, self.measurement.note = "failed", summarize_error(error)
        finally:
            self.implementation.release_resources()


@dataclass
class Benchmark:
    """One case, the implementations to compare on it, and how to time them."""

    case: OpInput
    implementations: Sequence[Implementation]
    name: str = ""
    round_count: int = field(default_factory=lambda: timing.ROUND_COUNT)
    timer: Timer = timing.measure_wall_time

    @property
    def step_count(self) -> int:
        """The number of times that `run` calls `on_step`."""
        return len(self.implementations) + self.round_count

    @property
    def bytes_moved(self) -> int:
        return self.case.bytes_moved

    def run(self, on_step: Callable[[], None] = lambda: None) -> Comparison:
        states = [
            MeasurementState(
                implementation,
                Measurement(implementation.name, implementation.category),
                PageFaultCounter(self._get_timer(implementation)),
            )
            for implementation in self.implementations
        ]

        def iter_timed() -> Iterator[MeasurementState]:
            return (state for state in states if state.measurement.should_be_timed)

        for state in states:
            with state.capture_errors():
                self._prepare(state)
            on_step()
        load_meter = LoadMeter()
        for _ in range(self.round_count):
            for state in iter_timed():
                with state.capture_errors():
                    state.samples += next(state.sampler)
            on_step()
        load = load_meter.read_load()
        for state in iter_timed():
            if state.implementation.category == "candidate":
                with state.capture_errors():
                    self._check_after_timing(state)
        for state in iter_timed():
            low, middle, high = map(float, np.percentile(state.samples, [25, 50, 75]))
            state.measurement.median = self._aggregate(state.samples)
            state.measurement.spread = (high - low) / middle
            state.measurement.page_faults = self._aggregate_page_faults(state.timer.samples)

        op, x, axis = self.case.op, self.case.x, self.case.axis
        entries = [state.measurement for state in states]
        return Comparison(
            op, self.name, list(x.shape), x.dtype.name, axis, self.bytes_moved, entries, load
        )

    def _get_timer(self, implementation: Implementation) -> Timer:
        return self.timer

    def _prepare(self, state: MeasurementState) -> None:
        """Make the first call, check its result, and set `state.call` and `state.sampler`."""
        implementation, measurement = state.implementation, state.measurement
        start = perf_counter()
        call = implementation.bind_isolated(self.case)
        result = call()
        if implementation.category != "limit":
            measurement.first_call = perf_counter() - start
            measurement.error, is_correct = implementation.check(
                self.case, implementation.to_numpy(result)
            )
            measurement.status = "ok" if is_correct else "wrong"
        state.call, state.sampler = call, timing.sample_after_warmup(call, state.timer)

    def _check_after_timing(self, state: MeasurementState) -> None:
        """Catch a stateful function that is correct only once, or fast only because it caches."""
        implementation, measurement = state.implementation, state.measurement
        if not implementation.check(self.case, implementation.to_numpy(state.call()))[1]:
            measurement.status = "wrong"
            measurement.note = "correct on the first call, but not after being timed"
        elif implementation.find_stale_result(self.case.copy()):
            measurement.status = "wrong"
            measurement.note = "returned a cached result after its input was overwritten"

    def _aggregate(self, samples: list[float]) -> float:
        return median(samples)

    def _aggregate_page_faults(self, samples: list[float]) -> float | None:
        return median(samples)


@dataclass(kw_only=True)
class SequenceBenchmark(Benchmark):
    """Times each of `timed_cases` once, and reports the mean. `case` is the largest of them."""

    timed_cases: Sequence[OpInput]
    warmup_cases: Sequence[OpInput]
    """Used for checking, compiling and warming up, so that no timed case is seen in advance."""

    @property
    def bytes_moved(self) -> int:
        return sum(case.bytes_moved for case in self.timed_cases) // len(self.timed_cases)

    def _prepare(self, state: MeasurementState) -> None:
        implementation, measurement = state.implementation, state.measurement
        checks = [case.check(implementation.evaluate(case)) for case in self.warmup_cases]
        measurement.error = max(error for error, _ in checks)
        measurement.status = "ok" if all(is_correct for _, is_correct in checks) else "wrong"
        state.call = implementation.bind(self.warmup_cases[-1])
        calls = [implementation.bind(case) for case in self.timed_cases]
        run_warmup = partial(timing.warm_up, state.call, self.timer)
        state.sampler = timing.sample_sequence(calls, self.round_count, run_warmup, state.timer)

    def _aggregate(self, samples: list[float]) -> float:
        return fmean(samples)

    def _aggregate_page_faults(self, samples: list[float]) -> float:
        return sum(samples) / len(self.timed_cases)  # each sample is a whole batch

    def make_gate_sampler(self) -> Sampler:
        """Sample the only implementation in the speed gate's rounds, without checking it."""
        [implementation] = self.implementations
        warmup_calls = [implementation.bind(case) for case in self.warmup_cases]
        calls = [implementation.bind(case) for case in self.timed_cases]
        timing.run_calls(warmup_calls)
        run_warmup = partial(timing.run_calls, warmup_calls[-20:])
        return timing.sample_sequence(calls, timing.GATE_ROUND_COUNT, run_warmup, self.timer)
