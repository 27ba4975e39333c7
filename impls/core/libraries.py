"""Recognizes other libraries' types without importing those libraries."""

import sys

import numpy as np


def is_subclass(value_type: type, module: str, class_name: str) -> bool:
    """Return `issubclass(value_type, module.class_name)`, or False if `module` is not imported."""
    return issubclass(value_type, getattr(sys.modules.get(module), class_name, ()))


def is_tensor(value_type: type) -> bool:
    return is_subclass(value_type, "torch", "Tensor")


def is_dtensor(value_type: type) -> bool:
    return is_subclass(value_type, "torch.distributed.tensor", "DTensor")


def is_tracer(value_type: type) -> bool:
    return is_subclass(value_type, "jax.core", "Tracer")


def is_jax_array(value_type: type) -> bool:
    return is_subclass(value_type, "jax", "Array") or is_tracer(value_type)


def is_dask_array(value_type: type) -> bool:
    return is_subclass(value_type, "dask.array", "Array")


def is_data_array(value_type: type) -> bool:
    return is_subclass(value_type, "xarray", "DataArray")


def is_pandas(value_type: type) -> bool:
    return any(is_subclass(value_type, "pandas", name) for name in ("Series", "DataFrame"))


def is_masked_array(value_type: type) -> bool:
    """Unlike `np.ma`, this starts no import outside the lock that a fork waits for."""
    return is_subclass(value_type, "numpy.ma", "MaskedArray")


def has_masked_elements(value: object) -> bool:
    return is_masked_array(type(value)) and np.ma.is_masked(value)
