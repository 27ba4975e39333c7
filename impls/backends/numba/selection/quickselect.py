"""Weighted quickselect: finds the threshold for a top-k or top-p filter without sorting."""

from math import nan

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.compress import compress_lanes
from impls.backends.numba.codegen.control_flow import Variable, emit_loop, emit_while
from impls.backends.numba.codegen.values import (
    Value,
    build_vector,
    cast_width,
    count_true_lanes,
    extract_lane,
    make_float,
    maximum,
    reduce_lanes,
    select,
    split_vector,
    sum_pairwise,
    to_index,
)
from impls.backends.numba.schedules.base import UNROLL
from impls.backends.numba.selection.base import Buffer, WeightFunction

SMALL_COUNT = 16
"""Up to this many values, comparing all pairs is fastest."""
_HASH_MULTIPLIER = 0x9E3779B1


def find_threshold(
    values: Buffer, length: Value, floor: Value, target: Value, get_weights: WeightFunction | None
) -> Value:
    """Return the largest value v such that those `>= v` weigh at least `target`, or else `floor`.

    Without `get_weights`, every weight is 1. Each round overwrites `values` with the side of a
    pivot that contains the answer, which is about half of them.
    """
    bits, lanes = values.bits, cpu.get_lane_count(values.bits)
    unrolled_lanes, get_weights = UNROLL * lanes, get_weights or _get_unit_weights
    count, threshold, remaining = Variable(length), Variable(floor), Variable(target)
    padding = make_float(nan, bits, max(SMALL_COUNT, unrolled_lanes))  # fails every comparison
    values.store(length, padding)
    with emit_while(lambda: count.get() > SMALL_COUNT):
        pivot, sums = _choose_pivot(values, count.get(), floor), Variable(make_float(0, 64, lanes))
        for index in emit_loop(0, count.get(), unrolled_lanes):
            vector = values.load(index, unrolled_lanes)
            weights = split_vector(select(vector >= pivot, get_weights(vector), 0.0), lanes)
            sums.set(sums.get() + cast_width(sum_pairwise(weights), 64))
        upper_weight = reduce_lanes(Value.__add__, sums.get())
        is_enough = upper_weight >= remaining.get()
        threshold.set(select(is_enough, pivot, threshold.get()))
        remaining.set(select(is_enough, remaining.get(), remaining.get() - upper_weight))

        sign, new_count = select(is_enough, make_float(1, bits), -1.0), Variable(to_index(0))
        for index in emit_loop(0, count.get(), unrolled_lanes):
            for vector in split_vector(values.load(index, unrolled_lanes), lanes):
                is_kept = vector * sign > pivot * sign
                values.store(new_count.get(), compress_lanes(vector, is_kept))
                new_count.set(new_count.get() + count_true_lanes(is_kept))
        count.set(new_count.get())
        values.store(new_count.get(), padding)
    rest = values.load(0, SMALL_COUNT)
    is_counting = get_weights is _get_unit_weights
    rest_weights = get_weights(rest) if is_counting else cast_width(get_weights(rest), 64)
    return _find_threshold_in_vector(rest, rest_weights, remaining.get(), threshold.get())


def _get_unit_weights(values: Value) -> Value:
    return make_float(1, values.bits, values.lanes)


def _choose_pivot(values: Buffer, count: Value, floor: Value) -> Value:
    """Return the median of a sample, jittered so that a periodic row cannot bias it."""
    step = count // SMALL_COUNT
    jitters = [
        ((count * (_HASH_MULTIPLIER * (i + 1)) >> 8) & 0xFFFF) * step >> 16
        for i in range(SMALL_COUNT)
    ]
    sample = build_vector([values.load(step * i + jitter) for i, jitter in enumerate(jitters)])
    half = make_float(SMALL_COUNT // 2, 64)
    return _find_threshold_in_vector(sample, _get_unit_weights(sample), half, floor)


def _find_threshold_in_vector(values: Value, weights: Value, target: Value, floor: Value) -> Value:
    pairs = [(extract_lane(values, i), extract_lane(weights, i)) for i in range(SMALL_COUNT)]
    terms = [select(value >= values, weight, 0.0) for value, weight in pairs]
    is_enough = (cast_width(sum_pairwise(terms), 64) >= target) & (values == values)
    return reduce_lanes(maximum, select(is_enough, values, floor))
