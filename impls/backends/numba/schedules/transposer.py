"""Copies a tile of short rows to and from a column-major buffer on the stack."""

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.control_flow import emit_if, emit_loop
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.values import (
    concatenate_vectors,
    minimum,
    split_vector,
    to_index,
    transpose_blocks,
)
from impls.backends.numba.kernels.config import (
    MAX_SHORT_ROW_LENGTH,
    MAX_TRANSPOSED_TILE_ROWS,
    Access,
)
from impls.backends.numba.schedules.cursor import Cursor
from impls.backends.numba.schedules.task import Task, TileView

SHUFFLE_BITS = 128
"""Shuffles are cheap within a block of this width."""


def allocate_transposed_tile(storage: StorageType) -> TileView:
    column_stride = MAX_TRANSPOSED_TILE_ROWS * storage.itemsize
    start = Pointer.allocate(MAX_SHORT_ROW_LENGTH * column_stride)
    layout = (Access.CONTIGUOUS, storage.itemsize, column_stride)
    return TileView(start, storage, *layout, is_padded=True)


class Transposer:
    def __init__(self, task: Task, bits: int) -> None:
        self.task, self.bits, self.lanes = task, bits, cpu.get_lane_count(bits)

    def allocate_copy(self, original: TileView) -> TileView:
        """Allocate a transposed tile for `original`: boolean, or else in the working dtype."""
        is_mask = original.storage.name == "bool"
        working_type = StorageType.from_float_bits(self.bits)
        return allocate_transposed_tile(original.storage if is_mask else working_type)

    def copy(self, original: TileView, transposed: TileView) -> None:
        """Copy an input to `transposed`, or an output from it.

        Lanes past the end of the tile repeat its last row.
        """
        assert original.column_stride is not None
        row_length, row_count, lanes = self.task.row_length, self.task.row_count, self.lanes
        last_row, itemsize = row_count - 1, original.storage.itemsize
        chunk_length = SHUFFLE_BITS // self.bits
        has_chunks = (row_length >= chunk_length) & (to_index(original.column_stride) == itemsize)
        copy_chunks = self._store_chunks if original.is_output else self._load_chunks
        with emit_if(has_chunks):
            for row in emit_loop(0, row_count, lanes):
                row_starts = [
                    original.start + minimum(last_row, row + i) * original.row_stride
                    for i in range(lanes)
                ]
                for offset in emit_loop(0, row_length, chunk_length):
                    column = minimum(offset, row_length - chunk_length)  # the last may overlap
                    pointers = [start + column * itemsize for start in row_starts]
                    cursors = [Cursor(row, column + i, lanes) for i in range(chunk_length)]
                    copy_chunks(original.storage, pointers, transposed, cursors)
        with emit_if(~has_chunks):
            copied_rows = row_count if original.is_output else (last_row | (lanes - 1)) + 1
            for column in emit_loop(0, row_length):
                for row in emit_loop(0, copied_rows):
                    in_copy = Cursor(row, column, 0)
                    in_original = Cursor(minimum(last_row, row), column, 0)
                    if original.is_output:
                        in_original.store(original, in_copy.load(transposed, self.bits))
                    else:
                        in_copy.store(transposed, in_original.load(original, self.bits))

    def _load_chunks(
        self, storage: StorageType, pointers: list[Pointer], tile: TileView, cursors: list[Cursor]
    ) -> None:
        """Load a chunk of each row at `pointers`, and store them as the columns at `cursors`."""
        length = len(cursors)
        chunks = [pointer.load(storage.is_float, storage.bits, length) for pointer in pointers]
        vectors = [
            storage.decode(concatenate_vectors(chunks[i::length]), self.bits) for i in range(length)
        ]
        for cursor, column in zip(cursors, transpose_blocks(vectors), strict=True):
            cursor.store(tile, column)

    def _store_chunks(
        self, storage: StorageType, pointers: list[Pointer], tile: TileView, cursors: list[Cursor]
    ) -> None:
        """The inverse of `_load_chunks`."""
        length = len(cursors)
        vectors = transpose_blocks([cursor.load(tile, self.bits) for cursor in cursors])
        chunks = [split_vector(storage.encode(vector), length) for vector in vectors]
        for row in reversed(range(self.lanes)):  # so that the last row overwrites the padding lanes
            pointers[row].store(chunks[row % length][row // length])
