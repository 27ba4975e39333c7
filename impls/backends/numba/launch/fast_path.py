"""Emits the fast path: a builtin function that takes Python arguments and runs a kernel.

Dispatch in Python would take longer than a small kernel. This code is compiled once for all ops,
and passes any call that it cannot handle to a `fallback` function.
"""

from llvmlite import ir

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.control_flow import (
    Variable,
    emit_c_call,
    emit_call,
    emit_function,
    emit_if,
    emit_loop,
    emit_return,
    emit_return_if,
)
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.python_api import (
    PythonObject,
    create_array,
    create_tuple,
    release_gil,
)
from impls.backends.numba.codegen.values import (
    Value,
    cast_width,
    has_true_lane,
    is_integral,
    make_prefix_mask,
    select,
    to_index,
)
from impls.backends.numba.kernels.arguments import MAX_AXES, Status
from impls.backends.numba.kernels.signature import MAX_ARRAYS
from impls.backends.numba.launch.binding import (
    Binder,
    emit_fallback_if,
    is_within_bounds,
)
from impls.backends.numba.launch.parallel_launch import emit_launcher
from impls.backends.numba.launch.planner import (
    NEEDS_COPY,
    NOT_COMPILED,
    emit_planner,
    has_bit,
)
from impls.backends.numba.launch.records import (
    BindingTables,
    FastPathState,
    Guard,
    GuardKind,
    KernelEntry,
    OperandBinding,
)
from impls.backends.numba.launch.thread_pool import ThreadPoolState

_MAX_ELEMENTS_WITH_GIL = 2**13
"""A kernel this small finishes before another thread could wake up, so it keeps the GIL."""


def emit_fast_path(module: ir.Module, name: str) -> None:
    plan, launch = emit_planner(module), emit_launcher(module)
    with emit_function(module, 3) as (execute, addresses):
        state_pointer, arguments, results = map(Pointer.from_address, addresses)
        state: FastPathState[Value] = state_pointer.load_record(FastPathState)
        call = _PythonCall(state, arguments, results)
        call.bind(state.is_validated)
        call.run(plan, launch)

    with emit_function(module, 3, name) as (_, (self_tuple, arguments_address, argument_count)):
        state_address = PythonObject(self_tuple).get_tuple_item(0).get_data()
        state = load_record_at(state_address, FastPathState)
        arguments = Pointer.from_address(arguments_address)
        with emit_if(_check_guards(state, arguments)):
            with emit_if(state.target != 0, likely=False):
                emit_return(PythonObject(state.target).call(arguments, argument_count).address)
            results = Pointer.from_words(*[to_index(0)] * MAX_ARRAYS)
            status = emit_call(execute, state_address, arguments_address, results.to_address())
            tables = load_record_at(state.tables, BindingTables)
            output_count = tables.array_count - tables.input_count
            with emit_if(status == Status.OK):
                emit_return(_pack_results(tables, results, output_count))
            for i in emit_loop(0, output_count):
                PythonObject(results.load_word(i)).release_reference()
            with emit_if(status == Status.OUT_OF_MEMORY):
                emit_c_call("PyErr_NoMemory")
            emit_return_if(status != Status.FALLBACK, 0)
            emit_c_call("PyErr_Clear")  # an int may have been too large for a float
        emit_return(PythonObject(state.fallback).call(arguments, argument_count).address)


def _check_guards(state: FastPathState[Value], arguments: Pointer) -> Value:
    is_match = Variable(to_index(1) == 1)
    for i in emit_loop(0, state.guard_count):
        guard = load_record_at(state.guards, Guard, i)
        argument, example = PythonObject(arguments.load_word(i)), PythonObject(guard.example)
        is_match.set(is_match.get() & (argument.get_type() == guard.type))
        with emit_if(is_match.get() & (argument.address != example.address)):
            with emit_if(guard.kind == GuardKind.DTYPE_AND_NDIM):
                has_ndim = argument.get_ndim() == guard.ndim
                is_match.set(has_ndim & argument.get_dtype().is_equal(example))
            with emit_if(guard.kind == GuardKind.IS_0_OR_1):
                a, b = argument.to_float(), example.to_float()
                is_match.set(((a == 0) == (b == 0)) & ((a == 1) == (b == 1)))
            with emit_if(guard.kind == GuardKind.TUPLE_ITEMS):
                is_match.set(argument.has_identical_items(example))
            with emit_if(guard.kind == GuardKind.VALUE):
                is_match.set(argument.is_equal(example))
    return is_match.get()


def _pack_results(tables: BindingTables[Value], results: Pointer, count: Value) -> Value:
    """Return the only result or a tuple of all, with newly allocated 0-d arrays as scalars."""
    for i in emit_loop(0, count):
        bindings = Pointer.from_address(tables.bindings)
        with emit_if(bindings.load_record(OperandBinding, tables.input_count + i).position < 0):
            (results + 8 * i).store(PythonObject(results.load_word(i)).to_scalar_if_0d().address)
    emit_return_if(count == 1, results.load_word())
    return create_tuple(results, count).address


