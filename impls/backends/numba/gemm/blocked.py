"""Matrix products with one large operand, which is read once, in blocks that stay in the cache.

Only that operand may have a narrower dtype. It is converted one block at a time.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.cache import compile_function
from impls.backends.numba.codegen.control_flow import emit_function, emit_if, emit_loop
from impls.backends.numba.codegen.cpu import CACHE_LINE
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.values import Value, maximum, minimum, select, to_index
from impls.backends.numba.gemm.dense import TILE_ROWS, GemmArguments, compile_gemm, emit_gemm_call
from impls.backends.numba.gemm.vectors import Span, iterate_vectors
from impls.backends.numba.launch import numba_threads
from impls.backends.numba.launch.tasks import run_tasks

MIN_BLOCKED_SIZE = 2**18
"""The number of elements from which an operand counts as large."""
CHUNK_LENGTH = 16 * TILE_ROWS
"""This many rows of a weight matrix stay in the L2 cache, together with the next chunk."""
_PANEL_WIDTH = 8 * TILE_ROWS
"""This many columns of a chunk stay in the L1 cache."""
_MAX_VECTOR_FMAS_PER_LAUNCH = 2**29
"""Roughly 0.15 s on one thread."""


def iterate_chunks(span: Span) -> Iterator[tuple[Value, Value]]:
    """Loop over each chunk's first index and length."""
    for first in emit_loop(*span, CHUNK_LENGTH):
        yield first, minimum(CHUNK_LENGTH, span[1] - first)


def choose_pitch(size: int) -> int:
    """Pad `size` to an odd number of cache lines, which spreads rows over all the cache's sets."""
    return size + -size % CACHE_LINE | CACHE_LINE


def emit_transposed_product(gemm: GemmArguments, storage: StorageType, bits: int) -> None:
    """For an `a` that is the transpose of a weight matrix, so that the depth is large.

    The matrix's rows often lie a power of two apart and so evict each other. A copy's do not.
    """
    itemsize, pitch = bits // 8, _PANEL_WIDTH * bits // 8
    panel, panel_bytes = Pointer.allocate(CHUNK_LENGTH * pitch), _PANEL_WIDTH * storage.itemsize
    is_copied = gemm.a_row_stride == storage.itemsize
    for first, depth in iterate_chunks((to_index(0), gemm.depth)):
        for row in emit_loop(0, gemm.rows, _PANEL_WIDTH):
            width = minimum(_PANEL_WIDTH, gemm.rows - row)
            start = gemm.a + first * gemm.a_depth_stride + row * gemm.a_row_stride
            with emit_if(is_copied):
                for i in emit_loop(0, depth):
                    source = Pointer.from_address(start + i * gemm.a_depth_stride)
                    _convert_run(source, panel + i * pitch, width, storage, bits)
                    for offset in range(2 * panel_bytes - 1, panel_bytes, -CACHE_LINE):
                        (source + offset).prefetch()  # the next panel
            block = gemm._replace(
                rows=width,
                depth=depth,
                a=select(is_copied, panel.to_address(), start),
                a_row_stride=select(is_copied, itemsize, gemm.a_row_stride),
                a_depth_stride=select(is_copied, pitch, gemm.a_depth_stride),
                b=gemm.b + first * gemm.b_stride,
                c=gemm.c + row * gemm.c_stride,
                accumulates=gemm.accumulates | first,
            )
            emit_gemm_call(block, bits)


