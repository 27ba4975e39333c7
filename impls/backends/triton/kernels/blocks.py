"""Where a program's block of rows and columns lies, and how operands are loaded and stored there.

A per-element value has the shape (BLOCK_ROWS, BLOCK_COLUMNS), and a per-row one (BLOCK_ROWS, 1).
In a block of one row, the latter is a scalar.

Rows of an odd length, such as 50257, start at unaligned addresses. Their blocks are shifted to the
previous 16-byte boundary, so that all but a few elements at each end move in 128-bit accesses.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from impls.backends.triton.kernels.arithmetic import convert_dtype, has_scalar_rows


class Operand(NamedTuple):
    """A tensor, broadcast to the logits, or a number. Strides are in elements."""

    data: tl.tensor
    """A pointer, or the bits of a number: Triton would round a float argument to float32."""
    batch_strides: tuple[int, ...]
    column_stride: int
    IS_NUMBER: tl.constexpr
    ALIGNMENT: tl.constexpr
    """Divides the offset of each row of a block."""
    DTYPE: tl.constexpr
    """What it is converted to when it is loaded."""


class Geometry(NamedTuple):
    batch_shape: tuple[int, ...]
    """A block's rows are consecutive along the last of these axes."""
    row_length: int
    split_count: int
    """The number of blocks along a row."""
    BLOCK_ROWS: tl.constexpr
    BLOCK_COLUMNS: tl.constexpr
    VECTOR: tl.constexpr
    """The number of elements in one access."""
    IS_SHIFTED: tl.constexpr
    """Whether rows may start or end inside a vector. A block then has one row."""


class Block(NamedTuple):
    batch_index: tuple[tl.tensor, ...]
    """That of the first row."""
    split: tl.tensor
    """The block's index along its rows."""
    origin: tl.tensor
    """The column of lane 0, which a shift can make negative."""
    rows: tl.tensor
    lanes: tl.tensor
    is_row: tl.tensor
    start: tl.tensor
    end: tl.tensor
    """The lanes from `start` up to this are in the row."""
    is_in_vector: tl.tensor
    """Whether the whole vector around an element is in the row."""
    components: tl.tensor
    """The indices within a vector, or only 0 if the block is not shifted."""


