"""The position of one vector in a tile, and its loads and stores."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from impls.backends.numba.codegen.control_flow import emit_if
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import (
    Value,
    ValueLike,
    broadcast_lanes,
    cast_width,
    concatenate_vectors,
    has_true_lane,
    make_iota,
    select,
    split_vector,
    to_index,
)
from impls.backends.numba.kernels.config import Access
from impls.backends.numba.schedules.task import TileView


@dataclass
class Cursor:
    """Lanes hold consecutive columns if `is_inner`, and otherwise consecutive rows."""

    row: Value
    column: ValueLike
    lanes: int
    """0 for a scalar."""
    mask: Value | None = None
    is_inner: bool = False
    is_in_bounds: bool = False
    """Whether the lanes that are not set in `mask` also lie within the task's rows."""
    may_overrun: bool = False
    """Whether those lanes may be read and overwritten."""
    column_count: int = 1
    """Unless `is_inner`, the vectors of this many columns are concatenated into one."""
    prefetch_distance: int = 0
    """Unless `is_inner`, how many columns ahead to prefetch."""
    computed: dict[Value, Value] = field(default_factory=dict)
    """The nodes that have been evaluated at this position."""

    def split_columns(self) -> list[Cursor]:
        offsets = range(self.column_count)
        return [replace(self, column=self.column + i, column_count=1) for i in offsets]

    def advance(self, offset: ValueLike, mask: Value | None = None) -> Cursor:
        """Return the cursor that starts `offset` lanes later."""
        if self.is_inner:
            return Cursor(self.row, to_index(offset) + self.column, self.lanes, mask, is_inner=True)
        distance = self.prefetch_distance
        return Cursor(self.row + offset, self.column, self.lanes, mask, prefetch_distance=distance)

    def locate(self, view: TileView) -> Pointer:
        """Return this vector's address in `view`."""
        if view.column_stride is not None and not self.lanes:
            return view.start + self.row * view.row_stride + self.column * view.column_stride
        lane_stride = view.row_stride
        if view.column_stride is not None and self.is_inner:
            lane_stride = view.column_stride
        # A constant stride gives simpler addressing.
        step = view.storage.itemsize if view.access is Access.CONTIGUOUS else lane_stride
        if view.column_stride is None:
            pointer = view.start + self.row * step
        elif self.is_inner:
            offset = to_index(self.column) * step
            pointer = view.start + self.row * view.row_stride + offset
        else:
            offset = self.row * step
            pointer = view.start + to_index(self.column) * view.column_stride + offset
        if view.access is Access.STRIDED and not self._is_scalar_access(view):
            return pointer.to_strided(to_index(lane_stride))
        return pointer

    def _is_scalar_access(self, view: TileView) -> bool:
        is_per_row_value = self.is_inner and view.column_stride is None
        return not self.lanes or view.access is Access.BROADCAST or is_per_row_value

    def _prefetch(self, view: TileView) -> None:
        is_operand = view.access is Access.CONTIGUOUS and not view.is_padded
        if self.prefetch_distance and is_operand and view.column_stride is not None:
            (self.locate(view) + view.column_stride * self.prefetch_distance).prefetch()

    def to_per_row(self) -> Cursor:
        """Return a cursor with one lane for each row that this one covers."""
        if self.is_inner:
            return Cursor(self.row, 0, 0)
        return replace(self, column_count=1, computed={})

    def is_label_index(self, labels: Value, bits: int) -> Value:
        """Test each lane's column against `labels`, as offsets from here of `bits` bits."""
        offset = labels - self.column
        # A distant label becomes -1, so that truncation cannot make it match.
        narrow_offset = cast_width(select(offset >> 16 == 0, offset, -1), bits)
        if self.is_inner:
            return make_iota(self.lanes, bits) == narrow_offset
        return concatenate_vectors([narrow_offset == i for i in range(self.column_count)])

    def load(self, view: TileView, bits: int) -> Value:
        """Floats are converted to a working dtype of `bits` bits."""
        if self.column_count > 1:
            return concatenate_vectors([cursor.load(view, bits) for cursor in self.split_columns()])
        storage, lanes = view.storage, 0 if self._is_scalar_access(view) else self.lanes
        is_readable = view.is_padded or self.is_in_bounds or self.may_overrun
        mask = self.mask if lanes and not is_readable else None
        self._prefetch(view)
        raw = self.locate(view).load(storage.is_float, storage.bits, lanes, mask)
        return broadcast_lanes(storage.decode(raw, bits), self.lanes)

    def store(self, view: TileView, value: Value) -> None:
        encoded = view.storage.encode(broadcast_lanes(value, self.lanes * self.column_count))
        vectors = split_vector(encoded, self.lanes) if self.column_count > 1 else [encoded]
        for cursor, vector in zip(self.split_columns(), vectors, strict=True):
            cursor._prefetch(view)
            pointer = cursor.locate(view)
            if self.mask is None or view.is_padded or self.may_overrun:
                pointer.store(vector)
            elif self.is_in_bounds:
                previous = pointer.load(vector.is_float, vector.bits, self.lanes)
                pointer.store(select(self.mask, vector, previous))
            else:
                # A masked store is slow, and most masks have all lanes set.
                is_partial = has_true_lane(~self.mask)
                with emit_if(is_partial):
                    pointer.store(vector, self.mask)
                with emit_if(~is_partial):
                    pointer.store(vector)

    def store_all(self, views: Iterable[TileView], values: Iterable[Value]) -> None:
        for view, value in zip(views, values, strict=True):
            self.store(view, value)
