"""The unrolled schedule for an outer reduction axis, whose columns can be loaded as vectors."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from impls.backends.numba.codegen.control_flow import Variable, emit_if
from impls.backends.numba.codegen.values import Value, broadcast_lanes, make_float, make_integer
from impls.backends.numba.schedules.cursor import Cursor
from impls.backends.numba.schedules.task import TileView
from impls.backends.numba.schedules.unrolled import UnrolledEmitter


class UnrolledOuterEmitter(UnrolledEmitter):
    @contextmanager
    def enter_group(self, row: Value, row_count: Value) -> Iterator[None]:
        self._cursor = Cursor(row, 0, self.lanes, self.make_mask(row_count, self.lanes))
        self._is_full = row_count == self.lanes
        yield

    def load(self, view: TileView) -> list[Value]:
        column_count, storage = 1 if view.column_stride is None else self.row_length, view.storage
        raw_zero = (make_float if storage.is_float else make_integer)(0, storage.bits)
        zeros = broadcast_lanes(storage.decode(raw_zero, self.bits), self.lanes)
        columns = [Variable(zeros) for _ in range(column_count)]
        for cursor in self._emit_mask_branches():
            for index, column in enumerate(columns):
                column.set(replace(cursor, column=index).load(view, self.bits))
        return [column.get() for column in columns]

    def store(self, view: TileView, columns: list[Value]) -> None:
        for cursor in self._emit_mask_branches():
            for index, column in enumerate(columns):
                pointer = replace(cursor, column=index).locate(view)
                pointer.store(view.storage.encode(column), cursor.mask)

    def _emit_mask_branches(self) -> Iterator[Cursor]:
        """Masked accesses are slow, so a full group takes a branch that has none."""
        with emit_if(self._is_full, likely=True):
            yield replace(self._cursor, mask=None)
        with emit_if(~self._is_full):
            yield self._cursor
