"""The table of overflow probes."""

from collections.abc import Sequence

from ..conformance.overflow import CONFIDENT_ROW, SPECIAL_ROWS, is_special_output_correct
from ..harness.results import OverflowResult
from .formatting import Table

_DTYPE_MAXIMA = {
    "float16": 65504,
    "bfloat16": 3.389e38,
    "float32": 3.4028e38,
    "float64": 1.7976e308,
}
"""Rounded down. They are listed here so that reading results does not need ml_dtypes."""
_SPECIAL_LABELS = (*SPECIAL_ROWS, CONFIDENT_ROW)
_PROBE_NOTE = "Each probe is a row [v, v, v - 1], for v of either sign up to the dtype's largest."
_SPECIAL_NOTE = "The special rows should give 0 1, then 0 0, then nan nan, then -4.25e-18."


def _format_range(result: OverflowResult) -> str:
    if result.highest is None or result.lowest is None:
        return ""
    if min(result.highest, -result.lowest) < _DTYPE_MAXIMA[result.dtype]:
        return f"{result.lowest:.5g} to {result.highest:.5g}"
    return "any, in a short row alone" if result.failed_probes else "any"


def _format_special_output(result: OverflowResult, label: str) -> str:
    output = result.special.get(label, "")
    if output in ("", "-"):
        return ""
    return "ok" if is_special_output_correct(label, output, result.dtype) else f"WRONG: {output}"


def _format_cells(result: OverflowResult) -> tuple[str, ...]:
    total = f" of {result.probes}" if result.probes else ""
    failures = f"WRONG: {result.failed_probes}{total}" if result.failed_probes else "none"
    special = (_format_special_output(result, label) for label in _SPECIAL_LABELS)
    return failures, _format_range(result), *special


def _make_rows(results: Sequence[OverflowResult]) -> list[list[str]]:
    """List failures first. Implementations and dtypes with identical cells share a row."""
    groups: dict[tuple[str, ...], dict[str, list[str]]] = {}
    for result in sorted(results, key=lambda result: not result.failed_probes):
        groups.setdefault(_format_cells(result), {}).setdefault(result.name, []).append(
            result.dtype
        )
    dtype_count = len({result.dtype for result in results})
    rows = []
    for cells, dtypes_by_name in groups.items():
        names_by_dtypes: dict[tuple[str, ...], list[str]] = {}
        for name, dtypes in dtypes_by_name.items():
            names_by_dtypes.setdefault(tuple(dtypes), []).append(name)
        for shared_dtypes, names in names_by_dtypes.items():
            dtype_cell = (
                "all" if len(shared_dtypes) == dtype_count > 1 else ", ".join(shared_dtypes)
            )
            rows.append([", ".join(names), dtype_cell, *cells])
    return rows


def tabulate_overflow(results: Sequence[OverflowResult]) -> Table:
    headings = ["", "dtype", "failed probes", "right for v", *_SPECIAL_LABELS]
    rows = _make_rows(results)
    columns = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    examples: dict[str, str] = {}
    for result in sorted(results, key=lambda result: result.dtype != "float32"):
        if result.example:
            examples.setdefault(result.name, f"{result.name}, in {result.dtype}: {result.example}")
    has_special_rows = any(result.special for result in results)
    return Table(
        f"Overflow: {sum(result.failed_probes for result in results):,} failed probes",
        [headings[index] for index in columns],
        [[row[index] for index in columns] for row in rows],
        [_PROBE_NOTE, *examples.values(), *([_SPECIAL_NOTE] if has_special_rows else [])],
        text_columns=range(len(columns)),
    )
