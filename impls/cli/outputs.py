"""The output options `--json`, `--html` and `--chart`, shared by `compare` and `report`."""

import argparse
import os
import signal
from pathlib import Path

from impls.bench.harness.packages import require_packages
from impls.bench.harness.results import Report
from impls.bench.harness.serialization import serialize_report
from impls.bench.reports.caveats import list_caveats
from impls.bench.reports.summary import format_verdict, tabulate_summaries
from impls.cli.terminal import print_paragraph, print_table


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the results for scripts")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write a page with charts")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write speed against size (SVG)")


def validate_outputs(options: argparse.Namespace, *input_paths: Path | None) -> None:
    """Raise before a long run if an output cannot be written or would overwrite an input."""
    used_paths = {path.resolve() for path in input_paths if path}
    for path in filter(None, (options.json, options.html, options.chart)):
        if path.is_dir() or not os.access(path.resolve().parent, os.W_OK):
            raise ValueError(f"cannot write to {path}")
        if path.resolve() in used_paths:
            raise ValueError(f"{path} is given twice, and would be overwritten")
        used_paths.add(path.resolve())
    if options.html or options.chart:
        require_packages("--html" if options.html else "--chart", ["matplotlib"])


def print_summary(report: Report) -> None:
    for table in tabulate_summaries(report):
        print_table(table)
    for caveat in list_caveats(report):
        print_paragraph(caveat)


def emit_report(options: argparse.Namespace, report: Report) -> None:
    """Print the summary, write the requested files, and print the verdict last."""
    print_summary(report)
    if options.json:
        write_atomically(options.json, serialize_report(report))
    if options.html:
        from impls.bench.reports.page import render_report_page

        write_atomically(options.html, render_report_page(report))
    if options.chart:
        from impls.bench.reports.charts import render_speed_chart

        write_atomically(options.chart, render_speed_chart(report))
    if verdict := format_verdict(report):
        print(verdict)


def write_atomically(path: Path, text: str) -> None:
    """Write through a temporary file. SIGINT is deferred, so that none is left behind."""
    data = text.encode(errors="replace")
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_bytes(data)
        return
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    signals: list[int] = []
    previous_handler = signal.signal(signal.SIGINT, lambda number, frame: signals.append(number))
    try:
        temporary_path.write_bytes(data)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
        signal.signal(signal.SIGINT, previous_handler)
        if signals:
            signal.raise_signal(signal.SIGINT)
