"""The kernels as an XLA custom call, which runs without Python or the GIL.

A call is planned while its program is compiled, and the plan becomes the call's attribute. That
holds the kernel's key and no address, since JAX's persistent cache serves other processes.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numpy.lib.stride_tricks import as_strided

from impls.backends.numba.codegen import jit
from impls.backends.numba.codegen.cache import compile_function, get_symbol_name
from impls.backends.numba.codegen.control_flow import (
    Variable,
    emit_c_call,
    emit_call,
    emit_function,
    emit_if,
    emit_loop,
    emit_return,
    emit_return_if,
    get_symbol_address,
)
from impls.backends.numba.codegen.cpu import CACHE_LINE
from impls.backends.numba.codegen.heap import enable_huge_pages
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.values import Value, cast_width
from impls.backends.numba.codegen.words import pack_records
from impls.backends.numba.kernels.arguments import KernelArguments, LaunchConfig, Status
from impls.backends.numba.kernels.signature import order_operands
from impls.backends.numba.launch.compiler import compile_kernel
from impls.backends.numba.launch.explain import plan_call
from impls.backends.numba.launch.planner import NOT_COMPILED, find_kernel
from impls.backends.numba.launch.records import KernelEntry
from impls.backends.numba.launch.runner import get_launcher_address
from impls.backends.numba.launch.thread_pool import allocate_thread_pool_state
from impls.backends.numba.linear.arguments import LinearArrays
from impls.backends.numba.linear.kernel import compile_linear_kernel
from impls.backends.numba.linear.planner import LinearPlan
from impls.backends.numba.runtimes import xla_ffi, xla_threads
from impls.backends.numba.segments.call import SegmentVariant
from impls.backends.numba.segments.planner import SegmentPlan
from impls.backends.numba.segments.sorted_driver import compile_sorted_kernel
from impls.backends.numba.segments.unsorted_driver import compile_unsorted_kernel
from impls.core import loading
from impls.core.spec import Operand, OpSpec
from impls.core.types import Array, Shape

_MISSING_KERNEL_MESSAGE = ctypes.c_char_p(
    b"This program was compiled in another process, and impls has not loaded its kernels here. "
    b'Compile it in this one, or build it with impls.backend("jax").'
)
_OUT_OF_MEMORY_MESSAGE = ctypes.c_char_p(b"impls could not allocate a kernel's workspace")


class _ProcessState(NamedTuple):
    """The process-specific addresses, which the handler reads from the symbol `impls_xla`."""

    kernels: Value
    """The first `KernelEntry`. Its `key` is a hash of the kernel's description."""
    launch: Value
    thread_pool_state: Value
    missing_kernel_message: Value
    out_of_memory_message: Value


class _AttributeHeader[Word](NamedTuple):
    """The start of the attribute.

    It is followed by the `KernelArguments` up to `AXES`, their dimensions, the operand index of
    each traced scalar, and the size of each output in bytes.
    """

    kernel_key: Word
    input_count: Word
    output_count: Word
    scalar_count: Word
    """The number of scalars that are known only at run time. They are the call's last operands."""
    scalar_bits: Word
    dimension_bytes: Word


_process_state = np.zeros(len(_ProcessState._fields), np.int64)
_thread_pool_state = allocate_thread_pool_state()


