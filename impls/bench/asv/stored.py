"""Read asv's result files."""

import json
import math
from ast import literal_eval
from collections.abc import Hashable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..harness.machine import decode_version
from ..harness.serialization import wrap_parse_errors
from .commits import resolve_commit

VERSIONS_BENCHMARK = "environment.Versions.track_version"
LOAD_BENCHMARKS = ("environment.Load.track_load", "system.Load.track_load")
_MAX_COMBINATIONS = 100_000
"""Limits the memory that a damaged file can make the reader allocate."""


class _ResultFile(msgspec.Struct):
    commit_hash: str
    date: int
    params: dict[str, str | int | None]
    result_columns: list[str]
    results: dict[str, list[object]]


class _ResultRow(msgspec.Struct):
    """One benchmark. Each result column has one value for each combination of `params`."""

    params: list[list[str]]
    version: str | None = None
    result: list[float | None] | None = None
    stats_q_25: list[float | None] | None = None
    stats_q_75: list[float | None] | None = None


class BenchmarkId(NamedTuple):
    """A benchmark with one combination of its parameters."""

    name: str
    parameters: tuple[Hashable, ...]

    def __str__(self) -> str:
        """Return the form that asv prints, and matches against `--bench`."""
        parameters = ", ".join(map(repr, self.parameters))
        return f"{self.name}({parameters})" if parameters else self.name


class StoredValue(NamedTuple):
    raw: float | None
    """None if the benchmark failed, and NaN if it was skipped."""
    interquartile_range: float | None = None

    @property
    def number(self) -> float | None:
        """None if the benchmark failed or was skipped."""
        return None if self.raw is None or math.isnan(self.raw) else self.raw

    @property
    def spread(self) -> float | None:
        """The interquartile range divided by the median, if asv took several samples."""
        if self.number and self.interquartile_range is not None:
            return self.interquartile_range / self.number
        return None


FAILED = StoredValue(None)


@dataclass
class Run:
    """One commit's results, on one machine and in one environment."""

    commit: str
    date: int
    path: Path
    machine: dict[str, str]
    results: dict[BenchmarkId, StoredValue]
    benchmark_versions: dict[str, str | None]

    @property
    def package_versions(self) -> dict[str, str]:
        """Empty for results of the first release, which stored none."""
        with wrap_asv_errors(self.path):
            return {
                package: decode_version(value.number)
                for (package,), value in self.iter_results(tuple[str], VERSIONS_BENCHMARK)
                if value.number
            }

    @property
    def load(self) -> float | None:
        """The higher of the loads before and after the timed benchmarks, if they were stored."""
        loads = (self.results.get(BenchmarkId(name, ()), FAILED).number for name in LOAD_BENCHMARKS)
        return max((load for load in loads if load is not None), default=None)

    @property
    def environment(self) -> dict[str, str]:
        load = {} if self.load is None else {"load": f"{self.load:.0%}"}
        return {"commit": self.commit[:8], **self.machine, **self.package_versions, **load}

    def iter_results[T](
        self, parameter_types: type[T], *benchmark_names: str
    ) -> Iterator[tuple[T, StoredValue]]:
        """Yield parameters and values. Raise ValueError unless they match `parameter_types`."""
        for (name, parameters), value in self.results.items():
            if name in benchmark_names:
                yield msgspec.convert(parameters, parameter_types), value


def wrap_asv_errors(path: Path) -> AbstractContextManager[None]:
    return wrap_parse_errors(path, "a valid asv result file")


def _parse_parameter(text: str) -> Hashable:
    """asv stores the `repr` of each parameter."""
    try:
        [value] = {literal_eval(text)}  # the set rejects an unhashable value
    except SyntaxError, TypeError, MemoryError:
        raise ValueError(f"{text[:40]!r} is not a parameter") from None
    return value


def _parse_row(name: str, row: _ResultRow) -> Iterator[tuple[BenchmarkId, StoredValue]]:
    count = math.prod(map(len, row.params))
    columns = [
        column or [None] * min(count, _MAX_COMBINATIONS)
        for column in (row.result, row.stats_q_25, row.stats_q_75)
    ]
    if any(len(column) != count for column in columns):
        raise ValueError(f"{name} has {count} parameter combinations, but not as many results")
    combinations = product(*(map(_parse_parameter, texts) for texts in row.params))
    for parameters, value, low, high in zip(combinations, *columns, strict=True):
        yield (
            BenchmarkId(name, parameters),
            StoredValue(value, high - low if low and high else None),
        )


def _read_run(path: Path) -> Run:
    results: dict[BenchmarkId, StoredValue] = {}
    benchmark_versions = {}
    with wrap_asv_errors(path):
        file = msgspec.convert(json.loads(path.read_bytes()), _ResultFile)
        for name, values in file.results.items():
            row = msgspec.convert(dict(zip(file.result_columns, values, strict=False)), _ResultRow)
            results.update(_parse_row(name, row))
            benchmark_versions[name] = row.version
    machine = {"machine": path.parent.name}
    machine |= {key: str(value) for key, value in file.params.items() if value}
    return Run(file.commit_hash, file.date, path, machine, results, benchmark_versions)


def read_runs(directory: Path, commit: str | None, machine: str | None) -> list[Run]:
    """Return the matching runs, or raise ValueError if there is none. None matches anything."""
    paths = [path for path in directory.glob("*/*-*.json") if machine in (None, path.parent.name)]
    prefix = (resolve_commit(commit) or commit) if commit else ""
    runs = [run for run in map(_read_run, paths) if run.commit.startswith(prefix)]
    if not runs:
        query = " on ".join(filter(None, [commit or "any commit", machine]))
        raise ValueError(f"{directory} holds no asv results for {query}: run `make bench` first")
    return runs


def find_run(directory: Path, commit: str | None = None, machine: str | None = None) -> Run:
    """Return the run of `commit`, by default the newest, in the most recently used environment."""
    runs = read_runs(directory, commit, machine)
    newest = max(runs, key=lambda run: (run.date, run.path.stat().st_mtime))
    require_one_machine(run for run in runs if run.commit == newest.commit)
    return newest


def require_one_machine(runs: Iterable[Run]) -> None:
    if len(machines := sorted({run.machine["machine"] for run in runs})) > 1:
        raise ValueError(f"choose a --machine from {', '.join(machines)}")
