"""The base of the schedules for very many short rows, with one row per lane.

The row length is a compile-time constant, so each pass is straight-line code.
"""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext

from impls.backends.numba.codegen.control_flow import Variable, emit_if, emit_loop
from impls.backends.numba.codegen.values import (
    Node,
    Scope,
    Value,
    broadcast_lanes,
    cast_width,
    has_true_lane,
    make_float,
    minimum,
    reduce_pairwise,
    reinterpret_bits,
    select,
)
from impls.backends.numba.ir.graph import KernelGraph
from impls.backends.numba.ir.reductions import Gather, Reduction, State
from impls.backends.numba.ir.tracing import IsLabelIndex, Pass, UnlikelySelect, Write
from impls.backends.numba.kernels.config import Access, KernelConfig
from impls.backends.numba.schedules.accumulator import TotalAccumulator
from impls.backends.numba.schedules.base import ScheduleEmitter, emit_unlikely_select
from impls.backends.numba.schedules.task import Task, TileView

type _Computed = dict[tuple[Value, int], Value]
"""The values that have been emitted, by node and column."""


class UnrolledEmitter(ScheduleEmitter):
    @abstractmethod
    def enter_group(self, row: Value, row_count: Value) -> AbstractContextManager[None]:
        """Make `load` and `store` access the `row_count` rows from `row`: at most one per lane."""

    @abstractmethod
    def load(self, view: TileView) -> list[Value]:
        """Return one vector per column, or a single vector for a per-row array."""

    @abstractmethod
    def store(self, view: TileView, columns: list[Value]) -> None: ...

    def __init__(
        self, graph: KernelGraph, bits: int, config: KernelConfig[int], task: Task
    ) -> None:
        super().__init__(graph, bits, config, task)
        self.row_length = config.row_length
        # The shorter the rows, the more of them are needed to hide the latency of exp.
        self.lanes *= 4 if self.row_length <= 5 else 2 if self.row_length <= 14 else 1
        self._computed: _Computed = {}

    def emit(self) -> None:
        total = TotalAccumulator(self.bits, self.lanes)
        for row in emit_loop(0, self.task.row_count, self.lanes):
            row_count = minimum(self.lanes, self.task.row_count - row)
            with self.enter_group(row, row_count):
                for row_pass in self.graph.passes:
                    self._emit_pass(row_pass)
                results = [
                    (self.views[write.output], self._evaluate_write(write))
                    for write in self.graph.writes
                ]
                for output, columns in results:
                    if output.access is Access.SUMMED:
                        total.accumulate(columns[0], self.make_mask(row_count, self.lanes))
                    else:
                        self.store(output, columns)
        for output, _ in results:
            if output.access is Access.SUMMED:
                total.store(output.start)

    def _emit_pass(self, row_pass: Pass) -> None:
        leaves = [leaf for results in row_pass.results.values() for leaf in results]
        variables = [Variable(make_float(0, self.bits, self.lanes)) for _ in leaves]
        computed = self._computed
        branch: AbstractContextManager[None] = nullcontext()
        if row_pass.only_if is not None:
            branch = emit_if(has_true_lane(self._evaluate_column(row_pass.only_if, 0, computed)))
            computed = dict(computed)  # values computed in the branch are not available after it
        with branch:
            values = [
                value
                for reduction in row_pass.results
                for value in self._reduce(reduction, computed)
            ]
            for variable, value in zip(variables, values, strict=True):
                variable.set(value)
        for leaf, variable in zip(leaves, variables, strict=True):
            self._computed[leaf, 0] = variable.get()

    def _reduce(self, reduction: Reduction, computed: _Computed) -> State:
        terms = self._evaluate_columns(reduction.term, computed)
        if isinstance(reduction, Gather):
            return (self._gather(reduction.labels, terms, computed),)
        first, *others = reduction.group_terms(terms)
        state = reduction.create_state_from(first)
        for term in others:
            state = reduction.accumulate(state, term)
        return reduction.finalize(state)

    def _gather(self, labels: Value, columns: list[Value], computed: _Computed) -> Value:
        masked = [
            select(self._is_label_index(labels, index, computed), reinterpret_bits(column), 0)
            for index, column in enumerate(columns)
        ]
        return reinterpret_bits(reduce_pairwise(Value.__or__, masked))

    def _evaluate_write(self, write: Write) -> list[Value]:
        computed = self._computed
        if write.output.scope is Scope.ROW:
            return [self._evaluate_column(write.value, 0, computed)]
        columns = self._evaluate_columns(write.value, computed)
        if write.at_label is None:
            return columns
        labels, value = write.at_label
        replacement = self._evaluate_column(value, 0, computed)
        return [
            select(self._is_label_index(labels, index, computed), replacement, column)
            for index, column in enumerate(columns)
        ]

    def _is_label_index(self, labels: Value, column: int, computed: _Computed) -> Value:
        wide = self._evaluate_column(labels, 0, computed)
        return cast_width(select(wide >> 31 == 0, wide, -1), self.bits) == column

    def _evaluate_columns(self, node: Value, computed: _Computed) -> list[Value]:
        return [self._evaluate_column(node, column, computed) for column in range(self.row_length)]

    def _evaluate_column(self, node: Value, column: int, computed: _Computed) -> Value:
        return broadcast_lanes(self._evaluate(node, column, computed), self.lanes)

    def _evaluate(self, node: Value, column: int, computed: _Computed) -> Value:
        if not isinstance(node, Node):
            return node
        if node in self.scalars:
            return self.scalars[node]
        column = column if node.scope is Scope.ELEMENT else 0
        if (node, column) in computed:
            return computed[node, column]
        if node in self.views:
            computed |= {(node, i): value for i, value in enumerate(self.load(self.views[node]))}
        elif isinstance(node, IsLabelIndex):
            computed[node, column] = self._is_label_index(node.labels, column, computed)
        elif isinstance(node, UnlikelySelect):
            condition = self._evaluate_column(node.condition, 0, computed)
            columns = emit_unlikely_select(
                has_true_lane(condition),
                self._evaluate_columns(node.if_false, computed),
                lambda: [condition, *self._evaluate_columns(node.if_true, dict(computed))],
            )
            computed |= {(node, i): value for i, value in enumerate(columns)}
        else:
            computed[node, column] = node.apply(
                lambda value: self._evaluate(value, column, computed)
            )
        return computed[node, column]
