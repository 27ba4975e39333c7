"""Base classes and helpers of the benchmarks."""

import gc
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import product

from . import ROOT
from .checkout.bench.harness import timing


@contextmanager
def skip_if_unsupported() -> Iterator[None]:
    """For `setup`, in which NotImplementedError makes asv skip the benchmark."""
    from .checkout.testing import UnsupportedError

    try:
        yield
    # The measured commit may lack a function, or its environment a library.
    except (UnsupportedError, ImportError) as reason:
        raise SkippedBenchmarkError(reason) from None


class SkippedBenchmarkError(NotImplementedError):
    """Distinguishes a skip from a NotImplementedError that the measured code raises."""


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """For imports and compilation, which create many objects and little garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def enable_jax_cache() -> None:
    """Keep XLA's executables on disk, by a hash of the program. Call this before importing JAX."""
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(ROOT / ".jax_cache"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def measure_all_combinations(
    measure: Callable[..., float], params: Sequence[Sequence[object]]
) -> dict[tuple[object, ...], float]:
    """For `setup_cache`, which runs in one process. An unsupported value is NaN, asv's skip.

    Each class needs its own `setup_cache`, because asv runs an inherited one only once.
    """

    def measure_or_skip(parameters: tuple[object, ...]) -> float:
        try:
            with skip_if_unsupported():
                return measure(*parameters)
        except SkippedBenchmarkError:
            return math.nan

    return {parameters: measure_or_skip(parameters) for parameters in product(*params)}


class AsvBenchmark:
    version = "1"
    """asv drops a benchmark's history when this changes. Increment it when the measurement does."""
    timeout = 600


class TimedBenchmark(AsvBenchmark):
    """A subclass defines `bind`, which maps the parameters to the call to time."""

    # Two processes differ by more than the samples of one do, so more samples would gain little.
    rounds = 1
    repeat = (3, 15, 0.2)
    sample_time = 0.004
    warmup_time = 0.05
    bind: Callable[..., timing.Call]

    def setup(self, *parameters: object) -> None:
        if not hasattr(self, "call"):  # asv calls setup again before each sample
            enable_jax_cache()
            if "python" in parameters:  # one call can take longer than all samples of another
                self.repeat, self.min_run_count = (1, *self.repeat[1:]), 1
            with skip_if_unsupported(), pause_garbage_collection():
                self.call = self.bind(*parameters)
                self.call()  # compiles

    def make_gate_sampler(self, *parameters: object) -> timing.Sampler:
        self.setup(*parameters)
        return timing.sample_briefly(self.call)
