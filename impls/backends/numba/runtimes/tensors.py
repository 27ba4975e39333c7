"""Calls a function on NumPy views of CPU tensors, and returns its results as tensors.

In Python, one view takes longer than PyTorch's whole softmax of a short row. This machine code uses
PyTorch's stable C ABI and its DLPack exchange table instead. It raises no error of its own: a call
with a tensor that it cannot view goes to the fallback.
"""

import ctypes
import sys
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm
import numpy as np
import torch
from llvmlite import ir

from impls.backends.numba.codegen.cache import compile_function
from impls.backends.numba.codegen.control_flow import (
    Variable,
    emit_c_call,
    emit_call,
    emit_function,
    emit_if,
    emit_loop,
    emit_return,
    emit_return_if,
    emit_reverse_loop,
)
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.python_api import (
    PythonObject,
    create_view,
)
from impls.backends.numba.codegen.python_function import (
    as_python_function,
    get_capsule_pointer,
    link_numpy,
)
from impls.backends.numba.codegen.values import Value, ValueLike, cast_width, to_index
from impls.backends.numba.codegen.words import pack_records
from impls.core.backend import TensorCall
from impls.core.tensors import get_numpy_dtype, view_as_tensor
from impls.core.types import OpFunction

_STABLE_ABI_FUNCTIONS = (
    "aoti_torch_delete_tensor_object",
    "aoti_torch_empty_strided",
    "aoti_torch_get_data_ptr",
    "aoti_torch_get_dtype",
    "aoti_torch_get_storage_offset",
    "aoti_torch_get_storage_size",
    "torch_tensor_from_pyobject",
    "torch_tensor_to_pyobject",
)
_DTYPE_NAMES = ("float32", "float64", "int64", "bool", "bfloat16", "float16", "int32", "uint8")
_DLPACK_MAJOR_VERSION, _DLPACK_CPU, _TORCH_CPU = 1, 1, 0
_INT32_MASK = 0xFFFFFFFF
_MAX_ARGUMENTS = 32
_MAX_DIMENSIONS = 64
_MAX_COPIED_BYTES = 2**14
"""Up to this size, copying a result into a new tensor is faster than `torch.from_numpy`."""


class _ExchangeApi(NamedTuple):
    """The start of `DLPackExchangeAPI`."""

    version: int
    previous_api: int
    allocate: int
    export_managed: int
    import_managed: int
    export_borrowed: int


class _DLTensor(NamedTuple):
    data: Value
    device: Value
    """The type in the low 32 bits."""
    ndim_and_dtype: Value
    shape: Value
    strides: Value
    """In elements."""
    byte_offset: Value


class _Dtype[Word](NamedTuple):
    torch_code: Word
    numpy_dtype: Word
    itemsize: Word


class _State[Word](NamedTuple):
    """A `TensorCall`, and constants. The fields from `dispatcher` on are Python objects."""

    positions: Word
    tensor_count: Word
    out_position: Word
    """Or -1."""
    dtypes: Word
    dtype_count: Word
    export_borrowed: Word
    dispatcher: Word
    fallback: Word
    types: Word
    mode_queries: Word
    record: Word
    entry_name: Word
    requires_grad_name: Word
    is_neg: Word
    is_grad_enabled: Word
    as_array: Word
    view_as_tensor: Word
    ndarray_type: Word
    tuple_type: Word
    none: Word