def _emit_tall_product(
    gemm: GemmArguments, scratch: Value, storage: StorageType, bits: int
) -> None:
    """For an `a` of many contiguous rows."""
    for first, count in iterate_chunks((to_index(0), gemm.rows)):
        start, size = gemm.a + first * gemm.a_row_stride, count * maximum(0, gemm.a_row_stride)
        block = gemm._replace(
            rows=count,
            a=start,
            c=gemm.c + first * gemm.c_stride,
            prefetch=start + size,
            prefetch_bytes=size,
        )
        if storage.bits < bits:
            pitch = (gemm.depth * (bits // 8) + CACHE_LINE - 1) & -CACHE_LINE | CACHE_LINE
            for i in emit_loop(0, count):
                source = Pointer.from_address(start + i * gemm.a_row_stride)
                target = Pointer.from_address(scratch + i * pitch)
                _convert_run(source, target, gemm.depth, storage, bits)
            block = block._replace(
                a=scratch, a_row_stride=pitch, a_depth_stride=to_index(bits // 8)
            )
        emit_gemm_call(block, bits)


def _convert_run(
    source: Pointer, target: Pointer, length: Value, storage: StorageType, bits: int
) -> None:
    """`target` receives whole vectors."""
    lanes = cpu.get_lane_count(bits)
    for i, mask in iterate_vectors(0, length, bits):
        raw = (source + i * storage.itemsize).load(storage.is_float, storage.bits, lanes, mask)
        (target + i * (bits // 8)).store(storage.decode(raw, bits))


class _Signature(NamedTuple):
    storage: StorageType
    bits: int
    is_transposed: bool


@cache
def _compile_product(signature: _Signature) -> int:
    compile_gemm(signature.bits)
    return compile_function(f"product {signature}", partial(_emit_product, signature))


def _emit_product(signature: _Signature, module: ir.Module, name: str) -> None:
    """Emit a function of the words of a `GemmArguments`, followed by a scratch buffer's address."""
    with emit_function(module, 1, name) as (_, [address]):
        gemm = load_record_at(address, GemmArguments)
        if signature.is_transposed:
            emit_transposed_product(gemm, signature.storage, signature.bits)
        else:
            scratch = Pointer.from_address(address).load_word(len(gemm))
            _emit_tall_product(gemm, scratch, signature.storage, signature.bits)


def allocate_padded(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return a matrix whose rows are aligned, and can be read in whole vectors."""
    pitch = choose_pitch(shape[1] * dtype.itemsize)
    buffer = np.empty(shape[0] * pitch + CACHE_LINE, np.uint8)
    return np.ndarray(
        shape, dtype, buffer, -buffer.ctypes.data % CACHE_LINE, (pitch, dtype.itemsize)
    )


def _is_padded(matrix: np.ndarray) -> bool:
    row_stride, column_stride = matrix.strides
    is_aligned = (row_stride | matrix.ctypes.data) % CACHE_LINE == 0
    return is_aligned and row_stride > 0 and column_stride == matrix.itemsize


def multiply_blocked(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, accumulates: bool, framework: str
) -> None:
    """Set `out` to `a @ b`, or add that. `a` is the large operand, and has a contiguous axis."""
    if not _is_padded(b):
        b, unpadded = allocate_padded(b.shape, b.dtype), b
        b[...] = unpadded
    signature = _Signature(
        StorageType.from_dtype(a.dtype), 8 * b.itemsize, a.strides[1] != a.itemsize
    )
    # Python runs signal handlers between launches. Whole chunks keep the order of summation.
    length = a.shape[signature.is_transposed]
    launch_count = -(-_count_vector_fmas(a, b) // _MAX_VECTOR_FMAS_PER_LAUNCH)
    step = CHUNK_LENGTH * -(-length // (CHUNK_LENGTH * launch_count))
    for start in range(0, length, step):
        part = slice(start, start + step)
        if signature.is_transposed:
            _launch_product(
                signature, a[:, part], b[part], out, accumulates or start > 0, framework
            )
        else:
            _launch_product(signature, a[part], b, out[part], accumulates, framework)


def _count_vector_fmas(a: np.ndarray, b: np.ndarray) -> int:
    """Reading an element of `a` counts as 16 more columns of `b`."""
    return -(-a.size * (b.shape[1] + 16) // cpu.get_lane_count(8 * b.itemsize))


def _launch_product(
    signature: _Signature,
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    accumulates: bool,
    framework: str,
) -> None:
    (rows, depth), columns = a.shape, b.shape[1]
    task_rows = TILE_ROWS * -(-rows // (TILE_ROWS * numba_threads.MAX_THREADS))
    starts = range(0, rows, task_rows)
    scratch_rows = CHUNK_LENGTH if a.dtype != b.dtype and not signature.is_transposed else 1
    buffers = [allocate_padded((scratch_rows, depth), b.dtype) for _ in starts]
    tasks = [
        (
            *(min(task_rows, rows - start), columns, depth),
            *(a[start:].ctypes.data, *a.strides, b.ctypes.data, b.strides[0]),
            *(out[start:].ctypes.data, out.strides[0], accumulates),
            *[0] * len(GemmArguments._field_defaults),
            scratch.ctypes.data,
        )
        for start, scratch in zip(starts, buffers, strict=True)
    ]
    run_tasks(_compile_product(signature), tasks, _count_vector_fmas(a, b), framework)
