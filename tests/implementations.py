"""The implementations under contract test: each backend, and `impls` on PyTorch and JAX arrays."""

import importlib
from functools import cache, partial

import jax
import numpy as np
import pytest

import impls
from impls import backends
from impls.core.dtypes import is_float


class FrameworkWrapper:
    """Converts NumPy arguments to a framework's arrays, calls `impls`, and converts the result."""

    def __getattr__(self, function):
        return partial(self.call, getattr(impls, function))

    def call(self, function, x, *arguments, **options):
        is_unmasked_list = isinstance(x, list) and np.ma.MaskedArray not in map(type, x)
        if is_unmasked_list and np.array(x, object).ravel().tolist() == _flatten_numbers(x):
            x = np.array(x)
        if not _is_convertible(x):
            return function(x, *arguments, **options)  # no framework can represent x
        converted_arguments = map(self._convert_argument, (x, *arguments))
        converted_options = {name: self._convert_argument(value) for name, value in options.items()}
        result = function(*converted_arguments, **converted_options)

        def convert_result(array):
            if type(array) is tuple:
                return tuple(None if output is None else convert_result(output) for output in array)
            if array is converted_options.get("out"):
                return options["out"]
            assert isinstance(array, self.array_type)
            return self.to_numpy(array)[()]

        return convert_result(result)

    def _convert_argument(self, value):
        return self.from_numpy(value) if _is_convertible(value) else value


def _flatten_numbers(items):
    if isinstance(items, list):
        return [number for item in items for number in _flatten_numbers(item)]
    return [items] if isinstance(items, int | float) else []


def _is_convertible(array):
    is_native = type(array) is np.ndarray and array.dtype.isnative
    return is_native and (is_float(array.dtype) or array.dtype.kind in "iub")


class TorchWrapper(FrameworkWrapper):
    name = "tensors"

    def __init__(self):
        self.torch = importlib.import_module("torch")  # lazy: `make test-aarch64` has no PyTorch
        self.array_type = self.torch.Tensor

    def call(self, function, *arguments, **options):
        if _is_convertible(options.get("out")) and not self._can_share_memory(options["out"]):
            pytest.skip("a tensor cannot share the memory of this out")
        return super().call(function, *arguments, **options)

    def _can_share_memory(self, array):
        return array.flags.behaved and min(array.strides, default=0) >= 0

    def from_numpy(self, array):
        bits = (array if self._can_share_memory(array) else array.copy()).view(f"i{array.itemsize}")
        return self.torch.from_numpy(bits).view(getattr(self.torch, array.dtype.name))

    def to_numpy(self, tensor):
        bits = tensor.view(getattr(self.torch, f"int{8 * tensor.itemsize}")).numpy()
        return bits.view(str(tensor.dtype).removeprefix("torch."))


class JaxWrapper(FrameworkWrapper):
    name, array_type = "xla", jax.Array
    from_numpy, to_numpy = staticmethod(jax.numpy.array), staticmethod(np.array)

    def call(self, function, *arguments, **options):
        if options.get("out") is not None:
            pytest.skip("JAX arrays have no out")
        with jax.enable_x64(True):
            return super().call(function, *arguments, **options)


_WRAPPERS = {wrapper.name: wrapper for wrapper in (TorchWrapper, JaxWrapper)}
NAMES = (*backends.NAMES, *_WRAPPERS)


@cache
def get_implementation(name):
    return _WRAPPERS[name]() if name in _WRAPPERS else impls.backend(name)
