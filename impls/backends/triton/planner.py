"""Divides a call into blocks, and describes its operands to the kernels."""

from collections.abc import Mapping, Sequence
from math import gcd, prod
from typing import NamedTuple

import torch

from impls.core.types import Shape

type Strides = tuple[int, ...]


class Limits(NamedTuple):
    """Sizes in elements, for an op that holds one float32 in registers for each element."""

    tile_size: int
    """Of a block of several short rows."""
    max_row_length: int
    """Of a row that one program holds."""
    split_size: int
    """Of a block of a longer row."""
    thread_size: int
    """Of one thread's part of a block, in a long row. In a tile it is half of this."""
    max_merge_size: int
    """The number of partials that a program merges."""


GPU_LIMITS = Limits(
    tile_size=2048,
    max_row_length=16384,
    split_size=8192,
    thread_size=32,
    max_merge_size=256,
)
INTERPRETER_LIMITS = GPU_LIMITS._replace(tile_size=2**18, max_row_length=2**16, split_size=2**17)
"""The interpreter's time goes mostly into starting programs."""

WARP_SIZE = 32
_ACCESS_BYTES = 16
_MIN_SHIFTED_LENGTH = 1024
"""A shorter row that is not aligned shares a block with others, and uses narrow accesses."""
_STRIDED_BLOCK_ROWS = 32
"""If neighboring rows are closer in memory than neighboring columns, this many fill cache lines."""


class TensorLayout(NamedTuple):
    """A tensor that broadcasts to the logits, whose rows lie along the last axis."""

    shape: Shape
    strides: Strides
    dtype: torch.dtype


class Addressing(NamedTuple):
    """See `impls.backends.triton.kernels.blocks.Operand`."""

    batch_strides: Strides
    column_stride: int
    alignment: int


class Plan(NamedTuple):
    """See `impls.backends.triton.kernels.blocks.Geometry`."""

    batch_shape: Shape
    row_length: int
    split_count: int
    block_rows: int
    block_columns: int
    vector: int
    is_shifted: bool
    tile_count: int
    warp_count: int
    operands: Mapping[str, Addressing]


def plan_call(
    shape: Shape,
    layouts: Mapping[str, TensorLayout],
    limits: Limits,
    register_count: int,
    splits_tiles: bool = True,
) -> Plan:
    """The first of `layouts` is that of the logits.

    `register_count` is roughly how many 32-bit registers the op needs for each element. Without
    `splits_tiles`, a block of several rows holds them whole.
    """
    all_strides = [_broadcast_strides(layout, shape) for layout in layouts.values()]
    batch_shape, batch_strides = _merge_axes(shape[:-1], [item[:-1] for item in all_strides])
    row_length, x_strides, x_column_stride = shape[-1], batch_strides[0], all_strides[0][-1]
    tile_size, max_row_length, split_size, thread_size = (
        max(1, limit // register_count) for limit in limits[:4]
    )

    vector = _ACCESS_BYTES // next(iter(layouts.values())).dtype.itemsize
    vector = vector if x_column_stride == 1 else 1
    common_divisor, columns = gcd(vector, row_length, *x_strides), round_up_to_power(row_length)
    is_shifted = common_divisor < vector and row_length > _MIN_SHIFTED_LENGTH
    is_shifted &= row_length + vector - 1 <= columns or columns > max_row_length
    vector = vector if is_shifted else common_divisor

    if 0 < x_strides[-1] < x_column_stride and splits_tiles:
        rows = min(_STRIDED_BLOCK_ROWS, round_up_to_power(batch_shape[-1]))
        columns = min(columns, max(1, split_size // rows))
        rows = max(rows, tile_size // columns)
    elif columns > max_row_length:
        rows, columns = 1, min(split_size, round_up_to_power(row_length + vector))
    else:
        rows = 1 if is_shifted else max(1, tile_size // columns)
    if len(batch_shape) > 1 or limits is INTERPRETER_LIMITS:  # otherwise, fewer compilations
        rows = min(rows, round_up_to_power(batch_shape[-1]))
    thread_size = max(vector, thread_size if rows * columns > tile_size else thread_size // 2)

    def find_alignment(strides: Strides, column_stride: int) -> int:
        differences = (a - b for a, b in zip(strides, x_strides, strict=True))
        return gcd(vector, *differences) if column_stride == 1 else 1

    return Plan(
        batch_shape,
        row_length,
        split_count=-(-(row_length + (vector - 1) * is_shifted) // columns),
        block_rows=rows,
        block_columns=columns,
        vector=vector,
        is_shifted=is_shifted,
        tile_count=prod(batch_shape[:-1]) * -(-batch_shape[-1] // rows),
        warp_count=min(32, max(1, rows * columns // (thread_size * WARP_SIZE))),
        operands={
            name: Addressing(strides, full[-1], find_alignment(strides, full[-1]))
            for name, strides, full in zip(layouts, batch_strides, all_strides, strict=True)
        },
    )


def round_up_to_power(number: int) -> int:
    """Return the least power of two that is at least `number`."""
    return 1 << (number - 1).bit_length()


def _broadcast_strides(layout: TensorLayout, shape: Shape) -> Strides:
    pairs = zip(layout.shape, layout.strides, strict=True)
    strides = [0 if size == 1 else stride for size, stride in pairs]
    return (*[0] * (len(shape) - len(strides)), *strides)


def _merge_axes(shape: Shape, all_strides: Sequence[Strides]) -> tuple[Shape, list[Strides]]:
    """Return as few axes as address all the tensors, by the first one's descending strides."""
    axes = [(size, [item[axis] for item in all_strides]) for axis, size in enumerate(shape)]
    merged: list[tuple[int, list[int]]] = []
    for size, strides in sorted(axes, key=lambda axis: -axis[1][0]):
        if merged and merged[-1][1] == [stride * size for stride in strides]:
            merged[-1] = (merged[-1][0] * size, strides)
        elif size > 1:
            merged.append((size, strides))
    sizes, strides_by_axis = zip(*merged or [(1, [0] * len(all_strides))], strict=True)
    return sizes, list(zip(*strides_by_axis, strict=True))
