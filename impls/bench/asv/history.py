"""One machine's stored results over the commits, and the step changes that asv detects in them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from statistics import median, stdev
from typing import NamedTuple

from asv import step_detect

from .commits import get_subjects
from .stored import (
    FAILED,
    LOAD_BENCHMARKS,
    VERSIONS_BENCHMARK,
    BenchmarkId,
    Run,
    read_runs,
    require_one_machine,
)

_MIN_STEP_RATIO = 1.05
"""The threshold of asv's own regressions page."""
_METADATA_BENCHMARKS = (VERSIONS_BENCHMARK, *LOAD_BENCHMARKS)

type Series = list[float | None]
"""One value for each commit, or None where it was not measured."""


class Step(NamedTuple):
    commit_index: int
    """The first measured commit that has the new value."""
    before: float
    after: float
    uncertainty: float
    """Relative to `after / before`."""


def _estimate_noise(values: Series, spreads: Series) -> float | None:
    """Return the relative noise of commits with one true value, or None if there is no estimate.

    It is the scatter between the commits or the spread within one, whichever is larger.
    """
    measured = [value for value in values if value is not None]
    estimates = []
    if len(measured) > 1:
        estimates.append(stdev(measured) / (median(measured) or 1))
    if known_spreads := [spread for spread in spreads if spread is not None]:
        estimates.append(median(known_spreads))
    return max(estimates, default=None)


def detect_steps(series: Series, spreads: Series) -> list[Step]:
    """Return the steps that exceed their uncertainty. `spreads` holds each value's relative IQR."""
    if sum(value is not None for value in series) < 2:
        return []
    # asv returns the constant ranges, each as (start, stop, value, minimum, error).
    levels = [
        (start, value, _estimate_noise(series[start:stop], spreads[start:stop]))
        for start, stop, value, *_ in step_detect.detect_steps(series)
    ]
    steps = []
    for (_, before, old_noise), (index, after, new_noise) in pairwise(levels):
        if noises := [noise for noise in (old_noise, new_noise) if noise is not None]:
            uncertainty = math.hypot(noises[0], noises[-1])  # one side may stand in for the other
            if max(before, after) > max(_MIN_STEP_RATIO, 1 + uncertainty) * min(before, after):
                steps.append(Step(index, before, after, uncertainty))
    return steps


def _is_selected(benchmark: BenchmarkId, name: str, parameter_prefix: tuple[object, ...]) -> bool:
    prefix = benchmark.parameters[: len(parameter_prefix)]
    return benchmark.name == name and prefix == parameter_prefix


@dataclass
class History:
    runs: list[Run]
    """Oldest first."""
    subjects: dict[str, str]
    """Commit subjects by hash."""

    @cached_property
    def series(self) -> dict[BenchmarkId, Series]:
        """As in asv, results of an earlier version of a benchmark are dropped."""
        latest = {
            name: version for run in self.runs for name, version in run.benchmark_versions.items()
        }
        series: dict[BenchmarkId, Series] = {}
        for index, run in enumerate(self.runs):
            for benchmark, value in run.results.items():
                is_current = run.benchmark_versions[benchmark.name] == latest[benchmark.name]
                if (
                    is_current
                    and value.number is not None
                    and benchmark.name not in _METADATA_BENCHMARKS
                ):
                    series.setdefault(benchmark, [None] * len(self.runs))[index] = value.number
        return series

    @cached_property
    def steps(self) -> list[tuple[BenchmarkId, Step]]:
        return [
            (benchmark, step)
            for benchmark, series in self.series.items()
            for step in detect_steps(series, self._get_spreads(benchmark))
        ]

    def _get_spreads(self, benchmark: BenchmarkId) -> Series:
        if benchmark.name.startswith("correctness."):  # deterministic
            return [0.0] * len(self.runs)
        return [run.results.get(benchmark, FAILED).spread for run in self.runs]

    def find_step_indices(
        self, name: str, parameter_prefix: tuple[object, ...], backend: str
    ) -> set[int]:
        """Return the commit indices of the steps behind one series of `aggregate_by_backend`."""
        return {
            step.commit_index
            for benchmark, step in self.steps
            if _is_selected(benchmark, name, parameter_prefix)
            and benchmark.parameters[-1] == backend
        }

    def aggregate_by_backend(
        self,
        name: str,
        parameter_prefix: tuple[object, ...],
        reduce: Callable[[list[float]], float],
    ) -> dict[str, Series]:
        """Reduce the series of `name` that match `parameter_prefix` to one per backend."""
        groups: dict[str, list[Series]] = {}
        for benchmark, series in self.series.items():
            if _is_selected(benchmark, name, parameter_prefix):
                groups.setdefault(str(benchmark.parameters[-1]), []).append(series)

        def reduce_measured(values: Sequence[float | None]) -> float | None:
            measured = [value for value in values if value is not None]
            return reduce(measured) if measured else None

        return {
            backend: [*map(reduce_measured, zip(*group, strict=True))]
            for backend, group in groups.items()
        }


def read_history(directory: Path, machine: str | None = None) -> History:
    """For a commit with several environments, use the most recently run."""
    all_runs = sorted(read_runs(directory, None, machine), key=lambda run: run.path.stat().st_mtime)
    require_one_machine(all_runs)
    runs = {run.commit: run for run in all_runs}
    subjects = get_subjects(runs)
    if runs.keys() <= subjects.keys():
        return History([runs[commit] for commit in subjects if commit in runs], subjects)
    return History(sorted(runs.values(), key=lambda run: run.date), subjects)
