"""Converts lists, pandas objects and other libraries' arrays to NumPy arrays."""

import reprlib
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import starmap
from typing import Any

import numpy as np

from impls.core import loading
from impls.core.libraries import is_masked_array, is_pandas, is_subclass, is_tensor


def convert_to_numpy(name: str, value: object) -> np.ndarray:
    """Convert the argument `name`. The result is a masked array if `value` holds any."""
    value_type: type = type(value)
    try:
        return _select_converter(value_type)(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, not {reprlib.repr(value)}") from error
    except (TypeError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read as a NumPy array: {error}") from error


@lru_cache(maxsize=128)
def _select_converter(value_type: type) -> Callable[[Any], np.ndarray]:
    if issubclass(value_type, list | tuple):
        return _convert_sequence
    if is_tensor(value_type):
        return loading.import_module(f"{__package__}.tensors").copy_to_numpy
    if is_pandas(value_type):
        return _convert_pandas
    if any(is_subclass(value_type, "scipy.sparse", name) for name in ("sparray", "spmatrix")):
        return _reject_sparse
    return np.asarray


def _convert_sequence(items: Sequence[Any]) -> np.ndarray:
    item_types = set(map(type, items))
    if item_types == {list} and items[0] and type(items[0][0]) is float:
        with suppress(struct.error):  # ragged, or not numbers
            pack_row = struct.Struct(f"{len(items[0])}d").pack  # twice as fast as NumPy
            return np.frombuffer(b"".join(starmap(pack_row, items))).reshape(len(items), -1)
    return np.ma.asanyarray(items) if any(map(is_masked_array, item_types)) else np.asarray(items)


def _convert_pandas(table: Any) -> np.ndarray:
    """`np.asarray` gives objects if columns are nullable, or mix bools with numbers."""
    column_dtypes = [table.dtype] if table.ndim == 1 else set(table.dtypes)
    dtypes = [getattr(dtype, "numpy_dtype", dtype) for dtype in column_dtypes]
    is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes)
    if not dtypes or not is_numeric:
        return np.asarray(table)
    common_dtype = np.result_type(*dtypes)
    is_nullable = not all(isinstance(dtype, np.dtype) for dtype in column_dtypes)
    if not is_nullable or not table.isna().any(axis=None):
        return table.to_numpy(common_dtype)
    return table.to_numpy(common_dtype if common_dtype.kind == "f" else float, na_value=np.nan)


def _reject_sparse(matrix: object) -> np.ndarray:
    raise TypeError("it is sparse. Pass its .toarray(), in which an absent element is 0")
