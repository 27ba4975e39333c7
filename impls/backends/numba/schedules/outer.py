"""The outer schedule: one row per lane, for a reduction axis that is not innermost in memory."""

from collections.abc import Iterator

from impls.backends.numba.codegen.control_flow import emit_if, emit_loop
from impls.backends.numba.codegen.values import Value, to_index
from impls.backends.numba.ir.tracing import Pass
from impls.backends.numba.kernels.config import MAX_OUTER_TILE_BYTES
from impls.backends.numba.schedules.base import UNROLL
from impls.backends.numba.schedules.cursor import Cursor
from impls.backends.numba.schedules.task import TileView
from impls.backends.numba.schedules.tiled import ResultViews, TiledEmitter

_PREFETCH_COLUMNS = 8


class OuterEmitter(TiledEmitter):
    @property
    def max_tile_rows(self) -> int:
        return MAX_OUTER_TILE_BYTES // self.working_type.itemsize

    @property
    def _prefetch_distance(self) -> int:
        return _PREFETCH_COLUMNS if self.config.prefetches_columns else 0

    def get_scratch(self) -> TileView:
        column_stride = self.task.launch.workspace_stride // self.task.row_length
        return self.view_workspace(self.working_type.itemsize, column_stride)

    def iterate_elements(self) -> Iterator[Cursor]:
        """Loop in memory order, over `UNROLL` columns at a time."""
        start, stop, row_count = self.task.start, self.task.stop, self.task.row_count
        lanes, distance = self.lanes, self._prefetch_distance
        unrolled_stop, full_rows = stop & -UNROLL, row_count & -lanes
        for first, last, step in ((start, unrolled_stop, UNROLL), (unrolled_stop, stop, 1)):
            for column in emit_loop(first, last, step):
                for row in emit_loop(0, full_rows, lanes):
                    yield Cursor(row, column, lanes, column_count=step, prefetch_distance=distance)
                with emit_if(full_rows < row_count):
                    mask = self.make_mask(row_count - full_rows, lanes)
                    yield Cursor(full_rows, column, lanes, mask, column_count=step)

    def iterate_contiguous_runs(self) -> Iterator[tuple[Cursor, Value]]:
        for column in emit_loop(self.task.start, self.task.stop):
            cursor = Cursor(
                to_index(0), column, self.lanes, prefetch_distance=self._prefetch_distance
            )
            yield cursor, self.task.row_count

    def emit_full_reductions(self, pass_index: int, row_pass: Pass, results: ResultViews) -> None:
        state_views = {
            reduction: [self.allocate_per_row() for _ in reduction.initial]
            for reduction in row_pass.full_reductions
        }
        for cursor in self.iterate_row_vectors():
            for reduction, views in state_views.items():
                cursor.store_all(views, reduction.create_state(self.bits))
        for cursor in self.iterate_elements():
            row_cursor = Cursor(cursor.row, 0, self.lanes)
            for reduction, views in state_views.items():
                state = tuple(row_cursor.load(view, self.bits) for view in views)
                for term in self.compute_terms(reduction, cursor):
                    state = reduction.accumulate(state, term)
                row_cursor.store_all(views, state)
            self.store_intermediate(pass_index, cursor)
        for cursor in self.iterate_row_vectors():
            for reduction, views in state_views.items():
                state = tuple(cursor.load(view, self.bits) for view in views)
                cursor.store_all(results[reduction], reduction.finalize(state))
