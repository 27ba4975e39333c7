"""Run a suite and collect its report."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from ...testing import UnsupportedError
from ...testing.checks.runner import ShowProgress
from ..conformance.accuracy import measure_error_curves
from ..conformance.overflow import measure_overflow
from ..conformance.verdicts import Verdicts
from ..harness.benchmark import Benchmark
from ..harness.device import describe_device
from ..harness.implementation import Implementation
from ..harness.machine import describe_machine
from ..harness.packages import find_missing
from ..harness.page_faults import retain_freed_memory
from ..harness.results import Comparison, OverflowResult, Report
from ..harness.workload import DTYPES, format_shape
from ..implementations import backends
from . import ops
from .selection import Selection
from .suite import Skipped, Suite


class Callbacks(NamedTuple):
    show_progress: ShowProgress
    show_message: Callable[[str], None]
    show_comparison: Callable[[Comparison], None]
    save_partial_report: Callable[[Report], None] = lambda report: None


def run_suite(suite: Suite, selection: Selection, callbacks: Callbacks) -> Report:
    report = Report(describe_machine())
    if selection.avoid_page_faults:
        retain_freed_memory()
        report.machine["allocator"] = "retains freed memory (--no-page-faults)"
    if selection.device:
        report.machine["device"] = describe_device(selection.device)
    comparisons: list[Comparison] = getattr(report, suite.section)
    probed: set[tuple[str, str]] = set()
    verdicts = Verdicts(callbacks.show_progress)
    for benchmark in suite.iter_benchmarks(selection):
        if isinstance(benchmark, Skipped):
            callbacks.show_message(benchmark.message)
            continue
        comparison = _run_benchmark(benchmark, verdicts, callbacks.show_progress)
        for result in _probe_new_candidates(benchmark, verdicts, probed, callbacks.show_progress):
            # A contrib module is listed only if it fails.
            if result.failed_probes or result.name in selection.candidates:
                report.overflow.append(result)
        comparison.mark_overflow_failures(report.overflow)
        comparisons.append(comparison)
        callbacks.save_partial_report(report)
        callbacks.show_comparison(comparison)
    if not comparisons:
        raise ValueError(suite.empty_error.format(ops=", ".join(selection.ops) or "these options"))
    if report.comparisons and not selection.inside:
        _add_chart_data(report, selection, verdicts, callbacks.show_progress)
    report.mark_overflow_failures(report.overflow)
    return report


def _run_benchmark(
    benchmark: Benchmark, verdicts: Verdicts, show_progress: ShowProgress
) -> Comparison:
    case = benchmark.case
    description = ", ".join(filter(None, [benchmark.name, case.op, format_shape(case.x.shape)]))
    rejections = verdicts.find_rejections(benchmark.implementations, case)
    accepted = [item for item in benchmark.implementations if item.name not in rejections]
    with show_progress(f"Timing {description}", benchmark.step_count - len(rejections)) as on_step:
        comparison = replace(benchmark, implementations=accepted).run(on_step)
    comparison.entries = [*comparison.entries, *rejections.values()]
    return comparison


def _probe_new_candidates(
    benchmark: Benchmark,
    verdicts: Verdicts,
    probed: set[tuple[str, str]],
    show_progress: ShowProgress,
) -> list[OverflowResult]:
    """Probe the candidates whose (name, dtype) is not in `probed` yet, and add them to it."""
    dtype = benchmark.case.x.dtype.name
    candidates = [
        implementation
        for implementation in filter(verdicts.is_safe_to_call, benchmark.implementations)
        if implementation.category == "candidate" and (implementation.name, dtype) not in probed
    ]
    probed.update((candidate.name, dtype) for candidate in candidates)
    return _run_probes(candidates, [dtype], show_progress) if candidates else []


def _add_chart_data(
    report: Report, selection: Selection, verdicts: Verdicts, show_progress: ShowProgress
) -> None:
    if selection.with_size_sweep:
        benchmarks = ops.iter_size_sweep(selection)
        report.sizes = [
            _run_benchmark(benchmark, verdicts, show_progress) for benchmark in benchmarks
        ]
    if selection.with_accuracy:
        implementations = [
            *filter(verdicts.is_safe_to_call, ops.get_logit_implementations(selection))
        ]
        report.overflow = run_overflow_suite(implementations, (), show_progress)
        with show_progress("Measuring error against the spread of the logits", 1):
            report.accuracy = measure_error_curves(implementations)


def run_overflow_suite(
    implementations: Sequence[Implementation], dtypes: Sequence[str], show_progress: ShowProgress
) -> list[OverflowResult]:
    """Probe the naive formula and `implementations`, by default in every available dtype."""
    has_bfloat16 = not find_missing(["ml_dtypes"])
    dtypes = dtypes or [dtype for dtype in DTYPES if dtype != "bfloat16" or has_bfloat16]
    return _run_probes([backends.wrap_naive_softmax(), *implementations], dtypes, show_progress)


def _run_probes(
    implementations: Sequence[Implementation], dtypes: Sequence[str], show_progress: ShowProgress
) -> list[OverflowResult]:
    results = []
    with show_progress("Probing for overflow", len(dtypes) * len(implementations)) as on_step:
        for dtype, implementation in product(dtypes, implementations):
            with suppress(UnsupportedError):
                results.append(measure_overflow(implementation, dtype))
            on_step()
    return results
