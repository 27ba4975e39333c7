"""Render a history as tables, and as a self-contained HTML page with charts."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..harness.load import MAX_IDLE_LOAD
from ..harness.machine import DEPENDENCIES
from ..reports import charts
from ..reports.formatting import NOT_MEASURED, Table, format_duration
from ..reports.page import render_document, render_table
from .conversion import ACCURACY_BENCHMARK, OVERFLOW_BENCHMARK, WORKLOADS_BENCHMARK
from .history import History, Step
from .stored import BenchmarkId

NO_STEPS_MESSAGE = "There is no step of 5% or more that exceeds its uncertainty."

_ASV_CONFIG = Path("asv.conf.json")
_PACKAGES = ("python", *DEPENDENCIES)


def _describe_commit(history: History, index: int) -> str:
    commit = history.runs[index].commit
    return f"{commit[:8]} {history.subjects.get(commit, '')}".rstrip()


def _get_versions(history: History, index: int) -> dict[str, str]:
    environment = history.runs[index].environment
    return {package: environment[package] for package in _PACKAGES if package in environment}


def _format_step(benchmark: BenchmarkId, step: Step) -> list[str]:
    is_time = "time" in benchmark.name.rpartition(".")[2]
    values = (
        format_duration(value) if is_time else f"{value:.4g}" for value in (step.before, step.after)
    )
    ratio = step.after / step.before if step.before else None
    change = "" if ratio is None else f"{ratio:.2f}x +/- {ratio * step.uncertainty:.2f}"
    return ["WORSE" if step.after > step.before else "better", str(benchmark), *values, change]


def tabulate_steps(history: History) -> dict[int, Table]:
    """Return a table for each commit that has steps, by commit index, newest first."""
    rows: dict[int, list[list[str]]] = {}
    for benchmark, step in history.steps:
        rows.setdefault(step.commit_index, []).append(_format_step(benchmark, step))
    tables = {}
    for index in sorted(rows, reverse=True):
        old, new = _get_versions(history, index - 1), _get_versions(history, index)
        notes = [f"The last commit measured before it is {_describe_commit(history, index - 1)}"]
        notes += [
            f"{package} went from {old[package]} to {version}."
            for package, version in new.items()
            if old.get(package, version) != version
        ]
        notes += [
            f"Warning: the machine's load was {run.load:.0%} when {run.commit[:8]} was measured."
            for run in history.runs[index - 1 : index + 1]
            if run.load and run.load > MAX_IDLE_LOAD
        ]
        title = f"Steps at {_describe_commit(history, index)}"
        headings = ["", "", "before", "after", "change"]
        table = Table(title, headings, sorted(rows[index]), notes, text_columns=(0, 1))
        tables[index] = table.drop_empty_columns()
    return tables


def tabulate_commits(history: History) -> Table:
    environments = [run.environment for run in history.runs]
    keys = [key for key in (*_PACKAGES, "load") if any(key in values for values in environments)]
    rows = [
        [_describe_commit(history, index), *(environment.get(key, NOT_MEASURED) for key in keys)]
        for index, environment in enumerate(environments)
    ]
    title = f"Commits measured on {history.runs[-1].machine['machine']}"
    return Table(title, ["", *keys], rows[::-1], text_columns=range(len(keys) + 1))


class _Chart(NamedTuple):
    title: str
    unit: str
    benchmark_name: str
    parameter_prefix: tuple[object, ...]
    reduce: Callable[[list[float]], float]


def _iter_charts(history: History) -> Iterator[_Chart]:
    workloads = [
        parameters[0] for name, parameters in history.series if name == WORKLOADS_BENCHMARK
    ]
    for workload in dict.fromkeys(workloads):
        yield _Chart(f"Softmax on {workload}", "seconds", WORKLOADS_BENCHMARK, (workload,), max)
    title = "Overflow, in all functions and dtypes"
    yield _Chart(title, "failed probes", OVERFLOW_BENCHMARK, (), sum)
    yield _Chart("Softmax's worst error", "ULP", ACCURACY_BENCHMARK, ("softmax",), max)


def render_history_page(history: History) -> str:
    """Link each step in a chart to its commit's table, and that to asv's `show_commit_url`."""
    config = json.loads(_ASV_CONFIG.read_bytes()) if _ASV_CONFIG.exists() else {}
    commit_url = config.get("show_commit_url", "")
    commits, tables = [run.commit for run in history.runs], tabulate_steps(history)
    anchors = [f"#{commit if i in tables else 'commits'}" for i, commit in enumerate(commits)]
    figures = []
    for title, unit, name, prefix, reduce in _iter_charts(history):
        series_by_backend = history.aggregate_by_backend(name, prefix, reduce)
        series_by_backend.pop("naive", None)  # the control's count would flatten the other lines
        step_links = {
            backend: {i: anchors[i] for i in history.find_step_indices(name, prefix, backend)}
            for backend in series_by_backend
        }
        if series_by_backend:
            svg = charts.render_history_chart(title, unit, series_by_backend, commits, step_links)
            figures.append(f"<figure>{svg}</figure>")
    fragments = [
        "<p>Lower is better. A circle marks a step beyond the noise, and links to its commit.</p>",
        f"<div class=charts>{''.join(figures)}</div>",
    ]
    for index, table in tables.items():
        url = commit_url and commit_url + commits[index]
        fragments.append(render_table(table, commits[index], url))
    if not tables:
        fragments.append(f"<p>{NO_STEPS_MESSAGE}</p>")
    fragments.append(render_table(tabulate_commits(history), "commits"))
    return render_document("Softmax over the commits", fragments)
