"""The kernels for `sample` and `sampling_mask`. Logits below a filter's cutoff have weight 0."""

from collections.abc import Callable
from math import inf, nan

import numpy as np

from impls.backends.numba.codegen.control_flow import Variable, emit_if, emit_loop, emit_while
from impls.backends.numba.codegen.values import (
    Value,
    broadcast_lanes,
    cast_width,
    has_true_lane,
    make_float,
    maximum,
    minimum,
    reduce_lanes,
    select,
    split_vector,
    sum_pairwise,
    to_index,
    to_integer,
)
from impls.backends.numba.ir.elementary import exp, log
from impls.backends.numba.kernels.common import shift_logits
from impls.backends.numba.kernels.config import Access
from impls.backends.numba.schedules.cursor import Cursor
from impls.backends.numba.schedules.task import Task, TileView
from impls.backends.numba.selection.base import Buffer, SelectionEmitter, WeightFunction
from impls.backends.numba.selection.long_row import LongRowEmitter
from impls.backends.numba.selection.short_rows import ColumnVectors, ShortRowEmitter
from impls.backends.sampling import are_parameters_valid
from impls.core.spec import INVALID_INDEX


class _SamplingParameters:
    """The operands for the rows at a cursor. A temperature of 0 becomes a cutoff at `row_max`."""

    def __init__(
        self, emitter: SelectionEmitter, cursor: Cursor, row_max: Value, has_nan: Value
    ) -> None:
        names = ("temperature", "top_k", "top_p", "min_p")
        options = [emitter.load_parameter(name, cursor) for name in names]
        self._temperature, self.top_k, self.top_p, self._min_p = options
        self.is_valid = are_parameters_valid(~has_nan & (row_max != -inf), *options)
        self._bits, self._row_max = emitter.bits, row_max
        self.initial_cutoff = make_float(-inf, self._bits, cursor.lanes)
        self.is_greedy = self.initial_cutoff > 0
        if self._temperature is not None:
            self.is_greedy, limits = self._temperature == 0, np.finfo(f"float{self._bits}")
            self.initial_cutoff = select(self.is_greedy, row_max, self.initial_cutoff)
            clamped = minimum(float(limits.max), maximum(float(limits.tiny), self._temperature))
            self._temperature = select(self.is_greedy, 1.0, clamped)

    def shift_logits(self, x: Value) -> Value:
        return shift_logits(self._bits, x, self._row_max, self._temperature)

    def compute_weights(self, x: Value) -> Value:
        """Return the probabilities of the logits `x`, divided by the row's largest probability."""
        return exp(self.shift_logits(x))

    def is_drawable(self, x: Value) -> Value:
        """Test logits that `top_k` and `top_p` keep. A probability that underflows counts."""
        is_drawable = self.is_valid & (x > -inf) & ((self._row_max < inf) | (x == inf))
        if self._min_p is None:
            return is_drawable
        return is_drawable & (self.compute_weights(x) >= cast_width(self._min_p, self._bits))

    def apply_min_p(self, weights: Value) -> Value:
        """Zero the weights below `min_p`. This filter does not depend on the other two."""
        if self._min_p is None:
            return weights
        return select(weights >= cast_width(self._min_p, self._bits), weights, 0.0)


def _view_columns(view: TileView) -> TileView:
    """Address a per-element or per-draw operand by its strides, whatever the schedule assumes."""
    return view if view.column_stride is None else view._replace(access=Access.STRIDED)


def _emit_draws(
    task: Task,
    cursor: Cursor,
    parameters: _SamplingParameters,
    total: Value,
    find_element: Callable[[Value], tuple[Value, Value]],
) -> None:
    """`find_element` maps a cumulative weight below `total` to an index and its logit."""
    arrays = {name: _view_columns(view) for name, view in task.arrays.items()}
    for column in emit_loop(0, task.scalars.get("num_samples", 1)):
        at_draw = Cursor(cursor.row, column, cursor.lanes, cursor.mask)
        uniform = at_draw.load(arrays["draws"], 64)
        is_valid = parameters.is_valid & (uniform >= 0) & (uniform < 1)
        index, logit = find_element(select(is_valid & ~parameters.is_greedy, uniform, 0.0) * total)
        at_draw.store(arrays["indices"], select(is_valid, index, INVALID_INDEX))
        if "log_probs" in arrays:
            log_prob = cast_width(parameters.shift_logits(logit), 64) - log(total, total * 0)
            log_prob = select(is_valid, select(parameters.is_greedy, 0.0, log_prob), nan)
            at_draw.store(arrays["log_probs"], log_prob)


