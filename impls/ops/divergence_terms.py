"""How every backend computes the Kullback-Leibler divergence without cancellation or overflow.

With d = log(p / q), it is the sum of p (exp(-d) - 1 + d). No term is negative, and an error that
is common to all d of a row affects the sum only in second order.

A term p d can be finite although d overflows or p underflows, as when only `other` is masked with
the lowest float. So terms whose d exceeds `HUGE` are computed separately, by `compute_huge_term`.
"""

from math import factorial
from typing import Any, Protocol, Self

SERIES_LIMIT = 0.5
"""If abs(d) is below this, exp(-d) - 1 + d is computed as d^2 times a Taylor series."""
SERIES_COEFFICIENTS = {
    bits: tuple((-1) ** power / factorial(power + 2) for power in range(term_count))
    for bits, term_count in {32: 6, 64: 13}.items()
}
"""By the width of the working dtype, with the lowest power first."""
HUGE = 2.0**64
"""Above this d, log(p) is negligible beside log(q). Below it, so is p d if p underflows."""
MAX_OFFSET = 4096.0
"""If the rows' maxima differ by less than this times the temperature, `subtract_shifted` is as
accurate with its middle arguments swapped, and then half of its work is done once for each row."""


class Numeric(Protocol):
    """A float, an array of any library, or a value in a numba kernel."""

    def __add__(self, other: Any, /) -> Self: ...
    def __sub__(self, other: Any, /) -> Self: ...
    def __mul__(self, other: Any, /) -> Self: ...


def evaluate_series[T: Numeric](d: T, bits: int) -> T:
    """Return exp(-d) - 1 + d, for `abs(d) < SERIES_LIMIT`."""
    coefficients = SERIES_COEFFICIENTS[bits]
    result = d * coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = (result + coefficient) * d
    return result * d


def subtract_shifted[T: Numeric](x: T, x_max: T, other: T, other_max: T) -> T:
    """Return (x - x_max) - (other - other_max), compensated for both inner roundings.

    The result is NaN if either inner difference is not finite.
    """
    shifted, other_shifted = x - x_max, other - other_max
    error = _compute_subtraction_error(x, x_max, shifted)
    other_error = _compute_subtraction_error(other, other_max, other_shifted)
    return (shifted - other_shifted) + (error - other_error)


def _compute_subtraction_error[T: Numeric](a: T, b: T, difference: T) -> T:
    """Return exactly a - b - difference, where `difference` is a - b, rounded (Knuth's TwoSum)."""
    from_b = difference - a
    return (a - (difference - from_b)) - (b + from_b)


def compute_huge_term[T: Numeric](root: T, half_gap: T, scale: T) -> T:
    """Return root^4 * half_gap * scale, ordered so that no partial product leaves the range.

    This is -p log(q) for `root = p^(1/4)`, `half_gap = max(other) / 2 - other / 2` and
    `scale = 2 / temperature`.
    """
    return (half_gap * root * root) * (scale * root * root)
