"""Find the logits at which each implementation stops being correct."""

import argparse

from impls.bench.harness.packages import require_dtypes
from impls.bench.harness.workload import DTYPES
from impls.bench.reports.overflow import tabulate_overflow
from impls.bench.suites.runner import run_overflow_suite
from impls.bench.suites.selection import Selection
from impls.cli.arguments import add_implementation_arguments
from impls.cli.terminal import print_table, show_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", action="append", default=[], choices=DTYPES, help="only this dtype (repeatable)"
    )
    add_implementation_arguments(parser)


def run_command(options: argparse.Namespace) -> int:
    require_dtypes(options.dtype)
    implementations = Selection(
        backends=options.backend, candidates=options.candidate, with_peers=options.peers
    ).get_implementations()
    results = run_overflow_suite(implementations, options.dtype, show_progress)
    print_table(tabulate_overflow(results))
    failed_names = {result.name for result in results if result.failed_probes}
    return int(
        any(
            implementation.category == "candidate" and implementation.name in failed_names
            for implementation in implementations
        )
    )
