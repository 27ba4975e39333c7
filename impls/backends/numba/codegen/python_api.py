"""Access to Python objects from generated code.

Arrays are read through the leading fields of `PyArrayObject`, as NumPy's own C macros read them.
All code that this module emits needs the GIL.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from impls.backends.numba.codegen.control_flow import Variable, emit_c_call, emit_if, emit_loop
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import Value, ValueLike, cast_width, to_index

_TYPE, _DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(-1, 7)
"""Word offsets from the end of the `PyObject` header."""
_TUPLE_SIZE = 0
_C_CONTIGUOUS, _WRITEABLE = 0x1, 0x400
_PY_EQ = 2


class PythonObject:
    """A `PyObject *`. It is borrowed, unless it is a call's result, which is NULL on an error."""

    def __init__(self, address: Value) -> None:
        self.address = address

    def _load_field(self, offset: ValueLike) -> Value:
        return (Pointer.from_address(self.address) + object.__basicsize__).load_word(offset)

    def get_type(self) -> Value:
        return self._load_field(_TYPE)

    def get_data(self) -> Value:
        return self._load_field(_DATA)

    def get_dtype(self) -> PythonObject:
        return PythonObject(self._load_field(_DTYPE))

    def get_ndim(self) -> Value:
        return self._load_field(_NDIM) & 0xFFFFFFFF  # a C int, followed by padding

    def get_shape(self) -> Pointer:
        return Pointer.from_address(self._load_field(_SHAPE))

    def get_strides(self) -> Pointer:
        return Pointer.from_address(self._load_field(_STRIDES))

    def is_c_contiguous(self) -> Value:
        return self._load_field(_FLAGS) & _C_CONTIGUOUS != 0

    def is_writable(self) -> Value:
        return self._load_field(_FLAGS) & _WRITEABLE != 0

    def get_attribute(self, name: Value) -> PythonObject:
        return PythonObject(emit_c_call("PyObject_GetAttr", self.address, name))

    def get_tuple_size(self) -> Value:
        return self._load_field(_TUPLE_SIZE)

    def get_tuple_item(self, index: ValueLike) -> PythonObject:
        items = Pointer.from_address(self.address) + tuple.__basicsize__
        return PythonObject(items.load_word(index))

    def has_identical_items(self, other: PythonObject) -> Value:
        """Compare the items of two tuples by identity."""
        is_same = Variable(self._load_field(_TUPLE_SIZE) == other._load_field(_TUPLE_SIZE))
        with emit_if(is_same.get()):
            for i in emit_loop(0, self._load_field(_TUPLE_SIZE)):
                is_same.set(
                    is_same.get()
                    & (self.get_tuple_item(i).address == other.get_tuple_item(i).address)
                )
        return is_same.get()

    def is_equal(self, other: PythonObject) -> Value:
        """Test that the types are identical and `==` holds. The comparison must not raise."""
        is_same = Variable(self.address == other.address)
        with emit_if(~is_same.get() & (self.get_type() == other.get_type())):
            result = emit_c_call("PyObject_RichCompareBool", self.address, other.address, _PY_EQ)
            is_same.set(cast_width(result, 32) == 1)
        return is_same.get()

    def to_float(self) -> Value:
        return emit_c_call("PyFloat_AsDouble", self.address, result_type=ir.DoubleType())

    def call(self, arguments: Pointer, count: ValueLike) -> PythonObject:
        return PythonObject(
            emit_c_call("PyObject_Vectorcall", self.address, arguments.to_address(), count, 0)
        )

    def call_with_objects(self, *addresses: Value) -> PythonObject:
        return self.call(Pointer.from_words(*addresses), len(addresses))

    def call_with_integers(self, *integers: Value) -> Value:
        """Call a function that returns a non-negative int. Returns -1 if it raises."""
        boxed = [emit_c_call("PyLong_FromLongLong", integer) for integer in integers]
        result, unboxed = self.call(Pointer.from_words(*boxed), len(boxed)), Variable(to_index(-1))
        with emit_if(result.address != 0):
            unboxed.set(emit_c_call("PyLong_AsLongLong", result.address))
        for address in (*boxed, result.address):
            PythonObject(address).release_reference()
        return unboxed.get()

    def add_reference(self) -> PythonObject:
        emit_c_call("Py_IncRef", self.address)
        return self

    def release_reference(self) -> None:
        emit_c_call("Py_DecRef", self.address)

    def to_scalar_if_0d(self) -> PythonObject:
        """Steals the reference to this array."""
        return PythonObject(emit_c_call("PyArray_Return", self.address))


def create_array(
    array_type: Value, dtype: PythonObject, ndim: Value, shape: Pointer
) -> PythonObject:
    """Emit `np.empty(shape, dtype)`."""
    arguments = (array_type, dtype.add_reference().address, ndim, shape.to_address())
    return PythonObject(emit_c_call("PyArray_NewFromDescr", *arguments, 0, 0, 0, 0))


def create_view(
    array_type: Value,
    dtype: PythonObject,
    ndim: Value,
    shape: Pointer,
    strides: Pointer,
    data: Value,
    owner: PythonObject,
) -> PythonObject:
    """Emit a writable array over `data`, which keeps `owner` alive."""
    layout = (dtype.add_reference().address, ndim, shape.to_address(), strides.to_address())
    array = emit_c_call("PyArray_NewFromDescr", array_type, *layout, data, _WRITEABLE, 0)
    with emit_if(array != 0):
        emit_c_call("PyArray_SetBaseObject", array, owner.add_reference().address)
    return PythonObject(array)


def create_tuple(items: Pointer, count: Value) -> PythonObject:
    """Steals the references to `items`."""
    result = emit_c_call("PyTuple_New", count)
    with emit_if(result != 0):
        for i in emit_loop(0, count):
            emit_c_call("PyTuple_SetItem", result, i, items.load_word(i))
    return PythonObject(result)


@contextmanager
def release_gil(only_if: Value) -> Iterator[None]:
    thread_state = Variable(to_index(0))
    with emit_if(only_if):
        thread_state.set(emit_c_call("PyEval_SaveThread"))
    yield
    with emit_if(only_if):
        emit_c_call("PyEval_RestoreThread", thread_state.get())
