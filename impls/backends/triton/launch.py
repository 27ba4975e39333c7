"""Launches the kernels, on the current stream and without synchronizing."""

import struct
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from impls.backends.triton import planner
from impls.backends.triton.kernels import rows, sampling, scaling
from impls.backends.triton.kernels.arithmetic import IS_INTERPRETED
from impls.backends.triton.kernels.blocks import Geometry, Operand
from impls.backends.triton.planner import WARP_SIZE, Limits, Plan, TensorLayout, round_up_to_power
from impls.core.types import Shape

type Values = Mapping[str, torch.Tensor | float | int]
"""By operand name: tensors that broadcast to the first, which has the logits, or numbers."""

LIMITS = planner.INTERPRETER_LIMITS if IS_INTERPRETED else planner.GPU_LIMITS
SAMPLE_LIMITS = (
    LIMITS
    if IS_INTERPRETED
    else LIMITS._replace(tile_size=1024, max_row_length=1024, split_size=4096, thread_size=16)
)
COMPILER_OPTIONS = {"enable_fp_fusion": False}
"""Contraction into FMAs would break the compensated arithmetic."""
_SOFTCAP_REGISTER_COUNT = 2
_MAX_PROCESSOR_PROGRAMS = 16
_MAX_SCALING_PROGRAMS = 1024
"""Enough to saturate the memory, and few enough to exit at once if there is nothing to do."""

_PARAMETER_NAMES = {"temperature", "top_k", "top_p", "min_p", "draws", "label_smoothing"}
_DTYPES = {"where": tl.int1, "labels": tl.int64} | dict.fromkeys(_PARAMETER_NAMES, tl.float64)
"""What operands are loaded as, if not as the working dtype."""
_WORKING_DTYPES = {torch.float32: tl.float32, torch.float64: tl.float64}
_FLOAT64, _INT64 = struct.Struct("d"), struct.Struct("q")
_make_constant = cache(tl.constexpr)
_TRUE, _FALSE = tl.constexpr(True), tl.constexpr(False)


class RowOp(NamedTuple):
    """An op of `impls.backends.triton.kernels.rows.row_kernel`."""

    operand_type: type
    reduce: triton.JITFunction
    merge: triton.JITFunction | None
    """None if its blocks are independent."""
    write: triton.JITFunction
    register_count: int = 1
    """See `impls.backends.triton.planner.plan_call`."""
    sums_blocks: bool = False
    """Whether each block stores a term of the operand `result`."""


def run_row_op(op: RowOp, values: Values, working_dtype: torch.dtype) -> None:
    x = _get_logits(values)
    register_count = max(op.register_count, _SOFTCAP_REGISTER_COUNT * ("softcap" in values))
    register_count *= working_dtype.itemsize // 4
    plan = _get_plan(values, LIMITS, register_count)
    if op.sums_blocks and plan.split_count > 1:
        terms = x.new_empty((*x.shape[:-1], plan.split_count), dtype=working_dtype)
        plan = _get_plan(split_values := {**values, "result": terms}, LIMITS, register_count)
        _run_phases(op, split_values, plan, working_dtype)
        result: torch.Tensor = values["result"]
        result.copy_(terms.sum(-1, keepdim=True))
    else:
        _run_phases(op, values, plan, working_dtype)


