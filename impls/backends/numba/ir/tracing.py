"""The interface that a kernel definition is written against.

A definition runs once, on `Node`s, and builds a graph that any schedule can turn into code. The
order of its statements does not matter: outputs are written after the last reduction.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.values import (
    Node,
    Scope,
    Value,
    get_scope,
    make_float,
    make_traceable,
    select,
)
from impls.backends.numba.ir.reductions import Gather, Reduction


class KernelDefinitionError(TypeError):
    """A kernel definition uses a construct that not every schedule can compile correctly."""


class Leaf(Node):
    """A node that the schedule supplies: an operand, the row length, or a reduction's result."""

    def __init__(
        self, scope: Scope, storage: StorageType | None = None, is_output: bool = False
    ) -> None:
        super().__init__(scope)
        self.storage, self.is_output = storage, is_output


def get_storage_type(operand: Value) -> StorageType:
    assert isinstance(operand, Leaf) and operand.storage
    return operand.storage


class IsLabelIndex(Node):
    """True for the element whose index in its row equals the row's label."""

    def __init__(self, labels: Value) -> None:
        _check_per_row(labels, "labels")
        super().__init__(Scope.ELEMENT, None, labels)
        self.labels = labels


class UnlikelySelect(Node):
    """A `select` that skips computing `if_true` for a tile in which no row meets `condition`."""

    def __init__(self, condition: Value, if_true: Value, if_false: Value) -> None:
        super().__init__(Scope.ELEMENT, select, condition, if_true, if_false)
        self.condition, self.if_true, self.if_false = condition, if_true, if_false


def select_unlikely(condition: Value, if_true: Value, if_false: Value) -> Value:
    """Like `select`, for a per-row `condition` that is rarely true."""
    _check_per_row(condition, "the condition of select_unlikely")
    if get_scope(if_true, if_false) is Scope.ELEMENT:
        return UnlikelySelect(condition, if_true, if_false)
    return select(condition, if_true, if_false)


def _check_per_row(value: Value, description: str) -> None:
    if get_scope(value) is Scope.ELEMENT:
        raise KernelDefinitionError(f"{description} must not vary within a row")


class Pass(NamedTuple):
    """One scan of each row, which computes several reductions."""

    results: dict[Reduction, list[Leaf]]
    only_if: Value | None

    @property
    def gathers(self) -> list[Gather]:
        return [reduction for reduction in self.results if isinstance(reduction, Gather)]

    @property
    def full_reductions(self) -> list[Reduction]:
        """The reductions that read every element."""
        return [reduction for reduction in self.results if not isinstance(reduction, Gather)]

    @property
    def terms(self) -> list[Value]:
        return [reduction.term for reduction in self.full_reductions]

    @property
    def dependencies(self) -> list[Value | None]:
        gathered = [value for gather in self.gathers for value in (gather.term, gather.labels)]
        return [*self.terms, *gathered, self.only_if]


class Write(NamedTuple):
    output: Leaf
    value: Value
    at_label: tuple[Value, Value] | None = None
    """The labels, and a per-row value that replaces `value` at each row's label."""


class RowTracer:
    """The first argument of a kernel definition. It records the passes and the writes."""

    def __init__(self, bits: int) -> None:
        self.bits = bits
        """The width of the working dtype."""
        self.length = Leaf(Scope.CALL)
        self.passes: list[Pass] = []
        self.writes: list[Write] = []
        self.intermediate: Value | None = None

    def reduce(self, *reductions: Reduction, only_if: Value | None = None) -> list[Value]:
        """Compute `reductions` in one pass, and return all their results in one list.

        A row for which `only_if` is false gets the results of an empty row.
        """
        results = {
            reduction: [Leaf(Scope.ROW) for _ in range(reduction.result_count)]
            for reduction in reductions
        }
        self.passes.append(Pass(results, only_if))
        for gather in self.passes[-1].gathers:
            _check_per_row(gather.labels, "labels")
        values: list[Value] = [leaf for reduction in reductions for leaf in results[reduction]]
        if only_if is None:
            return values
        _check_per_row(only_if, "only_if")
        empty_values = [
            value
            for reduction in reductions
            for value in reduction.finalize(reduction.create_state(self.bits))
        ]
        return [select(only_if, *pair) for pair in zip(values, empty_values, strict=True)]

    def write(
        self, output: Value, value: Value, at_label: tuple[Value, Value] | None = None
    ) -> None:
        """Fill `output` with `value`. See `Write.at_label`; a negative label replaces nothing."""
        if not isinstance(output, Leaf) or not output.is_output:
            raise KernelDefinitionError("only an output operand can be written")
        if output.scope is Scope.ROW:
            _check_per_row(value, "the value of a per-row output")
        for part in at_label or ():
            _check_per_row(part, "at_label")
        self.writes.append(Write(output, value, at_label))

    def cache_intermediate(self, value: Value) -> None:
        """Hint that storing `value` between passes is cheaper than recomputing it."""
        if self.intermediate is not None or get_scope(value) is not Scope.ELEMENT:
            raise KernelDefinitionError("only one value can be cached, and it must be per-element")
        self.intermediate = value

    def round_like(self, value: Value, operand: Value) -> Value:
        """Round `value` to the dtype of `operand`, and return it in the working dtype."""
        storage = get_storage_type(operand)
        return make_traceable(lambda exact: storage.decode(storage.encode(exact), self.bits))(value)

    def make_float(self, number: float) -> Value:
        return make_float(number, self.bits)


def walk_dependencies(
    values: Iterable[object], is_boundary: Callable[[Node], bool] = lambda node: False
) -> Iterator[Node]:
    """Yield the nodes in `values` and those they depend on, but none beyond a boundary node."""
    visited, stack = set(), list(values)
    while stack:
        node = stack.pop()
        if isinstance(node, Node) and node not in visited:
            visited.add(node)
            yield node
            if not is_boundary(node):
                stack.extend(node.arguments)
