"""Selection from short rows, which are transposed onto the stack so that each lane holds one."""

from abc import abstractmethod
from math import inf

from impls.backends.numba.codegen.control_flow import Variable, emit_loop
from impls.backends.numba.codegen.values import Value, make_float, maximum
from impls.backends.numba.kernels.common import apply_mask
from impls.backends.numba.kernels.config import MAX_SHORT_ROW_LENGTH
from impls.backends.numba.schedules.cursor import Cursor
from impls.backends.numba.schedules.transposer import Transposer
from impls.backends.numba.selection.base import Buffer, SelectionEmitter


class ColumnVectors:
    """One vector on the stack for each column of a group of short rows."""

    def __init__(self, bits: int, lanes: int) -> None:
        self._buffer, self._lanes = Buffer.allocate(MAX_SHORT_ROW_LENGTH * lanes, bits), lanes

    def __getitem__(self, column: Value) -> Value:
        return self._buffer.load(column * self._lanes, self._lanes)

    def __setitem__(self, column: Value, values: Value) -> None:
        self._buffer.store(column * self._lanes, values)


class ShortRowEmitter(SelectionEmitter):
    @abstractmethod
    def emit_group(self, cursor: Cursor, x: ColumnVectors, row_max: Value, has_nan: Value) -> None:
        """Emit the selection for the rows at `cursor`. It may overwrite their logits `x`."""

    def emit(self) -> None:
        task, bits, lanes = self.task, self.bits, self.lanes
        transposer, tiles = Transposer(task, bits), {}
        for name in sorted({"x", "where"} & task.arrays.keys()):
            tiles[name] = transposer.allocate_copy(task.arrays[name])
            transposer.copy(task.arrays[name], tiles[name])
        for row in emit_loop(0, task.row_count, lanes):
            x, lowest = ColumnVectors(bits, lanes), make_float(-inf, bits, lanes)
            row_max, has_nan = Variable(lowest), Variable(lowest != lowest)
            for column in emit_loop(0, task.row_length):
                cursor = Cursor(row, column, lanes)
                where = cursor.load(tiles["where"], bits) if "where" in tiles else None
                x[column] = logits = apply_mask(cursor.load(tiles["x"], bits), where)
                row_max.set(maximum(logits, row_max.get()))
                has_nan.set(has_nan.get() | (logits != logits))
            cursor = Cursor(row, 0, lanes, self.make_mask(task.row_count - row))
            self.emit_group(cursor, x, row_max.get(), has_nan.get())
