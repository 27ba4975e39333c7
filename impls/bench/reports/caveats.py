"""Warnings about times that should not be taken at face value."""

from collections.abc import Iterator, Sequence

from ..harness.load import MAX_IDLE_LOAD
from ..harness.names import TOP_LEVEL_VARIANTS
from ..harness.results import Comparison, Measurement, Report
from .formatting import format_label

_MIN_PAGE_FAULT_EXCESS = 100
"""Fewer additional page faults per call cost less than about 0.1 ms."""
_MAX_EXAMPLES = 3

type _Pair = tuple[Measurement, Measurement]


def _iter_ranked_pairs(comparison: Comparison) -> Iterator[_Pair]:
    """Yield the pairs whose order the reports state: the winner or impls, and its baseline."""
    timed = sorted(
        (entry for entry in comparison.entries if entry.median and entry.status == "ok"),
        key=lambda entry: entry.median or 0,
    )
    ranked = [entry for entry in timed if entry.is_ranked]
    if len(ranked) > 1:
        yield ranked[0], ranked[1]
    for entry in [*ranked[:1], *(entry for entry in timed if entry.name in TOP_LEVEL_VARIANTS)]:
        if peer := comparison.get_fastest_peer(entry.name):
            yield entry, peer


def _is_within_spread(first: Measurement, second: Measurement) -> bool:
    """Return True if the interquartile ranges overlap when each is centered on its median."""
    margin = sum((entry.median or 0) * (entry.spread or 0) / 2 for entry in (first, second))
    return abs((first.median or 0) - (second.median or 0)) < margin


def _has_page_fault_excess(entry: Measurement, baseline: Measurement) -> bool:
    excess = (baseline.page_faults or 0) - (entry.page_faults or 0)
    return baseline.kind == "peer" and excess >= _MIN_PAGE_FAULT_EXCESS


def _format_examples(examples: Sequence[str]) -> str:
    remainder = len(examples) - _MAX_EXAMPLES
    return "; ".join(examples[:_MAX_EXAMPLES]) + (f"; and {remainder} more" * (remainder > 0))


def list_caveats(report: Report) -> list[str]:
    comparisons = [*report.comparisons, *report.calls, *report.programs]
    pairs = [
        (format_label(comparison), *pair)
        for comparison in comparisons
        for pair in _iter_ranked_pairs(comparison)
    ]
    caveats = []
    loads = [comparison.load for comparison in comparisons if comparison.load is not None]
    if high_loads := [load for load in loads if load > MAX_IDLE_LOAD]:
        caveats.append(
            f"the machine was loaded during {len(high_loads)} of {len(comparisons)} comparisons: "
            f"other processes took up to {max(high_loads):.0%} of the CPU time"
        )
    if ties := [
        f"{entry.name} and {baseline.name} on {label}"
        for label, entry, baseline in pairs
        if _is_within_spread(entry, baseline)
    ]:
        caveats.append(f"the spread is too wide to rank {_format_examples(ties)}")
    if faults := [
        f"{baseline.name} takes {baseline.page_faults:.0f} per call on {label}"
        for label, entry, baseline in pairs
        if _has_page_fault_excess(entry, baseline)
    ]:
        caveats.append(
            "the fastest peer's time includes page faults, which --no-page-faults avoids: "
            + _format_examples(list(dict.fromkeys(faults)))
        )
    return [f"Warning: {caveat}." for caveat in caveats]
