"""The kernel for ids in any order. It checks the ids, allocates the tables and runs the stages."""

from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from impls.backends.numba.codegen.cache import compile_function, get_symbol_name
from impls.backends.numba.codegen.control_flow import (
    Variable,
    emit_c_call,
    emit_call,
    emit_function,
    emit_if,
    emit_loop,
    emit_return,
    emit_return_if,
)
from impls.backends.numba.codegen.cpu import CACHE_LINE
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import Value, maximum, minimum, select, to_index
from impls.backends.numba.kernels.arguments import Status
from impls.backends.numba.launch.parallel_launch import emit_parallel_call
from impls.backends.numba.launch.planner import ELEMENTS_PER_WORKER
from impls.backends.numba.segments.call import (
    IntegerArray,
    SegmentCall,
    SegmentVariant,
    allocate_workspace,
)
from impls.backends.numba.segments.ids import find_unsigned_max, renumber_ids
from impls.backends.numba.segments.unsorted_ids import (
    Stage,
    compile_stage_function,
    count_table_fields,
    get_table_pitch,
)

_SPLIT_COUNTS = (2, 4, 8)
_MIN_ELEMENTS_PER_ROW = 2
"""For each split, which has tables of its own."""
_MAX_UNSHIFTED_LOGIT = 40


class _Definition(NamedTuple):
    stage_symbol: str
    field_counts: list[int]
    """Of each pass's table."""


@cache
def compile_unsorted_kernel(variant: SegmentVariant) -> tuple[int, str]:
    """Return the kernel's address and its symbol."""
    key = f"unsorted segment driver {variant}"
    definitions = [
        _Definition(compile_stage_function(item), count_table_fields(item))
        for item in _list_variants(variant)
    ]
    return compile_function(key, partial(_emit_kernel, variant, definitions)), get_symbol_name(key)


def _list_variants(variant: SegmentVariant) -> list[SegmentVariant]:
    """Return `variant`, and then any faster one that needs small logits.

    Finding each segment's maximum, and then reading it, takes a third of softmax's time.
    """
    signature = variant.signature
    x, _, *scalars = signature.operands
    if signature.name == "softmax" and not scalars and x.storage.is_float:
        return [variant, variant._replace(signature=signature._replace(name="unshifted_softmax"))]
    return [variant]


def _emit_kernel(
    variant: SegmentVariant, definitions: list[_Definition], module: ir.Module, name: str
) -> None:
    general, *unshifted = (_emit_passes(variant, definition, module) for definition in definitions)

    with emit_function(module, 4) as (run_passes, arguments):
        for function in unshifted:
            with emit_if(_has_small_logits(SegmentCall(variant, arguments[0]))):
                emit_return(emit_call(function, *arguments))
        emit_return(emit_call(general, *arguments))

    with emit_function(module, 4) as (run_renumbered, (address, parallel_for, numbers, max_id)):
        call = SegmentCall(variant, address)
        id_count = _emit_renumbering(call, IntegerArray(numbers, variant.id_storage), max_id)
        emit_return(emit_call(run_passes, address, parallel_for, numbers, id_count))

    with emit_function(module, 3, name) as (_, (address, parallel_for, _)):
        call = SegmentCall(variant, address)
        ids, length = call.ids, call.parameters.length
        max_id = find_unsigned_max(ids.address, length, ids.storage.bits)
        is_valid = call.is_valid_id(max_id)
        emit_return_if(~is_valid & (call.parameters.drops_invalid_ids == 0), Status.FALLBACK)
        max_id = call.parameters.output_length - 1 if variant.is_reduction else max_id
        with emit_if(is_valid if variant.is_reduction else is_valid & (max_id < length)):
            emit_return(emit_call(run_passes, address, parallel_for, ids.address, max_id + 1))

        with allocate_workspace(length * ids.storage.itemsize) as numbers:
            status = emit_call(run_renumbered, address, parallel_for, numbers, max_id)
        for index in () if variant.is_reduction else emit_loop(0, select(is_valid, 0, length)):
            with emit_if(~call.is_valid_id(ids.load(index))):
                call.fill_output(index, index + 1)
        emit_return(status)


