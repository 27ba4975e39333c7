"""Selection from one long row, in chunks whose maxima show which chunks a pass can skip."""

from collections.abc import Iterator
from math import inf

from impls.backends.numba.codegen.compress import compress_lanes
from impls.backends.numba.codegen.control_flow import Variable, emit_if, emit_loop
from impls.backends.numba.codegen.values import (
    Value,
    count_true_lanes,
    has_true_lane,
    make_float,
    maximum,
    minimum,
    reduce_lanes,
    reduce_pairwise,
    split_vector,
    to_index,
)
from impls.backends.numba.kernels.common import apply_mask
from impls.backends.numba.kernels.config import SELECTION_BUFFER_COUNT
from impls.backends.numba.schedules.base import UNROLL
from impls.backends.numba.schedules.cursor import Cursor
from impls.backends.numba.schedules.task import Task
from impls.backends.numba.selection.base import Buffer, SelectionEmitter, WeightFunction
from impls.backends.numba.selection.quickselect import find_threshold

_VECTORS_PER_CHUNK = 16
_MAXIMA_PER_SELECTED = 3
"""The k-th largest of this many times k maxima is exceeded by only about 1.2 k elements."""


class LongRowEmitter(SelectionEmitter):
    def __init__(self, bits: int, task: Task) -> None:
        super().__init__(bits, task)
        self.row_cursor = Cursor(to_index(0), 0, 0)
        self.chunk_length = _VECTORS_PER_CHUNK * self.lanes
        self.chunk_count = (task.row_length + (self.chunk_length - 1)) // self.chunk_length
        buffer_size = task.launch.workspace_stride // SELECTION_BUFFER_COUNT
        self._free_buffers = (
            task.workspace + buffer_size * i for i in range(SELECTION_BUFFER_COUNT)
        )
        self._chunk_maxima, self.candidates = self.reserve_buffer(bits), self.reserve_buffer(bits)
        self.row_max, self.has_nan = self._compute_maxima()

    def reserve_buffer(self, bits: int, is_float: bool = True) -> Buffer:
        """Return the next workspace buffer, which is as large as a row in the working dtype."""
        return Buffer(next(self._free_buffers), bits, is_float)

    def _load_logits(self, column: Value, lanes: int, mask: Value | None = None) -> Value:
        """Elements that `where` or `mask` excludes are -inf."""
        cursor, arrays = Cursor(to_index(0), column, lanes, mask, is_inner=True), self.task.arrays
        where = cursor.load(arrays["where"], self.bits) if "where" in arrays else None
        return apply_mask(apply_mask(cursor.load(arrays["x"], self.bits), where), mask)

    def iterate_chunk(self, chunk: Value, unroll: int = UNROLL) -> Iterator[tuple[Value, Value]]:
        """Loop over a column and the logits from there, up to `unroll` registers at a time."""
        start, unrolled_lanes = chunk * self.chunk_length, unroll * self.lanes
        stop = minimum(self.task.row_length, start + self.chunk_length)
        for column in emit_loop(start, stop & -unrolled_lanes, unrolled_lanes):
            yield column, self._load_logits(column, unrolled_lanes)
        for column in emit_loop(stop & -unrolled_lanes, stop, self.lanes):
            yield column, self._load_logits(column, self.lanes, self.make_mask(stop - column))

    def load_maxima(self, chunk: Value) -> Value:
        """Return the chunk's largest logit in each lane."""
        return self._chunk_maxima.load(chunk * self.lanes, self.lanes)

    def _compute_maxima(self) -> tuple[Value, Value]:
        """Store each chunk's maxima. Returns the row's maximum, and whether it contains NaN."""
        lowest = make_float(-inf, self.bits, self.lanes)
        row_max, is_nan = Variable(lowest), Variable(lowest != lowest)
        for chunk in emit_loop(0, self.chunk_count):
            chunk_max = Variable(lowest)
            for _, logits in self.iterate_chunk(chunk):
                vectors = split_vector(logits, self.lanes)
                chunk_max.set(maximum(reduce_pairwise(maximum, vectors), chunk_max.get()))
                is_nan.set(is_nan.get() | reduce_pairwise(Value.__or__, [v != v for v in vectors]))
            self._chunk_maxima.store(chunk * self.lanes, chunk_max.get())
            row_max.set(maximum(chunk_max.get(), row_max.get()))
        return reduce_lanes(maximum, row_max.get()), has_true_lane(is_nan.get())

    def find_lower_bound(
        self, floor: Value, target: Value, get_weights: WeightFunction | None, group_count: Value
    ) -> Value:
        """Return a lower bound on `find_cutoff`, from the maxima of `group_count` chunk groups."""
        count = Variable(to_index(0))
        for group in emit_loop(0, group_count):
            group_max = Variable(self.load_maxima(group))
            for chunk in emit_loop(group + group_count, self.chunk_count, group_count):
                group_max.set(maximum(self.load_maxima(chunk), group_max.get()))
            self.append_candidates(group_max.get(), group_max.get() > floor, count)
        return find_threshold(self.candidates, count.get(), floor, target, get_weights)

    def choose_group_count(self, k: Value) -> Value:
        return minimum(self.chunk_count, _MAXIMA_PER_SELECTED * k // self.lanes + 1)

    def find_cutoff(
        self, floor: Value, target: Value, get_weights: WeightFunction | None, group_count: Value
    ) -> Value:
        """Return `find_threshold` of the whole row, reading only the chunks that can affect it."""
        bound = self.find_lower_bound(floor, target, get_weights, group_count)
        count = Variable(to_index(0))
        for chunk in emit_loop(0, self.chunk_count):
            with emit_if(has_true_lane(self.load_maxima(chunk) > bound)):
                for _, logits in self.iterate_chunk(chunk, unroll=1):
                    self.append_candidates(logits, logits > bound, count)
        return find_threshold(self.candidates, count.get(), bound, target, get_weights)

    def append_candidates(self, values: Value, mask: Value, count: Variable) -> None:
        """Append the lanes that `mask` selects to `candidates`, and update their `count`."""
        self.candidates.store(count.get(), compress_lanes(values, mask))
        count.set(count.get() + count_true_lanes(mask))