def _emit_handler(version: tuple[int, int], module: ir.Module, name: str) -> None:
    parallel_for = xla_threads.emit_parallel_for(module)
    with emit_function(module, 1, name) as (_, [address]):
        frame = xla_ffi.CallFrame(address)
        with frame.handle_metadata_query(version):
            emit_return(0)
        process = load_record_at(get_symbol_address("impls_xla"), _ProcessState)
        api, attribute = frame.get_api(), frame.get_array_attribute(0)
        header: _AttributeHeader[Value] = attribute.load_record(_AttributeHeader)
        planned = attribute + 8 * len(_AttributeHeader._fields)
        entry = find_kernel(process.kernels, header.kernel_key)
        with emit_if(entry == NOT_COMPILED):
            emit_return(api.create_error(process.missing_kernel_message, xla_ffi.NOT_FOUND))

        buffer = Pointer.allocate(xla_threads.API_PREFIX_BYTES + KernelArguments.SIZE)
        buffer.store_words(api)
        arguments = KernelArguments(buffer + xla_threads.API_PREFIX_BYTES)
        arguments.start.copy_from(planned, KernelArguments.AXES)
        dimensions = arguments.start + KernelArguments.DIMENSIONS
        dimensions.copy_from(planned + KernelArguments.AXES, header.dimension_bytes)
        trailer = planned + KernelArguments.AXES + header.dimension_bytes
        for i in emit_loop(0, header.input_count):
            (arguments.operands + 8 * i).store(frame.get_argument(i))
        for i in emit_loop(0, header.output_count):
            (arguments.operands + 8 * (header.input_count + i)).store(frame.get_result(i))
            enable_huge_pages(frame.get_result(i), trailer.load_word(header.scalar_count + i))
        for i in emit_loop(0, header.scalar_count):
            target = arguments.operands + 8 * trailer.load_word(i)
            for bits in (32, 64):
                with emit_if(header.scalar_bits == bits):
                    source = Pointer.from_address(frame.get_argument(header.input_count + i))
                    target.store(cast_width(source.load(True, bits), 64))

        is_parallel = arguments.load_launch_config().max_workers > 1
        arguments_address, status = arguments.start.to_address(), Variable(entry)
        with emit_if(is_parallel):
            thread_pool = (process.thread_pool_state, parallel_for)
            status.set(emit_call(process.launch, *thread_pool, entry, arguments_address, 1))
        with emit_if(~is_parallel):
            status.set(
                emit_call(load_record_at(entry, KernelEntry).address, arguments_address, 0, 1)
            )
        with emit_if(status.get() != Status.OK):
            emit_return(api.create_error(process.out_of_memory_message, xla_ffi.RESOURCE_EXHAUSTED))


@cache
def compile_handler(include_directory: Path) -> int:
    """Return the handler's address. `include_directory` holds the installed jaxlib's headers."""
    messages = (_MISSING_KERNEL_MESSAGE, _OUT_OF_MEMORY_MESSAGE)
    addresses = (ctypes.cast(message, ctypes.c_void_p).value or 0 for message in messages)
    _process_state[1:] = (get_launcher_address(), _thread_pool_state.ctypes.data, *addresses)
    jit.leak_reference((_process_state, _thread_pool_state))
    llvm.add_symbol("impls_xla", _process_state.ctypes.data)
    version = xla_ffi.choose_version(include_directory)
    return compile_function(f"xla {version}", partial(_emit_handler, version))


