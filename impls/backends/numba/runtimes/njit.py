"""The call stubs for `@njit` code, which run a kernel on the calling thread without Python.

`impls.backends.numba_abi` defines what the caller passes.
"""

from functools import cache, partial
from typing import NamedTuple

from llvmlite import ir

from impls.backends.numba.codegen import jit
from impls.backends.numba.codegen.cache import compile_function
from impls.backends.numba.codegen.control_flow import emit_call, emit_function, emit_if, emit_return
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.values import Value, ValueLike, reinterpret_bits, to_index
from impls.backends.numba.codegen.words import pack_records
from impls.backends.numba.kernels.arguments import Status
from impls.backends.numba.kernels.config import Access
from impls.backends.numba.kernels.signature import KernelSignature, order_operands
from impls.backends.numba.launch.binding import (
    Binder,
    BindingTables,
    OperandBinding,
    emit_fallback_if,
)
from impls.backends.numba.launch.planner import NEEDS_COPY, NOT_COMPILED
from impls.backends.numba.launch.records import KernelEntry
from impls.backends.numba.launch.runner import KernelRunner
from impls.backends.numba.schedules.single_row import emit_single_row
from impls.backends.numba.schedules.task import TileView
from impls.backends.numba_abi import ArrayHeader
from impls.core.spec import OperandLayout, OpSpec

_MAX_SHORT_ROW_LENGTH = 4096


class _StubHeader[Word](NamedTuple):
    """The start of a call stub.

    It is followed by the index of the result among the caller's words, and then by that of each of
    the op's parameters.
    """

    run: Word
    run_general: Word
    tables: Word
    plan: Word


class _NjitArgument:
    """The argument at `position`, or the result if that is -1."""

    def __init__(self, stub: Value, words: Value, position: ValueLike) -> None:
        index = Pointer.from_address(stub).load_word(position + len(_StubHeader._fields) + 1)
        self._word = Pointer.from_address(words).load_word(index)

    def _load_header(self) -> ArrayHeader[Value]:
        return load_record_at(self._word, ArrayHeader)

    def get_data(self) -> Value:
        return self._load_header().data

    def get_ndim(self) -> Value:
        return self._load_header().ndim

    def get_shape(self) -> Pointer:
        return Pointer.from_address(self._load_header().shape)

    def get_strides(self) -> Pointer:
        return Pointer.from_address(self._load_header().strides)

    def is_writable(self) -> Value:
        return to_index(1) == 1  # a read-only `out` is a typing error

    def to_float(self) -> Value:
        return reinterpret_bits(self._word)


class _NjitCall(Binder):
    def __init__(self, stub: Value, words: Value) -> None:
        self._stub, self._words = stub, words
        super().__init__(load_record_at(load_record_at(stub, _StubHeader).tables, BindingTables))

    def get_argument(self, position: Value) -> _NjitArgument:
        return _NjitArgument(self._stub, self._words, position)

    def get_array(
        self, binding: OperandBinding[Value], index: Value, element_count: Value
    ) -> _NjitArgument:
        return self.get_argument(binding.position)


def _emit_general_call(module: ir.Module, name: str) -> None:
    with emit_function(module, 2, name) as (_, (stub, words)):
        header: _StubHeader[Value] = load_record_at(stub, _StubHeader)
        call = _NjitCall(stub, words)
        call.bind(is_validated=to_index(0))
        arguments = call.arguments.start.to_address()
        planner_input = load_record_at(header.tables, BindingTables).planner_input
        entry = emit_call(header.plan, planner_input, arguments)
        emit_fallback_if((entry == NOT_COMPILED) | (entry == NEEDS_COPY))
        emit_return(emit_call(load_record_at(entry, KernelEntry).address, arguments, 0, 0))


def _emit_short_row_call(spec: OpSpec, module: ir.Module, name: str) -> None:
    """Inline the kernel for one short contiguous row, for which planning would dominate the time.

    Any other call goes on to `run_general`.
    """
    signature = KernelSignature.from_spec(spec)
    _ = signature.graph  # traced now, since that is not possible while emitting code
    with emit_function(module, 2, name) as (_, (stub, words)):
        length = _NjitArgument(stub, words, 0).get_shape().load_word()
        is_supported = (length > 0) & (length <= _MAX_SHORT_ROW_LENGTH)
        arrays: dict[str, TileView] = {}
        scalars: dict[str, Value] = {}
        for operand in order_operands(spec):
            argument = _NjitArgument(
                stub, words, -1 if operand.position is None else operand.position
            )
            if not operand.is_array:
                scalars[operand.name] = number = argument.to_float()
                is_supported &= (number >= operand.bounds[0]) & (number <= operand.bounds[1])
                continue
            stride = operand.dtype.itemsize if operand.layout is OperandLayout.PER_ELEMENT else None
            start, storage = (
                Pointer.from_address(argument.get_data()),
                StorageType.from_dtype(operand.dtype),
            )
            arrays[operand.name] = TileView(
                start, storage, Access.CONTIGUOUS, 0, stride, operand.is_output
            )
            if stride:
                is_supported &= (argument.get_ndim() == 1) & (
                    argument.get_shape().load_word() == length
                )
                is_supported &= argument.get_strides().load_word() == stride
            if stride and operand.is_output:
                for source in filter(lambda source: source.is_array, spec.inputs):
                    offset = arrays[source.name].start.to_address() - argument.get_data()
                    is_safe = (offset >= stride * length) | (
                        offset <= length * -source.dtype.itemsize
                    )
                    is_supported &= (
                        is_safe | (offset == 0) if source.dtype == operand.dtype else is_safe
                    )
        with emit_if(is_supported):
            emit_single_row(signature, length, arrays, scalars)
            emit_return(Status.OK)
        emit_return(emit_call(load_record_at(stub, _StubHeader).run_general, stub, words))


@cache
def get_serial_runner(spec: OpSpec) -> KernelRunner:
    return KernelRunner(spec)


@cache
def get_call_stub(
    spec: OpSpec, parameter_names: tuple[str, ...], word_names: tuple[str, ...]
) -> int:
    """Return the address of the stub for callers that pass the parameters `word_names`."""
    runner = get_serial_runner(spec)
    run = run_general = compile_function("njit", _emit_general_call)
    if spec.ndim == len(spec.axes) == 1:
        bindings = [(operand.position, operand.bounds) for operand in order_operands(spec)]
        run = compile_function(
            repr((runner.signature_repr, bindings)), partial(_emit_short_row_call, spec)
        )
    header = _StubHeader(
        run, run_general, runner.tables.ctypes.data, jit.get_function_address("plan")
    )
    names = ("out", *parameter_names)
    stub = pack_records(header, [word_names.index(n) if n in word_names else 0 for n in names])
    jit.leak_reference((stub, runner))
    return stub.ctypes.data
