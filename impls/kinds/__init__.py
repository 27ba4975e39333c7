"""An `Adapter` for each kind of array: how its arrays reach a kernel, and what comes back.

Each is the `ADAPTER` of a module here, imported only once a call has such an array.
"""

from functools import cache, lru_cache

from impls.core import loading
from impls.core.libraries import (
    is_dask_array,
    is_data_array,
    is_dtensor,
    is_jax_array,
    is_tensor,
    is_tracer,
)
from impls.core.types import Handler
from impls.dispatch.adapter import Adapter, ArgumentTypes
from impls.dispatch.dispatcher import Dispatcher
from impls.dispatch.selection import get_array_library
from impls.ops import OP_SCHEMAS

_TYPE_TESTS = {"dask": is_dask_array, "torch": is_tensor, "xarray": is_data_array}


def get_adapter(kind: str) -> Adapter:
    return loading.import_module(f"{__name__}.{kind}").ADAPTER


@lru_cache(maxsize=256)
def select_adapter(backend_name: str, types: ArgumentTypes) -> Adapter:
    """The first argument's type decides, unless another argument is a DTensor or a tracer."""
    if any(map(is_dtensor, types)):
        return get_adapter("dtensor")
    for kind, has_kind in _TYPE_TESTS.items():
        if has_kind(types[0]):
            return get_adapter(kind)
    has_jax_arrays = is_jax_array(types[0]) or any(map(is_tracer, types))
    if has_jax_arrays and get_array_library(backend_name) in (None, "jax"):
        return get_adapter("jax")
    return get_adapter("numpy")


@cache
def get_private_dispatcher(adapter: Adapter, backend_name: str, op_name: str) -> Dispatcher:
    """Return a dispatcher that always uses `adapter`, for calls that types cannot tell apart,
    such as those on NumPy views of tensors."""
    return Dispatcher(OP_SCHEMAS[op_name], backend_name, select_adapter, {}, adapter)


def get_private_handler(adapter: Adapter, backend_name: str, op_name: str) -> Handler:
    return get_private_dispatcher(adapter, backend_name, op_name).redispatch
