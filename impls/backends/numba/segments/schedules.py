"""The dense schedules, for rows that are runs of one long row: lanes hold a short segment each, or
consecutive elements of a long one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import inf

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.control_flow import emit_if, emit_loop
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import (
    Value,
    cast_width,
    minimum,
    select,
    to_index,
    transpose_blocks,
)
from impls.backends.numba.kernels.config import DEFAULT_CONFIG, IntermediateStorage
from impls.backends.numba.kernels.signature import KernelSignature
from impls.backends.numba.schedules.accumulator import Accumulator
from impls.backends.numba.schedules.base import UNROLL
from impls.backends.numba.schedules.cursor import Cursor
from impls.backends.numba.schedules.inner import InnerEmitter
from impls.backends.numba.schedules.task import Task, TileView
from impls.backends.numba.schedules.unrolled import UnrolledEmitter
from impls.backends.numba.segments.call import IntegerArray

CACHING_CONFIG = DEFAULT_CONFIG._replace(intermediate_storage=IntermediateStorage.OUTPUT)
_MASKED_VALUES = {"x": -inf, "log_y": -inf, "y": 0.0, "g": 0.0}
"""By operand, what pads a segment without changing its results."""


class ShortSegmentEmitter(UnrolledEmitter):
    """Computes one vector's worth of consecutive segments, each cut or padded to a vector's length.

    Whole vectors are stored, since masked stores are slow. So the segments that follow, and those
    that were cut, must be written later.
    """

    def __init__(self, signature: KernelSignature, task: Task, starts: IntegerArray) -> None:
        lanes = cpu.get_lane_count(signature.bits)
        config = DEFAULT_CONFIG._replace(row_length=lanes)
        super().__init__(signature.graph, signature.bits, config, task)
        self.lanes, self._starts = lanes, starts

    @contextmanager
    def enter_group(self, row: Value, row_count: Value) -> Iterator[None]:
        """The results of the lanes past `row_count` are discarded."""
        self._is_inside = (row_count == self.lanes) & (
            self._starts.load(row_count - 1) + self.lanes <= self.task.row_length
        )
        yield

    def _iterate_edge_rows(self) -> Iterator[tuple[Value, Cursor]]:
        """Near the end of the task's elements, each access is masked."""
        with emit_if(~self._is_inside, likely=False):
            for row in emit_loop(0, self.task.row_count):
                start = self._starts.load(row)
                mask = self.make_mask(
                    minimum(self.lanes, self._starts.load(row + 1) - start), self.lanes
                )
                yield row, Cursor(to_index(0), start, self.lanes, mask, is_inner=True)

    def _make_cursor(self, row: int) -> Cursor:
        return Cursor(to_index(0), self._starts.load(row), self.lanes, is_inner=True)

    def load(self, view: TileView) -> list[Value]:
        lanes, size = self.lanes, cpu.VECTOR_BYTES
        buffer = Pointer.allocate(lanes * size, zeroed=True)
        with emit_if(self._is_inside, likely=True):
            for row in range(lanes):
                (buffer + row * size).store(self._make_cursor(row).load(view, self.bits))
        for edge_row, cursor in self._iterate_edge_rows():
            (buffer + edge_row * size).store(cursor.load(view, self.bits))
        columns = transpose_blocks(
            [(buffer + row * size).load(True, self.bits, lanes) for row in range(lanes)]
        )
        lengths = minimum(lanes, self._starts.load(1, lanes) - self._starts.load(0, lanes))
        [name] = [name for name, array in self.task.arrays.items() if array is view]
        return [
            select(cast_width(lengths, self.bits) > index, column, _MASKED_VALUES[name])
            for index, column in enumerate(columns)
        ]

    def store(self, view: TileView, columns: list[Value]) -> None:
        if view.column_stride is None:
            Cursor(to_index(0), 0, self.lanes).store(view, columns[0])
            return
        vectors, size = transpose_blocks(columns), cpu.VECTOR_BYTES
        with emit_if(self._is_inside, likely=True):
            for row, vector in enumerate(vectors):
                self._make_cursor(row).store(view, vector)
        buffer = Pointer.allocate(self.lanes * size)
        with emit_if(~self._is_inside, likely=False):
            for row, vector in enumerate(vectors):
                (buffer + row * size).store(vector)
        for edge_row, cursor in self._iterate_edge_rows():
            cursor.store(view, (buffer + edge_row * size).load(True, self.bits, self.lanes))


class LongSegmentEmitter(InnerEmitter):
    """Computes a tile of the `segments` that are longer than a vector."""

    def __init__(
        self, signature: KernelSignature, task: Task, starts: IntegerArray, segments: IntegerArray
    ) -> None:
        super().__init__(signature.graph, signature.bits, CACHING_CONFIG, task)
        self._starts, self._segments = starts, segments
        self.is_pipelined = False

    def iterate_row(self, row: Value, accumulators: Sequence[Accumulator] = ()) -> Iterator[Cursor]:
        lanes, segment = self.lanes, self._segments.load(row)
        start, stop = self._starts.load(segment), self._starts.load(segment + 1)
        unrolled_stop, tail = (start + ((stop - start - 1) & -n) for n in (UNROLL * lanes, lanes))
        mask = ~self.make_mask(lanes - (stop - tail), lanes)
        yield Cursor(row, stop - lanes, lanes, mask, is_inner=True, is_in_bounds=True)
        yield from self.iterate_vectors(
            row, stop - start, (start, unrolled_stop, tail), accumulators
        )
