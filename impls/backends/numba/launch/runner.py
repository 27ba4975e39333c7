"""Builds the tables that describe an op spec to the fast path, and compiles kernels on demand."""

import ctypes
from collections.abc import Collection, Iterable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np

from impls.backends import rows
from impls.backends.numba.codegen import cpu, jit
from impls.backends.numba.codegen.cache import compile_function, load_data
from impls.backends.numba.codegen.python_function import as_python_function, link_numpy
from impls.backends.numba.codegen.words import encode_float64, pack_records
from impls.backends.numba.kernels.layout import (
    LAUNCH_CONFIG_WORDS,
    MAX_ARRAYS,
    LaunchConfig,
    order_operands,
)
from impls.backends.numba.launch import numba_threads, torch_threads
from impls.backends.numba.launch.records import (
    BindingTables,
    FastPathState,
    Guard,
    GuardKind,
    KernelEntry,
    OperandBinding,
    PlannerInput,
    format_kernel_key,
)
from impls.backends.numba.launch.thread_pool import ThreadPool
from impls.core import loading, memory
from impls.core.dtypes import INT64
from impls.core.spec import Operand, OperandLayout, OpSpec
from impls.core.types import Arguments, OpFunction

if TYPE_CHECKING:
    from impls.backends.numba.launch import compiler, description, fast_path
else:  # only a cache miss needs the code generator
    compiler = loading.LazyModule(f"{__package__}.compiler")
    description = loading.LazyModule(f"{__package__}.description")
    fast_path = loading.LazyModule(f"{__package__}.fast_path")


@cache
def _compile_fast_path() -> int:
    link_numpy()
    return compile_function("fast path", lambda *args: fast_path.emit_fast_path(*args))


def get_launcher_address() -> int:
    """Return the address of the function that `emit_launcher` defines."""
    _compile_fast_path()
    return jit.get_function_address("launch")


def get_thread_pool(framework: str) -> ThreadPool:
    return torch_threads.thread_pool if framework == "torch" else numba_threads.thread_pool


@cache
def get_kernel_names() -> set[str]:
    return load_data("kernel names", lambda: description.list_kernel_names())


def _strip_spec(spec: OpSpec) -> OpSpec:
    """Keep only what a `KernelSignature` depends on, so that few cache entries serve all specs."""
    inputs, outputs = (
        tuple(Operand(o.name, o.layout, o.dtype, is_output=o.is_output) for o in operands)
        for operands in (spec.inputs, spec.outputs)
    )
    dtype = spec.working_dtype
    return OpSpec(spec.kernel_name, 0, (), dtype, dtype, inputs, outputs, prepass=spec.prepass)


@cache
def _load_description(stripped_spec: OpSpec) -> tuple[str, dict[str, int]]:
    return load_data(repr(stripped_spec), lambda: description.describe_kernel(stripped_spec))


