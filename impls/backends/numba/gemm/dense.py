"""A single-threaded matrix product, computed in tiles that stay in registers.

The summation order of each element depends only on the depth, not on how the rest is tiled.
"""

from collections.abc import Iterator
from functools import cache, partial
from itertools import repeat
from typing import NamedTuple

from llvmlite import ir

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.cache import compile_function, get_symbol_name
from impls.backends.numba.codegen.control_flow import (
    Variable,
    emit_c_call,
    emit_call,
    emit_function,
    emit_if,
    emit_loop,
)
from impls.backends.numba.codegen.cpu import CACHE_LINE, VECTOR_BYTES
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.values import (
    Value,
    ValueLike,
    broadcast_lanes,
    divide_ceil,
    fma,
    make_float,
    make_opaque,
    minimum,
    select,
    to_index,
)
from impls.backends.numba.gemm.vectors import iterate_vectors, make_tail_mask, sum_horizontally

TILE_ROWS = 6
TILE_VECTORS = 4 if cpu.VECTOR_REGISTERS == 32 else 2
"""A tile's accumulators, this many vectors of `b`, and one of `a` nearly fill the registers."""
_DEPTH_UNROLL = 4
_ROWS_PER_ADDRESS = 3
"""An addressing mode can add 0, 1 or 2 times a stride at no cost."""
_MAX_DEPTH = 1024
"""Keeps a panel of `b` in the L2 cache."""


class GemmArguments(NamedTuple):
    """`c = a @ b + bias[:, None]`, or `c += ...` if `accumulates`. Strides are in bytes.

    The rows of `b` and `c` are contiguous, and those of `b` are read in full vectors. If `b` is
    transposed, the rows of `a` are contiguous too, and nothing is read past the end of a row.
    """

    rows: Value
    columns: Value
    depth: Value
    a: Value
    a_row_stride: Value
    a_depth_stride: Value
    b: Value
    b_stride: Value
    c: Value
    c_stride: Value
    accumulates: Value
    bias: Value = to_index(0)
    """An address, or 0 for no bias."""
    prefetch: Value = to_index(0)
    """The address of data that is needed next. A little is prefetched with each depth step."""
    prefetch_bytes: Value = to_index(0)
    prefetch_stride: Value = to_index(0)
    """If nonzero, the distance between the separate runs that the depth steps prefetch."""