@triton.jit
def locate_block(x: Operand, geometry: Geometry, tile: tl.tensor, split: tl.tensor) -> Block:
    """`tile` numbers the groups of BLOCK_ROWS rows. Blocks are aligned for the operand `x`."""
    shape = geometry.batch_shape
    LAST: tl.constexpr = len(shape) - 1
    if LAST == 0:
        batch_index = (tl.cast(tile, tl.int64) * geometry.BLOCK_ROWS,)
    else:
        tile_count = (shape[LAST] + geometry.BLOCK_ROWS - 1) // geometry.BLOCK_ROWS
        batch_index = (tl.cast(tile % tile_count, tl.int64) * geometry.BLOCK_ROWS,)
        outer = tile // tile_count
        for i in tl.static_range(1, LAST + 1):
            batch_index = (tl.cast(outer % shape[LAST - i], tl.int64),) + batch_index
            outer //= shape[LAST - i]
    if has_scalar_rows(geometry.BLOCK_ROWS):
        rows, is_row = 0, True
    else:
        rows = tl.arange(0, geometry.BLOCK_ROWS)[:, None]
        is_row = rows < tl.minimum(shape[LAST] - batch_index[LAST], geometry.BLOCK_ROWS).to(
            tl.int32
        )

    origin = tl.cast(split, tl.int64) * geometry.BLOCK_COLUMNS
    lanes, start = tl.arange(0, geometry.BLOCK_COLUMNS)[None, :], 0
    if geometry.IS_SHIFTED:
        origin -= _compute_offset(x, batch_index) % geometry.VECTOR
        start = tl.maximum(-origin, 0).to(tl.int32)
    end = tl.minimum(geometry.row_length - origin, geometry.BLOCK_COLUMNS).to(tl.int32)
    is_in_vector = is_row & (lanes < end // geometry.VECTOR * geometry.VECTOR)
    if geometry.IS_SHIFTED:
        is_in_vector &= lanes >= (start + geometry.VECTOR - 1) // geometry.VECTOR * geometry.VECTOR
    components = tl.arange(0, geometry.VECTOR if geometry.IS_SHIFTED else 1)[None, :]
    split = tl.cast(split, tl.int32)
    return Block(
        batch_index,
        split,
        origin,
        rows,
        lanes,
        is_row,
        start,
        end,
        is_in_vector,
        components,
    )


@triton.jit
def _compute_offset(operand: Operand, batch_index: tl.tuple) -> tl.tensor:
    offset = tl.cast(0, tl.int64)
    for axis in tl.static_range(len(batch_index)):
        offset += batch_index[axis] * operand.batch_strides[axis]
    return offset


@triton.jit
def locate_rows(operand: Operand, block: Block) -> tl.tensor:
    """Return pointers to column 0 of each row."""
    row_stride = operand.batch_strides[len(block.batch_index) - 1]
    offset = _compute_offset(operand, block.batch_index)
    return operand.data + offset + block.rows.to(tl.int64) * row_stride


@triton.jit
def _locate_origin(operand: Operand, block: Block) -> tl.tensor:
    """Return pointers to lane 0 of each row."""
    # Rounding to the alignment changes nothing, but proves that alignment to the compiler.
    offset = _compute_offset(operand, block.batch_index) + block.origin * operand.column_stride
    offset = offset // operand.ALIGNMENT * operand.ALIGNMENT
    row_stride = operand.batch_strides[len(block.batch_index) - 1]
    row_stride = row_stride // operand.ALIGNMENT * operand.ALIGNMENT
    return operand.data + offset + block.rows.to(tl.int64) * row_stride


@triton.jit
def load_elements(operand: Operand, block: Block, FILL: tl.constexpr) -> tl.tensor:
    """Lanes outside the array get `FILL`."""
    origin = _locate_origin(operand, block)
    pointers = origin + block.lanes.to(tl.int64) * operand.column_stride
    values = convert_dtype(tl.load(pointers, block.is_in_vector, FILL), operand.DTYPE)
    VECTOR: tl.constexpr = block.components.shape[1]
    if VECTOR > 1:
        if block.start > 0:
            values = _load_partial_vector(operand, block, origin, 0, values, FILL)
        if block.end % VECTOR > 0:
            values = _load_partial_vector(operand, block, origin, block.end // VECTOR, values, FILL)
    return values


@triton.jit
def _load_partial_vector(
    operand: Operand,
    block: Block,
    origin: tl.tensor,
    index: tl.tensor,
    values: tl.tensor,
    FILL: tl.constexpr,
) -> tl.tensor:
    """Replace the vector `index` of `values`. A masked load of the block takes more registers."""
    VECTOR: tl.constexpr = block.components.shape[1]
    vector = tl.zeros((1, VECTOR), values.dtype)
    for component in tl.static_range(VECTOR):
        lane = block.rows.to(tl.int64) + index * VECTOR + component  # `rows` is 0
        is_element = (lane >= block.start) & (lane < block.end)
        element = tl.load(origin + lane * operand.column_stride, is_element, FILL)
        vector = tl.where(
            block.components == component, convert_dtype(element, values.dtype), vector
        )
    indices = tl.arange(0, values.shape[1] // VECTOR)[:, None]
    vectors = values.reshape(values.shape[1] // VECTOR, VECTOR)
    return tl.where(indices == index, vector, vectors).reshape(values.shape)


@triton.jit
def store_elements(operand: Operand, block: Block, values: tl.tensor) -> None:
    origin = _locate_origin(operand, block)
    values = convert_dtype(values, origin.dtype.element_ty)
    tl.store(origin + block.lanes.to(tl.int64) * operand.column_stride, values, block.is_in_vector)
    VECTOR: tl.constexpr = block.components.shape[1]
    if VECTOR > 1:
        indices = tl.arange(0, values.shape[1] // VECTOR)[:, None]
        vectors = values.reshape(values.shape[1] // VECTOR, VECTOR)
        lanes = (indices * VECTOR + block.components).to(tl.int64)
        pointers = origin + lanes * operand.column_stride
        if block.start > 0:
            tl.store(pointers, vectors, (indices == 0) & (block.components >= block.start))
        if block.end % VECTOR > 0:
            is_last = indices == block.end // VECTOR
            tl.store(pointers, vectors, is_last & (block.components < block.end % VECTOR))


@triton.jit
def gather_column(operand: Operand, block: Block, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load one column of each row, or 0 where `mask` is False."""
    pointers = locate_rows(operand, block) + columns * operand.column_stride
    return convert_dtype(tl.load(pointers, block.is_row & mask, 0), operand.DTYPE)


@triton.jit
def scatter_column(
    operand: Operand, block: Block, columns: tl.tensor, values: tl.tensor, mask: tl.tensor
) -> None:
    """Overwrite one of the block's elements in each row where `mask` is True."""
    pointers = locate_rows(operand, block) + columns * operand.column_stride
    tl.debug_barrier()  # another warp may have stored that element
    tl.store(pointers, convert_dtype(values, pointers.dtype.element_ty), block.is_row & mask)


@triton.jit
def load_per_row(operand: Operand, block: Block) -> tl.tensor:
    if operand.IS_NUMBER:
        number = tl.cast(operand.data, tl.int64).to(tl.float64, bitcast=True)
        values = tl.where(block.is_row, number, number).to(operand.DTYPE)
    else:
        values = convert_dtype(tl.load(locate_rows(operand, block), block.is_row, 1), operand.DTYPE)
    return values


@triton.jit
def store_per_row(operand: Operand, block: Block, values: tl.tensor) -> None:
    """All blocks of a row have the same value, and the first stores it."""
    pointers = locate_rows(operand, block)
    values = convert_dtype(values, pointers.dtype.element_ty)
    tl.store(pointers, values, tl.where(block.split == 0, block.is_row, False))


@triton.jit
def store_per_block(operand: Operand, block: Block, values: tl.tensor) -> None:
    """Store a term for the caller to sum. `operand` has a column for each block of a row."""
    pointers = locate_rows(operand, block) + block.split * operand.column_stride
    tl.store(pointers, convert_dtype(values, pointers.dtype.element_ty), block.is_row)
