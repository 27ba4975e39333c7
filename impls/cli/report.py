"""Show stored results: one commit's or one --json file's, two side by side, or the history."""

import argparse
from pathlib import Path

from impls.bench.asv.conversion import to_report
from impls.bench.asv.stored import find_run
from impls.bench.harness.packages import require_packages
from impls.bench.harness.results import Report
from impls.bench.harness.serialization import read_report
from impls.bench.reports.diff import tabulate_diff
from impls.bench.reports.speed import tabulate_comparison
from impls.bench.reports.summary import tabulate_machine
from impls.cli import outputs
from impls.cli.terminal import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="*",
        metavar="COMMIT|FILE.json",
        help="a commit, or a report written by --json; or two (default: the newest measured)",
    )
    parser.add_argument(
        "--history", action="store_true", help="all measured commits, and the steps between them"
    )
    parser.add_argument(
        "--results",
        type=Path,
        default=Path(".asv/results"),
        metavar="DIRECTORY",
        help="asv's results",
    )
    parser.add_argument("--machine", help="asv's name for the machine, if there are several")
    outputs.add_output_arguments(parser)


def _to_file_path(source: str | None) -> Path | None:
    """Return None if `source` names a commit."""
    return Path(source) if source and (source.endswith(".json") or Path(source).is_file()) else None


def _read_source(options: argparse.Namespace, source: str | None) -> Report:
    if path := _to_file_path(source):
        return read_report(path)
    return to_report(find_run(options.results, source, options.machine))


def run_command(options: argparse.Namespace) -> int:
    sources = options.sources
    if len(sources) > (0 if options.history else 2):
        raise ValueError("give one commit or file, or two, or --history alone")
    if (options.history or len(sources) == 2) and (options.json or options.chart):
        raise ValueError("--json and --chart hold one commit's results: use --html")
    outputs.validate_outputs(options, *map(_to_file_path, sources))
    if options.history:
        return _show_history(options)
    return _show_diff(options) if len(sources) == 2 else _show_report(options, *sources)


def _show_report(options: argparse.Namespace, source: str | None = None) -> int:
    report = _read_source(options, source)
    for table in (tabulate_machine(report), *map(tabulate_comparison, report.comparisons)):
        print_table(table)
    outputs.emit_report(options, report)
    return int(report.has_failure)


def _show_diff(options: argparse.Namespace) -> int:
    reports = [_read_source(options, source) for source in options.sources]
    tables = tabulate_diff(options.sources, reports)
    for table in tables:
        print_table(table)
    if options.html:
        from impls.bench.reports.page import render_document, render_table

        page = render_document(" and ".join(options.sources), map(render_table, tables))
        outputs.write_atomically(options.html, page)
    return 0


def _show_history(options: argparse.Namespace) -> int:
    require_packages("--history", ["asv", "matplotlib"])
    from impls.bench.asv import timeline
    from impls.bench.asv.history import read_history

    history = read_history(options.results, options.machine)
    step_tables = timeline.tabulate_steps(history).values()
    for table in (timeline.tabulate_commits(history), *step_tables):
        print_table(table)
    if not step_tables:
        print(timeline.NO_STEPS_MESSAGE)
    if options.html:
        outputs.write_atomically(options.html, timeline.render_history_page(history))
    return 0
