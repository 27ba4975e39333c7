"""The kernel for sorted ids. Each task finds the runs in its range of ids, and then computes them.

It returns `Status.FALLBACK`, perhaps after writing to the output, if the ids are not in ascending
order, a segment is too long for one task, or an invalid id is not part of trailing padding.
"""

from functools import cache, partial
from typing import NamedTuple

from llvmlite import ir

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.cache import compile_function, get_symbol_name
from impls.backends.numba.codegen.compress import compress_lanes
from impls.backends.numba.codegen.control_flow import (
    Variable,
    emit_c_call,
    emit_call,
    emit_function,
    emit_if,
    emit_loop,
    emit_return,
    emit_return_if,
    emit_while,
)
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import (
    Value,
    count_true_lanes,
    has_true_lane,
    make_iota,
    maximum,
    minimum,
    select,
    to_index,
)
from impls.backends.numba.gemm.vectors import iterate_vectors
from impls.backends.numba.kernels.arguments import Status
from impls.backends.numba.launch.parallel_launch import emit_parallel_call
from impls.backends.numba.segments.call import (
    MAX_FLOAT32_COUNT,
    IntegerArray,
    SegmentCall,
    SegmentVariant,
    allocate_workspace,
)
from impls.backends.numba.segments.sorted_ids import RunsTask, compile_runs_function

_PADDING = 32
"""For a vector that is accessed at the end of a list."""
_SAMPLE_COUNT = 16
"""Comparing this many ids first saves waking the thread pool for most unsorted ids."""


class _SharedState(NamedTuple):
    kept_length: Value
    """The length without the trailing elements that are dropped."""
    status: Value


@cache
def compile_sorted_kernel(variant: SegmentVariant) -> tuple[int, str]:
    """Return the kernel's address and its symbol."""
    key, symbol = f"sorted segment driver {variant}", compile_runs_function(variant)
    return compile_function(key, partial(_emit_kernel, variant, symbol)), get_symbol_name(key)


def _emit_kernel(variant: SegmentVariant, runs_symbol: str, module: ir.Module, name: str) -> None:
    with emit_function(module, 4) as (find_runs, (address, first, last, starts)):
        _emit_scan(SegmentCall(variant, address), first, last, IntegerArray(starts))

    with emit_function(module, 2) as (run_task, (address, task)):
        _emit_task(SegmentCall(variant, address), task, find_runs, runs_symbol)

    with emit_function(module, 5) as (body, (address, _, _, first, last)):
        shared_status = SegmentCall(variant, address).shared_state.get_field(_SharedState, "status")
        for task in emit_loop(first, last):
            status = emit_call(run_task, address, task)
            with emit_if(status != Status.OK):
                shared_status.swap_atomic(status)

    with emit_function(module, 3, name) as (_, (address, parallel_for, _)):
        call = SegmentCall(variant, address)
        kept_length = _find_kept_length(call)
        for sample in emit_loop(0, _SAMPLE_COUNT):
            left, right = ((kept_length - 1) * (sample + i) // _SAMPLE_COUNT for i in range(2))
            emit_return_if(call.ids.load(left) > call.ids.load(right), Status.FALLBACK)
        call.shared_state.store_words(_SharedState(kept_length, to_index(Status.OK)))
        emit_parallel_call(parallel_for, body, address, 1, call.task_count, call.task_count)
        if not variant.is_reduction:
            call.fill_output(kept_length, call.parameters.length)
        emit_return(call.shared_state.load_record(_SharedState).status)


def _find_kept_length(call: SegmentCall) -> Value:
    length = Variable(call.parameters.length)

    def is_last_dropped() -> Value:
        return (length.get() > 1) & ~call.is_valid_id(call.ids.load(length.get() - 1))

    with emit_if(call.parameters.drops_invalid_ids != 0), emit_while(is_last_dropped):
        length.set(length.get() - 1)
    return length.get()


def _find_task_start(call: SegmentCall, task: Value, length: Value) -> Value:
    """Divide `length` evenly, and find by bisection where the run at that index starts."""
    index = length * task // call.task_count
    target = call.ids.load(minimum(length - 1, index))
    low, high = Variable(select(index == length, length, 0)), Variable(index)
    with emit_while(lambda: low.get() < high.get()):
        middle = (low.get() + high.get()) >> 1
        is_below = call.ids.load(middle) < target
        low.set(select(is_below, middle + 1, low.get()))
        high.set(select(is_below, high.get(), middle))
    return low.get()


def _emit_task(call: SegmentCall, task: Value, find_runs: Value, runs_symbol: str) -> None:
    ids, parameters = call.ids, call.parameters
    length = call.shared_state.load_record(_SharedState).kept_length
    first, last = (_find_task_start(call, task + i, length) for i in range(2))
    emit_return_if(first >= last, select(first == last, to_index(Status.OK), Status.FALLBACK))
    first_id, last_id = ids.load(first), ids.load(last - 1)
    previous_id = select(first == 0, to_index(-1), ids.load(maximum(0, first - 1)))
    is_ascending = (previous_id >= -1) & (previous_id < first_id) & (first_id <= last_id)
    emit_return_if(~(is_ascending & call.is_valid_id(last_id)), Status.FALLBACK)

    capacity = minimum(last - first, last_id - first_id) + _PADDING
    with allocate_workspace(8 * capacity) as starts:
        segment_count = emit_call(find_runs, call.address, first, last, starts)
        with emit_if(segment_count != 0):
            if call.variant.is_reduction:
                id_stop = select(last == length, parameters.output_length, last_id + 1)
                call.fill_output(previous_id + 1, id_stop)
            addresses = (starts, ids.address, call.operands.to_address())
            runs = RunsTask(segment_count, *addresses, *parameters[:4])
            emit_c_call(runs_symbol, Pointer.from_words(*runs).to_address())
    emit_return_if(segment_count == 0, Status.FALLBACK)


def _emit_scan(call: SegmentCall, first: Value, last: Value, starts: IntegerArray) -> None:
    """List the runs from `first` up to `last`. Return their count, or 0 to reject the ids."""
    ids = call.ids
    lanes, count, last_id = cpu.get_lane_count(64), Variable(to_index(1)), ids.load(last - 1)
    starts.store(0, first)
    for offset, mask in iterate_vectors(0, last - first - 1, 64):
        previous, current = (ids.load(first + offset + i, lanes, mask) for i in range(2))
        # The list has room only for ids up to the last one.
        emit_return_if(has_true_lane((current < previous) | (current > last_id)), 0)
        is_start, indices = current > previous, make_iota(lanes, 64) + (first + 1 + offset)
        starts.store(count.get(), compress_lanes(indices, is_start))
        count.set(count.get() + count_true_lanes(is_start))
    starts.store(count.get(), last)
    for segment in () if call.variant.has_exact_counts else emit_loop(0, count.get()):
        emit_return_if(starts.load(segment + 1) - starts.load(segment) > MAX_FLOAT32_COUNT, 0)
    emit_return(count.get())
