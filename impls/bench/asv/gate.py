"""Fail if HEAD is worse than a base commit, or with other packages. Run it in a checkout's root."""

import argparse
import re
from collections.abc import Iterator, Mapping, Sequence

from asv.console import log

from ..harness.machine import DEPENDENCIES
from ..harness.names import is_contrib
from ..reports.console import configure_stdout
from ..reports.formatting import format_duration
from . import paired
from .commits import is_shallow_clone, resolve_commit
from .revision import Revision
from .stored import FAILED, BenchmarkId, StoredValue

type Results = dict[BenchmarkId, StoredValue]

_CORRECTNESS_PATTERN, _VERSIONS_PATTERN = r"^correctness\.", r"^environment\.Versions"
SPEED_PATTERN = (
    r"^speed\.(Workloads|Functions|Jacobian|Tokens|TokenOptions|Linear|Backward|Heads|Calls"
    r"|NewShapes|InsideJit|Segments|SegmentBackward|SegmentFunctions)\."
    r"(?!.*256 x .*'python')"  # one such call takes longer than all rounds of another benchmark
)
_CONTROL = "naive"


def _is_overflow_benchmark(benchmark: BenchmarkId) -> bool:
    return "overflow" in benchmark.name


def _is_regression(benchmark: BenchmarkId, before: StoredValue, after: StoredValue) -> bool:
    """asv's own comparison is not used, because it passes a benchmark that HEAD skips."""
    if after.raw is None:
        return True
    if before.number is None:
        # A new implementation has no baseline, but it must not overflow.
        return _is_overflow_benchmark(benchmark) and bool(after.number)
    if after.number is None:
        return True
    if _is_overflow_benchmark(benchmark):
        return after.number > before.number
    return after.number > 1.1 * before.number + 0.5  # allows for a different order of rounding


def find_regressions(base: Results, head: Results) -> list[BenchmarkId]:
    return [
        benchmark
        for benchmark, before in base.items()
        if benchmark.parameters[-1:] != (_CONTROL,)
        and _is_regression(benchmark, before, head.get(benchmark, FAILED))
    ]


def find_coverage_gaps(head: Results) -> Iterator[str]:
    """Yield the reasons why the absence of regressions would prove nothing."""
    is_measured: dict[str, bool] = {}
    for benchmark in filter(_is_overflow_benchmark, head):
        name, count = str(benchmark.parameters[-1]), head[benchmark].number
        if is_contrib(name):  # it may lack some dtypes and functions
            is_measured[name] = is_measured.get(name, False) or count is not None
        elif count is None:
            yield f"{benchmark} was not measured: does its backend load?"
        elif name == _CONTROL and not count:
            yield f"{benchmark} is the control, and must fail some probes"
    for name in (name for name in is_measured if not is_measured[name]):
        yield f"{name} was not measured: is it committed, and are its imports in asv's environment?"
    if all(value.number is None for value in head.values()):
        yield "nothing was measured"


def _format_value(value: StoredValue) -> str:
    if value.number is None:
        return "failed" if value.raw is None else "skipped"
    return f"{value.number:.4g}"


def _print_revisions(
    revisions: Sequence[Revision], package_versions: Sequence[Mapping[str, str]]
) -> None:
    print()
    labels = "Before:", "After: "
    for label, revision, versions in zip(labels, revisions, package_versions, strict=True):
        packages = [f"{name} {versions[name]}" for name in DEPENDENCIES if name in versions]
        print(label, revision.commit[:8], "with", ", ".join(packages))


def _run_correctness_gate(revisions: Sequence[Revision], pattern: str) -> list[str]:
    """Return one message for each failure."""
    runs = [revision.measure([pattern, _VERSIONS_PATTERN]) for revision in revisions]
    _print_revisions(revisions, [run.package_versions for run in runs])
    base, head = (
        {key: value for key, value in run.results.items() if re.search(pattern, str(key))}
        for run in runs
    )
    regressions = [
        f"{key} went from {_format_value(base[key])} to {_format_value(head.get(key, FAILED))}"
        for key in find_regressions(base, head)
    ]
    return [*regressions, *find_coverage_gaps(head)]


def _format_ratio(result: paired.PairedResult) -> str:
    low, high = result.interval
    return f"{result.ratio:.2f} ({low:.2f} to {high:.2f}, {len(result.pairs):2} pairs)"


def find_speed_failures(results: Sequence[paired.PairedResult]) -> Iterator[str]:
    for result in results:
        if result.verdict == "broken":
            yield f"{result.name} no longer runs: {result.setup_statuses[1]}"
        elif result.verdict == "slower":
            yield f"{result.name} takes {_format_ratio(result)} times as long"
        elif result.is_suspected_slower:
            yield (
                f"{result.name} is unclear at {_format_ratio(result)}, "
                f"which is above {paired.EXTENDED_RETEST_RATIO:.2f}"
            )


def _run_speed_gate(revisions: Sequence[Revision], pattern: str) -> list[str]:
    """Return one message for each failure."""
    pythons, package_versions = [revision.install() for revision in revisions], []
    for python in pythons:
        with paired.start_worker(python) as worker:
            package_versions.append(worker.send_request("versions"))
            names = worker.send_request("list")
    results = [paired.PairedResult(name) for name in names if re.search(pattern, name)]
    paired.run_paired_benchmarks(pythons, results, print)
    _print_revisions(revisions, package_versions)
    timed = sorted((result for result in results if result.pairs), key=lambda result: result.ratio)
    print("\nEach benchmark's time before, and its time after as a multiple of that:")
    for result in timed:
        time, ratio = format_duration(result.base_seconds), _format_ratio(result)
        mark = "" if result.verdict == "ok" else result.verdict
        print(f"{time:>9}  {ratio}  {mark:7}  {result.name}")
    failures = list(find_speed_failures(results))
    return failures if timed else [*failures, "nothing was measured"]


def _require_commit(name: str) -> str:
    if commit := resolve_commit(name):
        return commit
    if is_shallow_clone():
        raise ValueError(
            f"{name!r} is not in this shallow clone. Deepen it with `git fetch --unshallow`, "
            "or with `fetch-depth: 0` in actions/checkout"
        )
    raise ValueError(f"{name!r} is not a commit")


def main(arguments: Sequence[str] | None = None) -> int:
    configure_stdout()
    parser = argparse.ArgumentParser(prog="python -m impls.bench.asv.gate", description=__doc__)
    parser.add_argument("base", help="the commit to compare HEAD with")
    parser.add_argument("--with", dest="overrides", help="requirements to give HEAD: numba==X")
    parser.add_argument("--speed", action="store_true", help="judge time, not overflow and error")
    parser.add_argument("--bench", metavar="REGEX", help="judge these benchmarks instead")
    options = parser.parse_args(arguments)
    run_gate = _run_speed_gate if options.speed else _run_correctness_gate
    pattern = options.bench or (SPEED_PATTERN if options.speed else _CORRECTNESS_PATTERN)
    # The speed gate needs both commits installed at once, so HEAD gets its own environment.
    overrides = options.overrides or ("" if options.speed else None)
    try:
        re.compile(pattern)  # reject a bad pattern before the slow installation
        base = Revision(_require_commit(options.base))
        head = Revision(_require_commit("HEAD"), overrides)
        log.enable()
        failures = run_gate([base, head], pattern)
    except (ValueError, ChildProcessError, re.error) as error:
        parser.exit(2, f"\nThe gate fails: {error}.\n")
    print("\nThe gate fails:" if failures else "\nThe gate passes.", *failures, sep="\n  ")
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
