"""The product of a CSR or CSC matrix and a dense array, on numba's thread pool.

A row of a CSR matrix gathers rows of the array. A column of a CSC matrix scatters one, so there
each task accumulates into a result of its own.
"""

import os
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from llvmlite import ir

from impls.backends.numba.codegen.cache import compile_function
from impls.backends.numba.codegen.control_flow import Variable, emit_function, emit_loop
from impls.backends.numba.codegen.cpu import CACHE_LINE, VECTOR_BYTES
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.values import (
    Value,
    cast_width,
    fma,
    make_float,
    minimum,
    to_index,
)
from impls.backends.numba.launch.tasks import run_tasks

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array

_CORE_COUNT = os.cpu_count() or 1
"""Limits the task count. The thread count could change a result's bits if it were used instead."""
_VECTOR_OPS_PER_TASK = 2**15
_MAX_VECTOR_OPS_PER_LAUNCH = 2**25
"""Roughly 0.2 s on one thread if the indexed rows miss the cache."""
_MIN_NONZEROS_PER_RESULT_ROW = 4
"""With fewer per task, clearing and summing the tasks' results takes longer than the product."""
_PREFETCH_NONZEROS = 48
"""How far ahead to prefetch the indexed rows, which the hardware prefetcher cannot predict."""


class _Signature(NamedTuple):
    is_csc: bool
    bits: int
    data_bits: int
    indices_bits: int
    indptr_bits: int
    lanes: int


class _Task[Word](NamedTuple):
    """The rows (CSR) or columns (CSC) of `a` from `first` to `last`, in `c = a @ b`."""

    first: Word
    last: Word
    indptr: Word
    indices: Word
    data: Word
    b: Word
    c: Word
    cleared_rows: Word
    """How many rows of `c` to clear before scattering into it."""
    c_columns: Word


def multiply_sparse(a: csr_array | csc_array, b: np.ndarray) -> np.ndarray:
    """Return `a @ b` in the dtype of the 2-D array `b`."""
    indptr, indices, data = map(np.ascontiguousarray, (a.indptr, a.indices, a.data))
    is_csc, rows, columns, nonzero_count = (
        a.format == "csc",
        a.shape[0],
        b.shape[1],
        int(indptr[-1]),
    )
    # The columns are padded to full vectors, since masked stores are slow on some CPUs.
    register_lanes = min(1 << (columns - 1).bit_length(), VECTOR_BYTES // b.itemsize)
    lanes = min(columns + -columns % register_lanes, 4 * register_lanes)
    padded_columns = columns + -columns % lanes
    is_misaligned = not is_csc and b.ctypes.data % CACHE_LINE
    if padded_columns > columns or is_misaligned or not b.flags.c_contiguous:
        unpadded, b = b, _allocate_aligned(len(b), padded_columns, b.dtype)
        b[:, :columns], b[:, columns:] = unpadded, 0
    widths = (8 * b.itemsize, 8 * data.itemsize, 8 * indices.itemsize, 8 * indptr.itemsize)
    signature = _Signature(is_csc, *widths, lanes)

    vector_ops = nonzero_count * (1 + padded_columns * b.itemsize // VECTOR_BYTES)
    max_tasks = nonzero_count // (_MIN_NONZEROS_PER_RESULT_ROW * rows) if is_csc else _CORE_COUNT
    task_count = max(1, min(_CORE_COUNT, max_tasks, vector_ops // _VECTOR_OPS_PER_TASK))
    # Each task runs in parts, so that Python can run signal handlers between the launches.
    launch_count = 1 + vector_ops // _MAX_VECTOR_OPS_PER_LAUNCH
    part_count = task_count * launch_count
    offsets = np.array([nonzero_count * i // part_count for i in range(part_count)], indptr.dtype)
    bounds = [*indptr.searchsorted(offsets).tolist(), len(indptr) - 1]
    result_count = task_count if is_csc else 1
    results = [_allocate_aligned(rows, padded_columns, b.dtype) for _ in range(result_count)]
    inputs = (indptr.ctypes.data, indices.ctypes.data, data.ctypes.data, b.ctypes.data)
    for launch in range(launch_count):
        cleared_rows = 0 if launch else rows
        tasks = [
            _Task(
                bounds[part],
                bounds[part + 1],
                *inputs,
                results[task * is_csc].ctypes.data,
                cleared_rows,
                padded_columns,
            )
            for task, part in enumerate(range(launch, part_count, launch_count))
        ]
        expected_ns = 16 * (vector_ops // launch_count + results[0].size)
        run_tasks(_compile_product(signature), tasks, expected_ns)
    for partial_result in results[1:]:
        results[0] += partial_result
    return results[0][:, :columns]


def _allocate_aligned(rows: int, columns: int, dtype: np.dtype) -> np.ndarray:
    buffer = np.empty(rows * columns * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray((rows, columns), dtype, buffer, -buffer.ctypes.data % CACHE_LINE)


@cache
def _compile_product(signature: _Signature) -> int:
    return compile_function(f"sparse product {signature}", partial(_emit_product, signature))


def _emit_product(signature: _Signature, module: ir.Module, name: str) -> None:
    is_csc, bits, lanes = signature.is_csc, signature.bits, signature.lanes
    itemsize = bits // 8

    def load_element(array: Value, index: Value, is_float: bool, width: int) -> Value:
        element = (Pointer.from_address(array) + index * (width // 8)).load(is_float, width)
        return cast_width(element, bits if is_float else 64)

    with emit_function(module, 1, name) as (_, [address]):
        task: _Task[Value] = load_record_at(address, _Task)
        row_stride = task.c_columns * itemsize if lanes > 1 else to_index(itemsize)

        def load_row_offset(nonzero: Value) -> Value:
            return load_element(task.indices, nonzero, False, signature.indices_bits) * row_stride

        def load_indptr(index: Value) -> Value:
            return load_element(task.indptr, index, False, signature.indptr_bits)

        last_nonzero = load_indptr(task.last) - 1
        if is_csc:
            Pointer.from_address(task.c).clear(task.cleared_rows * row_stride)
        for column in emit_loop(0, task.c_columns, lanes):
            b, c = (Pointer.from_address(array) + column * itemsize for array in (task.b, task.c))
            for major in emit_loop(task.first, task.last):
                if is_csc:
                    b_row = (b + major * row_stride).load(True, bits, lanes)
                else:
                    total = Variable(make_float(0, bits, lanes))
                for nonzero in emit_loop(*[load_indptr(major + i) for i in (0, 1)]):
                    if lanes > 1:
                        upcoming = minimum(nonzero + _PREFETCH_NONZEROS, last_nonzero)
                        ((c if is_csc else b) + load_row_offset(upcoming)).prefetch()
                    value = load_element(task.data, nonzero, True, signature.data_bits)
                    offset = load_row_offset(nonzero)
                    if is_csc:
                        c_row = (c + offset).load(True, bits, lanes)
                        (c + offset).store(fma(b_row, value, c_row))
                    else:  # a chain of additions has lower latency than a chain of FMAs
                        total.set(total.get() + (b + offset).load(True, bits, lanes) * value)
                if not is_csc:
                    (c + major * row_stride).store(total.get())