class _CumulativeSearch:
    """Finds the last item of positive weight whose cumulative range starts at or below `target`."""

    def __init__(self, target: Value) -> None:
        self._remaining = Variable(target)
        self.index = Variable(broadcast_lanes(to_index(INVALID_INDEX), target.lanes))
        self.offset = Variable(target)
        """How far the target lies beyond the start of that item."""

    def add_item(self, index: Value, weight: Value) -> None:
        remaining = self._remaining.get()
        is_match = (remaining >= 0) & (weight > 0)
        self.index.set(select(is_match, index, self.index.get()))
        self.offset.set(select(is_match, remaining, self.offset.get()))
        self._remaining.set(remaining - weight)


class _LongRowFilter(LongRowEmitter):
    def __init__(self, bits: int, task: Task) -> None:
        super().__init__(bits, task)
        self._parameters = _SamplingParameters(self, self.row_cursor, self.row_max, self.has_nan)
        self._chunk_ends = self.reserve_buffer(64)
        """The cumulative weight at the end of each chunk."""
        cutoff = Variable(make_float(nan, bits))  # which no logit reaches
        with emit_if(self._parameters.is_valid):
            cutoff.set(self._apply_filters())
        self._cutoff = cutoff.get()

    def _apply_filters(self) -> Value:
        """Return the lowest logit that `top_k` and then `top_p` keep."""
        parameters, get_weights = self._parameters, self._parameters.compute_weights
        cutoff = Variable(parameters.initial_cutoff)
        if parameters.top_k is not None:
            k = to_integer(minimum(2.0**62, parameters.top_k))
            with emit_if((k > 0) & (k < self.task.row_length)):
                floor, group_count = cutoff.get(), self.choose_group_count(k)
                cutoff.set(self.find_cutoff(floor, parameters.top_k, None, group_count))
        if parameters.top_p is not None:
            with emit_if(parameters.top_p < 1):
                floor = cutoff.get()
                total = self._sum_weights(lambda x: select(x >= floor, get_weights(x), 0.0))
                target = parameters.top_p * total
                cutoff.set(self.find_cutoff(floor, target, get_weights, self.chunk_count))
        return cutoff.get()

    def _sum_weights(self, get_weights: WeightFunction) -> Value:
        """Return the row's total weight, and store the cumulative weights."""
        total = Variable(make_float(0, 64))
        for chunk in emit_loop(0, self.chunk_count):
            with emit_if(has_true_lane(get_weights(self.load_maxima(chunk)) > 0)):
                sums = Variable(make_float(0, self.bits, self.lanes))
                for _, logits in self.iterate_chunk(chunk):
                    sums.set(
                        sums.get() + sum_pairwise(split_vector(get_weights(logits), self.lanes))
                    )
                total.set(total.get() + _sum_in_float64(sums.get()))
            self._chunk_ends.store(chunk, total.get())
        return total.get()


class LongRowMasker(_LongRowFilter):
    def emit(self) -> None:
        mask, row_length = self.task.arrays["mask"], self.task.row_length
        for chunk in emit_loop(0, self.chunk_count):
            for column, x in self.iterate_chunk(chunk):
                is_tail = x.lanes == self.lanes
                lanes = self.make_mask(minimum(x.lanes, row_length - column)) if is_tail else None
                cursor = Cursor(to_index(0), column, x.lanes, lanes, is_inner=True)
                cursor.store(mask, (x >= self._cutoff) & self._parameters.is_drawable(x))
        with emit_if(self._parameters.is_greedy):  # only the first maximum stays
            is_seen = Variable(to_index(0) == 1)
            for column in emit_loop(0, row_length):
                cursor = Cursor(to_index(0), column, 0)
                is_max = cursor.load(mask, self.bits)
                cursor.store(mask, is_max & ~is_seen.get())
                is_seen.set(is_seen.get() | is_max)


class LongRowSampler(_LongRowFilter):
    def emit(self) -> None:
        total = self._sum_weights(self._compute_filtered_weights)
        _emit_draws(self.task, self.row_cursor, self._parameters, total, self._find_element)

    def _compute_filtered_weights(self, x: Value) -> Value:
        weights = self._parameters.apply_min_p(self._parameters.compute_weights(x))
        has_cutoff = any(map(self.has_operand, ("temperature", "top_k", "top_p")))
        return select(x >= self._cutoff, weights, 0.0) if has_cutoff else weights

    def _find_element(self, target: Value) -> tuple[Value, Value]:
        """Invert the cumulative distribution: find the chunk, then the vector, then the lane."""
        low, count = Variable(to_index(0)), Variable(self.chunk_count)
        with emit_while(lambda: count.get() > 1):
            half = count.get() >> 1
            is_after = self._chunk_ends.load(low.get() + half - 1) <= target
            low.set(low.get() + select(is_after, half, 0))
            count.set(count.get() - half)
        chunk, start = low.get(), low.get() * self.chunk_length
        before = select(chunk == 0, 0.0, self._chunk_ends.load(maximum(0, chunk - 1)))

        vectors = _CumulativeSearch(target - before)
        logits, weights = (Buffer.allocate(self.chunk_length, self.bits) for _ in range(2))
        for column, x in self.iterate_chunk(chunk, unroll=1):
            logits.store(column - start, x)
            weights.store(column - start, vector := self._compute_filtered_weights(x))
            vectors.add_item(column - start, _sum_in_float64(vector))

        # An invalid row has no match, and its results are discarded.
        first, elements = maximum(0, vectors.index.get()), _CumulativeSearch(vectors.offset.get())
        for offset in emit_loop(first, first + self.lanes):
            elements.add_item(offset, cast_width(weights.load(offset), 64))
        return start + elements.index.get(), logits.load(maximum(0, elements.index.get()))


