"""Tables of times and speedups."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from ...testing.accuracy import MAX_ULPS
from ..cases import fit, linear, segments
from ..harness.names import FRAMEWORK_PEERS, ON_JAX_ARRAYS, TOP_LEVEL, format_threads_name
from ..harness.results import Comparison, Measurement, compute_mean_speedup, compute_speedups
from .formatting import (
    NOT_MEASURED,
    Table,
    format_duration,
    format_label,
    format_number,
    format_ratio,
)


def format_time(entry: Measurement | None) -> str:
    """Return the median, or the reason why there is none."""
    if entry and entry.is_faulty and not entry.median:
        return entry.status
    return format_duration(entry.median if entry else None) or NOT_MEASURED


def _format_time_cells(entry: Measurement) -> list[str]:
    """Return the "median" and "spread" cells."""
    spread = "" if entry.spread is None else f"{entry.spread:.0%}"
    return [format_time(entry), spread]


def _format_page_faults(entry: Measurement) -> str:
    return "" if entry.page_faults is None else f"{entry.page_faults:.0f}"


def _format_error(op: str, error: float | None) -> str:
    if error is None:
        return ""
    if op == fit.OP:
        return f"{error:.6g}"
    return f"{error:.0f}+" if error >= MAX_ULPS else f"{error:.1f}"


def tabulate_comparison(comparison: Comparison) -> Table:
    is_fit = comparison.op == fit.OP
    baseline = "scikit-learn" if is_fit else "numpy"
    if comparison.get_median(baseline) is None and (peer := comparison.get_fastest_peer()):
        baseline = peer.name

    def format_bandwidth(entry: Measurement) -> str:
        if not entry.median or not comparison.bytes_moved:
            return ""
        is_copy = entry.kind == "limit"
        byte_count = 2 * comparison.input_bytes if is_copy else comparison.bytes_moved
        return format_number(byte_count / entry.median / 1e9)

    entries = sorted(
        comparison.entries,
        key=lambda entry: (entry.is_ranked and entry.is_faulty, entry.median or math.inf),
    )
    rows = [
        [
            entry.name,
            *_format_time_cells(entry),
            format_ratio(comparison.compute_speedup(entry.name, baseline)),
            format_bandwidth(entry),
            _format_page_faults(entry),
            "" if entry.working_bytes is None else format_number(entry.working_bytes / 1e6),
            _format_error(comparison.op, entry.error),
            format_duration(entry.first_call),
        ]
        for entry in entries
    ]
    error_heading = "objective" if is_fit else "worst ULP"
    headings = [
        "",
        "median",
        "spread",
        f"vs {baseline}",
        "GB/s",
        "page faults",
        "working MB",
        error_heading,
        "first call",
    ]
    notes = [
        f"{entry.name} {entry.status}: {entry.note or 'not ranked'}"
        for entry in entries
        if entry.status != "ok"
    ]
    if all(entry.error is None for entry in entries):
        notes.append(f"The error was {NOT_MEASURED}.")
    name = f"{comparison.name}, " if comparison.name else ""
    title = f"{comparison.op}: {name}{comparison.workload}"
    return Table(title, headings, rows, notes).drop_empty_columns()


def _get_workload_and_op(comparison: Comparison) -> tuple[str, str]:
    """The shape alone identifies no linear layer, dataset or segments, so those use their name."""
    if comparison.op in linear.OPS:
        return f"{comparison.workload}, {comparison.name.partition(',')[0]}", comparison.op
    is_named = comparison.op in (fit.OP, *segments.OPS)
    return comparison.name if is_named else str(comparison.workload), comparison.op


def _get_call_and_size(comparison: Comparison) -> tuple[str, str]:
    call_name, _, size_name = comparison.name.rpartition(": ")
    return call_name, size_name


def _pivot_comparisons(
    comparisons: Sequence[Comparison],
    format_cell: Callable[[Comparison], str],
    get_row_and_column: Callable[[Comparison], tuple[str, str]] = _get_workload_and_op,
) -> tuple[dict[str, list[Comparison]], list[list[str]]]:
    """Return the comparisons of each column by heading, and the formatted rows."""
    columns: dict[str, list[Comparison]] = {}
    rows: dict[str, dict[str, str]] = {}
    for comparison in comparisons:
        row, column = get_row_and_column(comparison)
        columns.setdefault(column, []).append(comparison)
        rows.setdefault(row, {})[column] = format_cell(comparison)
    return columns, [
        [row, *(cells.get(column, NOT_MEASURED) for column in columns)]
        for row, cells in rows.items()
    ]


def tabulate_winners(comparisons: Sequence[Comparison]) -> Table:
    def format_cell(comparison: Comparison) -> str:
        if winner := comparison.get_winner():
            return f"{winner.name}, {format_duration(winner.median)}"
        return "none" if any(entry.is_faulty for entry in comparison.entries) else NOT_MEASURED

    columns, rows = _pivot_comparisons(comparisons, format_cell)
    lines = [["", *columns], *rows]
    if len(columns) > len(rows):  # transpose, so that the longer dimension is vertical
        lines = [*map(list, zip(*lines, strict=True))]
    return Table("Which backend wins where", lines[0], lines[1:])


def format_peer_speedup(comparison: Comparison, name: str) -> str:
    """Return the speedup over the fastest peer and that peer's name, or "" without either."""
    peer, speedup = comparison.get_fastest_peer(name), comparison.compute_speedup(name)
    return f"{format_ratio(speedup)} {peer.name}" if peer and speedup else ""


