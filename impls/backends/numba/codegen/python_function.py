"""Wraps loaded machine code as a Python function, and links it to NumPy's C API."""

import ctypes
from functools import cache

import llvmlite.binding as llvm
from numpy._core._multiarray_umath import _ARRAY_API  # type: ignore[import-not-found]

from impls.backends.numba.codegen import jit
from impls.core.types import OpFunction

_METH_FASTCALL = 0x80
_FUNCTION_NAME = ctypes.c_char_p(b"fast_path")
_NUMPY_API_INDICES = {
    "PyArray_Return": 76,
    "PyArray_NewFromDescr": 94,
    "PyArray_SetBaseObject": 282,
}
"""Indices in NumPy's C API table, which are the same in every release."""
get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_create_builtin_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def link_numpy() -> None:
    """Register NumPy's C functions as symbols, for object code that is loaded afterwards."""
    table = ctypes.cast(get_capsule_pointer(_ARRAY_API, None), ctypes.POINTER(ctypes.c_void_p))
    for name, index in _NUMPY_API_INDICES.items():
        llvm.add_symbol(name, table[index])


@cache
def _get_method_definition(address: int) -> ctypes.Array[ctypes.c_void_p]:
    """Return a `PyMethodDef`, which must outlive every function that is created from it."""
    name = ctypes.cast(_FUNCTION_NAME, ctypes.c_void_p)
    definition = (ctypes.c_void_p * 4)(name, address, _METH_FASTCALL)
    jit.leak_reference(definition)
    return definition


def as_python_function(address: int, state: object) -> OpFunction:
    """Wrap the machine code `function(state, arguments, argument_count)` as a builtin function."""
    return _create_builtin_function(_get_method_definition(address), state, None)
