"""Emits a call into the user's `@njit` function, following `impls.backends.numba_abi`."""

from collections.abc import Callable, Sequence
from functools import partial

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.np.arrayobj import _empty_nd_impl

from impls.backends.numba_abi import ArrayHeader
from impls.core.parameters import Axis, Out, Temperature
from impls.core.schema import OpSchema, Parameter
from impls.kinds.njit.signatures import is_array_type

_WORD = ir.IntType(64)
_FLOAT64_ONE = _WORD(0x3FF << 52)

type _TypedWord = tuple[str, ir.Value]
"""A word's type name in the ABI, and its value."""


class CallSite:
    def __init__(
        self,
        schema: OpSchema,
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> None:
        self._schema, self._context, self._builder = schema, context, builder
        self._result_type, self._ndim = signature.return_type, signature.args[0].ndim
        self._x = context.make_array(signature.args[0])(context, builder, values[0])
        self._axis, self._has_temperature, self._out = _WORD(self._ndim - 1), _WORD(0), None
        self._words: dict[str, _TypedWord] = {}
        arguments = zip(schema.parameters, signature.args, values, strict=True)
        for parameter, numba_type, value in arguments:
            if isinstance(parameter, Out):
                self._out = value if is_array_type(numba_type) else None
            elif not isinstance(numba_type, types.Omitted):
                self._words[parameter.name] = self._encode_argument(parameter, numba_type, value)

    def _encode_argument(
        self, parameter: Parameter, numba_type: types.Type, value: ir.Value
    ) -> _TypedWord:
        context, builder = self._context, self._builder
        if is_array_type(numba_type):
            return self._encode_array(numba_type, value)
        if isinstance(parameter, Temperature):
            bits = builder.bitcast(context.cast(builder, value, numba_type, types.float64), _WORD)
            self._has_temperature = builder.zext(
                builder.icmp_signed("!=", bits, _FLOAT64_ONE), _WORD
            )
            return "float", bits
        if isinstance(parameter, Axis) and isinstance(numba_type, types.Integer):
            axis = context.cast(builder, value, numba_type, types.int64)
            is_negative = builder.icmp_signed("<", axis, _WORD(0))
            self._axis = builder.select(is_negative, builder.add(axis, _WORD(self._ndim)), axis)
            return "int", axis
        return "none", _WORD(0)

    def _encode_array(self, array_type: types.Array, value: ir.Value) -> _TypedWord:
        array = self._context.make_array(array_type)(self._context, self._builder, value)
        shape = cgutils.unpack_tuple(self._builder, array.shape)
        strides = cgutils.unpack_tuple(self._builder, array.strides)
        return self._build_header(array_type.dtype, array.data, shape, strides)

    def _build_header(
        self,
        dtype: types.Type,
        data: ir.Value,
        shape: Sequence[ir.Value],
        strides: Sequence[ir.Value],
    ) -> _TypedWord:
        address = self._builder.ptrtoint(data, _WORD)
        header = ArrayHeader(
            address, _WORD(len(shape)), *map(self._copy_to_stack, (shape, strides))
        )
        return f"{dtype}[]", self._copy_to_stack(header)

    def _copy_to_stack(self, words: Sequence[ir.Value]) -> ir.Value:
        """Return the address of the copy, as a word."""
        packed = cgutils.pack_array(self._builder, words, _WORD)
        return self._builder.ptrtoint(cgutils.alloca_once_value(self._builder, packed), _WORD)

    def emit(self) -> ir.Value:
        """Emit the call, and return its result."""
        context, builder, result_type = self._context, self._builder, self._result_type
        if not is_array_type(result_type):
            scalar = cgutils.alloca_once(builder, context.get_data_type(result_type))
            self._emit_call(self._build_header(result_type, scalar, [], []), on_error=lambda: None)
            return builder.load(scalar)
        result = self._allocate_result() if self._out is None else self._out
        if self._out is not None:
            context.nrt.incref(builder, result_type, result)
        release_result = partial(context.nrt.decref, builder, result_type, result)
        self._emit_call(self._encode_array(result_type, result), on_error=release_result)
        return result

    def _allocate_result(self) -> ir.Value:
        builder, shape = self._builder, cgutils.unpack_tuple(self._builder, self._x.shape)
        if self._result_type.ndim < self._ndim:
            shape = [
                builder.select(
                    builder.icmp_signed("<", _WORD(i), self._axis), shape[i], shape[i + 1]
                )
                for i in range(self._ndim - 1)
            ]
        return _empty_nd_impl(self._context, builder, self._result_type, shape)._getvalue()

    def _emit_call(self, result: _TypedWord, on_error: Callable[[], None]) -> None:
        typed_words = self._words | {"out": result}
        fields = [f"{name}:{type_name}" for name, (type_name, _) in typed_words.items()]
        builder, slot = self._builder, self._locate_stub_slot()
        words = self._copy_to_stack([word for _, word in typed_words.values()])
        stub = builder.load_atomic(slot, "acquire", 8, typ=_WORD)
        status = cgutils.alloca_once_value(builder, _WORD(1))
        with cgutils.if_likely(builder, cgutils.is_not_null(builder, stub)):
            run = builder.load(builder.inttoptr(stub, _WORD.as_pointer()))
            callee = builder.inttoptr(run, ir.FunctionType(_WORD, [_WORD] * 2).as_pointer())
            builder.store(builder.call(callee, [stub, words]), status)
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, builder.load(status))):
            stub = self._emit_fallback(" ".join([self._schema.name, *fields]), words)
            with cgutils.if_unlikely(builder, builder.icmp_signed("==", stub, _WORD(0))):
                on_error()
                self._context.call_conv.return_exc(builder)
            builder.store_atomic(stub, slot, "release", 8)

    def _locate_stub_slot(self) -> ir.Value:
        """Return the global that caches the stub for this axis, with or without a temperature.

        All out-of-range axes share one more pair of slots, which never gets a working stub.
        """
        builder, slots_type = self._builder, ir.ArrayType(_WORD, 2 * (self._ndim + 1))
        slots = cgutils.add_global_variable(builder.module, slots_type, "impls_call_stubs")
        slots.linkage, slots.initializer = "internal", slots_type(None)
        is_in_range = builder.icmp_unsigned("<", self._axis, _WORD(self._ndim))
        axis = builder.select(is_in_range, self._axis, _WORD(self._ndim))
        index = builder.add(builder.add(axis, axis), self._has_temperature)
        return builder.gep(slots, [_WORD(0), index])

    def _emit_fallback(self, signature: str, words: ir.Value) -> ir.Value:
        """Make the call in Python. Returns the stub's address, or 0 with a Python exception set."""
        builder, python = self._builder, self._context.get_python_api(self._builder)
        stub, gil_state = cgutils.alloca_once_value(builder, _WORD(0)), python.gil_ensure()
        insert_string = partial(self._context.insert_const_string, builder.module)
        module = python.import_module(insert_string("impls.kinds.njit.detours"))
        with builder.if_then(cgutils.is_not_null(builder, module)):
            arguments = [
                python.string_from_string(insert_string(signature)),
                python.long_from_longlong(words),
            ]
            result = python.call_method(module, "take", arguments)
            with builder.if_then(cgutils.is_not_null(builder, result)):
                builder.store(python.long_as_longlong(result), stub)
            for reference in (result, *arguments, module):
                python.decref(reference)
        python.gil_release(gil_state)
        return builder.load(stub)
