"""Convert one commit's asv results to a `Report`."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict

import msgspec

from ...testing import get_case
from ...testing.accuracy import MAX_ULPS
from ..cases.shapes import NAMED
from ..harness.names import is_contrib
from ..harness.results import Comparison, ErrorCurve, Measurement, OverflowResult, Report
from ..harness.serialization import parse_report
from ..harness.workload import Workload
from .stored import FAILED, Run, StoredValue, wrap_asv_errors

WORKLOADS_BENCHMARK = "speed.Workloads.time_softmax"
OVERFLOW_BENCHMARK = "correctness.Overflow.track_overflow"
ACCURACY_BENCHMARK = "correctness.Accuracy.track_worst_error"

type _Times = Iterable[tuple[tuple[str, str, str], StoredValue]]
"""Each key is an op, a workload and a backend."""


def to_report(run: Run) -> Report:
    environment = run.environment
    with wrap_asv_errors(run.path):
        comparisons = _make_comparisons(run, _iter_softmax_times(run, WORKLOADS_BENCHMARK))
        covered = {(comparison.op, str(comparison.workload)) for comparison in comparisons}
        function_times = run.iter_results(
            tuple[str, str, str], "speed.Functions.time_call", "speed.Jacobian.time_call"
        )
        comparisons += _make_comparisons(
            run, ((key, value) for key, value in function_times if key[:2] not in covered)
        )
        sizes = _make_comparisons(run, _iter_softmax_times(run, "speed.Sizes.time_softmax"))
        curves, overflow = _make_error_curves(run), _make_overflow_results(run, "forward")
        report = parse_report(asdict(Report(environment, comparisons, sizes, curves, overflow)))
        report.mark_overflow_failures([*overflow, *_make_overflow_results(run, "gradient")])
    return report


def _iter_softmax_times(run: Run, benchmark_name: str) -> _Times:
    for (workload, backend), value in run.iter_results(tuple[str, str], benchmark_name):
        yield ("softmax", workload, backend), value


def _make_measurement(name: str, time: StoredValue, error: float | None) -> Measurement:
    entry = Measurement(name, "candidate" if is_contrib(name) else "backend", error=error)
    if name == "copy":
        entry.kind = "limit"
    if time.number is None:
        entry.status = "failed" if time.raw is None else "skipped"
    # `error` includes very long sums, which only a backend must get right.
    elif error is not None and error >= MAX_ULPS and entry.kind == "backend":
        entry.status = "wrong"
    else:
        entry.median, entry.spread = time.number, time.spread
    return entry


def _make_comparisons(run: Run, times: _Times) -> list[Comparison]:
    errors = dict(run.iter_results(tuple[str, str, str], ACCURACY_BENCHMARK))
    groups = defaultdict(list)
    for (op, workload_text, backend), time in times:
        workload = Workload.parse(workload_text)
        error = errors.get((op, workload.dtype, backend), FAILED).number
        entry = _make_measurement(backend, time, error)
        if entry.status != "skipped" or not is_contrib(backend):
            groups[op, workload].append(entry)
    names = {workload: name for name, workload in NAMED.items()}
    comparisons = []
    for (op, workload), entries in groups.items():
        shape, dtype, axis = workload
        bytes_moved = get_case(op).count_bytes_moved(shape, axis or 0, workload.itemsize)
        name = names.get(workload, "")
        comparisons.append(
            Comparison(op, name, list(shape), dtype, axis, bytes_moved, entries, run.load)
        )
    return comparisons


def _make_error_curves(run: Run) -> list[ErrorCurve]:
    curves: dict[tuple[str, str], dict[float, float]] = defaultdict(dict)
    results = run.iter_results(tuple[str, float, str], "correctness.Spread.track_error")
    for (dtype, stddev, backend), value in results:
        if value.number is not None:
            curves[backend, dtype][stddev] = value.number
    return [ErrorCurve(*key, [*errors], [*errors.values()]) for key, errors in curves.items()]


def _make_overflow_results(run: Run, op_group: str) -> list[OverflowResult]:
    results = run.iter_results(tuple[str, str, str], OVERFLOW_BENCHMARK)
    return [
        OverflowResult(backend, dtype, msgspec.convert(value.number, int, strict=False))
        for (group, dtype, backend), value in results
        if group == op_group and value.number is not None
    ]