def _check_per_row_parameter(array: PythonObject, binding: OperandBinding[Value]) -> None:
    """Fall back if a value is invalid, or if the array is not contiguous float32 or float64."""
    emit_fallback_if(~array.is_c_contiguous() | (binding.itemsize < 4))
    size, lanes = Variable(to_index(1)), cpu.get_lane_count(64)
    for axis in emit_loop(0, array.get_ndim()):
        size.set(size.get() * array.get_shape().load_word(axis))
    for bits in (32, 64):
        with emit_if(8 * binding.itemsize == bits):
            for first in emit_loop(0, size.get(), lanes):
                mask = make_prefix_mask(size.get() - first, lanes, 64)
                pointer = Pointer.from_address(array.get_data()) + first * binding.itemsize
                values = cast_width(pointer.load(True, bits, lanes, mask), 64)
                is_valid = is_within_bounds(values, binding)
                is_valid &= (binding.must_be_integral == 0) | is_integral(values)
                emit_fallback_if(has_true_lane(mask & ~is_valid))


class _PythonCall(Binder):
    """Binds the Python arguments `objects`, and stores a reference to each output in `results`."""

    def __init__(self, state: FastPathState[Value], objects: Pointer, results: Pointer) -> None:
        self._state, self._objects, self._results = state, objects, results
        super().__init__(load_record_at(state.tables, BindingTables))

    def get_argument(self, position: Value) -> PythonObject:
        return PythonObject(self._objects.load_word(position))

    def get_array(
        self, binding: OperandBinding[Value], index: Value, element_count: Value
    ) -> PythonObject:
        array, input_count = Variable(to_index(0)), self._tables.input_count
        with emit_if(binding.position >= 0):
            array.set(self.get_argument(binding.position).address)
        with emit_if((binding.is_per_row_parameter == 1) & (self._state.is_validated == 0)):
            _check_per_row_parameter(PythonObject(array.get()), binding)
        with emit_if(index >= input_count):
            PythonObject(array.get()).add_reference()
            with emit_if(binding.position < 0):
                array.set(self._allocate_output(binding, index, element_count).address)
                emit_return_if(array.get() == 0, Status.PYTHON_ERROR)
            (self._results + 8 * (index - input_count)).store(array.get())
        return PythonObject(array.get())

    def _allocate_output(
        self, binding: OperandBinding[Value], index: Value, element_count: Value
    ) -> PythonObject:
        """A per-element output that is pooled, or has a non-C layout, is allocated in Python."""
        state, x, array = self._state, self.get_argument(to_index(0)), Variable(to_index(0))
        is_simple = x.is_c_contiguous() & (
            element_count * binding.itemsize < state.min_pooled_bytes
        )
        needs_python = (index == self._planner_input.output_index) & ~is_simple
        with emit_if(needs_python):
            arguments = Pointer.from_words(x.address, binding.dtype)
            array.set(PythonObject(state.empty_like).call(arguments, 2).address)
        with emit_if(~needs_python):
            shape, ndim = Pointer.allocate(8 * MAX_AXES), Variable(to_index(0))
            for axis in emit_loop(0, self._planner_input.ndim):
                is_reduced = has_bit(binding.reduced_axes, axis)
                size = select(is_reduced, binding.reduced_length, x.get_shape().load_word(axis))
                (shape + 8 * ndim.get()).store(size)
                ndim.set(ndim.get() + (binding.axes >> axis & 1))
            dtype = PythonObject(binding.dtype)
            array.set(create_array(state.ndarray_type, dtype, ndim.get(), shape).address)
        return PythonObject(array.get())

    def run(self, plan: Value, launch: Value) -> None:
        """Plan the bound call, compile its kernel if needed, run it, and return its status."""
        state, arguments = self._state, self.arguments.start.to_address()
        entry = Variable(emit_call(plan, self._tables.planner_input, arguments))
        emit_fallback_if(entry.get() == NEEDS_COPY)
        with emit_if(entry.get() == NOT_COMPILED, likely=False):
            entry.set(PythonObject(state.compile_kernel).call_with_integers(arguments))
            emit_return_if(entry.get() < 0, Status.PYTHON_ERROR)
        launch_config, pool = self.arguments.load_launch_config(), state.thread_pool_state
        parallel_for = Variable(load_record_at(pool, ThreadPoolState).parallel_for)
        is_parallel, status = launch_config.max_workers > 1, Variable(to_index(Status.OK))
        with emit_if(is_parallel & (parallel_for.get() == 0)):
            parallel_for.set(PythonObject(state.get_parallel_for).call_with_integers())
            emit_return_if(parallel_for.get() < 0, Status.PYTHON_ERROR)
        with release_gil(only_if=launch_config.element_count > _MAX_ELEMENTS_WITH_GIL):
            with emit_if(is_parallel):
                target = (pool, parallel_for.get(), entry.get())
                status.set(emit_call(launch, *target, arguments, state.is_validated))
            with emit_if(~is_parallel):
                kernel = load_record_at(entry.get(), KernelEntry).address
                status.set(emit_call(kernel, arguments, 0, state.is_validated))
        emit_return(status.get())
