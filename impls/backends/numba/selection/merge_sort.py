"""A stable, descending merge sort of logits with their indices, which keeps only the top k."""

from math import nan
from typing import NamedTuple

from impls.backends.numba.codegen.control_flow import Variable, emit_loop, emit_while
from impls.backends.numba.codegen.values import (
    Value,
    cast_width,
    count_true_lanes,
    make_float,
    make_prefix_mask,
    minimum,
    select,
    to_index,
)
from impls.backends.numba.selection.base import Buffer
from impls.backends.numba.selection.quickselect import SMALL_COUNT


class IndexedValues(NamedTuple):
    values: Buffer
    indices: Buffer

    def copy_item(self, source_index: Value, target: IndexedValues, target_index: Value) -> None:
        for source_buffer, target_buffer in zip(self, target, strict=True):
            target_buffer.store(target_index, source_buffer.load(source_index))


def sort_top_k(
    items: IndexedValues, scratch: IndexedValues, count: Value, k: Value
) -> IndexedValues:
    """Return whichever of `items` and `scratch` ends up starting with the k largest, in order."""
    _sort_small_runs(items, scratch, count)
    source, target = ([Variable(b.start.to_address()) for b in pair] for pair in (scratch, items))

    def load_buffers(addresses: list[Variable]) -> IndexedValues:
        pairs = zip(items, addresses, strict=True)
        return IndexedValues(*(buffer.replace_address(address.get()) for buffer, address in pairs))

    run_length = Variable(to_index(SMALL_COUNT))
    with emit_while(lambda: run_length.get() < count):
        for start in emit_loop(0, count, 2 * run_length.get()):
            _merge_runs(
                load_buffers(source), load_buffers(target), start, run_length.get(), count, k
            )
        for source_address, target_address in zip(source, target, strict=True):
            previous_source = source_address.get()
            source_address.set(target_address.get())
            target_address.set(previous_source)
        run_length.set(2 * run_length.get())
    return load_buffers(source)


def _sort_small_runs(source: IndexedValues, target: IndexedValues, count: Value) -> None:
    """Sort each run of `SMALL_COUNT` items into `target`, by counting each item's rank."""
    bits = source.values.bits
    source.values.store(count, make_float(nan, bits, SMALL_COUNT))  # ranks ahead of no item
    for start in emit_loop(0, count, SMALL_COUNT):
        run = source.values.load(start, SMALL_COUNT)
        for i in emit_loop(start, minimum(count, start + SMALL_COUNT)):
            value, is_earlier = (
                source.values.load(i),
                make_prefix_mask(i - start, SMALL_COUNT, bits),
            )
            rank = count_true_lanes((run > value) | (run == value) & is_earlier)
            source.copy_item(i, target, start + rank)


def _merge_runs(
    source: IndexedValues,
    target: IndexedValues,
    start: Value,
    run_length: Value,
    count: Value,
    k: Value,
) -> None:
    """Merge the first k items of the two runs from `start`."""
    middle, sorted_length = minimum(count, start + run_length), minimum(run_length, k)
    left_end, right_end = (minimum(count, first + sorted_length) for first in (start, middle))
    left, right = Variable(start), Variable(middle)
    for index in emit_loop(start, start + minimum(k, left_end - start + right_end - middle)):
        i, j = left.get(), right.get()
        takes_right = (i == left_end) | (j < right_end) & (
            source.values.load(j) > source.values.load(i)
        )
        source.copy_item(select(takes_right, j, i), target, index)
        step = cast_width(takes_right, 64, False)
        left.set(i + 1 - step)
        right.set(j + step)