def _emit_tensor_call(module: ir.Module, name: str) -> None:
    view_tensor, call_on_views = _emit_viewer(module), _emit_caller(module)
    with emit_function(module, 3, name) as (_, (self_tuple, arguments_address, count)):
        state_address = PythonObject(self_tuple).get_tuple_item(0).get_data()
        state = load_record_at(state_address, _State)
        arguments, positions = map(Pointer.from_address, (arguments_address, state.positions))
        with emit_if(_check_guards(state, arguments)):
            views = Pointer.allocate(8 * _MAX_ARGUMENTS)
            views.copy_from(arguments, 8 * count)
            is_viewed, results = Variable(to_index(1) == 1), Variable(to_index(0))
            for i in emit_loop(0, state.tensor_count):
                position, view = positions.load_word(i), Variable(to_index(0))
                with emit_if(is_viewed.get()):
                    view.set(emit_call(view_tensor, state_address, arguments.load_word(position)))
                (views + 8 * position).store(view.get())
                is_viewed.set(view.get() != 0)
            with emit_if(is_viewed.get()):
                operands = (state_address, arguments_address, views.to_address(), count)
                results.set(emit_call(call_on_views, *operands))
            for i in emit_loop(0, state.tensor_count):
                PythonObject(views.load_word(positions.load_word(i))).release_reference()
            emit_return_if(is_viewed.get(), results.get())
            emit_return_if(emit_c_call("PyErr_Occurred") != 0, 0)
        emit_return(PythonObject(state.fallback).call(arguments, count).address)


def _check_guards(state: _State[Value], arguments: Pointer) -> Value:
    types, queries = PythonObject(state.types), PythonObject(state.mode_queries)
    is_match = Variable(to_index(1) == 1)
    for i in emit_loop(0, types.get_tuple_size()):
        argument_type = PythonObject(arguments.load_word(i)).get_type()
        is_match.set(is_match.get() & (argument_type == types.get_tuple_item(i).address))
    for i in emit_loop(0, queries.get_tuple_size()):
        with emit_if(is_match.get()):
            is_match.set(~_is_true(queries.get_tuple_item(i).call_with_objects()))
    return is_match.get()


def _is_true(result: PythonObject) -> Value:
    """Test and release a call's result. If the call raised, return NULL from the function."""
    emit_return_if(result.address == 0, 0)
    is_true = cast_width(emit_c_call("PyObject_IsTrue", result.address), 32) != 0
    result.release_reference()
    return is_true


def _call_stable_abi(name: str, *arguments: ValueLike) -> Value:
    """Return the output parameter of a function, or 0 if it fails."""
    output = Pointer.from_words(to_index(0))
    emit_c_call(name, *arguments, output.to_address())
    return output.load_word()


def _find_dtype(state: _State[Value], field: str, value: Value) -> _Dtype[Value]:
    """Return the record whose `field` is `value`. If there is none, return 0 from the function."""
    index = Variable(to_index(-1))
    for i in emit_loop(0, state.dtype_count):
        with emit_if(getattr(load_record_at(state.dtypes, _Dtype, i), field) == value):
            index.set(i)
    emit_return_if(index.get() < 0, 0)
    return load_record_at(state.dtypes, _Dtype, index.get())


def _emit_viewer(module: ir.Module) -> Value:
    """Emit a function that returns a view of a tensor, or NULL, with or without an exception.

    It accepts no tensor that `impls.core.tensors.view_as_array` rejects.
    """
    with emit_function(module, 2) as (address, (state_address, tensor)):
        state = load_record_at(state_address, _State)
        emit_return_if(_is_true(PythonObject(state.is_neg).call_with_objects(tensor)), 0)
        description = Pointer.allocate(8 * len(_DLTensor._fields))
        status = emit_call(state.export_borrowed, tensor, description.to_address())
        with emit_if(cast_width(status, 32) != 0, likely=False):  # it has no dense storage
            emit_c_call("PyErr_Clear")
            emit_return(0)
        exported = description.load_record(_DLTensor)
        ndim, data = exported.ndim_and_dtype & _INT32_MASK, exported.data + exported.byte_offset
        is_cpu = exported.device & _INT32_MASK == _DLPACK_CPU
        emit_return_if(~is_cpu | (data == 0) | (ndim > _MAX_DIMENSIONS), 0)

        handle = _call_stable_abi("torch_tensor_from_pyobject", tensor)
        emit_return_if(handle == 0, 0)
        torch_code, offset, storage_bytes = (
            _call_stable_abi(f"aoti_torch_get_{name}", handle)
            for name in ("dtype", "storage_offset", "storage_size")
        )
        emit_c_call("aoti_torch_delete_tensor_object", handle)
        dtype = _find_dtype(state, "torch_code", torch_code)
        emit_return_if(data == offset * dtype.itemsize, 0)  # a ZeroTensor's storage is at NULL

        shape, element_strides = map(Pointer.from_address, (exported.shape, exported.strides))
        strides, end = Pointer.allocate(8 * _MAX_DIMENSIONS), Variable(offset + 1)
        for axis in emit_loop(0, ndim):
            end.set(end.get() + (shape.load_word(axis) - 1) * element_strides.load_word(axis))
            (strides + 8 * axis).store(element_strides.load_word(axis) * dtype.itemsize)
        emit_return_if(end.get() * dtype.itemsize > storage_bytes, 0)  # freed or shrunk
        layout = (PythonObject(dtype.numpy_dtype), ndim, shape, strides, data)
        emit_return(create_view(state.ndarray_type, *layout, owner=PythonObject(tensor)).address)
    return address


