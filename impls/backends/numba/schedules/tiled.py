"""The base of the schedules that run each pass over a whole tile, with per-row values in memory.

Per-row arithmetic, such as a logarithm, is thus vectorized across rows, and no row waits for the
previous row's reduction.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

from impls.backends.numba.codegen.control_flow import Variable, emit_if, emit_loop
from impls.backends.numba.codegen.cpu import CACHE_LINE
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.values import (
    Node,
    Scope,
    Value,
    ValueLike,
    broadcast_lanes,
    has_true_lane,
    make_float,
    make_integer,
    minimum,
    select,
    split_vector,
    to_index,
)
from impls.backends.numba.ir.graph import KernelGraph
from impls.backends.numba.ir.reductions import Reduction, State
from impls.backends.numba.ir.tracing import (
    IsLabelIndex,
    Pass,
    UnlikelySelect,
    Write,
    walk_dependencies,
)
from impls.backends.numba.kernels.config import (
    Access,
    IntermediateStorage,
    KernelConfig,
    should_store_nontemporal,
)
from impls.backends.numba.schedules.accumulator import TotalAccumulator
from impls.backends.numba.schedules.base import ScheduleEmitter, emit_unlikely_select
from impls.backends.numba.schedules.cursor import Cursor
from impls.backends.numba.schedules.split_merge import merge_splits
from impls.backends.numba.schedules.task import Task, TileView

type ResultViews = dict[Reduction, list[TileView]]


class TiledEmitter(ScheduleEmitter):
    @property
    @abstractmethod
    def max_tile_rows(self) -> int: ...

    @abstractmethod
    def emit_full_reductions(self, pass_index: int, row_pass: Pass, results: ResultViews) -> None:
        """Reduce the task's part of each row, calling `store_intermediate` at each cursor."""

    @abstractmethod
    def iterate_elements(self) -> Iterator[Cursor]:
        """Loop over the task's elements."""

    @abstractmethod
    def get_scratch(self) -> TileView:
        """Return memory for one working-dtype value per element of the task."""

    def iterate_contiguous_runs(self) -> Iterator[tuple[Cursor, Value]]:
        """Loop over the start and length of each run that non-temporal stores can write."""
        raise NotImplementedError

    def __init__(
        self, graph: KernelGraph, bits: int, config: KernelConfig[int], task: Task
    ) -> None:
        super().__init__(graph, bits, config, task)
        self.working_type = StorageType.from_float_bits(bits)
        self._is_selected: dict[Value, Value] = {}
        """For each `UnlikelySelect`, whether its condition holds in any row of the tile."""
        self._intermediate_view: TileView | None = None
        self._shared_result_count = 0

    @property
    def row_lanes(self) -> int:
        """The length of a vector of per-row values."""
        return min(self.max_tile_rows, self.lanes)

    def emit(self) -> None:
        graph, storage = self.graph, self.config.intermediate_storage
        if graph.intermediate is not None and storage == IntermediateStorage.SCRATCH:
            self._intermediate_view = self.get_scratch()
        elif graph.intermediate_output is not None and storage == IntermediateStorage.OUTPUT:
            self._intermediate_view = self.views[graph.intermediate_output]
        with ExitStack() as later_phases:
            for pass_index, row_pass in enumerate(graph.passes):
                self._materialize_row_values([*row_pass.terms, row_pass.only_if])
                results = {
                    reduction: [self.allocate_per_row() for _ in leaves]
                    for reduction, leaves in row_pass.results.items()
                }
                if self.config.is_split:
                    self._emit_split_pass(pass_index, row_pass, results, later_phases)
                else:
                    self._emit_pass(pass_index, row_pass, results)
                for reduction, leaves in row_pass.results.items():
                    self.views |= zip(leaves, results[reduction], strict=True)
                if pass_index == graph.intermediate_pass and self._intermediate_view:
                    assert graph.intermediate is not None
                    self.views[graph.intermediate] = self._intermediate_view
            for write in graph.writes:
                self._emit_write(write)

    def _emit_pass(self, pass_index: int, row_pass: Pass, results: ResultViews) -> None:
        for gather in row_pass.gathers:
            [gathered] = results[gather]
            self._fill_per_row(gathered, make_float(gather.initial[0], self.bits))
            for cursor in self._iterate_labels(gather.labels):
                cursor.store(gathered, self.evaluate(gather.term, cursor))
        if row_pass.full_reductions:
            only_if = row_pass.only_if
            with nullcontext() if only_if is None else emit_if(self._is_true_in_any_row(only_if)):
                self.emit_full_reductions(pass_index, row_pass, results)

    def store_intermediate(self, pass_index: int, cursor: Cursor) -> None:
        """Call this after all loads at `cursor`, since the store may overwrite an input."""
        if pass_index == self.graph.intermediate_pass and self._intermediate_view:
            assert self.graph.intermediate is not None
            cursor.store(self._intermediate_view, self.evaluate(self.graph.intermediate, cursor))

    def _emit_split_pass(
        self, pass_index: int, row_pass: Pass, results: ResultViews, later_phases: ExitStack
    ) -> None:
        """Run the pass in its own phase. In later phases, each task merges all splits' results."""
        task, launch = self.task, self.task.launch
        shared = {
            reduction: [*map(self._allocate_shared, views)] for reduction, views in results.items()
        }
        with emit_if(task.phase == pass_index):
            self._emit_pass(pass_index, row_pass, shared)
        later_phases.enter_context(emit_if(task.phase > pass_index))
        for reduction, views in shared.items():
            for cursor in self.iterate_row_vectors():
                load = partial(self._load_split_results, cursor, views)
                merged = merge_splits(reduction, launch.split_count, load, self.bits, cursor.lanes)
                cursor.store_all(results[reduction], merged)

    def _load_split_results(
        self, cursor: Cursor, own_views: list[TileView], split_index: Value
    ) -> State:
        offset = (split_index - self.task.split_index) * self.task.launch.workspace_stride
        views = (view._replace(start=view.start + offset) for view in own_views)
        return tuple(cursor.load(view, self.bits) for view in views)

    def _allocate_shared(self, like: TileView) -> TileView:
        """Return a per-row view in the task's workspace, where other splits can read it."""
        tile_bytes = self.task.launch.tile_rows * self.working_type.itemsize
        size = (tile_bytes + CACHE_LINE - 1) & -CACHE_LINE
        self._shared_result_count += 1
        return like._replace(start=self.task.workspace + size * (self._shared_result_count - 1))

    def _emit_write(self, write: Write) -> None:
        output, value = self.views[write.output], write.value
        if output.column_stride is None:
            store = self._store_total if output.access is Access.SUMMED else self._fill_per_row
            with emit_if(self.task.start == 0):
                store(output, value)
            return
        self._materialize_row_values([value, *(write.at_label or ())])
        if self.config.uses_nontemporal_stores:
            self._emit_nontemporal_write(output, write)
            return
        for cursor in self.iterate_elements():
            cursor.store(output, self.evaluate(value, cursor))
        if write.at_label:
            labels, replacement = write.at_label
            for cursor in self._iterate_labels(labels):
                cursor.store(output, self.evaluate(replacement, cursor))

    def _evaluate_write(self, write: Write, cursor: Cursor) -> Value:
        """Blend in `at_label`: a separate store would fetch its cache line back from memory."""
        value = self._evaluate_vector(write.value, cursor)
        if write.at_label is None:
            return value
        labels, replacement = write.at_label
        is_label = self._is_label_index(labels, cursor)
        return select(is_label, self._evaluate_vector(replacement, cursor), value)

    def _is_label_index(self, labels: Value, cursor: Cursor) -> Value:
        return cursor.is_label_index(self.evaluate(labels, cursor.to_per_row()), self.bits)

    def _emit_nontemporal_write(self, output: TileView, write: Write) -> None:
        lanes, storage, itemsize = self.lanes, output.storage, output.storage.itemsize
        for origin, length in self.iterate_contiguous_runs():
            # Only whole cache lines benefit, so both ends of the run use ordinary stores.
            address = origin.locate(output).to_address()
            first = minimum(length, (0 - address) % CACHE_LINE // itemsize)
            is_aligned = address % itemsize == 0
            is_suitable = is_aligned & should_store_nontemporal(length * itemsize, address)
            first = select(is_suitable, first, length)
            last = first + ((length - first) & -max(lanes, CACHE_LINE // itemsize))
            for offset in emit_loop(first, last, lanes):
                cursor = origin.advance(offset)
                pointer = cursor.locate(output)
                pointer.store_nontemporal(storage.encode(self._evaluate_write(write, cursor)))
            for start, stop in ((to_index(0), first), (last, length)):
                for offset in emit_loop(start, stop, lanes):
                    cursor = origin.advance(offset, self.make_mask(stop - offset, lanes))
                    cursor.store(output, self._evaluate_write(write, cursor))

    def _is_true_in_any_row(self, condition: Value) -> Value:
        result = Variable(make_integer(0, 1))
        for cursor in self.iterate_row_vectors():
            assert cursor.mask is not None
            result.set(result.get() | has_true_lane(self.evaluate(condition, cursor) & cursor.mask))
        return result.get()

    def _iterate_labels(self, labels: Value) -> Iterator[Cursor]:
        """Loop with a scalar cursor over each row's label, if it lies in this task's columns."""
        for row in emit_loop(0, self.task.row_count):
            label = self.evaluate(labels, Cursor(row, 0, 0))
            with emit_if((label >= self.task.start) & (label < self.task.stop), likely=True):
                yield Cursor(row, label, 0)

    def allocate_per_row(self, storage: StorageType | None = None) -> TileView:
        """Allocate one value per row of the tile on the stack."""
        storage = storage or self.working_type
        # The padding is for a non-temporal write, whose vectors may start at the last row.
        start = Pointer.allocate((self.max_tile_rows + self.row_lanes) * storage.itemsize)
        return TileView(start, storage, Access.CONTIGUOUS, storage.itemsize, None, is_padded=True)

    def view_workspace(self, row_stride: ValueLike, column_stride: ValueLike) -> TileView:
        layout = (Access.CONTIGUOUS, row_stride, column_stride)
        return TileView(self.task.workspace, self.working_type, *layout, is_padded=True)

    def iterate_row_vectors(self) -> Iterator[Cursor]:
        """Loop over the tile's rows, with one row per lane."""
        row_count, lanes = self.task.row_count, self.row_lanes
        for row in emit_loop(0, row_count, lanes):
            yield Cursor(row, 0, lanes, self.make_mask(row_count - row, lanes))

    def _fill_per_row(self, view: TileView, value: Value) -> None:
        for cursor in self.iterate_row_vectors():
            cursor.store(view, self.evaluate(value, cursor))

    def _store_total(self, view: TileView, value: Value) -> None:
        total = TotalAccumulator(self.bits, self.row_lanes)
        for cursor in self.iterate_row_vectors():
            total.accumulate(self._evaluate_vector(value, cursor), cursor.mask)
        total.store(view.start)

    def _materialize_row_values(self, values: Iterable[Value | None]) -> None:
        """Compute and store the per-row nodes that a loop over `values` will read."""

        def is_boundary(node: Node) -> bool:
            return node in self.views or node.scope is not Scope.ELEMENT

        nodes = [node for node in walk_dependencies(values, is_boundary) if node not in self.views]
        per_row_nodes = [node for node in nodes if node.scope is Scope.ROW]
        for cursor in self.iterate_row_vectors() if per_row_nodes else ():
            for node in per_row_nodes:
                value = self._evaluate_vector(node, cursor)
                self.views[node] = self.allocate_per_row(StorageType.from_value(value))
                cursor.store(self.views[node], value)
        for node in nodes:
            if isinstance(node, UnlikelySelect) and node not in self._is_selected:
                self._is_selected[node] = self._is_true_in_any_row(node.condition)

    def compute_terms(self, reduction: Reduction, cursor: Cursor) -> list[Value]:
        """Return the register-sized vectors that `reduction` must accumulate at `cursor`."""
        vectors = split_vector(self._evaluate_vector(reduction.term, cursor), self.lanes)
        return reduction.group_terms(vectors)

    def _evaluate_vector(self, node: Value, cursor: Cursor) -> Value:
        return broadcast_lanes(self.evaluate(node, cursor), cursor.lanes * cursor.column_count)

    def evaluate(self, node: Value, cursor: Cursor) -> Value:
        """Return the value of `node` at `cursor`, emitting its code on first use."""
        if not isinstance(node, Node):
            return node
        if node not in cursor.computed:
            cursor.computed[node] = self._emit_node(node, cursor)
        return cursor.computed[node]

    def _emit_node(self, node: Node, cursor: Cursor) -> Value:
        if node in self.scalars:
            return self.scalars[node]
        if node in self.views:
            return cursor.load(self.views[node], self.bits)
        if isinstance(node, IsLabelIndex):
            return self._is_label_index(node.labels, cursor)
        if isinstance(node, UnlikelySelect) and node in self._is_selected:
            if_false = self._evaluate_vector(node.if_false, cursor)
            # Values computed inside the branch are not available after it.
            in_branch = replace(cursor, computed=dict(cursor.computed))
            [result] = emit_unlikely_select(
                self._is_selected[node],
                [if_false],
                lambda: [
                    self.evaluate(value, in_branch) for value in (node.condition, node.if_true)
                ],
            )
            return result
        return node.apply(lambda argument: self.evaluate(argument, cursor))