def _format_speedup_cell(name: str, comparison: Comparison) -> str:
    parts = format_time(comparison.get_entry(name)), format_peer_speedup(comparison, name)
    return ", ".join(filter(None, parts))


def _format_mean_row(columns: dict[str, list[Comparison]], name: str) -> list[str]:
    means = (compute_mean_speedup(column, name) for column in columns.values())
    return ["geometric mean", *map(format_ratio, means)]


def _summarize_speedups(comparisons: Sequence[Comparison], name: str) -> list[str]:
    timed = [comparison for comparison in comparisons if comparison.compute_speedup(name)]
    if not timed:
        return []
    worst = min(timed, key=lambda comparison: comparison.compute_speedup(name) or 0)
    return [
        f"Over all {len(timed)} cells: {format_ratio(compute_mean_speedup(timed, name))}. "
        f"The worst: {format_ratio(worst.compute_speedup(name))} "
        f"({worst.name or worst.op}, {worst.workload})."
    ]


def describe_failures(comparisons: Sequence[Comparison], names: Sequence[str] = ()) -> list[str]:
    """Return a note for each faulty entry, restricted to `names` if that is not empty."""
    return [
        f"{entry.name} {entry.status} on {format_label(comparison)}. {entry.note}".rstrip()
        + (" Its time counts." if entry.median else "")
        for comparison in comparisons
        for entry in comparison.entries
        if entry.is_faulty and (not names or entry.name in names)
    ]


def tabulate_calls(comparisons: Sequence[Comparison]) -> Table:
    format_cell = partial(_format_speedup_cell, TOP_LEVEL)
    columns, rows = _pivot_comparisons(comparisons, format_cell, _get_call_and_size)
    rows.append(_format_mean_row(columns, TOP_LEVEL))
    notes = _summarize_speedups(comparisons, TOP_LEVEL) + describe_failures(comparisons)
    title = "Each call: its time, and its speed against the fastest peer"
    return Table(title, ["", *columns], rows, notes)


def _tabulate_speedups(
    comparisons: Sequence[Comparison], name: str, baseline_description: str, notes: list[str]
) -> Table:
    columns, rows = _pivot_comparisons(comparisons, partial(_format_speedup_cell, name))
    minima = (min(compute_speedups(column, name), default=None) for column in columns.values())
    rows += [_format_mean_row(columns, name), ["worst", *map(format_ratio, minima)]]
    title = f"{name}: its time, and its speed against {baseline_description}"
    return Table(title, ["", *columns], rows, _summarize_speedups(comparisons, name) + notes)


def tabulate_backend_speedups(comparisons: Sequence[Comparison], name: str) -> Table:
    pairs = [(name, "torch"), (name, "copy"), ("numpy", "scipy"), (ON_JAX_ARRAYS, "jax.nn")]
    notes = [
        f"{backend} against {baseline}: {format_ratio(speedup)}."
        for backend, baseline in dict.fromkeys(pairs)
        if (speedup := compute_mean_speedup(comparisons, backend, baseline))
    ]
    return _tabulate_speedups(comparisons, name, "the fastest peer", notes)


def tabulate_framework_speedups(comparisons: Sequence[Comparison], name: str) -> Table:
    names = {entry.name for comparison in comparisons for entry in comparison.entries}
    peers = [peer for peer in FRAMEWORK_PEERS[name] if peer in names] or FRAMEWORK_PEERS[name]
    baseline = f"the fastest of {', '.join(peers)}" if len(peers) > 1 else peers[0]
    notes = describe_failures(comparisons, [name, *peers])
    return _tabulate_speedups(comparisons, name, baseline, notes)


def tabulate_thread_scaling(comparisons: Sequence[Comparison]) -> Table:
    def format_cell(comparison: Comparison, name: str) -> str:
        speedup = comparison.compute_speedup(name, format_threads_name(1))
        return ", ".join(
            filter(None, [format_time(comparison.get_entry(name)), format_ratio(speedup)])
        )

    names = list(dict.fromkeys(entry.name for row in comparisons for entry in row.entries))
    rows = [
        [format_label(comparison), *(format_cell(comparison, name) for name in names)]
        for comparison in comparisons
    ]
    title = "Thread scaling: the time, and the speedup over one thread"
    return Table(title, ["", *names], rows, describe_failures(comparisons))


def tabulate_programs(comparisons: Sequence[Comparison]) -> Table:
    def format_row(comparison: Comparison, entry: Measurement) -> list[str]:
        def format_speedup(baseline: str) -> str:
            return format_ratio(comparison.compute_speedup(entry.name, baseline))

        fastest_peer = comparison.get_fastest_peer()
        counterpart = FRAMEWORK_PEERS[entry.name][0] if entry.name in FRAMEWORK_PEERS else None
        return [
            f"{comparison.op}, {comparison.name}" if entry is comparison.entries[0] else "",
            entry.name,
            *_format_time_cells(entry),
            f"{format_speedup(counterpart)} {counterpart}" if counterpart and entry.median else "",
            format_speedup(fastest_peer.name) if fastest_peer else "",
            _format_page_faults(entry),
            "" if entry.error is None else f"{entry.error:.7g}",
        ]

    speedup_headings = ["vs the same without", "vs the fastest without"]
    return Table(
        "Whole programs, with impls and without",
        ["", "", "median", "spread", *speedup_headings, "page faults", "loss"],
        [
            format_row(comparison, entry)
            for comparison in comparisons
            for entry in comparison.entries
        ],
        describe_failures(comparisons),
        text_columns=(0, 1),
    ).drop_empty_columns()
