"""The error that a correct implementation may have, whatever its order of operations."""

from typing import NamedTuple

import numpy as np

from ..accuracy import Expected, compute_absolute_error, get_finfo, get_working_finfo, to_float64
from ..op_input import OpInput

BASE_EPS_COUNT = 500
"""From 500 to 1000 ULP: far above a fast `exp`, and far below a 16-bit intermediate."""
_MAX_EPS_COUNT, _MAX_16_BIT_EPS_COUNT = 1500, 40
"""The documented bound at the smallest probability that matters in each type."""


class Block(NamedTuple):
    """Some rows of one output, compared with the reference."""

    name: str
    rows: slice
    expected: np.ndarray
    actual: np.ndarray
    error_ratios: np.ndarray
    """Each element's error divided by its tolerance: above 1 if it is wrong, and never NaN."""


class Conditioning(NamedTuple):
    """What amplifies the rounding errors of a result."""

    term_count: int
    """The length of the longest sum, each of whose additions may round."""
    magnitude: np.ndarray | float = 0
    """That of the logits, which cancels in formulas such as `x - logsumexp(x)`."""
    max_unit: float = np.inf
    """1 for a logarithm, in which the relative error of a sum becomes an absolute error."""
    row_count: int = 0
    """The number of rows, if the result is a sum over them."""
    gain: float = 1
    """The factor by which a temperature below 1 scales a probability that was flushed to 0."""


def compute_gain(case: OpInput) -> float:
    return 1 / min(1.0, float(np.min(case.options.get("temperature", 1))))


def compute_magnitudes(case: OpInput) -> np.ndarray:
    """Return the magnitude of each row's largest logit, after the mask, cap and temperature."""
    arguments = case.get_named_inputs()
    magnitudes = np.zeros(case.x.size // case.row_length)
    for name in arguments.keys() & {"x", "other"}:
        logits = to_float64(arguments[name])
        row_max = case.reshape_to_rows(np.where(arguments.get("where", True), logits, -np.inf)).max(
            -1
        )
        magnitudes = np.maximum(magnitudes, np.where(np.isfinite(row_max), abs(row_max), 0))
    with np.errstate(over="ignore"):
        return np.minimum(magnitudes, case.options.get("softcap", np.inf)) * compute_gain(case)


def get_precision(dtype: np.dtype, output_dtype: np.dtype) -> np.dtype:
    """Return the dtype whose tolerance applies: float32 if that is returned for float64 input."""
    return output_dtype if (dtype, output_dtype) == (np.float64, np.float32) else dtype


def get_relative_tolerance(dtype: np.dtype, term_count: int) -> float:
    """Return the tolerance of a large probability, computed in float32 or from 16-bit terms."""
    rounding = 16 * float(get_finfo(dtype).eps) if dtype.itemsize == 2 else 0
    return (BASE_EPS_COUNT + term_count / 2) * float(np.finfo(np.float32).eps) + rounding


@np.errstate(all="ignore")
def compute_error_ratios(
    actual: np.ndarray, expected: Expected, dtype: np.dtype, conditioning: Conditioning
) -> np.ndarray:
    term_count, magnitude, max_unit, row_count, gain = conditioning
    scale = np.maximum(expected.scale, float(get_finfo(dtype).tiny))
    unit, eps = np.minimum(scale, max_unit), float(get_working_finfo(dtype).eps)
    eps_count = np.fmin(expected.eps_count, _MAX_EPS_COUNT)
    tolerance = eps * (BASE_EPS_COUNT + eps_count + row_count / 2) * scale
    tolerance += (eps * term_count / 2 + eps * (4 + term_count**0.5) * magnitude) * unit
    tolerance += 4 * gain * float(get_working_finfo(dtype).tiny)
    if dtype.itemsize == 2:
        eps_count = np.minimum(eps_count, _MAX_16_BIT_EPS_COUNT)
        tolerance += float(get_finfo(dtype).eps) * (eps_count * scale + 2 * magnitude * unit)
    error = compute_absolute_error(actual, to_float64(expected.value), dtype)
    ratios = error / (tolerance + expected.uncertainty)
    if np.isnan(ratios).any():  # an infinite or NaN value must match exactly
        ratios = np.where(error == 0, 0, np.where(np.isnan(ratios), np.inf, ratios))
    return ratios