def _emit_renumbering(call: SegmentCall, numbers: IntegerArray, max_id: Value) -> Value:
    """Store ids that can index a table in `numbers`, and return the table's length.

    The elements with invalid ids are computed as extra segments.
    """
    ids, length, max_valid_id = call.ids, call.parameters.length, Variable(max_id)
    is_sparse = to_index(0) != 0
    if not call.variant.is_reduction:
        with emit_if(~call.is_valid_id(max_id)):
            max_valid_id.set(0)
            for index in emit_loop(0, length):
                valid_id = select(call.is_valid_id(ids.load(index)), ids.load(index), 0)
                max_valid_id.set(maximum(valid_id, max_valid_id.get()))
        is_sparse = max_valid_id.get() >= length  # a table by id would be mostly empty
    extra_id = max_valid_id.get() + 1
    id_count = Variable(extra_id + 1)
    if not call.variant.is_reduction:
        with emit_if(is_sparse):
            id_count.set(renumber_ids(ids, length, numbers))
    for index in emit_loop(0, select(is_sparse, 0, length)):
        numbers.store(index, select(call.is_valid_id(ids.load(index)), ids.load(index), extra_id))
    return id_count.get()


def _has_small_logits(call: SegmentCall) -> Value:
    """Without their signs, floats are ordered as their bits are, and NaN is the largest."""
    bits = call.variant.signature.operands[0].storage.bits
    limit = np.array(_MAX_UNSHIFTED_LOGIT, f"float{bits}").view(f"int{bits}").item()
    x, magnitude_mask = call.operands.load_word(), 2 ** (bits - 1) - 1
    return find_unsigned_max(x, call.element_count, bits, magnitude_mask) < limit


def _choose_split_count(call: SegmentCall, id_count: Value) -> Value:
    """The splits affect the rounding, so their number depends only on the sizes."""
    limit = minimum(
        call.parameters.length // (_MIN_ELEMENTS_PER_ROW * id_count),
        call.element_count // ELEMENTS_PER_WORKER,
    )
    split_count = to_index(1)
    for candidate in _SPLIT_COUNTS:
        split_count = select(limit >= candidate, candidate, split_count)
    return split_count


def _emit_passes(variant: SegmentVariant, definition: _Definition, module: ir.Module) -> Value:
    """Emit `run_passes(arguments, parallel_for, ids, id_count) -> Status`."""
    with emit_function(module, 5) as (body, (address, _, _, first, last)):
        stage_address = SegmentCall(variant, address).shared_state.to_address()
        for task in emit_loop(first, last):
            emit_c_call(definition.stage_symbol, stage_address, task)

    with emit_function(module, 4) as (run_passes, (address, parallel_for, ids, id_count)):
        call, field_counts = SegmentCall(variant, address), definition.field_counts
        parameters, split_count = call.parameters, _choose_split_count(call, id_count)
        row_bytes = get_table_pitch(variant, parameters.inner_size) * (variant.signature.bits // 8)
        field_bytes = parameters.outer_size * id_count * row_bytes
        field_count = sum(field_counts) + (split_count - 1) * max(field_counts)
        with allocate_workspace(field_count * field_bytes + CACHE_LINE) as allocation:
            start = (allocation + CACHE_LINE - 1) & -CACHE_LINE
            offsets = accumulate(field_counts, initial=0)
            tables = Pointer.from_words(*(start + offset * field_bytes for offset in offsets))
            is_needed = Pointer.from_words(to_index(1))
            addresses = [item.to_address() for item in (tables, is_needed, call.operands)]

            def run_stage(index: int, length: Value, task_count: Value, splits: Value) -> None:
                sizes = (to_index(index), length, task_count, splits)
                stage = Stage._make([*sizes, *addresses, ids, id_count, *parameters[:4]])
                call.shared_state.store_words(stage)
                worker_count = minimum(task_count, call.task_count)
                emit_parallel_call(parallel_for, body, address, 1, task_count, worker_count)

            for index in range(len(field_counts)):
                is_skipped = is_needed.load_word() == 0
                used_splits = select(is_skipped, 1, split_count)
                is_needed.store(to_index(0))
                length = select(is_skipped, 0, parameters.length)
                run_stage(2 * index, length, used_splits, used_splits)
                run_stage(2 * index + 1, id_count, call.task_count, used_splits)
            run_stage(2 * len(field_counts), parameters.output_length, call.task_count, to_index(1))
    return run_passes
