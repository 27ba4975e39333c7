"""An edited or damaged result file gives a one-line error or a valid report, never a traceback."""

import json
import subprocess
import sys
from math import inf, nan
from pathlib import Path

import pytest

from impls.bench.asv.conversion import to_report
from impls.bench.asv.stored import find_run
from impls.bench.harness.serialization import parse_report, read_report, serialize_report
from impls.bench.reports import charts, speed, summary
from tests.bench.saved_results import ASV_FILE, REPORT_FILE, read_json
from tests.support import make_environment

DELETE = object()
REPLACEMENTS = [
    *(DELETE, None, True),
    *(0, -1, 2, 10**400, 1e308, 5e-324, nan, inf),
    *("", "x", "'x'", "[1]", "(", "1", "\ud800"),
    *([], [[]], [0], {}, {"x": 1}),
]


def iter_mutations(value):
    """Yield copies with one field replaced or deleted. At most two items of a list are mutated."""
    keys = list(value) if isinstance(value, dict) else []
    if isinstance(value, list):
        is_nested = any(isinstance(item, list) for item in value)
        keys = range(min(len(value), 2 if is_nested else 1))
    for key in keys:
        for replacement in [*REPLACEMENTS, *iter_mutations(value[key])]:
            mutated = value.copy()
            if replacement is DELETE:
                del mutated[key]
            else:
                mutated[key] = replacement
            yield mutated


def check_mutations(data, path, read):
    """Assert that each mutation is rejected or can be rendered. Return the accepted reports."""
    reports, rejection_count = [], 0
    for mutated in iter_mutations(data):
        path.write_text(json.dumps(mutated))
        try:
            report = read()
        except ValueError as error:
            assert path.name in str(error)
            rejection_count += 1
            continue
        tables = [summary.tabulate_machine(report), *summary.tabulate_summaries(report)]
        tables += map(speed.tabulate_comparison, report.comparisons + report.sizes)
        for table in tables:
            assert all(type(cell) is str for row in table.rows for cell in row)
            assert {len(row) for row in table.rows} <= {len(table.headings)}
        if any(comparison.has_ranked_entries for comparison in report.comparisons):
            assert summary.format_verdict(report)
        assert json.loads(serialize_report(report))
        reports.append(report)
    assert rejection_count and reports
    return reports


def test_every_single_mutation_of_a_report(workspace):
    data, path = read_json(REPORT_FILE), workspace / "mutated.json"
    data |= {section: data[section][:1] for section in ("sizes", "accuracy", "overflow")}
    reports = check_mutations(data, path, lambda: read_report(path))

    def get_speed_points(report):
        return tuple(
            (
                comparison.size,
                comparison.bytes_moved,
                *(entry.median for entry in comparison.entries),
            )
            for comparison in report.sizes
        )

    def get_error_points(report):
        return [(curve.spreads, curve.errors) for curve in report.accuracy[:1]]

    # Charts are slow, so one is rendered only if its data has changed.
    for report in {get_speed_points(report): report for report in reports if report.sizes}.values():
        assert "<svg" in charts.render_speed_chart(report)
    original_error_points = get_error_points(parse_report(data))
    for report in reports:
        if get_error_points(report) != original_error_points:
            assert "<svg" in charts.render_error_chart(report)


@pytest.mark.parametrize(
    "name",
    [
        "speed.Jacobian.time_call",
        "speed.Workloads.time_softmax",
        "correctness.Spread.track_error",
        "correctness.Overflow.track_overflow",
    ],
)
def test_every_single_mutation_of_an_asv_file(workspace, name):
    data, path = read_json(ASV_FILE), workspace / "vm" / ASV_FILE.name
    data["results"] = {name: data["results"][name]}
    path.parent.mkdir()
    assert check_mutations(data, path, lambda: to_report(find_run(workspace)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 100_000, "nested too deeply"),
        ('{"a":' * 100_000, "nested too deeply"),
        ("", "line 1"),
        ("[]", "Expected `object`"),
    ],
    ids=["lists", "objects", "empty", "a list"],
)
def test_unparsable_file_gives_a_one_line_error(run_cli, text, message):
    path = Path("vm/0-env.json")
    path.parent.mkdir()
    path.write_text(text)
    for arguments in ([path], ["--results", "."]):
        [line] = run_cli("report", *arguments, status=2).splitlines()
        assert message in line and path.name in line


@pytest.mark.parametrize(
    ("old", "new", "field"),
    [
        ('"cores": "2"', '"cores": 2', "$.machine"),
        ('"float32"', '"float33"', "$.comparisons[0].dtype"),
        ('"median": ', '"median": -', ".median"),
        ('"sizes"', '"other"', "'sizes'"),
    ],
)
def test_error_names_the_field(run_cli, old, new, field):
    Path("edited.json").write_text(REPORT_FILE.read_text().replace(old, new, 1))
    assert field in run_cli("report", "edited.json", status=2)


def test_backend_that_failed_probes_under_asv_is_not_ranked(run_cli):
    data = read_json(ASV_FILE)
    counts, params, *_ = data["results"]["correctness.Overflow.track_overflow"]
    directions, dtypes, backends = params
    row = directions.index("'gradient'") * len(dtypes) + dtypes.index("'float32'")
    counts[row * len(backends) + backends.index("'numba'")] = 7
    Path("vm").mkdir()
    Path("vm", ASV_FILE.name).write_text(json.dumps(data))
    output = run_cli("report", "--results", ".")
    assert "numba wrong: failed 7 overflow probes" in output and "Winner: numba" not in output


def test_ascii_console():
    command = [sys.executable, "-m", "impls.cli", "report", REPORT_FILE]
    output = subprocess.check_output(command, env=make_environment(PYTHONIOENCODING="ascii"))
    assert b"14.7 us" in output and b"?" not in output
