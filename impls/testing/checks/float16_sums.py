"""Recognize a sum that exceeds the range of float16. SciPy and PyTorch have such sums."""

import numpy as np

from ..accuracy import to_float64
from .errors import Failure
from .examples import Example
from .tolerance import compute_gain

_LARGEST = float(np.finfo(np.float16).max)


@np.errstate(all="ignore")
def is_float16_sum_overflow(example: Example, failure: Failure) -> bool:
    """Return True if the exact sum of a row's terms, or of a loss's terms, is out of range."""
    if example.x.dtype != np.float16 or failure.actual is None:
        return False
    x = to_float64(example.x)
    distances = x.max(example.axis, keepdims=True) - x
    if (np.exp(-distances).sum(example.axis) > _LARGEST).any():
        return True
    if "cross_entropy" not in example.op:
        return False
    options = example.case.options
    factor = float(np.max(options.get("weight", 1))) * compute_gain(example.case)
    log_probs = distances[np.isfinite(x)] + np.log(example.row_length)
    # In a few short rows, a large distance comes from extreme logits and not from a long sum.
    is_long_sum = x.size > 500 and factor * log_probs.sum() > _LARGEST
    return example.row_count > _LARGEST or (is_long_sum and bool(np.isinf(failure.actual).any()))
