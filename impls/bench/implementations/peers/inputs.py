"""Input handling that the peers share."""

from collections.abc import Callable
from functools import partial

import numpy as np

from ....testing import OpInput, UnsupportedError


def reject_bfloat16(case: OpInput) -> None:
    if case.x.dtype.name == "bfloat16":
        raise UnsupportedError("has no bfloat16")


def get_input_converter(case: OpInput) -> Callable[[object], np.ndarray]:
    """Return the fastest conversion of `case.original_input`, a list or a tensor, to NumPy."""
    if isinstance(case.original_input, list):
        return partial(np.array, dtype=case.x.dtype)
    return type(case.original_input).numpy
