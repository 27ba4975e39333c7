"""Work through the naive and the shifted formula on a few logits."""

import argparse

from impls.bench.reports.worked_example import tabulate_worked_example
from impls.cli.row_parser import DTYPES, parse_row
from impls.cli.terminal import print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logits", nargs="+", help="such as: 1010 1000 -inf, or [1010, 1000, 990]")
    parser.add_argument(
        "--dtype", choices=DTYPES, help="default: the dtype of a pasted array, or float64"
    )


def run_command(options: argparse.Namespace) -> int:
    logits, dtype = parse_row(" ".join(options.logits))
    for table in tabulate_worked_example(logits, options.dtype or dtype):
        print_table(table)
    return 0