def build_attribute(
    spec: OpSpec,
    arguments: Sequence[object],
    result_shapes: Sequence[Shape],
    traced: Sequence[Operand],
) -> np.ndarray | None:
    """Compile the kernel for C-contiguous arrays, and return the custom call's attribute.

    Returns None if no kernel can run the call. The custom call's operands are the input arrays,
    followed by the scalars among `traced` in the working dtype.
    """
    argument_count = len(arguments)
    outputs = [
        output._replace(position=argument_count + i) for i, output in enumerate(spec.outputs)
    ]
    spec = spec._replace(outputs=tuple(outputs))
    operands = order_operands(spec)
    arrays = [operand for operand in operands if operand.is_array]
    scalars = [operand for operand in traced if not operand.is_array]
    examples: list[Array] = [*arguments, *result_shapes]
    for index, operand in enumerate(arrays):
        assert operand.position is not None
        value = examples[operand.position]
        shape = value if isinstance(value, tuple) else value.shape
        examples[operand.position] = _make_placeholder(shape, operand.dtype, index)
    for operand in scalars:
        examples[operand.position or 0] = 1.0
    shapes = [operand.get_value(examples).shape for operand in arrays if operand.expands_logits]
    examples[0] = np.broadcast_to(examples[0], np.broadcast_shapes(examples[0].shape, *shapes))
    if not (plan := plan_call(spec, *examples)):
        return None

    # Only the words that the kernel reads are copied, so every process builds the same program.
    prefix, words = _pad_launch_config(plan.launch), np.frombuffer(plan.arguments, np.int64)
    first_operand = KernelArguments.OPERANDS // 8
    constants = slice(first_operand + len(arrays), first_operand + len(operands))
    prefix[constants] = words[constants]
    dimensions = words[KernelArguments.DIMENSIONS // 8 :]
    header = _AttributeHeader(
        _register_kernel(compile_kernel, plan.signature, plan.config),
        len(arrays) - len(outputs),
        len(outputs),
        len(scalars),
        plan.signature.bits,
        dimensions.nbytes,
    )
    output_bytes = [output.nbytes for output in examples[argument_count:]]
    scalar_indices = map(operands.index, scalars)
    return pack_records(header, prefix, dimensions, scalar_indices, output_bytes).view(np.int64)


def build_linear_attribute(plan: LinearPlan, output_bytes: Sequence[int]) -> np.ndarray:
    """Like `build_attribute`, for a custom call whose operands and results are `LinearArrays`."""
    key, output_count = _register_kernel(compile_linear_kernel, plan.signature), len(output_bytes)
    input_count = len(LinearArrays._fields) - output_count
    header = _AttributeHeader(key, input_count, output_count, 0, 0, 8 * len(plan.parameters))
    prefix = _pad_launch_config(plan.launch)
    return pack_records(header, prefix, plan.parameters, output_bytes).view(np.int64)


def build_segment_attribute(plan: SegmentPlan, output_bytes: int) -> np.ndarray:
    """Like `build_attribute`, for a custom call whose first operand is the ids."""
    key, signature = _register_kernel(_compile_segment_kernel, plan.variant), plan.variant.signature
    scalar_indices = range(1 + signature.array_count, 1 + len(signature.operands))
    counts = (signature.array_count, 1, len(scalar_indices))
    header = _AttributeHeader(key, *counts, signature.bits, 8 * len(plan.parameters))
    records = (_pad_launch_config(plan.launch), plan.parameters, scalar_indices, [output_bytes])
    return pack_records(header, *records).view(np.int64)


def _compile_segment_kernel(variant: SegmentVariant) -> int:
    """The order of traced ids is known only at run time, so this chains both kernels."""
    _, sorted_symbol = compile_sorted_kernel(variant)
    _, unsorted_symbol = compile_unsorted_kernel(variant)

    def emit_kernel(module: ir.Module, name: str) -> None:
        with emit_function(module, 3, name) as (_, arguments):
            status = emit_c_call(sorted_symbol, *arguments)
            emit_return_if(status != Status.FALLBACK, status)
            emit_return(emit_c_call(unsorted_symbol, *arguments))

    return compile_function(f"xla segments {variant}", emit_kernel)


def _pad_launch_config(launch: LaunchConfig[int]) -> np.ndarray:
    """Return `KernelArguments` up to `AXES`, with zeros after `launch`."""
    return np.pad(np.array(launch, np.int64), (0, KernelArguments.AXES // 8 - len(launch)))


_PLACEHOLDER_MEMORY = np.empty(2**12, np.uint8)


def _make_placeholder(shape: Shape, dtype: np.dtype, index: int) -> np.ndarray:
    """Return an array that is aligned like XLA's but has no memory. Planning never reads it."""
    offset = -_PLACEHOLDER_MEMORY.ctypes.data % CACHE_LINE + index * CACHE_LINE
    strides = [dtype.itemsize * prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return as_strided(_PLACEHOLDER_MEMORY[offset:][:CACHE_LINE].view(dtype), shape, strides)


@cache
@loading.guard_compile
def _register_kernel(compiler: Callable[..., int], *description: object) -> int:
    """Add `compiler(*description)` to the list that the handler searches, and return its key."""
    key = int(get_symbol_name(repr(description))[-15:], 16)
    entry = pack_records(KernelEntry(key, compiler(*description), 0, _process_state[0]))
    jit.leak_reference(entry)
    _process_state[0] = entry.ctypes.data
    return key
