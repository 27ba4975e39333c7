"""Tables that compare two reports."""

from collections.abc import Callable, Sequence
from statistics import geometric_mean

from ..harness.results import Measurement, Report
from .formatting import NOT_MEASURED, Table, format_duration, format_label, format_ratio

type RowKey = tuple[str, str]

_NOISE_NOTE = "Separate runs also differ by noise. To detect a small change, use `make gate-speed`."


def _index_measurements(report: Report) -> dict[RowKey, Measurement]:
    return {
        (format_label(comparison), entry.name): entry
        for comparison in (*report.comparisons, *report.sizes, *report.calls, *report.programs)
        for entry in comparison.entries
        if entry.status != "skipped"
    }


def _format_probe_counts(report: Report) -> dict[RowKey, str]:
    return {(result.dtype, result.name): str(result.failed_probes) for result in report.overflow}


def _format_errors(report: Report) -> dict[RowKey, str]:
    entries = _index_measurements(report).items()
    return {key: f"{entry.error:.3g}" for key, entry in entries if entry.error is not None}


def _tabulate_changed_cells(
    title: str,
    names: Sequence[str],
    reports: Sequence[Report],
    format_cells: Callable[[Report], dict[RowKey, str]],
) -> Table:
    """List only the rows that both reports have, and in which they differ."""
    old, new = map(format_cells, reports)
    rows = [[*key, old[key], new[key]] for key in old if new.get(key, old[key]) != old[key]]
    shared_count = len(old.keys() & new.keys())
    note = f"{shared_count - len(rows)} are the same in both."
    if not shared_count:
        note = f"On one side or both, this was {NOT_MEASURED}."
    return Table(title, ["", "", *names], rows, [note], text_columns=(0, 1))


def _tabulate_times(names: Sequence[str], reports: Sequence[Report]) -> Table:
    old, new = map(_index_measurements, reports)
    ratios = {
        key: after / before
        for key in old.keys() & new.keys()
        if (before := old[key].median) and (after := new[key].median)
    }

    def format_cell(entry: Measurement | None) -> str:
        if entry is None:
            return NOT_MEASURED
        return entry.status.upper() if entry.is_faulty else format_duration(entry.median)

    def get_sort_key(key: RowKey) -> tuple[bool, float]:
        return not (key in new and new[key].is_faulty), -ratios.get(key, 0)

    rows = [
        [*key, format_cell(old.get(key)), format_cell(new.get(key)), format_ratio(ratios.get(key))]
        for key in sorted(old | new, key=get_sort_key)
    ]
    notes = [f"The geometric mean is {geometric_mean(ratios.values()):.2f}x."] if ratios else []
    headings = ["", "", *names, "change"]
    title = "Time, the largest increase first"
    return Table(title, headings, rows, [*notes, _NOISE_NOTE], (0, 1)).drop_empty_columns()


def tabulate_diff(names: Sequence[str], reports: Sequence[Report]) -> list[Table]:
    """Compare two reports, the older one first. `names` are their column headings."""
    old, new = (report.machine for report in reports)
    machine_rows = [
        [key, old.get(key, ""), new.get(key, ""), "" if old.get(key) == new.get(key) else "differs"]
        for key in old | new
    ]
    return [
        Table("Machine", ["", *names, ""], machine_rows, text_columns=range(4)),
        _tabulate_changed_cells("Failed overflow probes", names, reports, _format_probe_counts),
        _tabulate_changed_cells("Worst error in ULP", names, reports, _format_errors),
        _tabulate_times(names, reports),
    ]
