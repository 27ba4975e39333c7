"""The one kernel behind every op that reduces rows. A program holds one block in registers.

An op is three functions:

- `REDUCE(operands, block)` loads the block. It returns what it loaded, and a tuple of per-row
  statistics of those elements, such as their maximum: a *partial*.
- `MERGE(loaded, partials, is_partial)` combines several partials into one, along axis 1.
- `WRITE(operands, block, loaded, statistics)` stores the outputs, given whole rows' statistics.

`operands` is a named tuple. It starts with the logits, has None for an option that the call lacks,
and ends with `DTYPE`, the working dtype. (Triton 3.6 loses nested constants unless one comes last.)

If a block holds whole rows, its partial is already final. Otherwise the programs of a row exchange
their partials through global memory, in one of two ways. If they can all run at once, each waits
for the others with its block still in registers, so the row is read once. If not, one launch stores
the partials, and another reads the row again.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from impls.backends.triton.kernels.arithmetic import view_as_integer
from impls.backends.triton.kernels.blocks import Block, Geometry, locate_block

WHOLE_ROWS = tl.constexpr(0)
COOPERATIVE = tl.constexpr(1)
"""Stores a partial, waits for the row's others, and writes. All programs must be resident."""
FIRST_PASS = tl.constexpr(2)
MERGE_PASS = tl.constexpr(3)
"""Shortens a list of partials that is too long for the second pass."""
SECOND_PASS = tl.constexpr(4)

MAX_FIELD_COUNT = tl.constexpr(10)
"""The most statistics that a partial has."""
MISSING = tl.constexpr(-1)
"""The bits of a statistic that has not been stored yet. No stored NaN has them."""


class Partials(NamedTuple):
    """Statistics as integers of their width, in the shape (rows, MAX_FIELD_COUNT, length)."""

    data: tl.tensor
    length: int


@triton.jit(do_not_specialize=["task_count"])
def row_kernel(
    operands: tl.tuple,
    geometry: Geometry,
    source: Partials,
    destination: Partials,
    task_count: int,
    REDUCE: tl.constexpr,
    MERGE: tl.constexpr,
    WRITE: tl.constexpr,
    PHASE: tl.constexpr,
    MERGE_WIDTH: tl.constexpr,
    THREAD_COUNT: tl.constexpr,
) -> None:
    # Only a cooperative launch has fewer programs than tasks.
    end = task_count if PHASE == COOPERATIVE else tl.program_id(0) + 1
    for task in range(tl.program_id(0), end, tl.num_programs(0) if PHASE == COOPERATIVE else 1):
        tile, split = task // geometry.split_count, task % geometry.split_count
        block = locate_block(operands[0], geometry, tile, split)
        rows = tl.cast(tile, tl.int64) * geometry.BLOCK_ROWS + block.rows

        # The compiler removes the loads and reductions whose results a phase does not use.
        loaded, statistics = REDUCE(operands, block)
        if PHASE == COOPERATIVE or PHASE == FIRST_PASS:
            _store_partial(destination, rows, block, statistics)
        if PHASE == COOPERATIVE:
            _wait_for_partials(source, tile, len(statistics), MERGE_WIDTH, THREAD_COUNT)
        if PHASE != WHOLE_ROWS and PHASE != FIRST_PASS:
            start = split * MERGE_WIDTH if PHASE == MERGE_PASS else 0
            partials, is_partial = _load_partials(source, rows, start, statistics, MERGE_WIDTH)
            statistics = MERGE(loaded, partials, is_partial)
        if PHASE == MERGE_PASS:
            _store_partial(destination, rows, block, statistics)
        elif PHASE != FIRST_PASS:
            tl.debug_barrier()  # an output may be an input that another warp has yet to read
            WRITE(operands, block, loaded, statistics)


@triton.jit
def _store_partial(partials: Partials, rows: tl.tensor, block: Block, statistics: tl.tuple) -> None:
    for field in tl.static_range(len(statistics)):
        bits = view_as_integer(statistics[field])
        bits = tl.where(bits == MISSING, MISSING - 1, bits)  # another NaN
        offsets = (rows * MAX_FIELD_COUNT + field) * partials.length + block.split
        tl.store(partials.data + offsets, bits)


@triton.jit
def _wait_for_partials(
    partials: Partials,
    row: tl.tensor,
    FIELD_COUNT: tl.constexpr,
    MERGE_WIDTH: tl.constexpr,
    THREAD_COUNT: tl.constexpr,
) -> None:
    """Each word shows by itself whether it has arrived, so neither side needs a memory fence."""
    # With fewer words than threads, warps would load copies, and could disagree about the loop.
    WIDTH: tl.constexpr = triton.next_power_of_2(max(FIELD_COUNT * MERGE_WIDTH, THREAD_COUNT))
    words = tl.arange(0, WIDTH)
    pointers = partials.data + tl.cast(row, tl.int64) * MAX_FIELD_COUNT * partials.length + words
    missing_count = 1
    while missing_count > 0:
        bits = tl.load(pointers, words < FIELD_COUNT * partials.length, 0, volatile=True)
        missing_count = tl.sum((bits == MISSING).to(tl.int32))


@triton.jit
def _load_partials(
    partials: Partials, rows: tl.tensor, start: tl.tensor, like: tl.tuple, WIDTH: tl.constexpr
) -> tl.tuple:
    """Return the fields of `WIDTH` partials of each row, and which exist. The others are 0."""
    indices = start + tl.arange(0, WIDTH)[None, :]
    is_partial, fields = indices < partials.length, ()
    for field in tl.static_range(len(like)):
        offsets = (rows * MAX_FIELD_COUNT + field) * partials.length + indices
        bits = tl.load(partials.data + offsets, is_partial, 0, volatile=True)
        fields += (bits.to(like[field].dtype, bitcast=True),)
    return fields, is_partial