def _run_phases(op: RowOp, values: Values, plan: Plan, working_dtype: torch.dtype) -> None:
    x, operands = _get_logits(values), _make_operands(op.operand_type, values, plan, working_dtype)
    thread_count, split_count = plan.warp_count * WARP_SIZE, plan.split_count
    max_merge_size = max(2, min(LIMITS.max_merge_size, 4 * thread_count // plan.block_rows))

    def get_arguments(
        phase: tl.constexpr,
        split_count: int,
        source: rows.Partials | None = None,
        destination: rows.Partials | None = None,
    ) -> tuple[object, ...]:
        merge_width = min(round_up_to_power(source.length), max_merge_size) if source else 1
        geometry, task_count = _make_geometry(plan, split_count), plan.tile_count * split_count
        constants = (op.reduce, op.merge, op.write, phase.value, merge_width, thread_count)
        return operands, geometry, source, destination, task_count, *constants

    def launch_phase(
        phase: tl.constexpr, split_count: int, *partials: rows.Partials | None
    ) -> None:
        arguments, task_count = (
            get_arguments(phase, split_count, *partials),
            plan.tile_count * split_count,
        )
        launch_kernel(rows.row_kernel, x.device, task_count, arguments, plan.warp_count)

    def allocate_partials(count: int) -> rows.Partials:
        shape = (plan.tile_count * plan.block_rows, rows.MAX_FIELD_COUNT.value, count)
        dtype = torch.int64 if working_dtype is torch.float64 else torch.int32
        return rows.Partials(x.new_empty(shape, dtype=dtype), count)

    if split_count == 1 or op.merge is None:
        launch_phase(rows.WHOLE_ROWS, split_count)
        return
    partials, needs_elements = allocate_partials(split_count), op.sums_blocks or "out" in values
    if needs_elements and plan.block_rows == 1 and split_count <= max_merge_size:
        arguments = get_arguments(rows.COOPERATIVE, split_count, partials, partials)
        partials.data.fill_(rows.MISSING.value)
        if launch_cooperatively(x.device, plan, arguments):
            return
    launch_phase(rows.FIRST_PASS, split_count, None, partials)
    while partials.length > max_merge_size:
        merged = allocate_partials(-(-partials.length // max_merge_size))
        launch_phase(rows.MERGE_PASS, merged.length, partials, merged)
        partials = merged
    launch_phase(rows.SECOND_PASS, split_count if needs_elements else 1, partials)


def run_sampling_kernel(
    kernel: triton.JITFunction, values: Values, working_dtype: torch.dtype
) -> None:
    x, register_count = _get_logits(values), working_dtype.itemsize // 4
    plan = _get_plan(values, SAMPLE_LIMITS, register_count, splits_tiles=False)
    is_long = x.shape[-1] * register_count > SAMPLE_LIMITS.max_row_length
    if is_long and ("top_k" in values or "top_p" in values):
        capacity = round_up_to_power(x.shape[-1]) // 16
        candidates = x.new_empty((*x.shape[:-1], capacity), dtype=working_dtype)
        values = {**values, "candidates": candidates, "candidate_capacity": capacity}
        plan = _get_plan(values, SAMPLE_LIMITS, register_count, splits_tiles=False)
    operands = _make_operands(sampling.Operands, values, plan, working_dtype)
    arguments = (operands, _make_geometry(plan, plan.split_count))
    launch_kernel(kernel, x.device, plan.tile_count, arguments, plan.warp_count)


def scale_in_place(values: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    if factor.numel() > 1 or factor.device != values.device or not values.is_contiguous():
        return values.mul_(factor)
    size, block = values.numel(), LIMITS.split_size // 2
    dtype = tl.float64 if values.dtype is torch.float64 else tl.float32
    program_count = min(-(-size // block), _MAX_SCALING_PROGRAMS)
    # The clone materializes a ZeroTensor or a negative bit.
    arguments = (values, factor.clone(), size, dtype, block)
    launch_kernel(scaling.scale_kernel, values.device, program_count, arguments, warp_count=8)
    torch.autograd.graph.increment_version(values)
    return values


def launch_kernel(
    kernel: triton.JITFunction,
    device: torch.device,
    program_count: int,
    arguments: tuple[object, ...],
    warp_count: int,
) -> None:
    run: Callable[..., None] = kernel[(program_count,)]
    if IS_INTERPRETED:
        from impls.backends.triton.interpreter import run_interpreted

        run_interpreted(run, arguments)
    else:
        with torch.cuda.device(device):
            run(*arguments, num_warps=warp_count, **COMPILER_OPTIONS)


def launch_cooperatively(device: torch.device, plan: Plan, arguments: tuple[object, ...]) -> bool:
    """Run `row_kernel` with as many programs as are resident at once, if that suffices for a row.

    The driver rejects a cooperative launch of more, so the programs' waiting cannot deadlock.
    """
    if IS_INTERPRETED:  # it runs one program after another
        return False
    options = {"num_warps": plan.warp_count, "launch_cooperative_grid": True, **COMPILER_OPTIONS}
    with torch.cuda.device(device):
        kernel = rows.row_kernel.warmup(*arguments, grid=(1,), **options)
        kernel[1, 1, 1]  # loads it, which sets `n_regs`
        resident_count = _count_resident_programs(device, plan.warp_count, kernel.n_regs)
        row_count = min(plan.tile_count, resident_count // plan.split_count)
        try:
            if row_count:
                kernel[row_count * plan.split_count, 1, 1](*arguments)
        except RuntimeError as error:
            if "cooperative" not in str(error):  # MPS may grant only some of the processors
                raise
            return False
    return row_count > 0


@cache
def _count_resident_programs(device: torch.device, warp_count: int, register_count: int) -> int:
    properties = torch.cuda.get_device_properties(device)
    # Each of a processor's four schedulers has a quarter of its registers, in units of 8 a thread.
    scheduler_warps = (
        properties.regs_per_multiprocessor // 4 // (-(-register_count // 8) * 8 * WARP_SIZE)
    )
    warps = min(4 * scheduler_warps, properties.max_threads_per_multi_processor // WARP_SIZE)
    return properties.multi_processor_count * min(_MAX_PROCESSOR_PROGRAMS, warps // warp_count)


def _get_logits(values: Values) -> torch.Tensor:
    return next(iter(values.values()))


def _get_plan(
    values: Values, limits: Limits, register_count: int, splits_tiles: bool = True
) -> Plan:
    layouts = [
        (name, value.shape, value.stride(), value.dtype)
        for name, value in values.items()
        if isinstance(value, torch.Tensor)
    ]
    return _compute_plan(tuple(layouts), limits, register_count, splits_tiles)


@lru_cache(maxsize=1024)
def _compute_plan(
    layouts: tuple[tuple[str, Shape, Shape, torch.dtype], ...],
    limits: Limits,
    register_count: int,
    splits_tiles: bool,
) -> Plan:
    named = {name: TensorLayout(*fields) for name, *fields in layouts}
    return planner.plan_call(tuple(layouts[0][1]), named, limits, register_count, splits_tiles)


def _make_geometry(plan: Plan, split_count: int) -> Geometry:
    constants = (plan.block_rows, plan.block_columns, plan.vector, int(plan.is_shifted))
    return Geometry(plan.batch_shape, plan.row_length, split_count, *map(_make_constant, constants))


def _make_operands(
    operand_type: type, values: Values, plan: Plan, working_dtype: torch.dtype
) -> tuple[object, ...]:
    """An integer is passed as it is, and an operand that is not in `values` as None."""
    names = operand_type._fields[:-1]  # type: ignore[attr-defined]
    if unknown_names := values.keys() - names:
        raise TypeError(f"{operand_type.__module__} has no operands {sorted(unknown_names)}")
    operands, default_dtype = [], _WORKING_DTYPES[working_dtype]
    for name in names:
        value = values.get(name)
        if value is not None and type(value) is not int:
            dtype = _make_constant(_DTYPES.get(name, default_dtype))
            if type(value) is float:
                [bits] = _INT64.unpack(_FLOAT64.pack(value))
                value = Operand(bits, (0,), 0, _TRUE, _make_constant(1), dtype)
            else:
                strides, column_stride, alignment = plan.operands[name]
                value = Operand(
                    value, strides, column_stride, _FALSE, _make_constant(alignment), dtype
                )
        operands.append(value)
    return operand_type(*operands, _make_constant(default_dtype))
