"""Runs a dense definition on segments in any order, with each reduction's state in a table by id.

Sorting the elements would take more random accesses than these passes do, into larger arrays.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import NamedTuple

from llvmlite import ir

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.cache import compile_function, get_symbol_name
from impls.backends.numba.codegen.control_flow import Variable, emit_function, emit_if, emit_loop
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.values import (
    Node,
    Scope,
    Value,
    broadcast_lanes,
    build_vector,
    cast_width,
    extract_lane,
    has_true_lane,
    minimum,
    reinterpret_bits,
    select,
    to_index,
)
from impls.backends.numba.gemm.vectors import make_tail_mask
from impls.backends.numba.ir.reductions import KahanSum, PlainSum, Reduction, State
from impls.backends.numba.ir.tracing import Leaf
from impls.backends.numba.segments.call import IntegerArray, SegmentVariant

_PREFETCH_DISTANCE = 16


class Stage(NamedTuple):
    """Each pass accumulates in one stage and merges in the next. The last stage writes."""

    number: Value
    iteration_count: Value
    """The tasks divide this many elements, or ids for a merge or a per-segment output."""
    task_count: Value
    split_count: Value
    """Each task of an accumulation is one split."""
    tables: Value
    """The address of the addresses of each pass's table, and then of the tables of all splits but
    the first, which uses that of the pass."""
    is_next_needed: Value
    """The address of a word that a merge sets if the next pass's `only_if` holds for any row."""
    operands: Value
    ids: Value
    id_count: Value
    """Every id is below this, and a per-segment output is at most this long."""
    outer_size: Value
    length: Value
    inner_size: Value
    output_length: Value


@dataclass
class _Position:
    """One vector, or a scalar if `lanes` is 0. A table is (outer * ids, fields, padded inner)."""

    offset: Value
    """Into the flattened array that is being iterated."""
    rows: list[Value]
    """The table row of each lane, or of all lanes if they lie along the inner axis."""
    inner: Value
    lanes: int
    mask: Value | None = None
    upcoming_row: Value | None = None
    """A table row to prefetch."""
    computed: dict[Value, Value] = field(default_factory=dict)


@cache
def _list_reductions(variant: SegmentVariant) -> list[dict[Reduction, list[Leaf]]]:
    """Return each pass's reductions, with their results."""

    def compensate_count(reduction: Reduction) -> Reduction:
        is_inexact = type(reduction) is PlainSum and not variant.has_exact_counts
        return KahanSum(reduction.term) if is_inexact else reduction

    return [
        {compensate_count(reduction): leaves for reduction, leaves in row_pass.results.items()}
        for row_pass in variant.signature.graph.passes
    ]


def _count_fields(reductions: Iterable[Reduction]) -> int:
    return sum(len(reduction.initial) for reduction in reductions)


def count_table_fields(variant: SegmentVariant) -> list[int]:
    """Return the number of fields in each pass's table."""
    return [*map(_count_fields, _list_reductions(variant))]


def get_table_pitch(variant: SegmentVariant, inner_size: Value) -> Value:
    """Return `inner_size`, padded to whole vectors."""
    lanes = variant.inner_lanes
    return (inner_size + lanes - 1) & -lanes if lanes else to_index(1)


