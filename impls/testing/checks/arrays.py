"""Convert arrays to and from each library's type, in a given memory layout."""

import sys
from contextlib import AbstractContextManager, nullcontext
from math import prod
from typing import Any, Literal

import numpy as np

from ..accuracy import get_dtype
from ..op_input import UnsupportedError

type Library = Literal["numpy", "torch", "jax"]
type Array = Any
"""An array of any `Library`. PyTorch and JAX are optional, so their types cannot be named."""
type Layout = Literal[
    "contiguous", "transposed", "padded rows", "strided", "misaligned", "reversed", "broadcast"
]

_POISON_BYTE = 0xFF
"""Repeated, it is NaN in every floating-point type and -1 in every signed integer type."""
_GUARD_LENGTH = 128
_ALIGNMENT = 64


def get_library(array: Array) -> Library:
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return "torch"
    return "jax" if type(array).__module__.startswith("jax") else "numpy"


def enable_x64_for(dtype: np.dtype) -> AbstractContextManager[object]:
    """Enable JAX's x64 mode if `dtype` is float64, and otherwise leave the mode unchanged."""
    import jax

    return jax.enable_x64(True) if dtype == np.float64 else nullcontext()


def from_numpy(array: np.ndarray, library: Library, device: str = "cpu") -> Array:
    """A tensor on the CPU shares the memory of `array`."""
    if library == "jax":
        import jax

        return jax.numpy.array(array)
    if library == "torch":
        import torch

        if min(array.strides, default=0) < 0:
            raise UnsupportedError("tensors cannot have negative strides")
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))  # from_numpy rejects bfloat16
        return bits.view(getattr(torch, array.dtype.name)).to(device)
    return array


def to_numpy(array: Array) -> np.ndarray:
    if get_library(array) != "torch":
        return np.asarray(array)
    tensor = array.detach().to_dense().cpu()
    if str(tensor.dtype) == "torch.bfloat16":  # which `Tensor.numpy` rejects
        return tensor.float().numpy().astype(get_dtype("bfloat16"))
    return tensor.numpy()


def poison_free_memory(byte_counts: list[int], device: str) -> None:
    """Fill and free blocks of these sizes, so that an output allocated next starts out as NaN.

    Otherwise an element that is never written could hold 0, or an earlier call's correct result.
    """
    sizes = byte_counts * 3
    if device == "cpu":
        blocks = [np.full(size, _POISON_BYTE, np.uint8) for size in sizes]
    else:
        import torch

        blocks = [
            torch.full([size], _POISON_BYTE, dtype=torch.uint8, device=device) for size in sizes
        ]
    blocks.clear()


def _compute_strides(shape: tuple[int, ...], layout: Layout) -> list[int]:
    """Return the strides in elements."""
    if layout == "transposed":
        return [prod(shape[:axis]) for axis in range(len(shape))]
    padded = (*shape[:-1], shape[-1] + 5) if layout == "padded rows" and shape else shape
    step = {"strided": 2, "reversed": -1}.get(layout, 1)
    strides = [step * prod(padded[axis + 1 :]) for axis in range(len(shape))]
    return [0, *strides[1:]] if layout == "broadcast" and shape else strides


class GuardedArray:
    """A copy of an array inside a buffer of NaN, which exposes accesses that are out of bounds."""

    def __init__(self, values: np.ndarray, layout: Layout, library: Library, device: str) -> None:
        if layout != "contiguous" and library == "jax":
            raise UnsupportedError("JAX arrays have no strides")
        if layout == "reversed" and library == "torch":
            raise UnsupportedError("tensors cannot have negative strides")
        self._library, self._device = library, device
        itemsize, strides = values.itemsize, _compute_strides(values.shape, layout)
        extent = sum(abs(step) * (n - 1) for step, n in zip(strides, values.shape, strict=True))
        offset = _GUARD_LENGTH + {"misaligned": 1, "reversed": extent}.get(layout, 0)
        byte_count = (extent + 2 * _GUARD_LENGTH + 2) * itemsize
        block = np.full(byte_count + _ALIGNMENT, _POISON_BYTE, np.uint8)
        self._bytes = block[-block.ctypes.data % _ALIGNMENT :][:byte_count]
        byte_strides = [step * itemsize for step in strides]
        self.values: np.ndarray = np.ndarray(
            values.shape, values.dtype, self._bytes, offset * itemsize, byte_strides
        )
        self.values[...] = values
        self._original_bytes = self._bytes.copy()
        self._buffer: Array = self._bytes
        if library == "torch":
            self._buffer = from_numpy(self._bytes, library, device)
            dtype = getattr(sys.modules["torch"], values.dtype.name)
            self.array = self._buffer.view(dtype).as_strided(values.shape, strides, offset).detach()
        else:
            self.array = from_numpy(self.values, library)

    def overwrite_values(self, values: np.ndarray) -> None:
        """Change the values without changing the address. A JAX array is replaced instead."""
        self.values[...] = values
        self._original_bytes = self._bytes.copy()
        if self._library == "jax":
            self.array = from_numpy(self.values, "jax")
        elif self._library == "torch":
            self.array.copy_(from_numpy(np.array(values), "torch", self._device))

    def is_modified(self) -> bool:
        return not np.array_equal(to_numpy(self._buffer), self._original_bytes)
