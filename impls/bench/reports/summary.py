"""Choose the summary tables of a report, and name its winner."""

from collections import Counter
from collections.abc import Sequence

from ..cases import fit
from ..harness.names import (
    FRAMEWORK_PEERS,
    ON_DEVICE,
    ON_JAX_ARRAYS,
    format_threads_name,
    is_contrib,
)
from ..harness.results import Comparison, Report, compute_mean_speedup
from ..implementations.candidates import get_function_name
from ..implementations.references import format_import_statement
from . import speed
from .device import tabulate_device
from .formatting import NOT_MEASURED, Table
from .overflow import tabulate_overflow


def tabulate_machine(report: Report) -> Table:
    rows = [list(item) for item in report.machine.items()]
    return Table("Machine", ["", ""], rows, text_columns=(0, 1))


def drop_framework_only(comparisons: Sequence[Comparison]) -> list[Comparison]:
    """Drop the comparisons in which impls ran only inside PyTorch or JAX."""
    return [
        comparison
        for comparison in comparisons
        if comparison.has_ranked_entries
        or not any(entry.name in FRAMEWORK_PEERS for entry in comparison.entries)
    ]


def _find_overall_winner(comparisons: Sequence[Comparison]) -> str | None:
    """Return the name that wins the most comparisons."""
    winners = (comparison.get_winner() for comparison in comparisons)
    win_counts = Counter(winner.name for winner in winners if winner)
    return max(win_counts, key=win_counts.__getitem__, default=None)


def _select_comparisons(report: Report, name: str) -> list[Comparison]:
    return [comparison for comparison in report.comparisons if comparison.get_entry(name)]


def tabulate_summaries(report: Report) -> list[Table]:
    tables = [tabulate_overflow(report.overflow)] if report.overflow else []
    if comparisons := _select_comparisons(report, ON_DEVICE):
        return tables + tabulate_device(comparisons)
    if comparisons := _select_comparisons(report, format_threads_name(1)):
        return [*tables, speed.tabulate_thread_scaling(comparisons)]
    comparisons = drop_framework_only(report.comparisons)
    if len(comparisons) > 1:
        winner = _find_overall_winner(comparisons)
        name = winner or ON_JAX_ARRAYS  # --device without ON_DEVICE ranks no entry
        if compute_mean_speedup(comparisons, name):
            tables.append(speed.tabulate_backend_speedups(comparisons, name))
        elif winner:
            tables.append(speed.tabulate_winners(comparisons))
    for name in FRAMEWORK_PEERS:
        if comparisons := _select_comparisons(report, name):
            tables.append(speed.tabulate_framework_speedups(comparisons, name))
    if report.calls:
        tables.append(speed.tabulate_calls(report.calls))
    if report.programs:
        tables.append(speed.tabulate_programs(report.programs))
    return tables


def _format_import(name: str, function_name: str) -> str:
    if ":" in name:
        return format_import_statement(name)
    if is_contrib(name):
        return f"from impls.{name} import {function_name}"
    if function_name == fit.OP:
        return f'import impls; model = impls.SoftmaxRegression(backend="{name}")'
    return f'import impls; {function_name} = impls.backend("{name}").{function_name}'


def format_verdict(report: Report) -> str:
    """Name the winner and the line that imports it. Return "" if the report ranks nothing."""
    comparisons = [comparison for comparison in report.comparisons if comparison.has_ranked_entries]
    if not (report.comparisons or report.calls or report.programs):
        return f"No winner: the standard workloads were {NOT_MEASURED}."
    if not comparisons:
        return ""
    name = _find_overall_winner(comparisons)
    if name is None:
        return "No winner: no backend was both correct and timed."
    ops_won = [
        comparison.op
        for comparison in comparisons
        if (winner := comparison.get_winner()) and winner.name == name
    ]
    statement = _format_import(name, get_function_name(ops_won[0]))
    score = f"{len(ops_won)} of {len(comparisons)}"
    return f"Winner: {name}, fastest on {score}. To use it:\n\n    {statement}"