class _Kernel:
    def __init__(self, variant: SegmentVariant, address: Value, task_index: Value) -> None:
        signature, self.stage = variant.signature, load_record_at(address, Stage)
        self._split = task_index
        self._first, self._last = (
            self.stage.iteration_count * (task_index + i) // self.stage.task_count for i in range(2)
        )
        self.graph, self.bits, self._inner_lanes = (
            signature.graph,
            signature.bits,
            variant.inner_lanes,
        )
        self._ids = IntegerArray(self.stage.ids, variant.id_storage)
        self._pitch = get_table_pitch(variant, self.stage.inner_size)
        tables, words = map(Pointer.from_address, (self.stage.tables, self.stage.operands))
        *self._tables, self._split_tables = map(tables.load_word, range(len(self.graph.passes) + 1))
        self._operands = {
            self.graph.operands[operand.name]: (words.load_word(i), operand.storage)
            for i, operand in enumerate(signature.operands)
        }
        self._reductions = [list(results) for results in _list_reductions(variant)]
        self._results = {
            leaf: (pass_index, reduction, index)
            for pass_index, results in enumerate(_list_reductions(variant))
            for reduction, leaves in results.items()
            for index, leaf in enumerate(leaves)
        }
        self._cached_in: dict[Value, Value] = {}

    def _iterate(self, first: Value, last: Value, is_over_ids: bool) -> Iterator[_Position]:
        stage, zero, lanes = self.stage, to_index(0), cpu.get_lane_count(self.bits)
        for outer in emit_loop(0, stage.outer_size):
            base = outer * (stage.output_length if is_over_ids else stage.length)

            def get_row(index: Value, outer: Value = outer) -> Value:
                return outer * stage.id_count + (index if is_over_ids else self._ids.load(index))

            if not self._inner_lanes:
                full_stop = first + ((last - first) & -lanes)
                for i in emit_loop(first, full_stop, lanes):
                    yield _Position(base + i, [get_row(i + k) for k in range(lanes)], zero, lanes)
                for i in emit_loop(full_stop, last):
                    yield _Position(base + i, [get_row(i)], zero, 0)
                continue
            lanes, full_stop = self._inner_lanes, stage.inner_size & -self._inner_lanes
            for i in emit_loop(first, last):
                offset, rows = (base + i) * stage.inner_size, [get_row(i)]
                for inner in emit_loop(0, full_stop, lanes):
                    upcoming = get_row(minimum(last - 1, i + _PREFETCH_DISTANCE))
                    yield _Position(offset + inner, rows, inner, lanes, None, upcoming)
                with emit_if(full_stop < stage.inner_size):
                    mask = make_tail_mask(stage.inner_size - full_stop, self.bits, lanes)
                    yield _Position(offset + full_stop, rows, full_stop, lanes, mask)

    def _locate_table(self, pass_index: int, split: Value) -> Value:
        stage, field_count = self.stage, _count_fields(self._reductions[pass_index])
        size = stage.outer_size * stage.id_count * self._pitch * (field_count * self.bits // 8)
        return select(split == 0, self._tables[pass_index], self._split_tables + (split - 1) * size)

    def _locate_state(
        self, pass_index: int, reduction: Reduction, table: Value, row: Value, inner: Value
    ) -> list[Pointer]:
        reductions = self._reductions[pass_index]
        first = row * _count_fields(reductions) + _count_fields(
            reductions[: reductions.index(reduction)]
        )
        offsets = ((first + i) * self._pitch + inner for i in range(len(reduction.initial)))
        return [Pointer.from_address(table) + offset * (self.bits // 8) for offset in offsets]

    def _load_state(
        self, pass_index: int, reduction: Reduction, table: Value, at: _Position
    ) -> State:
        located = [
            self._locate_state(pass_index, reduction, table, row, at.inner) for row in at.rows
        ]
        if len(located) == 1:
            return tuple(pointer.load(True, self.bits, at.lanes) for pointer in located[0])
        fields = zip(*located, strict=True)
        return tuple(
            build_vector([item.load(True, self.bits) for item in lanes]) for lanes in fields
        )

    def _store_state(
        self, pass_index: int, reduction: Reduction, table: Value, at: _Position, state: State
    ) -> None:
        for lane, row in enumerate(at.rows):
            pointers = self._locate_state(pass_index, reduction, table, row, at.inner)
            for pointer, value in zip(pointers, state, strict=True):
                pointer.store(extract_lane(value, lane) if len(at.rows) > 1 else value)

    def _prefetch(self, at: _Position, tables: Sequence[Value]) -> None:
        if at.upcoming_row is None:
            return
        for pass_index, table in enumerate(tables):
            reduction = self._reductions[pass_index][0]
            for pointer in self._locate_state(
                pass_index, reduction, table, at.upcoming_row, at.inner
            ):
                pointer.prefetch()

    def _locate_operand(self, leaf: Value, at: _Position) -> tuple[Pointer, StorageType]:
        address, storage = self._operands[leaf]  # type: ignore[index]
        return Pointer.from_address(address + at.offset * storage.itemsize), storage

    def _store_operand(self, leaf: Value, node: Value, at: _Position) -> None:
        pointer, storage = self._locate_operand(leaf, at)
        pointer.store(storage.encode(broadcast_lanes(self._evaluate(node, at), at.lanes)), at.mask)

    def _evaluate(self, node: Value, at: _Position) -> Value:
        """Per-row nodes are computed for each element, which costs less than gathering them."""
        if not isinstance(node, Node):
            return node
        if node not in at.computed:
            at.computed[node] = self._emit_node(node, at)
        return at.computed[node]

    def _emit_node(self, node: Node, at: _Position) -> Value:
        if node in self._results:
            pass_index, reduction, index = self._results[node]  # type: ignore[index]
            state = self._load_state(pass_index, reduction, self._tables[pass_index], at)
            return state[index]  # the merge has finalized it
        source = self._cached_in.get(node, node)
        if source not in self._operands:
            return node.apply(lambda argument: self._evaluate(argument, at))
        if node.scope is Scope.CALL:
            return reinterpret_bits(self._operands[source][0])  # type: ignore[index]
        pointer, storage = self._locate_operand(source, at)
        return storage.decode(
            pointer.load(storage.is_float, storage.bits, at.lanes, at.mask), self.bits
        )

    def emit_accumulation(self, pass_index: int) -> None:
        graph, stage = self.graph, self.stage
        reductions = self._reductions[pass_index]
        table = self._locate_table(pass_index, self._split)
        # One float64 in the place of a float32 and its compensation takes a third of the work.
        can_widen = self.bits == 32 and not self._inner_lanes
        wide_sums = [item for item in reductions if can_widen and isinstance(item, KahanSum)]
        for at in self._iterate(to_index(0), stage.id_count, is_over_ids=True):
            for reduction in reductions:
                initial = reduction.create_state(self.bits, at.lanes)
                initial = tuple(map(abs, initial)) if reduction in wide_sums else initial
                self._store_state(pass_index, reduction, table, at, initial)
        caches = pass_index == graph.intermediate_pass and graph.intermediate_output is not None
        for at in self._iterate(self._first, self._last, is_over_ids=False):
            self._prefetch(at, [*self._tables[:pass_index], table])
            terms = [self._evaluate(reduction.term, at) for reduction in reductions]
            if caches:
                assert graph.intermediate is not None and graph.intermediate_output is not None
                self._store_operand(graph.intermediate_output, graph.intermediate, at)
            # One lane after another, since several may have the same id.
            for lane, row in enumerate(at.rows):
                in_row = _Position(at.offset, [row], at.inner, self._inner_lanes)
                for reduction, term in zip(reductions, terms, strict=True):
                    term = extract_lane(term, lane) if len(at.rows) > 1 else term
                    if reduction in wide_sums:
                        pointer = self._locate_state(pass_index, reduction, table, row, at.inner)[0]
                        pointer.store(pointer.load(True, 64) + cast_width(term, 64))
                        continue
                    state = reduction.accumulate(
                        self._load_state(pass_index, reduction, table, in_row), term
                    )
                    self._store_state(pass_index, reduction, table, in_row, state)
        for reduction in wide_sums:
            for row in emit_loop(0, stage.outer_size * stage.id_count):
                high, low = self._locate_state(pass_index, reduction, table, row, to_index(0))
                total = high.load(True, 64)
                high.store(rounded := cast_width(total, 32))
                low.store(cast_width(total - cast_width(rounded, 64), 32))
        if caches:
            self._cached_in[graph.intermediate] = graph.intermediate_output  # type: ignore[index,assignment]

    def emit_merge(self, pass_index: int) -> None:
        """Replace the first fields of each state in the pass's table with its results."""
        passes, stage, table = self.graph.passes, self.stage, self._tables[pass_index]
        next_condition = passes[pass_index + 1].only_if if pass_index + 1 < len(passes) else None
        is_needed = Variable(to_index(int(next_condition is None)) == 1)
        for at in self._iterate(self._first, self._last, is_over_ids=True):
            for reduction in self._reductions[pass_index]:
                state = self._load_state(pass_index, reduction, table, at)
                results = [*map(Variable, reduction.finalize(state))]
                for split in emit_loop(1, stage.split_count):
                    other = self._load_state(
                        pass_index, reduction, self._locate_table(pass_index, split), at
                    )
                    merged = reduction.merge(
                        tuple(item.get() for item in results), reduction.finalize(other)
                    )
                    for result, value in zip(results, merged, strict=True):
                        result.set(value)
                state = (*(result.get() for result in results), *state[len(results) :])
                self._store_state(pass_index, reduction, table, at, state)
            if next_condition is not None:
                is_needed.set(is_needed.get() | has_true_lane(self._evaluate(next_condition, at)))
        with emit_if(is_needed.get()):
            Pointer.from_address(stage.is_next_needed).store(to_index(1))

    def emit_write(self) -> None:
        [write] = self.graph.writes
        for at in self._iterate(self._first, self._last, write.output.scope is Scope.ROW):
            self._prefetch(at, self._tables)
            self._store_operand(write.output, write.value, at)


def compile_stage_function(variant: SegmentVariant) -> str:
    """Return the symbol of a function that takes the address of a `Stage`, and a task's index."""
    key = f"unsorted segments {variant}"
    compile_function(key, partial(_emit_kernel, variant))
    return get_symbol_name(key)


def _emit_kernel(variant: SegmentVariant, module: ir.Module, name: str) -> None:
    _ = variant.signature.graph  # traced now, since that is not possible while emitting code
    with emit_function(module, 2, name) as (_, (address, task_index)):
        kernel = _Kernel(variant, address, task_index)
        stages: list[Callable[[], None]] = [
            partial(emit, index)
            for index in range(len(kernel.graph.passes))
            for emit in (kernel.emit_accumulation, kernel.emit_merge)
        ]
        for index, emit_stage in enumerate([*stages, kernel.emit_write]):
            with emit_if(kernel.stage.number == index):
                emit_stage()