class _Variant(NamedTuple):
    """Lanes hold columns of `c` or, if `b` is transposed, terms of one dot product."""

    bits: int
    is_b_transposed: bool

    @property
    def lanes(self) -> int:
        return cpu.get_lane_count(self.bits)

    @property
    def columns_per_vector(self) -> int:
        return 1 if self.is_b_transposed else self.lanes

    @property
    def depth_per_step(self) -> int:
        return self.lanes if self.is_b_transposed else 1

    @property
    def max_tile_vectors(self) -> int:
        return min(TILE_VECTORS, self.lanes) if self.is_b_transposed else TILE_VECTORS

    def compute_b_offset(self, gemm: GemmArguments, depth: ValueLike, column: ValueLike) -> Value:
        major, minor = (column, depth) if self.is_b_transposed else (depth, column)
        return gemm.b_stride * major + minor * (self.bits // 8)


@cache
def compile_gemm(bits: int, is_b_transposed: bool = False) -> int:
    """Return the address of a function that takes the address of a `GemmArguments`."""
    variant = _Variant(bits, is_b_transposed)
    return compile_function(f"gemm {variant}", partial(_emit_gemm, variant))


def emit_gemm_call(gemm: GemmArguments, bits: int, is_b_transposed: bool = False) -> None:
    """`compile_gemm` must be called with the same options before the calling code is loaded."""
    name = get_symbol_name(f"gemm {_Variant(bits, is_b_transposed)}")
    emit_c_call(name, Pointer.from_words(*gemm).to_address())


def _emit_gemm(variant: _Variant, module: ir.Module, name: str) -> None:
    itemsize, vector_columns = variant.bits // 8, variant.columns_per_vector
    microkernels = [
        _emit_microkernel(module, variant, height, width)
        for height in range(1, TILE_ROWS + 1)
        for width in range(1, variant.max_tile_vectors + 1)
    ]
    with emit_function(module, 1, name) as (_, [address]):
        gemm, table = load_record_at(address, GemmArguments), Pointer.from_words(*microkernels)
        vector_count = divide_ceil(gemm.columns, vector_columns)
        depth_tiles = divide_ceil(gemm.depth, _MAX_DEPTH)
        column_tiles = divide_ceil(vector_count, variant.max_tile_vectors)
        row_tiles = divide_ceil(gemm.rows, TILE_ROWS)
        step_count = divide_ceil(gemm.depth, depth_tiles * variant.depth_per_step)
        tile_depth = step_count * variant.depth_per_step
        prefetch_bytes = divide_ceil(gemm.prefetch_bytes, depth_tiles * column_tiles * row_tiles)
        prefetch = Variable(gemm.prefetch)
        is_one_run = (gemm.prefetch_stride == 0) | (prefetch_bytes == 0)
        prefetch_stride = select(
            is_one_run, divide_ceil(prefetch_bytes, step_count), gemm.prefetch_stride
        )
        for k in emit_loop(0, gemm.depth, tile_depth):
            for first_vector, width, tiles_across in _partition_evenly(vector_count, column_tiles):
                for i, height, tiles_down in _partition_evenly(gemm.rows, row_tiles):
                    j = first_vector * vector_columns
                    block = gemm._replace(
                        rows=height * tiles_down,
                        columns=minimum(width * tiles_across * vector_columns, gemm.columns - j),
                        depth=minimum(tile_depth, gemm.depth - k),
                        a=gemm.a + i * gemm.a_row_stride + k * gemm.a_depth_stride,
                        b=gemm.b + variant.compute_b_offset(gemm, k, j),
                        c=gemm.c + i * gemm.c_stride + j * itemsize,
                        accumulates=gemm.accumulates | k,
                        bias=select((gemm.bias == 0) | (k > 0), 0, gemm.bias + i * itemsize),
                        prefetch=select(prefetch_bytes == 0, gemm.b, prefetch.get()),
                        prefetch_bytes=prefetch_bytes,
                        prefetch_stride=prefetch_stride,
                    )
                    microkernel = table.load_word(
                        (height - 1) * variant.max_tile_vectors + width - 1
                    )
                    emit_call(microkernel, Pointer.from_words(*block).to_address())
                    prefetch.set(prefetch.get() + prefetch_bytes * tiles_across * tiles_down)


def _partition_evenly(total: Value, count: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Divide `total` into `count` nearly equal tiles: a narrow last tile would be latency-bound.

    Loops over `(start, tile_size, tile_count)` for the larger tiles, and then for the smaller.
    """
    small_size, large_count = total // count, total % count
    for is_small in emit_loop(select(large_count == 0, to_index(1), 0), 2):
        tile_count = select(is_small == 0, large_count, count - large_count)
        yield is_small * large_count * (small_size + 1), small_size + 1 - is_small, tile_count


def _emit_microkernel(module: ir.Module, variant: _Variant, height: int, width: int) -> Value:
    """Emit a product in tiles of `height` rows by `width` vectors. `prefetch_bytes` is per tile."""
    itemsize, tile_columns = variant.bits // 8, width * variant.columns_per_vector
    with emit_function(module, 1) as (microkernel, [address]):
        block = load_record_at(address, GemmArguments)
        prefetch = Variable(block.prefetch)
        for j in emit_loop(0, block.columns, tile_columns):
            for i in emit_loop(0, block.rows, height):
                tile = block._replace(
                    columns=minimum(tile_columns, block.columns - j),
                    a=block.a + i * block.a_row_stride,
                    b=block.b + variant.compute_b_offset(block, 0, j),
                    c=block.c + i * block.c_stride + j * itemsize,
                    bias=select(block.bias == 0, 0, block.bias + i * itemsize),
                    prefetch=prefetch.get(),
                )
                _store_tile(tile, variant.bits, _compute_tile(tile, variant, height, width))
                prefetch.set(prefetch.get() + block.prefetch_bytes)
    return microkernel


def _iterate_depth(depth: Value, variant: _Variant) -> Iterator[Value | None]:
    """Loop over the depth, yielding each step's mask."""
    unrolled_step = _DEPTH_UNROLL * variant.depth_per_step
    unrolled_stop = depth & -unrolled_step
    for _ in emit_loop(0, unrolled_stop, unrolled_step):
        yield from [None] * _DEPTH_UNROLL
    if variant.is_b_transposed:
        yield from (mask for _, mask in iterate_vectors(unrolled_stop, depth, variant.bits))
    else:
        yield from (None for _ in emit_loop(unrolled_stop, depth))


def _compute_tile(
    tile: GemmArguments, variant: _Variant, height: int, width: int
) -> list[list[Value]]:
    """Return the vectors of each row of the tile of `a @ b`."""
    bits, lanes, is_transposed = variant.bits, variant.lanes, variant.is_b_transposed
    sums = [[Variable(make_float(0, bits, lanes)) for _ in range(width)] for _ in range(height)]
    a = [Variable(tile.a + i * tile.a_row_stride) for i in range(0, height, _ROWS_PER_ADDRESS)]
    b, prefetch = Variable(tile.b), Variable(tile.prefetch)
    a_step = to_index(VECTOR_BYTES) if is_transposed else tile.a_depth_stride
    a_lanes = lanes if is_transposed else 0
    b_step = variant.compute_b_offset(tile, variant.depth_per_step, 0)
    for i in range(0 if is_transposed else height):
        for offset in range(0, width * VECTOR_BYTES, CACHE_LINE):
            (Pointer.from_address(tile.c) + tile.c_stride * i + offset).prefetch()
    for mask in _iterate_depth(tile.depth, variant):
        for offset in range(0, width * VECTOR_BYTES // 2, CACHE_LINE):
            (Pointer.from_address(prefetch.get()) + offset).prefetch()
        b_offsets = [
            variant.compute_b_offset(tile, 0, j * variant.columns_per_vector) for j in range(width)
        ]
        b_vectors = [
            (Pointer.from_address(b.get()) + b_offset).load(True, bits, lanes, mask)
            for b_offset in b_offsets
        ]
        for i, row in enumerate(sums):
            group, row_in_group = divmod(i, _ROWS_PER_ADDRESS)
            pointer = Pointer.from_address(a[group].get()) + tile.a_row_stride * row_in_group
            a_vector = broadcast_lanes(pointer.load(True, bits, a_lanes, mask), lanes)
            for total, b_vector in zip(row, b_vectors, strict=True):
                total.set(fma(b_vector, a_vector, total.get()))
        # Without `make_opaque`, LLVM derives each row's address from the last, in a serial chain.
        for address, step in (
            (prefetch, tile.prefetch_stride),
            (b, b_step),
            *zip(a, repeat(a_step)),
        ):
            address.set(make_opaque(address.get() + step))
    rows = [[total.get() for total in row] for row in sums]
    return [[sum_horizontally(row)] for row in rows] if is_transposed else rows


def _store_tile(tile: GemmArguments, bits: int, rows: list[list[Value]]) -> None:
    lanes, last = rows[0][0].lanes, len(rows[0]) - 1
    totals = {
        (i, j): Variable(vector) for i, row in enumerate(rows) for j, vector in enumerate(row)
    }
    pointers = {
        (i, j): Pointer.from_address(tile.c) + tile.c_stride * i + VECTOR_BYTES * j
        for i, j in totals
    }
    tail_length = tile.columns - lanes * last
    tail_masks = {last: make_tail_mask(tail_length, bits, lanes)}
    with emit_if(tile.bias != 0):
        for (i, _), total in totals.items():
            total.set(
                total.get() + (Pointer.from_address(tile.bias) + i * bits // 8).load(True, bits)
            )
    # A masked store is slow, and most tiles are full.
    for condition, masks in ((tail_length == lanes, {}), (tail_length != lanes, tail_masks)):
        with emit_if(condition):
            with emit_if(tile.accumulates != 0):
                for (i, j), total in totals.items():
                    total.set(total.get() + pointers[i, j].load(True, bits, lanes, masks.get(j)))
            for (i, j), total in totals.items():
                pointers[i, j].store(total.get(), masks.get(j))
