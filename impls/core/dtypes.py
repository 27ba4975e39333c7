"""The float dtypes, and the rules for the dtype in which they are computed."""

from contextlib import suppress

import numpy as np

from impls.core import loading
from impls.core.libraries import is_subclass

FLOAT32, FLOAT64, INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)


def is_float(dtype: np.dtype) -> bool:
    """Return True for float16, bfloat16, float32 and float64. A JAX key's dtype has no `char`."""
    return getattr(dtype, "char", None) in ("f", "d", "e") or dtype.name == "bfloat16"


def has_float_dtype(value: object) -> bool:
    """Return whether `value` is an array or a tensor of floats."""
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype):
        return is_float(dtype)
    return getattr(dtype, "is_floating_point", False)


def get_working_dtype(*dtypes: np.dtype) -> np.dtype:
    """Return the dtype in which arrays of `dtypes` are computed together: at least float32."""
    return FLOAT64 if any(dtype.itemsize == 8 for dtype in dtypes) else FLOAT32


def parse_float_dtype(name: str, value: object) -> np.dtype:
    """Convert NumPy's, PyTorch's or JAX's spelling of a float dtype, given as argument `name`."""
    spelling = value
    if is_subclass(type(value), "torch", "dtype"):
        spelling = str(value).removeprefix("torch.")
    if isinstance(spelling, str) and spelling == "bfloat16":
        spelling = loading.import_module("ml_dtypes").bfloat16
    with suppress(TypeError, ValueError):
        if is_float(dtype := np.dtype(spelling)):  # type: ignore[call-overload]
            return np.dtype(dtype.type)
    raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {value!r}")
