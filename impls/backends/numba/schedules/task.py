"""Emits the loop over a worker's tasks, and locates each task's part of the operands."""

from collections.abc import Iterator
from typing import NamedTuple

from impls.backends.numba.codegen.control_flow import Variable, emit_if, emit_loop
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.values import (
    Scope,
    Value,
    ValueLike,
    maximum,
    minimum,
    reinterpret_bits,
    select,
    to_index,
)
from impls.backends.numba.ir.graph import OperandSignature
from impls.backends.numba.kernels.arguments import KernelArguments, LaunchConfig
from impls.backends.numba.kernels.config import Access, KernelConfig, get_access
from impls.backends.numba.kernels.signature import KernelSignature
from impls.core.spec import OperandLayout


class TileView(NamedTuple):
    """The part of an array that belongs to one tile. Strides are in bytes."""

    start: Pointer
    storage: StorageType
    access: Access
    row_stride: ValueLike
    column_stride: ValueLike | None
    """The stride along a row, or None for an array with one value per row."""
    is_output: bool = False
    is_padded: bool = False
    """Whether a full vector may be loaded or stored past its end."""


class Task(NamedTuple):
    """Columns `start` to `stop` of a tile of rows."""

    launch: LaunchConfig[Value]
    phase: Value
    """Split rows take one phase per pass, and all tasks synchronize between phases."""
    split_index: Value
    row_length: Value
    start: Value
    stop: Value
    row_count: Value
    following_rows: Value
    """How many rows that directly follow this tile belong to the same worker."""
    workspace: Pointer
    arrays: dict[str, TileView]
    scalars: dict[str, Value]

    @classmethod
    def make_standalone(
        cls,
        launch: LaunchConfig[Value],
        row_count: Value,
        row_length: Value,
        arrays: dict[str, TileView],
        scalars: dict[str, Value],
    ) -> Task:
        """Return a task for whole rows that has no workspace and is not followed by another."""
        zero = to_index(0)
        extent = (row_length, zero, row_length, row_count, zero)
        return cls(launch, zero, zero, *extent, Pointer.from_address(zero), arrays, scalars)


class TaskIterator:
    """`call_operands` are those in `arguments`. A prepass's `signature` has only some of them."""

    def __init__(
        self,
        signature: KernelSignature,
        call_operands: tuple[OperandSignature, ...],
        config: KernelConfig[int],
        arguments: KernelArguments,
        phase: Value,
        worker: Value,
    ) -> None:
        self._config, self._arguments, self._phase, self._worker = config, arguments, phase, worker
        self._totals = [
            operand for operand in signature.operands if operand.layout is OperandLayout.TOTAL
        ]
        indices = {
            operand: call_operands.index(operand)
            for operand in signature.operands
            if operand not in self._totals
        }
        self._array_indices = {
            operand: index for operand, index in indices.items() if operand.scope is not Scope.CALL
        }
        self._scalars = {}
        for operand, index in indices.items():
            if operand.scope is Scope.CALL:
                word = arguments.operands.load_word(index)
                is_float = operand.storage.is_float
                self._scalars[operand.name] = reinterpret_bits(word) if is_float else word
        launch = arguments.load_launch_config()
        # A compile-time 1 lets LLVM remove divisions and loops.
        self._launch = launch._replace(
            split_count=launch.split_count if config.is_split else to_index(1),
            tile_rows=to_index(1) if config.has_single_row_tiles else launch.tile_rows,
        )

    def iterate(self, first: Value, last: Value) -> Iterator[Task]:
        """Loop over the tasks with indices in `range(first, last)`."""
        launch, config, arguments = self._launch, self._config, self._arguments
        with emit_if(first < last):
            row_length, inner_size = arguments.dimensions[0].size, arguments.dimensions[1].size
            column_strides, row_strides = self._load_strides(0), self._load_strides(1)
            workspaces = Pointer.from_address(arguments.workspace.load_word())
            task_totals = Pointer.from_address(arguments.task_totals.load_word())
            inner_tasks = launch.inner_tile_count * launch.split_count
            for outer in self._emit_loop(first // inner_tasks, (last - 1) // inner_tasks + 1):
                bases, first_task = self._compute_base_addresses(outer), outer * inner_tasks
                end = minimum(inner_tasks, last - first_task)
                end_row = minimum(inner_size, end * launch.tile_rows)
                for inner in self._emit_loop(maximum(0, first - first_task), end):
                    task_index, split_index = first_task + inner, inner % launch.split_count
                    row = inner // launch.split_count * launch.tile_rows
                    row_count = launch.tile_rows
                    if not config.has_single_row_tiles:
                        row_count = minimum(row_count, inner_size - row)
                    start, stop, workspace_index = to_index(0), row_length, self._worker
                    if config.is_split:
                        start, workspace_index = split_index * launch.split_length, task_index
                        stop = minimum(stop, start + launch.split_length)
                    arrays = {
                        operand.name: TileView(
                            Pointer.from_address(bases[operand]) + row * row_strides[operand],
                            operand.storage,
                            get_access(config, index),
                            row_strides[operand],
                            column_strides[operand] if operand.scope is Scope.ELEMENT else None,
                            operand.is_output,
                        )
                        for operand, index in self._array_indices.items()
                    }
                    for operand in self._totals:
                        total = task_totals + 8 * task_index
                        arrays[operand.name] = TileView(
                            total, operand.storage, Access.SUMMED, 0, None, is_output=True
                        )
                    workspace = workspaces + workspace_index * launch.workspace_stride
                    extent = (row_length, start, stop, row_count, end_row - row - row_count)
                    yield Task(
                        launch, self._phase, split_index, *extent, workspace, arrays, self._scalars
                    )

    def _emit_loop(self, start: Value, stop: Value) -> Iterator[Value]:
        """Odd phases run in reverse, to begin with the data that the last phase left in cache."""
        for index in emit_loop(start, stop):
            reversed_index = start + stop - 1 - index
            is_split = self._config.is_split
            yield select(self._phase & 1 == 1, reversed_index, index) if is_split else index

    def _load_strides(self, dimension: ValueLike) -> dict[OperandSignature, Value]:
        return {
            operand: self._arguments.dimensions.locate_stride(dimension, index).load_word()
            for operand, index in self._array_indices.items()
        }

    def _compute_base_addresses(self, outer_index: Value) -> dict[OperandSignature, Value]:
        """Return each array's address at a flat index into the outer batch axes."""
        addresses = {
            operand: Variable(self._arguments.operands.load_word(index))
            for operand, index in self._array_indices.items()
        }
        remaining = Variable(outer_index)
        for dimension in emit_loop(2, self._launch.dimension_count):
            size = self._arguments.dimensions[dimension].size
            coordinate = remaining.get() % size
            remaining.set(remaining.get() // size)
            for operand, stride in self._load_strides(dimension).items():
                addresses[operand].set(addresses[operand].get() + coordinate * stride)
        return {operand: address.get() for operand, address in addresses.items()}
