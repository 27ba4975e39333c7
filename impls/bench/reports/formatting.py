"""The table type that the terminal and the HTML page share, and the formats of numbers."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from ..harness.results import Comparison

NOT_MEASURED = "not measured"


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]
    notes: Sequence[str] = ()
    text_columns: Sequence[int] = (0,)
    """The indices of the left-aligned columns."""

    def drop_empty_columns(self) -> Self:
        kept = [
            index for index in range(len(self.headings)) if any(row[index] for row in self.rows)
        ]
        return self._replace(
            headings=[self.headings[index] for index in kept],
            rows=[[row[index] for index in kept] for row in self.rows],
            text_columns=[kept.index(index) for index in self.text_columns if index in kept],
        )


def format_number(value: float) -> str:
    """Format with at least three significant digits."""
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("µs", 1e-6)
    return f"{format_number(seconds / scale)} {unit}"


def format_ratio(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.2f}x" if value >= 0.1 else f"{value:.2g}x"


def format_label(comparison: Comparison) -> str:
    return ", ".join(filter(None, [comparison.name, comparison.op, str(comparison.workload)]))
