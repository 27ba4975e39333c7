"""Describe each failure, and state the verdict with its coverage."""

from collections.abc import Iterator

import numpy as np

from .comparison import MAX_PRINTED_ELEMENTS
from .examples import Example
from .runner import CheckReport, Finding

_SCENARIOS = {
    "reused input": "after a call with other values in the same arrays",
    "later call": "read after a later call with other arrays",
    "filled memory": "with uninitialized memory set to NaN",
    "late input": "on a side stream that writes the input late",
    "busy streams": "on a side stream, while all others are busy",
}


def format_array(array: np.ndarray) -> str:
    """Format on one line, with the fewest digits that identify each value."""
    text = np.array2string(
        array, separator=", ", threshold=MAX_PRINTED_ELEMENTS, edgeitems=2, formatter={"all": str}
    )
    return " ".join(text.split())


def _describe_input(example: Example) -> Iterator[tuple[str, str]]:
    case = example.case
    arguments = [
        f"{name}={format_array(value) if isinstance(value, np.ndarray) else repr(value)}"
        for name, value in case.get_named_inputs().items()
    ]
    axis = [] if example.class_count else [f"axis={case.axis}"]
    yield "input", f"{case.function}({', '.join(arguments + axis)})"
    details = [f"{' x '.join(map(str, case.x.shape))} {case.x.dtype}"]
    if example.class_count:
        details.append(f"{example.class_count} classes")
    for layout, subject in zip(
        example.layouts, (case.argument_names[0], "other arrays"), strict=True
    ):
        if layout != "contiguous":
            details.append(f"{subject} {layout}")
    if example.has_backward:
        details.append("backward with random cotangents")
    if example.scenario != "single":
        details.append(_SCENARIOS[example.scenario])
    yield "", ", ".join(details)


def _iter_details(finding: Finding) -> Iterator[tuple[str, str]]:
    """Yield the label and text of each line of a paragraph."""
    failure = finding.failure
    assert finding.example and failure
    yield from _describe_input(finding.example)
    if failure.location:
        yield "at", failure.location
    if failure.expected is not None and failure.actual is not None:
        is_moved = finding.example.case.axis not in (-1, finding.example.x.ndim - 1)
        note = " (row by row)" if is_moved and failure.expected.ndim > 1 else ""
        yield "expected", format_array(failure.expected) + note
        yield "actual", format_array(failure.actual)
    if failure.message:
        yield "actual", failure.message
    if finding.cause:
        yield "cause", finding.cause


def describe_failures(report: CheckReport) -> Iterator[str]:
    """Yield one paragraph for each distinct failure, with FAIL before WARN."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in sorted(report.findings, key=lambda finding: finding.status != "FAIL"):
        if finding.failure:
            assert finding.example
            key = (
                finding.cause
                or finding.failure.message
                or next(_describe_input(finding.example))[1]
            )
            groups.setdefault((finding.status, key), []).append(finding)
    for (status, _), group in groups.items():
        check_names = ", ".join(dict.fromkeys(finding.check_name for finding in group))
        smallest = min(group, key=lambda finding: finding.example.x.size if finding.example else 0)
        lines = (f"  {label:<9} {text}" for label, text in _iter_details(smallest))
        yield "\n".join([f"{status}: {check_names}", *lines])


def is_passing(report: CheckReport, is_strict: bool) -> bool:
    return report.status == "PASS" or (report.status == "WARN" and not is_strict)


def format_verdict(name: str, report: CheckReport, is_strict: bool) -> str:
    settings = report.settings
    dtypes = dict.fromkeys(f.dtype for f in report.findings if f.status != "UNSUPPORTED")
    scope = [f"in {', '.join(dtypes)}"]
    scope += [f"on {settings.device}"] * (settings.device != "cpu")
    scope += ["quick"] * settings.is_quick
    gradients = "tested" if report.has_tested_gradients else "not tested"
    status = "PASS" if is_passing(report, is_strict) else "FAIL"
    lines = [
        f"{status}: {name} as {report.op}, {', '.join(scope)}",
        f"{report.case_count:,} cases, longest row {report.max_row_length:,}, "
        f"most rows {report.max_row_count:,}, gradients {gradients}.",
        *report.notes,
    ]
    if report.status == "WARN":
        lines.append(
            f"It has warnings, which {'fail' if is_strict else 'would fail'} a strict check."
        )
    return "\n  ".join(lines)
