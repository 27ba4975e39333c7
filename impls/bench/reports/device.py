"""The summary tables of `compare --device`."""

from collections.abc import Sequence

from ..harness.names import HOST_OVERHEAD, MATRIX_PRODUCTS, ON_DEVICE, ON_DEVICE_WITH_AUTOGRAD
from ..harness.results import Comparison
from .formatting import Table, format_ratio
from .speed import describe_failures, format_peer_speedup, format_time


def _format_copy_share(comparison: Comparison) -> str:
    speedup = comparison.compute_speedup(ON_DEVICE, "copy")
    if not speedup or comparison.name == HOST_OVERHEAD:
        return ""
    return f"{speedup * comparison.bytes_moved / (2 * comparison.input_bytes):.0%}"


def _format_working_memory(comparison: Comparison) -> str:
    entry = comparison.get_entry(ON_DEVICE)
    if entry is None or entry.working_bytes is None:
        return ""
    return format_ratio(entry.working_bytes / comparison.input_bytes)


def _format_cells(comparison: Comparison) -> dict[str, str]:
    def format_speedup(name: str, baseline: str) -> str:
        return format_ratio(comparison.compute_speedup(name, baseline))

    return {
        "": ", ".join(filter(None, [comparison.name, str(comparison.workload)])),
        "time": format_time(comparison.get_entry(ON_DEVICE)),
        "of the copy's GB/s": _format_copy_share(comparison),
        "vs the fastest peer": format_peer_speedup(comparison, ON_DEVICE),
        "vs torch": format_speedup(ON_DEVICE, "torch"),
        "with autograd, vs torch": format_speedup(ON_DEVICE_WITH_AUTOGRAD, "torch"),
        "time / matrix products": format_speedup(MATRIX_PRODUCTS, ON_DEVICE),
        "memory / logits": _format_working_memory(comparison),
    }


def tabulate_device(comparisons: Sequence[Comparison]) -> list[Table]:
    """Return a table for each op."""
    tables = []
    for op in dict.fromkeys(comparison.op for comparison in comparisons):
        selected = [comparison for comparison in comparisons if comparison.op == op]
        cells = [*map(_format_cells, selected)]
        rows = [[*row.values()] for row in cells]
        table = Table(f"{ON_DEVICE}: {op}", [*cells[0]], rows, describe_failures(selected))
        tables.append(table.drop_empty_columns())
    return tables
