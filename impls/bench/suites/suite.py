"""The description of a suite."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from ..harness.benchmark import Benchmark
from .selection import Selection


class Skipped(NamedTuple):
    """Yielded instead of benchmarks that cannot run."""

    message: str


type Benchmarks = Iterator[Benchmark | Skipped]


class Suite(NamedTuple):
    section: Literal["comparisons", "calls", "programs"]
    """The field of `Report` that receives the results."""
    iter_benchmarks: Callable[[Selection], Benchmarks]
    """A generator, so that inputs are allocated one benchmark at a time."""
    empty_error: str
    """The message if no benchmark ran. `{ops}` is replaced by the selected ops."""
