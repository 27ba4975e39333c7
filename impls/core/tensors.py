"""Views of PyTorch's CPU tensors as NumPy arrays, and the reverse. This imports PyTorch."""

from functools import cache
from operator import attrgetter, mul

import numpy as np
import torch

from impls.core import loading
from impls.core.types import ShapeDtype


class NoMemoryViewError(TypeError):
    """A tensor's memory does not hold its values. PyTorch's dispatcher can materialize them."""


class _ArrayInterface:
    """Describes a tensor's memory to NumPy, and keeps its storage alive."""

    __slots__ = ("__array_interface__", "storage")
    __array_interface__: dict[str, object]
    storage: torch.UntypedStorage


def locate_memory(
    tensor: torch.Tensor, name: str
) -> tuple[torch.UntypedStorage, int, int, tuple[int, ...] | None]:
    """Check that the memory of the argument `name` holds its values.

    Return its storage, its address, the bytes that it spans, and its strides in bytes unless it is
    contiguous.
    """
    try:
        storage = tensor.untyped_storage()
        address, shape = storage.data_ptr(), tensor.shape
    except RuntimeError as error:
        is_dense = tensor.layout is torch.strided and not tensor.is_nested  # batched or ZeroTensor
        error_type = NoMemoryViewError if is_dense else TypeError
        raise error_type(f"{name} cannot be read as an array: {error}") from error
    if tensor.is_neg():
        raise NoMemoryViewError(f"{name} has its negative bit set: pass {name}.resolve_neg()")
    itemsize, extent, strides = tensor.itemsize, tensor.nbytes, None
    offset = tensor.storage_offset() * itemsize
    if extent and not tensor.is_contiguous():
        strides = tuple([stride * itemsize for stride in tensor.stride()])
        extent = sum(map(mul, shape, strides, strict=True)) - sum(strides) + itemsize
    if extent and offset + extent > storage.nbytes():
        raise RuntimeError(
            f"{name} of shape {tuple(shape)} needs {offset + extent} bytes of storage, but its "
            f"storage has {storage.nbytes()}: it was freed or resized"
        )
    return storage, address + offset, extent, strides


def view_as_array(tensor: torch.Tensor, name: str) -> np.ndarray:
    """View the argument `name`. `Tensor.numpy` would make its storage non-resizable for good."""
    if not tensor.is_cpu:
        raise TypeError(f"{name} is on the device {tensor.device}, but x is on the CPU")
    dtype, interface = get_numpy_dtype(tensor.dtype), _ArrayInterface()
    interface.storage, address, extent, strides = locate_memory(tensor, name)
    if not extent:
        return np.empty(tensor.shape, dtype)
    interface.__array_interface__ = {
        "version": 3,
        "data": (address, False),
        "shape": tensor.shape,
        "strides": strides,
        "typestr": _get_typestr(dtype),
    }
    array = np.asarray(interface)
    return array.view(dtype) if dtype.kind == "V" else array  # bfloat16


_get_typestr = cache(attrgetter("str"))


def copy_to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """For a call whose `x` is not a tensor. A lazy result may outlive the tensor's storage."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError("it requires grad, but x is not a tensor. Pass its .detach()")
    return view_as_array(tensor.resolve_neg(), "the tensor").copy()


def view_as_tensor(array: np.ndarray | np.generic) -> torch.Tensor:
    if type(array) is not np.ndarray:
        array = np.asarray(array)
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def describe_tensor(value: object) -> object:
    """Return a tensor's shape and NumPy dtype, and any other value unchanged."""
    if isinstance(value, torch.Tensor):
        return ShapeDtype(value.shape, get_numpy_dtype(value.dtype))
    return value


@cache
def get_numpy_dtype(dtype: torch.dtype) -> np.dtype:
    if dtype is torch.bfloat16:
        return np.dtype(loading.import_module("ml_dtypes").bfloat16)
    name = str(dtype).removeprefix("torch.")
    if not issubclass(getattr(np, name, object), np.generic):
        raise TypeError(f"tensors of {dtype} are not supported")
    return np.dtype(name)


def get_torch_dtype(dtype: np.dtype | type) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)
