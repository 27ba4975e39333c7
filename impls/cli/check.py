"""Test a function with the project's own cases, and explain each failure."""

import argparse
import sys
from pathlib import Path

from impls.bench.conformance.checks import Subject, iter_reports
from impls.bench.harness.packages import require_dtypes
from impls.bench.harness.workload import DTYPES
from impls.bench.reports.findings import save_failing_inputs, tabulate_findings
from impls.cli.arguments import parse_shape
from impls.cli.terminal import print_paragraph, print_table, show_progress
from impls.testing import UnsupportedError
from impls.testing.checks.reporting import describe_failures, format_verdict, is_passing
from impls.testing.checks.runner import CHECKED_OPS, DEFAULT_DTYPES, DEVICES, CheckReport, Settings

_FAIL_STATUS, _ERROR_STATUS = 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument(
        "reference",
        nargs="?",
        metavar="MODULE[:FUNCTION]",
        help="a function, or a module with functions named as in impls; MODULE may be a path",
    )
    target.add_argument("--backend", metavar="NAME", help="a backend or contrib.MODULE instead")
    parser.add_argument(
        "--op",
        action="append",
        default=[],
        choices=CHECKED_OPS,
        metavar="OP",
        help=f"the op (repeatable; default: by name, or softmax): {', '.join(CHECKED_OPS)}",
    )
    parser.add_argument(
        "--dtype",
        action="append",
        choices=DTYPES,
        help=f"only this dtype (repeatable; default: {', '.join(DEFAULT_DTYPES)})",
    )
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        type=parse_shape,
        help="only this shape, such as 64x1000 (repeatable); for a linear function, "
        "ROWSxFEATURESxCLASSES",
    )
    parser.add_argument("--device", choices=DEVICES, default="cpu", help="of the arrays")
    parser.add_argument("--quick", action="store_true", help="fewer and smaller cases")
    parser.add_argument("--strict", action="store_true", help="fail on a WARN too")
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="for each call (default: 60, or 1800 in Triton's interpreter)",
    )
    parser.add_argument(
        "--save", type=Path, metavar="DIRECTORY", help="write each failing input there, as .npz"
    )


def _print_report(name: str, report: CheckReport, options: argparse.Namespace) -> None:
    print_table(tabulate_findings(name, report))
    for paragraph in describe_failures(report):
        print_paragraph(paragraph)
    if options.save:
        for path in save_failing_inputs(report, options.save):
            print(f"Wrote {path}", file=sys.stderr)
    print_paragraph(format_verdict(name, report, options.strict))


def run_command(options: argparse.Namespace) -> int:
    name = options.backend or options.reference
    subject = Subject.from_bundled_name(name) if options.backend else Subject(name)
    settings = Settings(
        options.dtype or DEFAULT_DTYPES, options.quick, options.shape, options.device
    )
    require_dtypes(settings.dtypes)
    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
    statuses = []
    for op, report in iter_reports(subject, options.op, settings, show_progress, options.timeout):
        if isinstance(report, CheckReport):
            _print_report(name, report, options)
            statuses.append(0 if is_passing(report, options.strict) else _FAIL_STATUS)
        elif isinstance(report, UnsupportedError) and options.backend and not options.op:
            print_paragraph(f"UNSUPPORTED: {name} as {op}: {report}")
        else:
            verb = (
                "does not support"
                if isinstance(report, UnsupportedError)
                else "cannot be called as"
            )
            print(f"ERROR: {name} {verb} {op}: {report}", file=sys.stderr)
            statuses.append(_ERROR_STATUS)
        sys.stdout.flush()
    if len(statuses) > 1:
        counts = (statuses.count(status) for status in (0, _FAIL_STATUS, _ERROR_STATUS))
        print("{} PASS, {} FAIL, {} ERROR".format(*counts))
    return max(statuses, default=_ERROR_STATUS)
