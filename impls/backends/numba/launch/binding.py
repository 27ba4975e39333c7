"""Emits the code that validates a call's arguments and stores them in `KernelArguments`.

The code is generic: tables describe each op spec to it. It produces no error messages, but returns
`Status.FALLBACK`, and Python then repeats the call.
"""

from abc import ABC, abstractmethod
from typing import Protocol

from impls.backends.numba.codegen.control_flow import (
    Variable,
    emit_if,
    emit_loop,
    emit_return_if,
    emit_reverse_loop,
)
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.values import (
    Value,
    extract_lane,
    has_true_lane,
    make_iota,
    maximum,
    minimum,
    reinterpret_bits,
    select,
    to_index,
)
from impls.backends.numba.kernels.arguments import Dimension, KernelArguments, Status
from impls.backends.numba.kernels.signature import MAX_ARRAYS
from impls.backends.numba.launch.planner import has_bit, load_itemsizes
from impls.backends.numba.launch.records import BindingTables, OperandBinding, PlannerInput
from impls.core.spec import MAX_INDEXED_ROW_LENGTH


class Argument(Protocol):
    """An array or a scalar, in the caller's representation."""

    def get_data(self) -> Value: ...
    def get_ndim(self) -> Value: ...
    def get_shape(self) -> Pointer: ...
    def get_strides(self) -> Pointer: ...
    def is_writable(self) -> Value: ...
    def to_float(self) -> Value: ...


class Binder(ABC):
    def __init__(self, tables: BindingTables[Value]) -> None:
        self._tables = tables
        self._planner_input: PlannerInput[Value] = load_record_at(
            tables.planner_input, PlannerInput
        )
        self.arguments = KernelArguments(Pointer.allocate(KernelArguments.SIZE))
        self._x = self.get_argument(to_index(0))

    @abstractmethod
    def get_argument(self, position: Value) -> Argument: ...

    @abstractmethod
    def get_array(
        self, binding: OperandBinding[Value], index: Value, element_count: Value
    ) -> Argument:
        """Return array operand `index`: an argument, or a newly allocated output."""

    def _load_binding(self, index: Value) -> OperandBinding[Value]:
        return load_record_at(self._tables.bindings, OperandBinding, index)

    def bind(self, is_validated: Value) -> None:
        """Fill `arguments`. If `is_validated`, Python has already checked `out` for overlap."""
        tables, arguments, planner_input, x = (
            self._tables,
            self.arguments,
            self._planner_input,
            self._x,
        )
        emit_fallback_if(x.get_ndim() != planner_input.ndim)
        element_count, row_length = Variable(to_index(1)), Variable(to_index(1))
        for axis in emit_loop(0, planner_input.ndim):
            arguments.axes[axis] = Dimension.make_unit()._replace(
                size=x.get_shape().load_word(axis)
            )
            element_count.set(element_count.get() * x.get_shape().load_word(axis))
            with emit_if(has_bit(planner_input.reduction_axes, axis)):
                row_length.set(row_length.get() * x.get_shape().load_word(axis))
        emit_fallback_if(element_count.get() == 0)
        emit_fallback_if(
            (planner_input.is_selection == 1) & (row_length.get() > MAX_INDEXED_ROW_LENGTH)
        )

        for i in emit_loop(tables.array_count, tables.operand_count):
            (arguments.operands + 8 * i).store(self._load_scalar(self._load_binding(i)))
        for i in emit_loop(0, tables.array_count):
            binding = self._load_binding(i)
            emit_fallback_if(binding.min_row_length > row_length.get())
            self._bind_array(self.get_array(binding, i, element_count.get()), binding, i)
        with emit_if((is_validated == 0) & (planner_input.output_index >= 0)):
            binding = self._load_binding(planner_input.output_index)
            with emit_if(binding.position >= 0):
                self._check_out(self.get_argument(binding.position))

    def _load_scalar(self, binding: OperandBinding[Value]) -> Value:
        word = Variable(binding.constant)
        with emit_if(binding.position >= 0):
            number = self.get_argument(binding.position).to_float()
            emit_fallback_if(~is_within_bounds(number, binding))
            word.set(reinterpret_bits(number))
        return word.get()

    def _bind_array(self, array: Argument, binding: OperandBinding[Value], index: Value) -> None:
        """Store the array's address and strides, matching its axes to the logits' from the last."""
        (self.arguments.operands + 8 * index).store(array.get_data())
        unmatched, is_exact = Variable(array.get_ndim()), binding.can_broadcast == 0
        for axis in emit_reverse_loop(0, self._planner_input.ndim):
            emit_fallback_if(has_bit(binding.axes, axis) & (unmatched.get() == 0) & is_exact)
            with emit_if(has_bit(binding.axes, axis) & (unmatched.get() > 0)):
                unmatched.set(unmatched.get() - 1)
                size = array.get_shape().load_word(unmatched.get())
                x_size = self._x.get_shape().load_word(axis)
                expected = select(
                    has_bit(binding.reduced_axes, axis), binding.reduced_length, x_size
                )
                emit_fallback_if((size != expected) & (is_exact | (size != 1)))
                stride = select(size == 1, 0, array.get_strides().load_word(unmatched.get()))
                self.arguments.axes.locate_stride(axis, index).store(stride)
        emit_fallback_if(unmatched.get() > 0)

    def _check_out(self, out: Argument) -> None:
        """Fall back unless `out` is writable, and is identical to or disjoint from each input."""
        planner_input = self._planner_input
        emit_fallback_if(~out.is_writable())
        index, addresses = planner_input.output_index, self.arguments.load_array_addresses()
        itemsizes = load_itemsizes(Pointer.from_address(self._tables.planner_input))
        low, high = Variable(addresses), Variable(addresses + itemsizes)
        is_per_element = has_bit(planner_input.per_element_arrays, make_iota(MAX_ARRAYS, 64))
        is_identical = Variable(
            is_per_element & _matches_lane(addresses, index) & _matches_lane(itemsizes, index)
        )
        for axis in emit_loop(0, planner_input.ndim):
            size, strides = self.arguments.axes[axis]
            emit_fallback_if((size > 1) & (extract_lane(strides, index) == 0))
            extent = strides * (size - 1)
            low.set(low.get() + minimum(0, extent))
            high.set(high.get() + maximum(0, extent))
            is_identical.set(is_identical.get() & _matches_lane(strides, index))
        starts_before_end = low.get() < extract_lane(high.get(), index)
        overlaps = starts_before_end & (high.get() > extract_lane(low.get(), index))
        is_input = make_iota(MAX_ARRAYS, 64) < self._tables.input_count
        emit_fallback_if(has_true_lane(is_input & overlaps & ~is_identical.get()))


def emit_fallback_if(condition: Value) -> None:
    emit_return_if(condition, Status.FALLBACK)


def is_within_bounds(number: Value, binding: OperandBinding[Value]) -> Value:
    is_above_min = number >= reinterpret_bits(binding.min_value)
    return is_above_min & (number <= reinterpret_bits(binding.max_value))


def _matches_lane(vector: Value, lane: Value) -> Value:
    return vector == extract_lane(vector, lane)
