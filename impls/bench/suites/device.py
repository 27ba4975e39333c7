"""The suite of `compare --device`: the top-level functions on a GPU, or a dry run on the CPU."""

import logging
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import NamedTuple

from ...testing import UnsupportedError
from ..cases import device as cases
from ..cases.device import LINEAR_OP, LOSS_OP, SAMPLE_OP, DeviceCase
from ..cases.user_data import read_logits
from ..harness import device as timers
from ..harness import timing
from ..harness.benchmark import Benchmark, MeasurementState
from ..harness.implementation import Implementation
from ..harness.names import HOST_OVERHEAD
from ..harness.timing import Timer
from ..harness.workload import Shape
from ..implementations import device as implementations
from ..implementations.torch_binding import to_tensor
from . import ops
from .selection import Selection
from .suite import Benchmarks, Skipped, Suite

_MAX_ROUND_COUNT = 3
"""A GPU's speed drifts much less than a shared CPU's."""
_ROW_LENGTHS = (128, 1024, 8192, 50257, 131072, 262144)


class _Group(NamedTuple):
    """The default ops, dtypes and shapes of one `--workload`."""

    ops: tuple[str, ...]
    dtypes: tuple[str, ...]
    shapes: list[Shape]
    dry_run_shapes: list[Shape]


GROUPS = {
    "rows": _Group(
        ("softmax", LOSS_OP),
        ("float32", "bfloat16"),
        [(math.ceil(2**27 / length), length) for length in _ROW_LENGTHS],
        [(64, 128), (2, 50257)],
    ),
    "sampling": _Group(
        (SAMPLE_OP,),
        ("float32",),
        [(1, 128256), (64, 50257), (64, 128256), (1024, 128256)],
        [(4, 50257)],
    ),
    "linear": _Group(
        (LINEAR_OP,),
        ("bfloat16",),
        [(32768, 768, 50257), (8192, 4096, 128256), (32768, 2048, 128256)],
        [(64, 32, 1001)],
    ),
    HOST_OVERHEAD: _Group(("softmax", LOSS_OP), ("float32",), [(8, 1024)], [(8, 1024)]),
}


@dataclass
class DeviceBenchmark(Benchmark):
    case: DeviceCase

    def _get_timer(self, implementation: Implementation) -> Timer:
        is_wall_time = (
            self.name == HOST_OVERHEAD or implementation.name in implementations.JAX_NAMES
        )
        timer = timers.measure_queued_time if is_wall_time else timers.measure_event_time
        return partial(timer, self.case.device)

    def _prepare(self, state: MeasurementState) -> None:
        try:
            super()._prepare(state)
        except UnsupportedError:
            raise
        except Exception:
            # The report keeps only the first line, which does not explain a compiler's error.
            logging.getLogger(__name__).exception("%s failed", state.implementation.name)
            raise
        if self.case.op == LINEAR_OP and self.case.device == "cuda":
            state.measurement.working_bytes = timers.measure_working_bytes(state.call)

    def _aggregate_page_faults(self, samples: list[float]) -> None:
        """The host's page faults say nothing about device memory."""


def _validate_selection(selection: Selection) -> None:
    if selection.candidates:
        raise ValueError("--candidate runs on NumPy arrays, and cannot be used with --device")
    if unsupported := [op for op in selection.ops if op not in cases.OPS]:
        raise ValueError(
            f"--device has no --op {unsupported[0]}: choose from {', '.join(cases.OPS)}"
        )
    if LINEAR_OP in selection.ops and (selection.file or selection.shapes or selection.is_any_grid):
        ops.validate_layer_shapes(selection, LINEAR_OP)
        if not selection.shapes:
            raise ValueError(f"--op {LINEAR_OP} has no grid on a device")
    ops.validate_dtype(selection)


def _iter_group_cases(selection: Selection, device: str) -> Iterator[tuple[str, DeviceCase]]:
    for name, group in GROUPS.items():
        if selection.workloads and name not in selection.workloads:
            continue
        # An op that is in no group by default runs on the rows.
        group_ops = [
            op
            for op in dict.fromkeys(selection.ops or group.ops)
            if op in group.ops or (name == "rows" and op not in (SAMPLE_OP, LINEAR_OP))
        ]
        dtypes = [selection.dtype] if selection.dtype else group.dtypes
        shapes = group.shapes if device == "cuda" else group.dry_run_shapes
        for dtype, shape, op in product(dtypes, shapes, group_ops):
            yield name, cases.make_device_case(op, shape, dtype, device)


def _iter_cases(selection: Selection, device: str) -> Iterator[tuple[str, DeviceCase] | Skipped]:
    row_ops = list(dict.fromkeys(selection.ops or GROUPS["rows"].ops))
    if selection.file:
        x = read_logits(selection.file)
        if selection.axis not in (-1, x.ndim - 1):
            raise ValueError(f"--device times only the last axis, not --axis {selection.axis}")
        logits = to_tensor(x, device)
        yield from ((selection.file.name, cases.make_row_case(op, logits)) for op in row_ops)
    elif selection.shapes or selection.is_any_grid or set(selection.workloads) - GROUPS.keys():
        for (name, workload), op in product(ops.get_workloads(selection), row_ops):
            if workload.axis not in (-1, len(workload.shape) - 1):
                yield Skipped(f"{workload} is skipped: --device times only the last axis")
            elif selection.dtype in (None, workload.dtype):
                yield name, cases.make_device_case(op, workload.shape, workload.dtype, device)
    if not (selection.file or selection.shapes or selection.is_any_grid):
        yield from _iter_group_cases(selection, device)


def _iter_benchmarks(selection: Selection) -> Benchmarks:
    _validate_selection(selection)
    assert selection.device
    # By default, JAX takes most of the GPU's memory, which PyTorch needs.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    device = timers.get_torch_device(selection.device)
    selected = [
        implementations.get_implementation(name)
        for name in implementations.NAMES
        if name not in selection.excluded
    ]
    for item in _iter_cases(selection, device):
        if isinstance(item, Skipped):
            yield item
            continue
        name, case = item
        if case.op == LINEAR_OP:
            name = f"{case.tensors[0].shape[1]} features"
        supported = [entry for entry in selected if case.op in entry.ops]
        yield DeviceBenchmark(case, supported, name, min(timing.ROUND_COUNT, _MAX_ROUND_COUNT))


SUITE = Suite("comparisons", _iter_benchmarks, "there was nothing to time on the device for {ops}")
