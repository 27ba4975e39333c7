"""XLA's foreign function interface, as generated code accesses it.

The offsets are those of the structs in jaxlib's `xla/ffi/api/c_api.h`, in words.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from impls.backends.numba.codegen.control_flow import emit_call, emit_if
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import Value, ValueLike, make_integer, to_index

VERSION = (0, 6)
"""The newest FFI version against which these offsets were checked. They hold since 0.1."""
_METADATA_EXTENSION = 1
_ERROR_CREATE, _THREAD_POOL_SCHEDULE, _THREAD_POOL_NUM_THREADS = 6, 17, 18
"""Offsets in `XLA_FFI_Api`."""
_ARGS, _RETS, _ATTRS = 9, 14, 20
"""Offsets in `XLA_FFI_CallFrame`, of arrays of pointers."""
_BUFFER_DATA, _ARRAY_DATA = 3, 2
NOT_FOUND, RESOURCE_EXHAUSTED = 5, 8


def choose_version(include_directory: Path) -> tuple[int, int]:
    """Return `VERSION`, or the version in jaxlib's header if that is older.

    jaxlib rejects a handler that is newer than itself, and may reject one that is a year older.
    """
    try:
        header = (include_directory / "xla/ffi/api/c_api.h").read_text("utf-8")
        major, minor = map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header))
    except OSError, ValueError:
        return VERSION
    return min(VERSION, (major, minor))


class XlaApi(NamedTuple):
    """The addresses of `XLA_FFI_Api` and of one call's context."""

    functions: Value
    context: Value

    def _call(self, offset: int, *fields: ValueLike) -> Value:
        """Each function takes a struct of its size, a null extension pointer, and `fields`."""
        arguments = Pointer.from_words(*map(to_index, (8 * (2 + len(fields)), 0, *fields)))
        function = Pointer.from_address(self.functions).load_word(offset)
        return emit_call(function, arguments.to_address())

    def create_error(self, message: Value, code: int) -> Value:
        return self._call(_ERROR_CREATE, message, code)

    def get_thread_count(self) -> Value:
        count = Pointer.from_words(to_index(1))
        self._call(_THREAD_POOL_NUM_THREADS, self.context, count.to_address())
        return count.load_word()

    def schedule(self, function: Value, argument: Value) -> Value:
        """Queue `function(argument)` on XLA's thread pool. Returns whether that succeeded."""
        return self._call(_THREAD_POOL_SCHEDULE, self.context, function, argument) == 0


class CallFrame:
    """An `XLA_FFI_CallFrame`."""

    def __init__(self, address: Value) -> None:
        self._start = Pointer.from_address(address)

    def get_api(self) -> XlaApi:
        return XlaApi(self._start.load_word(2), self._start.load_word(3))

    @contextmanager
    def handle_metadata_query(self, version: tuple[int, int]) -> Iterator[None]:
        """If XLA is only asking for the handler's metadata, fill that in and run the body."""
        extension = Pointer.from_address(self._start.load_word(1))
        with (
            emit_if(extension.to_address() != 0),
            emit_if((extension + 8).load(False, 32) == _METADATA_EXTENSION),
        ):
            traits = 0
            for index, value in enumerate((*version, traits), 6):  # int32 fields
                metadata = Pointer.from_address(extension.load_word(3))
                (metadata + 4 * index).store(make_integer(value, 32))
            yield

    def get_argument(self, index: ValueLike) -> Value:
        return self._get_item(_ARGS, index).load_word(_BUFFER_DATA)

    def get_result(self, index: ValueLike) -> Value:
        return self._get_item(_RETS, index).load_word(_BUFFER_DATA)

    def get_array_attribute(self, index: ValueLike) -> Pointer:
        return Pointer.from_address(self._get_item(_ATTRS, index).load_word(_ARRAY_DATA))

    def _get_item(self, offset: int, index: ValueLike) -> Pointer:
        items = Pointer.from_address(self._start.load_word(offset))
        return Pointer.from_address(items.load_word(index))