def _sum_in_float64(weights: Value) -> Value:
    return reduce_lanes(Value.__add__, cast_width(weights, 64))


class _ShortRowFilter(ShortRowEmitter):
    def _apply_filters(
        self, x: ColumnVectors, row_max: Value, parameters: _SamplingParameters
    ) -> ColumnVectors:
        """Replace the logits below the cutoff with -inf, and return the weights.

        `top_k` and `top_p` compare all pairs of elements. The ones that they keep are enough to
        exclude the others, so masking can proceed in place.
        """
        row_length, weights = self.task.row_length, ColumnVectors(self.bits, self.lanes)
        if parameters.top_k is not None:
            k = cast_width(select(parameters.top_k > 0, parameters.top_k, inf), self.bits)
            for i in emit_loop(0, row_length):
                x[i] = select(self._sum_above(x, x[i], None) < k, x[i], -inf)
        for i in emit_loop(0, row_length):
            x[i] = select(x[i] >= parameters.initial_cutoff, x[i], -inf)
            weights[i] = parameters.compute_weights(x[i])
        if parameters.top_p is not None:
            fraction = select(parameters.top_p < 1, parameters.top_p, inf)
            target = fraction * self._sum_weights(weights)
            for i in emit_loop(0, row_length):
                is_kept = (self._sum_above(x, x[i], weights) < target) | (x[i] == row_max)
                x[i], weights[i] = select(is_kept, x[i], -inf), select(is_kept, weights[i], 0.0)
        return weights

    def _sum_above(
        self, x: ColumnVectors, threshold: Value, weights: ColumnVectors | None
    ) -> Value:
        """Return the total weight of the logits above `threshold`, or their count if unweighted."""
        total = Variable(make_float(0, self.bits if weights is None else 64, self.lanes))
        for i in emit_loop(0, self.task.row_length):
            weight = make_float(1, self.bits) if weights is None else cast_width(weights[i], 64)
            total.set(total.get() + select(x[i] > threshold, weight, 0.0))
        return total.get()

    def _sum_weights(self, weights: ColumnVectors) -> Value:
        total = Variable(make_float(0, 64, self.lanes))
        for i in emit_loop(0, self.task.row_length):
            total.set(total.get() + cast_width(weights[i], 64))
        return total.get()


class ShortRowMasker(_ShortRowFilter):
    def emit_group(self, cursor: Cursor, x: ColumnVectors, row_max: Value, has_nan: Value) -> None:
        parameters = _SamplingParameters(self, cursor, row_max, has_nan)
        self._apply_filters(x, row_max, parameters)
        is_done, mask = Variable(row_max > inf), _view_columns(self.task.arrays["mask"])
        for i in emit_loop(0, self.task.row_length):
            is_kept = parameters.is_drawable(x[i]) & ~is_done.get()
            Cursor(cursor.row, i, cursor.lanes, cursor.mask).store(mask, is_kept)
            is_done.set(is_done.get() | (is_kept & parameters.is_greedy))


class ShortRowSampler(_ShortRowFilter):
    def emit_group(self, cursor: Cursor, x: ColumnVectors, row_max: Value, has_nan: Value) -> None:
        parameters = _SamplingParameters(self, cursor, row_max, has_nan)
        weights, row_length = self._apply_filters(x, row_max, parameters), self.task.row_length
        if self.has_operand("min_p"):
            for i in emit_loop(0, row_length):
                weights[i] = parameters.apply_min_p(weights[i])

        def find_element(target: Value) -> tuple[Value, Value]:
            search, logit = _CumulativeSearch(target), Variable(row_max)
            for i in emit_loop(0, row_length):
                search.add_item(i, cast_width(weights[i], 64))
                logit.set(select(search.index.get() == i, x[i], logit.get()))
            return search.index.get(), logit.get()

        _emit_draws(self.task, cursor, parameters, self._sum_weights(weights), find_element)
