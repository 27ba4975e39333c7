"""What the linear loss's kernel takes and returns."""

from typing import NamedTuple

import numpy as np

from impls.core.types import Array


class LinearLossInputs(NamedTuple):
    """No array is empty. All floats but `x` have the working dtype, and vectors are contiguous."""

    x: Array
    """(rows, features)."""
    w: Array
    labels: Array
    """int64. A label that is out of range and not ignored gives NaN."""
    bias: Array | None
    weight: Array | None
    label_smoothing: float
    ignore_index: int | None
    scale: Array | float
    """Multiplies losses and gradients: a number, or a float64 for each row."""
    wrt: tuple[str, ...]
    framework: str = "numpy"
    is_summed: bool = False
    """Whether to return the sum of the losses instead of each row's."""
    center: Array | None = None
    """Subtracted from each row of `x`, in its dtype."""
    has_base_class: bool = False
    """Whether class 0 has the logit 0, and so no row in `w` or `bias`."""


type LinearLossOutputs = tuple[np.ndarray, np.ndarray | None, np.ndarray | None, np.ndarray | None]
"""The float64 losses, and `dx`, `dw` and `dbias` of their sum where `wrt` requests them."""