def _emit_caller(module: ir.Module) -> Value:
    """Emit a function that calls `record` on the arguments, or else the entry on their views."""
    convert_result = _emit_converter(module)
    with emit_function(module, 4) as (address, (state_address, *addresses, count)):
        state = load_record_at(state_address, _State)
        arguments, views, positions = map(Pointer.from_address, (*addresses, state.positions))
        with emit_if(state.record != state.none):
            for i in emit_loop(0, state.tensor_count):
                tensor = PythonObject(arguments.load_word(positions.load_word(i)))
                with (
                    emit_if(_is_true(tensor.get_attribute(state.requires_grad_name))),
                    emit_if(_is_true(PythonObject(state.is_grad_enabled).call_with_objects())),
                ):
                    emit_return(PythonObject(state.record).call(arguments, count).address)

        entry = PythonObject(state.dispatcher).get_attribute(state.entry_name)
        emit_return_if(entry.address == 0, 0)
        results = entry.call(views, count)
        entry.release_reference()
        emit_return_if(results.address == 0, 0)
        converted = Variable(to_index(0))
        with emit_if(results.get_type() != state.tuple_type):
            converted.set(emit_call(convert_result, state_address, *addresses, results.address))
        with emit_if(results.get_type() == state.tuple_type):
            converted.set(emit_c_call("PyTuple_New", results.get_tuple_size()))
            for i in emit_loop(0, results.get_tuple_size()):
                with emit_if(converted.get() != 0):
                    result = results.get_tuple_item(i).address
                    item = emit_call(convert_result, state_address, *addresses, result)
                    emit_c_call("PyTuple_SetItem", converted.get(), i, item)
                    with emit_if(item == 0):
                        PythonObject(converted.get()).release_reference()
                        converted.set(0)
        results.release_reference()
        emit_return(converted.get())
    return address


def _emit_converter(module: ir.Module) -> Value:
    """Emit a function that returns the tensor for one result, or the argument `out`."""
    copy_array = _emit_copier(module)
    with emit_function(module, 4) as (address, (state_address, *addresses, result)):
        state = load_record_at(state_address, _State)
        with emit_if(state.out_position >= 0):
            out, out_view = (
                Pointer.from_address(item).load_word(state.out_position) for item in addresses
            )
            with emit_if(result == out_view):
                emit_return(PythonObject(out).add_reference().address)
        with emit_if(PythonObject(result).get_type() != state.ndarray_type):  # a NumPy scalar
            array = PythonObject(state.as_array).call_with_objects(result)
            emit_return_if(array.address == 0, 0)
            tensor = emit_call(address, state_address, *addresses, array.address)
            array.release_reference()
            emit_return(tensor)
        tensor = emit_call(copy_array, state_address, result)
        emit_return_if(tensor != 0, tensor)
        emit_return(PythonObject(state.view_as_tensor).call_with_objects(result).address)
    return address


