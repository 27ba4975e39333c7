"""The Python fallback for `@njit` calls.

It handles first-call compilation, invalid arguments, empty arrays, reduction axes that need a copy,
and an `out` that partially overlaps an input.
"""

import ctypes
import inspect
import sys
import warnings
from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np

from impls.backends.numba_abi import ArrayHeader
from impls.core.schema import OpSchema
from impls.dispatch.selection import AUTO
from impls.dispatch.table import get_ops
from impls.kinds import get_private_handler
from impls.kinds.njit.parallel import is_in_parallel_loop
from impls.kinds.numpy import NumpyAdapter
from impls.ops import OP_SCHEMAS

_ADAPTER = NumpyAdapter(framework="njit")

_request_fallback = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(lambda stub, words: 1)
_FALLBACK_STUB = ctypes.cast(_request_fallback, ctypes.c_void_p)
"""A call stub that always falls back to Python. It needs no compilation, which can fail."""


def run_in_python(signature: str, words_address: int) -> int:
    """Make the call, and return the address of a call stub. See `impls.backends.numba_abi`."""
    op_name, *fields = signature.split()
    names, type_names = zip(*(field.split(":") for field in fields), strict=True)
    values = map(_decode_word, type_names, _read_words(words_address, len(fields)), strict=True)
    arguments = dict(zip(names, values, strict=True))
    out = arguments["out"]
    assert isinstance(out, np.ndarray)
    try:
        return _call_op(OP_SCHEMAS[op_name], arguments, out)
    except Exception as error:
        is_worker_thread = sys._getframe().f_back is None
        if not is_worker_thread and not is_in_parallel_loop():
            raise
        # Raising would skip this thread's remaining iterations, and never reach the caller.
        out[...] = np.nan
        _report_error(op_name, error)
        return ctypes.addressof(_FALLBACK_STUB)


def _report_error(op_name: str, error: Exception) -> None:
    message = f"impls.{op_name} cannot raise inside prange, so its result is NaN: {error!r}"
    try:
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    except RuntimeWarning:  # the warnings filter made it an error, which cannot propagate either
        sys.excepthook(*sys.exc_info())


def _call_op(schema: OpSchema, arguments: Mapping[str, object], out: np.ndarray) -> int:
    """Write the op's result to `out`, and return the address of the stub for such calls."""
    parameters = inspect.signature(getattr(get_ops(AUTO), schema.name)).parameters
    values = [arguments.get(name, parameter.default) for name, parameter in parameters.items()]
    out[...] = get_private_handler(_ADAPTER, "numba", schema.name)(values)
    from impls.backends.numba.runtimes.njit import get_call_stub  # that call has imported it

    spec = schema.infer_spec(values)._replace(framework=_ADAPTER.framework)
    return get_call_stub(spec, tuple(parameters), tuple(arguments))


def _read_words(address: int, count: int) -> tuple[int, ...]:
    return tuple((ctypes.c_int64 * count).from_address(address))


def _decode_word(type_name: str, word: int) -> np.ndarray | float | None:
    if not type_name.endswith("[]"):
        return {"none": None, "int": word}.get(type_name, np.int64(word).view(float).item())
    header = ArrayHeader(*_read_words(word, len(ArrayHeader._fields)))
    interface = {
        "version": 3,
        "typestr": np.dtype(type_name.removesuffix("[]")).str,
        "data": (header.data, False),
        "shape": _read_words(header.shape, header.ndim),
        "strides": _read_words(header.strides, header.ndim),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
