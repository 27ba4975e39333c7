"""The inner schedule: lanes hold consecutive elements of one row."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import reduce

from impls.backends.numba.codegen.control_flow import emit_if, emit_loop
from impls.backends.numba.codegen.cpu import CACHE_LINE
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import Value, maximum, minimum
from impls.backends.numba.ir.graph import KernelGraph
from impls.backends.numba.ir.reductions import KahanSum
from impls.backends.numba.ir.tracing import Pass
from impls.backends.numba.kernels.config import MAX_INNER_TILE_ROWS, Access, KernelConfig
from impls.backends.numba.schedules.accumulator import Accumulator
from impls.backends.numba.schedules.base import UNROLL
from impls.backends.numba.schedules.cursor import Cursor
from impls.backends.numba.schedules.lane_partials import LanePartials
from impls.backends.numba.schedules.task import Task, TileView
from impls.backends.numba.schedules.tiled import ResultViews, TiledEmitter

_PREFETCH_BYTES = 8192


class InnerEmitter(TiledEmitter):
    """The first pass is memory-bound and the second compute-bound, so the two are pipelined.

    The loop for a tile's second pass also runs the next tile's first pass.
    """

    def __init__(
        self, graph: KernelGraph, bits: int, config: KernelConfig[int], task: Task
    ) -> None:
        super().__init__(graph, bits, config, task)
        self.is_pipelined = graph.can_pipeline and not config.is_split
        self._first_pass_partials: list[LanePartials] = []
        self._is_first_pass_done = Pointer.allocate(8, zeroed=True)
        """Like the partial results, this persists from one task to the next."""

    @property
    def max_tile_rows(self) -> int:
        return 1 if self.config.has_single_row_tiles else MAX_INNER_TILE_ROWS

    def get_scratch(self) -> TileView:
        row_stride = self.task.launch.workspace_stride // self.task.launch.tile_rows
        return self.view_workspace(row_stride, self.working_type.itemsize)

    def iterate_elements(self) -> Iterator[Cursor]:
        for row in emit_loop(0, self.task.row_count):
            yield from self.iterate_row(row)

    def iterate_contiguous_runs(self) -> Iterator[tuple[Cursor, Value]]:
        start, stop = self.task.start, self.task.stop
        for row in emit_loop(0, self.task.row_count):
            yield Cursor(row, start, self.lanes, is_inner=True), stop - start

    def iterate_row(self, row: Value, accumulators: Sequence[Accumulator] = ()) -> Iterator[Cursor]:
        lanes, start, stop = self.lanes, self.task.start, self.task.stop
        unrolled_lanes = UNROLL * lanes
        unrolled_stop, full_stop = stop & -unrolled_lanes, stop & -lanes
        with emit_if(full_stop < stop):
            if self.config.overlaps_tail:
                # This avoids a slow masked store. It comes first, so that no load waits on a store.
                mask = ~self.make_mask(lanes - (stop - full_stop), lanes)
                yield Cursor(row, stop - lanes, lanes, mask, is_inner=True, is_in_bounds=True)
            else:
                mask = self.make_mask(stop - full_stop, lanes)
                yield Cursor(row, full_stop, lanes, mask, is_inner=True)
        bounds = (start, unrolled_stop, full_stop)
        yield from self.iterate_vectors(row, self.task.row_length, bounds, accumulators)

    def iterate_vectors(
        self,
        row: Value,
        row_length: Value,
        bounds: tuple[Value, Value, Value],
        accumulators: Sequence[Accumulator],
    ) -> Iterator[Cursor]:
        """Loop over `UNROLL` vectors at a time, and then over single ones."""
        lanes, unrolled_lanes = self.lanes, UNROLL * self.lanes
        start, unrolled_stop, full_stop = bounds
        for first, last in self._iterate_batches(start, unrolled_stop, row_length, accumulators):
            for column in emit_loop(first, last, unrolled_lanes):
                yield Cursor(row, column, unrolled_lanes, is_inner=True)
        for column in emit_loop(unrolled_stop, full_stop, lanes):
            yield Cursor(row, column, lanes, is_inner=True)

    def _iterate_batches(
        self, start: Value, stop: Value, row_length: Value, accumulators: Sequence[Accumulator]
    ) -> Iterator[tuple[Value, Value]]:
        """Loop over one subrange for each batch, or yield the whole range if no sum has batches."""
        sizes = {
            accumulator: reduction.limit_batch_size(row_length)
            for accumulator in accumulators
            if isinstance(reduction := accumulator.reduction, KahanSum) and reduction.initial_batch
        }
        if not sizes:
            yield start, stop
            return
        length = maximum(UNROLL, reduce(minimum, sizes.values()) & -UNROLL) * self.lanes
        for first in emit_loop(start, stop, length):
            with ExitStack() as batches:
                for accumulator in sizes:
                    batches.enter_context(accumulator.batch())
                yield first, minimum(stop, first + length)

    def emit_full_reductions(self, pass_index: int, row_pass: Pass, results: ResultViews) -> None:
        partials = [
            LanePartials(reduction, self.bits, self.lanes, self.max_tile_rows)
            for reduction in row_pass.full_reductions
        ]
        if self.is_pipelined and pass_index == 0:
            self._first_pass_partials = partials
            with emit_if(self._is_first_pass_done.load_word() == 0):
                self._accumulate_rows(pass_index, partials)
        elif self.is_pipelined and pass_index == 1:
            self._accumulate_rows(pass_index, partials, for_next_tile=self._first_pass_partials)
            self._is_first_pass_done.store(self.task.following_rows)
        else:
            self._accumulate_rows(pass_index, partials, only_if=row_pass.only_if)
        for cursor in self.iterate_row_vectors():
            for lane_partials in partials:
                merged = lane_partials.merge_lanes(cursor.row, cursor.lanes)
                cursor.store_all(results[lane_partials.reduction], merged)

    def _accumulate_rows(
        self,
        pass_index: int,
        for_this_tile: Sequence[LanePartials],
        for_next_tile: Sequence[LanePartials] = (),
        only_if: Value | None = None,
    ) -> None:
        row_count, all_partials = self.task.row_count, [*for_next_tile, *for_this_tile]
        for row in emit_loop(0, row_count):
            # Clamped to the worker's own rows. The results for a clamped row are never used.
            next_row = minimum(row + row_count, row_count + self.task.following_rows - 1)
            accumulators = [Accumulator(p.reduction, self.bits, self.lanes) for p in all_partials]
            pairs = list(zip(all_partials, accumulators, strict=True))
            is_needed = None if only_if is None else self.evaluate(only_if, Cursor(row, 0, 0))
            with nullcontext() if is_needed is None else emit_if(is_needed):
                for cursor in self.iterate_row(row, accumulators):
                    next_cursor = replace(cursor, row=next_row, computed={})
                    if for_next_tile and cursor.lanes > self.lanes:
                        self._prefetch_inputs(next_cursor)
                    for partials, accumulator in pairs:
                        source = next_cursor if partials in for_next_tile else cursor
                        for term in self.compute_terms(partials.reduction, source):
                            accumulator.accumulate(term, cursor.mask)
                    self.store_intermediate(pass_index, cursor)
            for partials, accumulator in pairs:
                partials.store(row, accumulator.finalize())

    def _prefetch_inputs(self, cursor: Cursor) -> None:
        for view in self.task.arrays.values():
            is_contiguous = view.column_stride is not None and view.access is Access.CONTIGUOUS
            if is_contiguous and not view.is_output:
                for offset in range(0, cursor.lanes * view.storage.itemsize, CACHE_LINE):
                    (cursor.locate(view) + _PREFETCH_BYTES + offset).prefetch()