def _emit_copier(module: ir.Module) -> Value:
    """Emit a function that copies a small contiguous array into a tensor, or else returns 0."""
    with emit_function(module, 2) as (address, (state_address, array_address)):
        state, array = load_record_at(state_address, _State), PythonObject(array_address)
        dtype = _find_dtype(state, "numpy_dtype", array.get_dtype().address)
        strides, size = Pointer.allocate(8 * _MAX_DIMENSIONS), Variable(to_index(1))
        for axis in emit_reverse_loop(0, array.get_ndim()):
            (strides + 8 * axis).store(size.get())
            size.set(size.get() * array.get_shape().load_word(axis))
        byte_count = size.get() * dtype.itemsize
        is_small = (byte_count > 0) & (byte_count <= _MAX_COPIED_BYTES)
        emit_return_if(~is_small | ~array.is_c_contiguous(), 0)
        layout = (array.get_ndim(), array.get_shape().to_address(), strides.to_address())
        options = (dtype.torch_code, _TORCH_CPU, 0)
        handle = _call_stable_abi("aoti_torch_empty_strided", *layout, *options)
        emit_return_if(handle == 0, 0)
        data = Pointer.from_address(_call_stable_abi("aoti_torch_get_data_ptr", handle))
        data.copy_from(Pointer.from_address(array.get_data()), byte_count)
        tensor = _call_stable_abi("torch_tensor_to_pyobject", handle, 0)
        emit_c_call("aoti_torch_delete_tensor_object", handle)
        emit_return(tensor)
    return address


class _Runtime(NamedTuple):
    function_address: int
    export_borrowed: int
    dtypes: np.ndarray


@cache
def _load_runtime() -> _Runtime | None:
    """Return None if PyTorch lacks a function, or has it in another library, as on Windows."""
    library = ctypes.CDLL(sys.modules["torch._C"].__file__)
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if capsule is None or not all(hasattr(library, name) for name in _STABLE_ABI_FUNCTIONS):
        return None
    table_type = ctypes.c_uint64 * len(_ExchangeApi._fields)
    table_address = get_capsule_pointer(capsule, b"dlpack_exchange_api")
    api = _ExchangeApi(*table_type.from_address(table_address))
    if api.version & _INT32_MASK != _DLPACK_MAJOR_VERSION or not api.export_borrowed:
        return None
    for name in _STABLE_ABI_FUNCTIONS:
        llvm.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)
    link_numpy()
    dtypes = []
    for name in _DTYPE_NAMES:
        with suppress(ModuleNotFoundError):  # bfloat16 needs ml_dtypes
            dtype = get_numpy_dtype(getattr(torch, name))
            dtypes.append(_Dtype(library[f"aoti_torch_dtype_{name}"](), id(dtype), dtype.itemsize))
    address = compile_function("tensor call", _emit_tensor_call)
    return _Runtime(address, api.export_borrowed, pack_records(*dtypes))


def compile_tensor_call(call: TensorCall) -> OpFunction:
    if (runtime := _load_runtime()) is None:
        return call.fallback
    assert len(call.dispatcher.schema.parameters) <= _MAX_ARGUMENTS
    positions = pack_records(call.tensors)
    objects = {
        "dispatcher": call.dispatcher,
        "fallback": call.fallback,
        "types": call.types,
        "mode_queries": call.mode_queries,
        "record": call.record,
        "entry_name": "entry",
        "requires_grad_name": "requires_grad",
        "is_neg": torch.Tensor.is_neg,
        "is_grad_enabled": torch.is_grad_enabled,
        "as_array": np.asarray,
        "view_as_tensor": view_as_tensor,
        "ndarray_type": np.ndarray,
        "tuple_type": tuple,
        "none": None,
    }
    state = _State(
        positions=positions.ctypes.data,
        tensor_count=len(positions),
        out_position=-1 if call.out_position is None else call.out_position,
        dtypes=runtime.dtypes.ctypes.data,
        dtype_count=len(runtime.dtypes) // len(_Dtype._fields),
        export_borrowed=runtime.export_borrowed,
        **{name: id(value) for name, value in objects.items()},
    )
    owners = (positions, objects, runtime)
    return as_python_function(runtime.function_address, (pack_records(state), owners))
