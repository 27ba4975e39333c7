"""The unrolled schedule for rows that are adjacent in memory. They are transposed in registers."""

from collections.abc import Iterator
from contextlib import contextmanager

from impls.backends.numba.codegen.control_flow import Variable, emit_if
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import (
    Value,
    ValueLike,
    broadcast_lanes,
    concatenate_vectors,
    shuffle_lanes,
    split_vector,
    transpose_blocks,
)
from impls.backends.numba.kernels.config import Access
from impls.backends.numba.schedules.task import TileView
from impls.backends.numba.schedules.transposer import SHUFFLE_BITS
from impls.backends.numba.schedules.unrolled import UnrolledEmitter


class UnrolledInnerEmitter(UnrolledEmitter):
    @property
    def chunk_length(self) -> int:
        return SHUFFLE_BITS // self.bits

    @contextmanager
    def enter_group(self, row: Value, row_count: Value) -> Iterator[None]:
        groups = {
            leaf: _PaddedGroup(view, row, row_count, self.lanes, self.row_length)
            for leaf, view in self.views.items()
            if self.graph.uses(leaf) and view.access is Access.CONTIGUOUS
        }
        self.views |= {leaf: group.view for leaf, group in groups.items()}
        yield
        for group in groups.values():
            group.write_back()

    def load(self, view: TileView) -> list[Value]:
        storage, chunk_length = view.storage, self.chunk_length

        def load_raw(offset: ValueLike, lanes: int) -> Value:
            return (view.start + offset).load(storage.is_float, storage.bits, lanes)

        def load_chunk(index: int) -> Value:
            length = self._get_length_in_bounds(index)
            raw = load_raw(index * storage.itemsize, length)
            return shuffle_lanes(raw, raw, [min(lane, length - 1) for lane in range(chunk_length)])

        if view.access is Access.BROADCAST:
            stride = view.column_stride
            offsets = [0] if stride is None else [stride * i for i in range(self.row_length)]
            scalars = [storage.decode(load_raw(offset, 0), self.bits) for offset in offsets]
            return [broadcast_lanes(scalar, self.lanes) for scalar in scalars]
        if view.column_stride is None:
            return [storage.decode(load_raw(0, self.lanes), self.bits)]
        columns = []
        for column in range(0, self.row_length, chunk_length):
            chunks = [load_chunk(row * self.row_length + column) for row in range(self.lanes)]
            vectors = [
                storage.decode(concatenate_vectors(chunks[i::chunk_length]), self.bits)
                for i in range(chunk_length)
            ]
            columns += transpose_blocks(vectors)
        return columns[: self.row_length]

    def store(self, view: TileView, columns: list[Value]) -> None:
        storage, chunk_length = view.storage, self.chunk_length
        if view.column_stride is None:
            view.start.store(storage.encode(columns[0]))
            return
        chunks = {}
        padded = columns + columns[-1:] * chunk_length
        for column in range(0, self.row_length, chunk_length):
            vectors = transpose_blocks(padded[column : column + chunk_length])
            for first_row, vector in enumerate(vectors):
                for i, chunk in enumerate(split_vector(storage.encode(vector), chunk_length)):
                    chunks[(first_row + i * chunk_length) * self.row_length + column] = chunk
        # A row's last chunk extends into the next row, whose own chunks then overwrite that part.
        for index, chunk in sorted(chunks.items()):
            in_bounds = shuffle_lanes(chunk, chunk, range(self._get_length_in_bounds(index)))
            (view.start + index * storage.itemsize).store(in_bounds)

    def _get_length_in_bounds(self, index: int) -> int:
        """Return how much of the chunk at flat element `index` lies within the group."""
        return min(self.chunk_length, self.lanes * self.row_length - index)


class _PaddedGroup:
    """A group of rows in place or, if the array ends inside the group, a zero-padded copy."""

    def __init__(
        self, view: TileView, row: Value, row_count: Value, lanes: int, row_length: int
    ) -> None:
        row_bytes = view.storage.itemsize * (1 if view.column_stride is None else row_length)
        self._original, self._size = view.start + row * row_bytes, row_count * row_bytes
        self._copy = Pointer.allocate(lanes * row_bytes)
        self._is_partial = row_count < lanes
        address = Variable(self._original.to_address())
        with emit_if(self._is_partial, likely=False):
            address.set(self._copy.to_address())
            if not view.is_output:
                self._copy.clear(lanes * row_bytes)
                self._copy.copy_from(self._original, self._size)
        self.view = view._replace(start=Pointer.from_address(address.get()))

    def write_back(self) -> None:
        if self.view.is_output:
            with emit_if(self._is_partial, likely=False):
                self._original.copy_from(self._copy, self._size)
