"""The base class of all schedules."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.control_flow import Variable, emit_if
from impls.backends.numba.codegen.values import Node, Scope, Value, make_prefix_mask, select
from impls.backends.numba.ir.graph import KernelGraph
from impls.backends.numba.kernels.config import KernelConfig
from impls.backends.numba.schedules.task import Task, TileView

UNROLL = 4
"""The number of vectors that one iteration of an inner loop processes."""


class ScheduleEmitter(ABC):
    def __init__(
        self, graph: KernelGraph, bits: int, config: KernelConfig[int], task: Task
    ) -> None:
        self.graph, self.bits, self.config, self.task = graph, bits, config, task
        self.lanes = cpu.get_lane_count(bits)
        self.views: dict[Value, TileView] = {}
        """The location of each node whose values are in memory."""
        self.scalars: dict[Value, Value] = {graph.row_length: task.row_length}
        """The value of each node that is constant for the whole call."""
        for name, leaf in graph.operands.items():
            if leaf.scope is Scope.CALL:
                self.scalars[leaf] = task.scalars[name]
            else:
                self.views[leaf] = task.arrays[name]
        for node in graph.nodes:
            if node.scope is Scope.CALL:
                self._evaluate_scalar(node)

    @abstractmethod
    def emit(self) -> None:
        """Emit the code that runs the graph on the task's rows."""

    def _evaluate_scalar(self, node: Node) -> Value:
        if node not in self.scalars:
            self.scalars[node] = node.apply(self._evaluate_scalar)
        return self.scalars[node]

    def make_mask(self, count: Value, lanes: int) -> Value:
        return make_prefix_mask(count, lanes, self.bits)


def emit_unlikely_select(
    is_needed: Value, if_false: list[Value], compute: Callable[[], list[Value]]
) -> list[Value]:
    """Select among vectors, where `compute()` emits `[condition, *if_true]` only if `is_needed`."""
    results = [*map(Variable, if_false)]
    with emit_if(is_needed, likely=False):
        condition, *if_true = compute()
        for result, *choices in zip(results, if_true, if_false, strict=True):
            result.set(select(condition, *choices))
    return [result.get() for result in results]
