"""Traces a kernel definition, validates its graph, and derives the optimizations that it allows."""

from collections.abc import Callable, Sequence
from inspect import unwrap
from typing import NamedTuple

from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.values import Node, Scope, Value
from impls.backends.numba.ir.elementary import exp
from impls.backends.numba.ir.tracing import (
    KernelDefinitionError,
    Leaf,
    RowTracer,
    UnlikelySelect,
    walk_dependencies,
)
from impls.core.spec import OperandLayout

_SCOPES = {
    OperandLayout.PER_ELEMENT: Scope.ELEMENT,
    OperandLayout.TOP_K: Scope.ELEMENT,
    OperandLayout.PER_CLASS: Scope.ELEMENT,
    OperandLayout.PER_ROW: Scope.ROW,
    OperandLayout.ROW_PARAMETER: Scope.ROW,
    OperandLayout.TOTAL: Scope.ROW,
}

type _Stages = list[list[Value | None]]
"""The values that each pass reads, followed by those that the writes read."""


class OperandSignature(NamedTuple):
    """The properties of an operand that a kernel's code depends on."""

    name: str
    layout: OperandLayout
    storage: StorageType
    is_output: bool

    @property
    def scope(self) -> Scope:
        return _SCOPES.get(self.layout, Scope.CALL)


class KernelGraph:
    def __init__(
        self, definition: Callable[..., None], operands: Sequence[OperandSignature], bits: int
    ) -> None:
        self.operands = {
            operand.name: Leaf(operand.scope, operand.storage, operand.is_output)
            for operand in operands
        }
        tracer = RowTracer(bits)
        definition(tracer, **self.operands)
        self.row_length, self.passes = tracer.length, tracer.passes
        # The per-element output is written last, since it may alias an input.
        self.writes = sorted(tracer.writes, key=lambda write: write.output.scope)
        stages = [row_pass.dependencies for row_pass in self.passes]
        stages.append([v for write in self.writes for v in (write.value, *(write.at_label or ()))])
        self.nodes = list(walk_dependencies(value for stage in stages for value in stage))
        self._validate()

        self.result_count = sum(
            reduction.result_count for row_pass in self.passes for reduction in row_pass.results
        )
        """How many per-row values all the reductions produce."""
        self.is_memory_bound = not any(node.function is unwrap(exp) for node in self.nodes)
        self.visits_elements = self.writes[-1].output.scope is Scope.ELEMENT or any(
            row_pass.full_reductions for row_pass in self.passes
        )
        """Whether the work is proportional to the element count, and not just the row count."""
        self.intermediate, self.intermediate_pass = self._find_caching_pass(
            tracer.intermediate, stages
        )
        """The value to cache between passes, if any, and the index of the pass that stores it."""
        self.intermediate_output = self._find_intermediate_output(stages, bits)
        """An output that can hold `intermediate`, even if it aliases an input."""
        self.can_pipeline = len(self.passes) > 1 and self._can_fuse_first_passes()
        """Whether a tile's second pass can also run the next tile's first pass."""

    def uses(self, operand: Value) -> bool:
        outputs = (write.output for write in self.writes)
        return any(operand is node for node in (*self.nodes, *outputs))

    def _validate(self) -> None:
        outputs = [operand for operand in self.operands.values() if operand.is_output]
        if sorted(map(id, outputs)) != sorted(id(write.output) for write in self.writes):
            raise KernelDefinitionError("each output must be written exactly once")
        if sum(output.scope is Scope.ELEMENT for output in outputs) > 1:
            raise KernelDefinitionError("at most one output can be per-element")
        if not set(outputs).isdisjoint(self.nodes):
            raise KernelDefinitionError("an output cannot be read")

    def _find_caching_pass(self, value: Value | None, stages: _Stages) -> tuple[Value | None, int]:
        """Find the first pass that always computes `value`, provided that a later stage uses it."""
        for index, row_pass in enumerate(self.passes):
            computed = walk_dependencies(row_pass.terms, _is_conditional)
            is_computed = row_pass.only_if is None and value in set(computed)
            if is_computed and value in set(walk_dependencies(_list_values_after(index, stages))):
                return value, index
        return None, -1

    def _find_intermediate_output(self, stages: _Stages, bits: int) -> Leaf | None:
        output = self.writes[-1].output
        has_working_dtype = output.storage == StorageType.from_float_bits(bits)
        if self.intermediate is None or output.scope is not Scope.ELEMENT or not has_working_dtype:
            return None
        later_values = _list_values_after(self.intermediate_pass, stages)
        later_nodes = walk_dependencies(later_values, lambda node: node is self.intermediate)
        rereads_input = any(
            isinstance(node, Leaf) and node.scope is Scope.ELEMENT for node in later_nodes
        )
        return None if rereads_input else output

    def _can_fuse_first_passes(self) -> bool:
        first, second = self.passes[:2]
        is_unconditional = first.only_if is None and second.only_if is None
        # Per-row values are available only for the current tile.
        needs_row_values = any(node.scope is Scope.ROW for node in walk_dependencies(first.terms))
        are_full = bool(first.full_reductions and second.full_reductions)
        return (
            is_unconditional and are_full and self.intermediate_pass != 0 and not needs_row_values
        )


def _list_values_after(index: int, stages: _Stages) -> list[Value | None]:
    return [value for stage in stages[index + 1 :] for value in stage]


def _is_conditional(node: Node) -> bool:
    return isinstance(node, UnlikelySelect)
