"""Check and time every installed backend, on your array or on built-in workloads."""

import argparse
from pathlib import Path

from impls.bench.cases import datasets, segments
from impls.bench.harness.results import Comparison, Report
from impls.bench.harness.serialization import serialize_report
from impls.bench.harness.workload import DTYPES
from impls.bench.implementations.device import NAMES as DEVICE_NAMES
from impls.bench.implementations.peers import FRAMEWORK_PACKAGES
from impls.bench.reports.speed import tabulate_comparison
from impls.bench.suites import calls, device, ops, programs, threads
from impls.bench.suites.runner import Callbacks, run_suite
from impls.bench.suites.selection import Selection
from impls.bench.suites.suite import Suite
from impls.cli import outputs
from impls.cli.arguments import add_implementation_arguments, parse_shape
from impls.cli.terminal import print_paragraph, print_table, show_progress

_BACKEND_OPTIONS = ("backend", "candidate", "device", "chart")
_CONFLICTING_OPTIONS = {
    "calls": (*_BACKEND_OPTIONS, "inside", "dtype"),
    "programs": (*_BACKEND_OPTIONS, "op", "dtype"),
    "inside": _BACKEND_OPTIONS,
    "device": ("chart",),
    "threads": (*_BACKEND_OPTIONS, "inside", "dtype", "peers"),
}
"""For each option that times the top-level functions, the options that it excludes."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument(
        "--calls",
        action="store_true",
        help="calls with options, other input types and changing shapes, against the fastest peer",
    )
    program_names = list(programs.ROUND_MULTIPLIERS)
    inputs.add_argument(
        "--programs",
        nargs="*",
        choices=program_names,
        metavar="NAME",
        help=f"whole programs, with impls and without; all, or some of: {', '.join(program_names)}",
    )
    inputs.add_argument(
        "--threads", action="store_true", help="the numba backend's time against its thread count"
    )
    inputs.add_argument(
        "file", nargs="?", type=Path, metavar="FILE", help="your logits, as .npy or .npz"
    )
    inputs.add_argument(
        "--workload",
        action="append",
        choices=[*ops.WORKLOAD_NAMES, *device.GROUPS],
        help=f"only this one (repeatable); for --op fit: {', '.join(datasets.NAMES)}; "
        f"for the segment functions: {', '.join(segments.WORKLOADS)}; "
        f"for --device: {', '.join(device.GROUPS)}",
    )
    inputs.add_argument(
        "--shape",
        action="append",
        type=parse_shape,
        help="random logits, such as 64x1000 (repeatable)",
    )
    inputs.add_argument("--grid", action="store_true", help="five functions on 16 shapes")
    inputs.add_argument("--odd-grid", type=int, metavar="SEED", help="the grid at random odd sizes")
    parser.add_argument("--axis", type=int, default=-1, help="of FILE or --shape (default: -1)")
    parser.add_argument(
        "--dtype", choices=DTYPES, help="the dtype of --shape; or only the workloads that have it"
    )
    parser.add_argument(
        "--op",
        action="append",
        choices=ops.ALL_OPS,
        metavar="OP",
        help=f"what to time (repeatable; default: softmax): {', '.join(ops.ALL_OPS)}",
    )
    array_type = parser.add_mutually_exclusive_group()
    array_type.add_argument(
        "--inside",
        action="append",
        choices=FRAMEWORK_PACKAGES,
        help="only on this framework's arrays, against its own functions (repeatable)",
    )
    array_type.add_argument(
        "--device",
        choices=["gpu", "cpu"],
        help="on a GPU, against PyTorch, jax.nn, Liger and a copy; cpu is a dry run",
    )
    parser.add_argument(
        "--exclude",
        action="append",
        choices=DEVICE_NAMES,
        metavar="NAME",
        help=f"with --device, omit this one (repeatable): {'; '.join(DEVICE_NAMES)}",
    )
    parser.add_argument(
        "--no-page-faults",
        action="store_true",
        help="make malloc reuse freed memory, so that peers' results take no page faults (glibc)",
    )
    add_implementation_arguments(parser)
    outputs.add_output_arguments(parser)


def _reject_conflicts(options: argparse.Namespace) -> None:
    if not options.device and (options.exclude or device.GROUPS.keys() & (options.workload or ())):
        raise ValueError(f"--exclude and the workloads {', '.join(device.GROUPS)} need --device")
    for name, conflicts in _CONFLICTING_OPTIONS.items():
        if getattr(options, name) not in (None, False):  # a bare --programs is an empty list
            for conflict in filter(vars(options).get, conflicts):
                raise ValueError(
                    f"--{name} times the top-level functions, and takes no --{conflict}"
                )


def _make_selection(options: argparse.Namespace) -> Selection:
    is_specialized = options.device or options.threads  # the charts compare the CPU backends
    return Selection(
        ops=options.op or (),
        programs=options.programs or (),
        file=options.file,
        workloads=options.workload or (),
        shapes=options.shape or (),
        is_grid=options.grid,
        odd_grid_seed=options.odd_grid,
        axis=options.axis,
        dtype=options.dtype,
        backends=options.backend,
        candidates=options.candidate,
        with_peers=options.peers,
        inside=options.inside or (),
        device=options.device,
        excluded=options.exclude or (),
        avoid_page_faults=options.no_page_faults,
        with_size_sweep=bool(options.html or options.chart) and not is_specialized,
        with_accuracy=bool(options.html) and not is_specialized,
    )


def _select_suite(options: argparse.Namespace) -> Suite:
    if options.programs is not None:
        return programs.SUITE
    if options.calls or options.threads:
        return calls.SUITE if options.calls else threads.SUITE
    return device.SUITE if options.device else ops.SUITE


def run_command(options: argparse.Namespace) -> int:
    outputs.validate_outputs(options, options.file)
    _reject_conflicts(options)
    selection, suite = _make_selection(options), _select_suite(options)

    def show_comparison(comparison: Comparison) -> None:
        # The other suites have one summary table.
        if suite is device.SUITE or (suite is ops.SUITE and not selection.is_any_grid):
            print_table(tabulate_comparison(comparison))

    def save_partial_report(report: Report) -> None:
        is_stream = options.json and options.json.exists() and not options.json.is_file()
        if options.json and suite in (device.SUITE, threads.SUITE) and not is_stream:
            outputs.write_atomically(options.json, serialize_report(report))

    callbacks = Callbacks(show_progress, print_paragraph, show_comparison, save_partial_report)
    report = run_suite(suite, selection, callbacks)
    outputs.emit_report(options, report)
    return int(report.has_failure)
