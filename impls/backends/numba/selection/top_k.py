"""The kernels for `top_log_probs`."""

from math import inf, nan

from impls.backends.numba.codegen.compress import compress_lanes
from impls.backends.numba.codegen.control_flow import (
    Variable,
    emit_if,
    emit_loop,
    emit_reverse_loop,
)
from impls.backends.numba.codegen.values import (
    Value,
    broadcast_lanes,
    cast_width,
    has_true_lane,
    make_float,
    make_integer,
    make_iota,
    maximum,
    minimum,
    reduce_lanes,
    select,
    split_vector,
    sum_pairwise,
    to_float,
    to_index,
)
from impls.backends.numba.ir.elementary import exp
from impls.backends.numba.ir.reductions import KahanSum
from impls.backends.numba.kernels.common import ExpSum, make_exp_sum_reductions, shift_logits
from impls.backends.numba.schedules.accumulator import Accumulator
from impls.backends.numba.schedules.cursor import Cursor
from impls.backends.numba.schedules.task import Task
from impls.backends.numba.selection.base import Buffer
from impls.backends.numba.selection.long_row import LongRowEmitter
from impls.backends.numba.selection.merge_sort import IndexedValues, sort_top_k
from impls.backends.numba.selection.short_rows import ColumnVectors, ShortRowEmitter


def _store_result(task: Task, cursor: Cursor, log_prob: Value, index: Value) -> None:
    cursor.store(task.arrays["log_probs"], log_prob)
    cursor.store(task.arrays["indices"], cast_width(index, 64, False))


class LongRowTopK(LongRowEmitter):
    def emit(self) -> None:
        task, row, k = self.task, self.row_cursor.row, self.task.scalars["k"]
        self._temperature = self.load_parameter("temperature", self.row_cursor)
        with emit_if(self.has_nan):
            for rank in emit_loop(0, k):
                _store_result(task, Cursor(row, rank, 0), make_float(nan, self.bits), rank)
        with emit_if(~self.has_nan):
            log_total, top = self._compute_log_total(), self._find_top_k(k)
            for rank in emit_loop(0, k):
                log_prob = self._shift(top.values.load(rank)) - log_total
                _store_result(task, Cursor(row, rank, 0), log_prob, top.indices.load(rank))

    def _shift(self, x: Value) -> Value:
        return shift_logits(self.bits, x, self.row_max, self._temperature)

    def _compute_log_total(self) -> Value:
        zeros = make_float(0, self.bits, self.lanes)
        # Even the count is compensated, since it may exceed what float32 holds exactly.
        sums = [Accumulator(KahanSum(zeros), self.bits, self.lanes) for _ in ExpSum._fields]
        for chunk in emit_loop(0, self.chunk_count):
            with sums[0].batch(), sums[1].batch():
                for _, logits in self.iterate_chunk(chunk):
                    z = self._shift(logits)
                    reductions = make_exp_sum_reductions(z, exp(z))
                    for accumulator, reduction in zip(sums, reductions, strict=True):
                        accumulator.accumulate(
                            sum_pairwise(split_vector(reduction.term, self.lanes))
                        )
        return ExpSum(*(reduce_lanes(Value.__add__, part.finalize()[0]) for part in sums)).log()

    def _find_top_k(self, k: Value) -> IndexedValues:
        bits, lanes, count = self.bits, self.lanes, Variable(to_index(0))
        candidates = IndexedValues(self.candidates, self.reserve_buffer(bits, is_float=False))
        lowest = make_float(-inf, bits)
        bound = self.find_lower_bound(lowest, to_float(k), None, self.choose_group_count(k))
        for chunk in emit_loop(0, self.chunk_count):
            # Ties go to the lower index, so after k candidates no logit equal to `bound` is needed.
            accepts_ties = count.get() < k

            def is_candidate(x: Value, accepts_ties: Value = accepts_ties) -> Value:
                return (x > bound) | (x == bound) & accepts_ties

            with emit_if(has_true_lane(is_candidate(self.load_maxima(chunk)))):
                for column, logits in self.iterate_chunk(chunk, unroll=1):
                    indices = make_iota(lanes, bits) + cast_width(column, bits)
                    candidates.indices.store(
                        count.get(), compress_lanes(indices, is_candidate(logits))
                    )
                    self.append_candidates(logits, is_candidate(logits), count)
        scratch = IndexedValues(
            self.reserve_buffer(bits), self.reserve_buffer(bits, is_float=False)
        )
        return sort_top_k(candidates, scratch, count.get(), k)


class ShortRowTopK(ShortRowEmitter):
    """A selection sort: each of k rounds finds the largest logit and replaces it with NaN."""

    def emit_group(self, cursor: Cursor, x: ColumnVectors, row_max: Value, has_nan: Value) -> None:
        bits, lanes, task = self.bits, self.lanes, self.task
        temperature, zeros = self.load_parameter("temperature", cursor), make_float(0, bits, lanes)
        sums = [
            Accumulator(reduction, bits, lanes)
            for reduction in make_exp_sum_reductions(zeros, zeros)
        ]
        for i in emit_loop(0, task.row_length):
            z = shift_logits(bits, x[i], row_max, temperature)
            for accumulator, reduction in zip(
                sums, make_exp_sum_reductions(z, exp(z)), strict=True
            ):
                accumulator.accumulate(reduction.term)
        log_total = ExpSum(*(part.finalize()[0] for part in sums)).log()

        argmax = Variable(broadcast_lanes(make_integer(-1, bits), lanes))
        log_probs, indices = Buffer.allocate(lanes, bits), Buffer.allocate(lanes, bits, False)
        for rank in emit_loop(0, task.scalars["k"]):
            largest, previous_argmax = Variable(make_float(-inf, bits, lanes)), argmax.get()
            for i in emit_reverse_loop(0, task.row_length):
                x[i] = logits = select(previous_argmax == cast_width(i, bits), nan, x[i])
                argmax.set(select(logits >= largest.get(), cast_width(i, bits), argmax.get()))
                largest.set(maximum(logits, largest.get()))
            log_probs.store(0, shift_logits(bits, largest.get(), row_max, temperature) - log_total)
            indices.store(0, select(has_nan, cast_width(rank, bits), argmax.get()))
            for lane in emit_loop(0, minimum(lanes, task.row_count - cursor.row)):
                target = Cursor(cursor.row + lane, rank, 0)
                _store_result(task, target, log_probs.load(lane), indices.load(lane))
