"""The transposed schedule: short rows are transposed onto the stack, and each lane holds one row.

One kernel handles every short length, so a program whose rows keep growing does not recompile.
"""

from collections.abc import Iterator

from impls.backends.numba.codegen.control_flow import emit_loop
from impls.backends.numba.ir.tracing import Pass
from impls.backends.numba.kernels.config import MAX_TRANSPOSED_TILE_ROWS, Access
from impls.backends.numba.schedules.accumulator import Accumulator
from impls.backends.numba.schedules.base import UNROLL
from impls.backends.numba.schedules.cursor import Cursor
from impls.backends.numba.schedules.task import TileView
from impls.backends.numba.schedules.tiled import ResultViews, TiledEmitter
from impls.backends.numba.schedules.transposer import Transposer, allocate_transposed_tile


class TransposedEmitter(TiledEmitter):
    @property
    def max_tile_rows(self) -> int:
        return MAX_TRANSPOSED_TILE_ROWS

    def emit(self) -> None:
        transposer = Transposer(self.task, self.bits)
        originals = {
            leaf: view
            for leaf, view in self.views.items()
            if self.graph.visits_elements
            and self.graph.uses(leaf)
            and view.column_stride is not None
            and view.access is Access.CONTIGUOUS
        }
        for leaf, original in originals.items():
            self.views[leaf] = transposer.allocate_copy(original)
            if not original.is_output:
                transposer.copy(original, self.views[leaf])
        super().emit()
        for leaf, original in originals.items():
            if original.is_output:
                transposer.copy(original, self.views[leaf])

    def get_scratch(self) -> TileView:
        return allocate_transposed_tile(self.working_type)

    def _iterate_columns(self, rows: Cursor) -> Iterator[Cursor]:
        row_length = self.task.row_length
        unrolled_stop = row_length & -UNROLL
        for first, last, step in ((0, unrolled_stop, UNROLL), (unrolled_stop, row_length, 1)):
            for column in emit_loop(first, last, step):
                yield Cursor(rows.row, column, self.lanes, rows.mask, column_count=step)

    def iterate_elements(self) -> Iterator[Cursor]:
        for rows in self.iterate_row_vectors():
            yield from self._iterate_columns(rows)

    def emit_full_reductions(self, pass_index: int, row_pass: Pass, results: ResultViews) -> None:
        for rows in self.iterate_row_vectors():
            accumulators = [
                Accumulator(reduction, self.bits, self.lanes)
                for reduction in row_pass.full_reductions
            ]
            for cursor in self._iterate_columns(rows):
                for accumulator in accumulators:
                    for term in self.compute_terms(accumulator.reduction, cursor):
                        accumulator.accumulate(term)
                self.store_intermediate(pass_index, cursor)
            for accumulator in accumulators:
                rows.store_all(results[accumulator.reduction], accumulator.finalize())