class KernelRunner:
    """Runs the validated calls of one op spec, on NumPy arrays."""

    def __init__(self, spec: OpSpec) -> None:
        self.spec = spec
        self.signature_repr, kernel_fields = _load_description(_strip_spec(spec))
        operands = order_operands(spec)
        self._bindings = pack_records(*map(self._make_binding, operands))
        itemsizes = [operand.dtype.itemsize for operand in operands if operand.is_array]
        padding = [0] * (MAX_ARRAYS - len(itemsizes))
        planner_input = PlannerInput(
            kernels=0,
            ndim=spec.ndim,
            reduction_axes=_to_bit_mask(spec.axes),
            working_itemsize=spec.working_dtype.itemsize,
            max_threads=1 if spec.framework == "njit" else numba_threads.MAX_THREADS,
            l1_bytes=cpu.L1_BYTES,
            l2_bytes=cpu.L2_BYTES,
            l3_bytes=cpu.L3_BYTES,
            **kernel_fields,
        )
        self.planner_input = pack_records(planner_input, itemsizes, padding)
        tables = BindingTables(
            self.planner_input.ctypes.data,
            self._bindings.ctypes.data,
            input_count=sum(operand.is_array for operand in spec.inputs),
            array_count=len(itemsizes),
            operand_count=len(operands),
        )
        self.tables = pack_records(tables)
        self._kernel_entries: list[np.ndarray] = []
        self.run = self.make_fast_path([], self._run_on_copies, is_validated=True)

    def __call__(self, *arguments: object) -> object:
        return self.run(*arguments)

    def make_fast_path(
        self, example: Sequence[object], fallback: OpFunction, is_validated: bool = False
    ) -> OpFunction:
        """Return a function that runs valid calls with the signature of the arguments `example`.

        It passes all other calls to `fallback`.
        """
        thread_pool = get_thread_pool(self.spec.framework)
        callbacks = (memory.allocate_like, self.compile_kernel, thread_pool.get_parallel_for)
        words = (
            self.tables.ctypes.data,
            id(np.ndarray),
            memory.MIN_POOLED_BYTES,
            thread_pool.state.ctypes.data,
            *map(id, callbacks),
        )
        return _create_builtin(example, is_validated, fallback, (0, *words), callbacks)

    def compile_kernel(self, arguments_address: int) -> int:
        """Compile the kernel for a planned call, and return the address of its `KernelEntry`.

        The entry is added to the list that the planner searches.
        """
        # The arguments are on this thread's stack, which Ctrl-C may unwind during compilation.
        return self._add_kernel(read_launch_config(arguments_address).config_key)

    @loading.guard_compile
    def _add_kernel(self, key: int) -> int:
        address = compile_function(
            format_kernel_key(self.signature_repr, key),
            lambda *args: compiler.emit_kernel_for_spec(self.spec, key, *args),
        )
        head = PlannerInput._fields.index("kernels")
        entry = pack_records(KernelEntry(key, address, 0, self.planner_input[head]))
        self._kernel_entries.append(entry)
        self.planner_input[head] = entry.ctypes.data
        return entry.ctypes.data

    def _run_on_copies(self, *arguments: object) -> object:
        """Run a call whose reduction axes do not merge into one stride, on copies where they do."""
        spec = self.spec
        view = rows.RowView(spec.logits.get_value(arguments), spec.axes)
        outputs = rows.allocate_outputs(spec, arguments)
        operands = (*spec.inputs, *spec.outputs)
        values = (*(operand.get_value(arguments) for operand in spec.inputs), *outputs)
        views = [
            view(operand.layout, value) for operand, value in zip(operands, values, strict=True)
        ]
        ndim = len(view.shape)
        last_axis_spec = spec._replace(ndim=ndim, axes=(ndim - 1,), keepdims=True).reset_positions()
        get_runner(last_axis_spec).run(*views)
        view.write_back(spec, views[len(spec.inputs) :], outputs)
        return rows.pack_outputs(spec, outputs)

    def _make_binding(self, operand: Operand) -> OperandBinding[int]:
        all_axes, row_axes = _to_bit_mask(range(self.spec.ndim)), _to_bit_mask(self.spec.axes)
        keeps_dims = (
            operand.layout is OperandLayout.PER_ROW and operand.is_output and self.spec.keepdims
        )
        keeps_dims |= operand.layout in (OperandLayout.ROW_PARAMETER, OperandLayout.TOP_K)
        axes = {
            OperandLayout.PER_ELEMENT: all_axes,
            OperandLayout.PER_ROW: all_axes & ~row_axes,
            OperandLayout.PER_CLASS: row_axes,
        }
        encode = int if operand.dtype == INT64 else encode_float64
        return OperandBinding(
            position=-1 if operand.position is None else operand.position,
            constant=encode(operand.constant),
            min_value=encode_float64(operand.bounds[0]),
            max_value=encode_float64(operand.bounds[1]),
            dtype=id(operand.dtype),
            itemsize=operand.dtype.itemsize,
            axes=all_axes if keeps_dims else axes.get(operand.layout, 0),
            reduced_axes=row_axes if keeps_dims else 0,
            reduced_length=operand.length,
            min_row_length=operand.length if self.spec.selects_distinct else 1,
            can_broadcast=operand.broadcasts,
            is_per_row_parameter=operand.layout is OperandLayout.ROW_PARAMETER,
            must_be_integral=operand.is_integral,
        )


get_runner = lru_cache(maxsize=1024)(KernelRunner)


def create_guarded_call(
    example: Arguments, target: OpFunction, fallback: OpFunction, sizes: Collection[int | None] = ()
) -> OpFunction:
    """Return a function that calls `target` if a call has the signature of `example`.

    The arguments at the positions `sizes` may have any value.
    """
    unused = [0] * (len(FastPathState._fields) - FastPathState._fields.index("tables"))
    return _create_builtin(example, False, fallback, (id(target), *unused), target, sizes)


def _create_builtin(
    example: Arguments,
    is_validated: bool,
    fallback: OpFunction,
    words: Sequence[int],
    owner: object,
    sizes: Collection[int | None] = (),
) -> OpFunction:
    """`words` are the `FastPathState` from `target` on. `owner` keeps their objects alive."""
    examples = [value.dtype if isinstance(value, np.ndarray) else value for value in example]
    records = enumerate(map(_make_guard, example, examples, strict=True))
    guards = pack_records(
        *(guard._replace(kind=GuardKind.NOTHING) if i in sizes else guard for i, guard in records)
    )
    state = FastPathState(guards.ctypes.data, len(example), is_validated, id(fallback), *words)
    referenced = (guards, examples, [*map(type, example)], fallback, owner)
    return as_python_function(_compile_fast_path(), (pack_records(state), referenced))


def read_launch_config(arguments_address: int) -> LaunchConfig[int]:
    return LaunchConfig(*(ctypes.c_int64 * LAUNCH_CONFIG_WORDS).from_address(arguments_address))


def _make_guard(argument: object, example: object) -> Guard[int]:
    argument_type = type(argument)
    if isinstance(argument, np.ndarray):
        return Guard(id(argument_type), GuardKind.DTYPE_AND_NDIM, id(example), argument.ndim)
    kinds = {float: GuardKind.IS_0_OR_1, tuple: GuardKind.TUPLE_ITEMS}
    return Guard(id(argument_type), kinds.get(argument_type, GuardKind.VALUE), id(example), 0)


def _to_bit_mask(indices: Iterable[int]) -> int:
    return sum(1 << index for index in indices)
