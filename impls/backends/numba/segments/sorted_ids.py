"""Runs a dense definition on segments that are runs of consecutive elements."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.cache import compile_function, get_symbol_name
from impls.backends.numba.codegen.compress import compress_lanes
from impls.backends.numba.codegen.control_flow import Variable, emit_function, emit_if, emit_loop
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.values import (
    Scope,
    Value,
    count_true_lanes,
    make_iota,
    minimum,
    reinterpret_bits,
    to_index,
)
from impls.backends.numba.kernels.arguments import LAUNCH_CONFIG_WORDS, LaunchConfig
from impls.backends.numba.kernels.config import (
    MAX_INNER_TILE_ROWS,
    MAX_OUTER_TILE_BYTES,
    Access,
)
from impls.backends.numba.kernels.signature import KernelSignature
from impls.backends.numba.schedules.cursor import Cursor
from impls.backends.numba.schedules.outer import OuterEmitter
from impls.backends.numba.schedules.task import Task, TileView
from impls.backends.numba.segments.call import IntegerArray, SegmentVariant
from impls.backends.numba.segments.schedules import (
    CACHING_CONFIG,
    LongSegmentEmitter,
    ShortSegmentEmitter,
)

_BLOCK_SIZE = 256
"""In segments. The short ones leave the long ones in the cache."""


class RunsTask(NamedTuple):
    """Consecutive segments. Only their results are written."""

    segment_count: Value
    starts: Value
    """The address of each segment's first index, and then of the end of the last, as int64.
    One more vector of them can be read."""
    ids: Value
    operands: Value
    outer_size: Value
    length: Value
    inner_size: Value
    output_length: Value


class _Variant(NamedTuple):
    signature: KernelSignature
    id_storage: StorageType | None
    """None unless an output is per segment, the only use of the ids."""
    has_inner_axis: bool


def compile_runs_function(variant: SegmentVariant) -> str:
    """Return the symbol of a function that takes the address of a `RunsTask`."""
    id_storage = variant.id_storage if variant.is_reduction else None
    own_variant = _Variant(variant.signature, id_storage, variant.inner_lanes > 0)
    key = f"sorted segments {own_variant}"
    compile_function(key, partial(_emit_kernel, own_variant))
    return get_symbol_name(key)


def _emit_kernel(variant: _Variant, module: ir.Module, name: str) -> None:
    _ = variant.signature.graph  # traced now, since that is not possible while emitting code
    with emit_function(module, 1, name) as (_, [address]):
        kernel = _Kernel(variant, address)
        for outer in emit_loop(0, kernel.task.outer_size):
            (kernel.emit_across_lanes if variant.has_inner_axis else kernel.emit_along_lanes)(outer)


class _Kernel:
    def __init__(self, variant: _Variant, address: Value) -> None:
        signature = self.signature = variant.signature
        self.task, self._id_storage = load_record_at(address, RunsTask), variant.id_storage
        self._starts = IntegerArray(self.task.starts)
        words = Pointer.from_address(self.task.operands)
        self._words = {operand: words.load_word(i) for i, operand in enumerate(signature.operands)}

    def _load_id(self, segment: Value) -> Value:
        assert self._id_storage
        return IntegerArray(self.task.ids, self._id_storage).load(self._starts.load(segment))

    def _make_task(self, row_count: Value, length: Value, arrays: dict[str, TileView]) -> Task:
        launch = LaunchConfig(*[to_index(1)] * LAUNCH_CONFIG_WORDS)
        scalars = {
            operand.name: reinterpret_bits(word)
            for operand, word in self._words.items()
            if operand.scope is Scope.CALL
        }
        return Task.make_standalone(launch, row_count, length, arrays, scalars)

    def _view_arrays(
        self, outer: Value, index: Value, segment: Value, inner: Value, has_inner_axis: bool
    ) -> dict[str, TileView]:
        """Per-element arrays start at `index` along the axis, and others at the id of `segment`."""
        task, views = self.task, {}
        for operand, address in self._words.items():
            if operand.scope is Scope.CALL:
                continue
            itemsize, is_per_element = operand.storage.itemsize, operand.scope is Scope.ELEMENT
            row_stride, column_stride = itemsize, None
            if not is_per_element:
                offset = outer * task.output_length + self._load_id(segment)
            else:
                offset, column_stride = (
                    outer * task.length + index,
                    task.inner_size * itemsize,
                )
                row_stride = itemsize if has_inner_axis else 0
            start = Pointer.from_address(address + (offset * task.inner_size + inner) * itemsize)
            views[operand.name] = TileView(
                start,
                operand.storage,
                Access.CONTIGUOUS,
                row_stride,
                column_stride,
                operand.is_output,
            )
        return views

    def emit_across_lanes(self, outer: Value) -> None:
        """Lanes hold consecutive indices of the inner axis, such as attention heads."""
        signature, inner_size = self.signature, self.task.inner_size
        max_rows = MAX_OUTER_TILE_BYTES * 8 // signature.bits
        for segment in emit_loop(0, self.task.segment_count):
            start, stop = self._starts.load(segment), self._starts.load(segment + 1)
            for inner in emit_loop(0, inner_size, max_rows):
                views = self._view_arrays(outer, start, segment, inner, True)
                task = self._make_task(minimum(max_rows, inner_size - inner), stop - start, views)
                OuterEmitter(signature.graph, signature.bits, CACHING_CONFIG, task).emit()

    def emit_along_lanes(self, outer: Value) -> None:
        """For each block of segments: the short ones, and then the long ones."""
        signature, segment_count = self.signature, self.task.segment_count
        lanes = cpu.get_lane_count(signature.bits)
        long_segments = IntegerArray(Pointer.allocate(8 * (_BLOCK_SIZE + lanes)).to_address())
        for block in emit_loop(0, segment_count, _BLOCK_SIZE):
            long_count = Variable(to_index(0))
            for first in emit_loop(block, minimum(segment_count, block + _BLOCK_SIZE), lanes):
                starts, count_before = self._starts.slice_from(first), long_count.get()
                for offset in range(0, lanes, word_lanes := cpu.get_lane_count(64)):
                    indices = make_iota(word_lanes, 64) + (first + offset)
                    lengths = starts.load(offset + 1, word_lanes) - starts.load(offset, word_lanes)
                    is_long = (lengths > lanes) & (indices < segment_count)
                    long_segments.store(long_count.get(), compress_lanes(indices, is_long))
                    long_count.set(long_count.get() + count_true_lanes(is_long))
                row_count = minimum(lanes, segment_count - first)
                with emit_if(long_count.get() - count_before < row_count):
                    for task in self._emit_tile(outer, row_count, first.__add__):
                        ShortSegmentEmitter(signature, task, starts).emit()
            for first in emit_loop(0, long_count.get(), MAX_INNER_TILE_ROWS):
                row_count = minimum(MAX_INNER_TILE_ROWS, long_count.get() - first)
                segments = long_segments.slice_from(first)
                for task in self._emit_tile(outer, row_count, segments.load):
                    LongSegmentEmitter(signature, task, self._starts, segments).emit()

    def _emit_tile(
        self, outer: Value, row_count: Value, get_segment: Callable[[Value], Value]
    ) -> Iterator[Task]:
        """Yield a task for these rows, and then scatter any per-segment results by their ids."""
        zero = to_index(0)
        views = self._view_arrays(outer, zero, zero, zero, False)
        buffers = {
            name: view._replace(start=Pointer.allocate(8 * MAX_INNER_TILE_ROWS), is_padded=True)
            for name, view in views.items()
            if view.column_stride is None
        }
        yield self._make_task(
            row_count, self._starts.load(self.task.segment_count), views | buffers
        )
        for name, buffer in buffers.items():
            for row in emit_loop(0, row_count):
                target = self._view_arrays(outer, zero, get_segment(row), zero, False)[name].start
                target.copy_from(Cursor(row, 0, 0).locate(buffer), buffer.storage.itemsize)
