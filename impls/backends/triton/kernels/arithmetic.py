"""Arithmetic that Triton lacks, or does not round as precisely as the contract needs."""

import math

import triton
import triton.language as tl

from impls.ops import divergence_terms

INF = tl.constexpr(math.inf)
LOG2_E = tl.constexpr(math.log2(math.e))
IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
SERIES_LIMIT = tl.constexpr(divergence_terms.SERIES_LIMIT)
_SERIES = tl.constexpr(divergence_terms.SERIES_COEFFICIENTS[64])
_TERM_COUNT32, _TERM_COUNT64 = (
    tl.constexpr(len(divergence_terms.SERIES_COEFFICIENTS[bits])) for bits in (32, 64)
)


@triton.jit
def convert_dtype(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Like `value.to(DTYPE)`. The interpreter's own bfloat16 conversions truncate and flush."""
    if value.dtype == DTYPE:
        result = value
    elif IS_INTERPRETED and value.dtype == tl.bfloat16:
        bits = value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        result = bits.to(tl.float32, bitcast=True).to(DTYPE)
    elif IS_INTERPRETED and DTYPE == tl.bfloat16:
        bits = value.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        result = bits.to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        result = value.to(DTYPE)
    return result


@triton.jit
def view_as_integer(value: tl.tensor) -> tl.tensor:
    return value.to(tl.int64 if value.dtype == tl.float64 else tl.int32, bitcast=True)


@triton.jit
def compute_inverse(value: tl.tensor) -> tl.tensor:
    """Return 1 / value. In float32, the operator `/` may be 2 ULP off."""
    return 1 / value if value.dtype == tl.float64 else refine_inverse(value, 1 / value)


@triton.jit
def refine_inverse(value: tl.tensor, estimate: tl.tensor) -> tl.tensor:
    """One Newton step, which is much cheaper than a correctly rounded division."""
    one = tl.full(value.shape, 1, value.dtype)
    return tl.fma(estimate, tl.fma(-value, estimate, one), estimate)


@triton.jit
def log_of_sum(large: tl.tensor, small: tl.tensor) -> tl.tensor:
    """Return log(large + small), including the part of `small` that the sum rounds away."""
    total = large + small
    return tl.log(total) + (small - (total - large)) / total


@triton.jit
def multiply_or_zero(factor: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Return factor * value, or 0 where `factor` is 0, even if `value` is not finite."""
    return tl.where(factor == 0, 0.0, factor * value)


@triton.jit
def evaluate_series(d: tl.tensor, EXTRA_FLOAT32_TERM_COUNT: tl.constexpr = 0) -> tl.tensor:
    """Return exp(-d) - 1 + d, for `abs(d) < SERIES_LIMIT`."""
    TERM_COUNT: tl.constexpr = (
        _TERM_COUNT64 if d.dtype == tl.float64 else _TERM_COUNT32 + EXTRA_FLOAT32_TERM_COUNT
    )
    result = tl.zeros(d.shape, d.dtype)
    for power in tl.static_range(TERM_COUNT - 1, -1, -1):
        result = tl.fma(result, d, tl.full((), _SERIES[power], d.dtype))
    return result * d * d


@triton.constexpr_function
def has_scalar_rows(row_count: int) -> bool:
    """Return whether per-row values are scalars, instead of having the shape (row_count, 1).

    A (1, 1) tensor can make the compiler convert whole blocks to its layout, through shared memory.
    The interpreter cannot broadcast a scalar boolean.
    """
    return row_count == 1 and not IS_INTERPRETED


@triton.jit
def sum_rows(terms: tl.tensor) -> tl.tensor:
    return tl.sum(terms) if has_scalar_rows(terms.shape[0]) else tl.sum(terms, 1)[:, None]


@triton.jit
def find_row_max(values: tl.tensor) -> tl.tensor:
    """It may drop a NaN."""
    return tl.max(values) if has_scalar_rows(values.shape[0]) else tl.max(values, 1)[:, None]
