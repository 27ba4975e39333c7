"""Double-double arrays, for references more precise than float64: `longdouble` may not be.

A number is the unevaluated sum `high + low` of two float64s, with `low` at most one rounding error
of `high`. Each operation has a relative error of about 2^-66, and returns the infinity or NaN that
float64 would. The exponent range is float64's, so the extra precision is lost below 1e-303.
"""

from collections.abc import Callable, Collection
from decimal import Context, Decimal, localcontext
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike, DTypeLike

_TABLE_BITS = 14
_TABLE_SIZE = 2**_TABLE_BITS
"""`exp` and `log` look up 2^(k / _TABLE_SIZE). The remainder is small enough for float64."""
_DECIMAL_CONTEXT = Context(prec=40)


class DoubleDouble(NDArrayOperatorsMixin):
    """Supports Python's operators and the NumPy functions in the tables at the module's end."""

    def __init__(self, high: ArrayLike, low: ArrayLike = 0.0) -> None:
        self.high = np.asarray(high, np.float64)
        self.low = np.broadcast_to(low, self.high.shape)
        self.shape, self.ndim = self.high.shape, self.high.ndim

    def __repr__(self) -> str:
        return f"DoubleDouble({self.high!r}, {self.low!r})"

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        """Round to float64."""
        return np.array(self.high, dtype, copy=copy)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: ArrayLike, **options: object
    ) -> DoubleDouble | np.ndarray:
        if method != "__call__" or options:
            return NotImplemented
        operands = [*map(_as_double_double, inputs)]
        if ufunc in _PREDICATES:
            return ufunc(*(operand.high for operand in operands))
        with np.errstate(all="ignore"):
            return _ARITHMETIC[ufunc](*operands) if ufunc in _ARITHMETIC else NotImplemented

    def __array_function__(
        self,
        function: Callable[..., np.ndarray],
        types: Collection[type],
        arguments: tuple[object, ...],
        options: dict[str, object],
    ) -> DoubleDouble:
        if function in _INDEXING_FUNCTIONS:
            return self._map_parts(lambda part: function(part, *arguments[1:], **options))
        return _FUNCTIONS[function](*arguments) if function in _FUNCTIONS else NotImplemented

    def __getitem__(self, index: Any) -> DoubleDouble:
        return self._map_parts(lambda part: part[index])

    def reshape(self, *shape: int) -> DoubleDouble:
        return self._map_parts(lambda part: part.reshape(*shape))

    def sum(self, axis: int | None = None, keepdims: bool = False) -> DoubleDouble:
        """The error is relative to the sum of the terms' magnitudes."""
        with np.errstate(all="ignore"):
            # Terms that are multiples of one ULP of `grid` add up exactly.
            grid = 4 * abs(self.high).sum(axis, keepdims=True)
            grid = np.where(np.isfinite(grid), grid, 0)
            coarse = (self.high + grid) - grid
            fine = (self.high - coarse) + self.low
            total, remainder = (part.sum(axis, keepdims=keepdims) for part in (coarse, fine))  # type: ignore[call-overload]
            return DoubleDouble(total) + _replace_non_finite(remainder)

    def _map_parts(self, function: Callable[[np.ndarray], np.ndarray]) -> DoubleDouble:
        return DoubleDouble(function(self.high), function(self.low))


def _as_double_double(value: ArrayLike) -> DoubleDouble:
    return value if isinstance(value, DoubleDouble) else DoubleDouble(value)


def _replace_non_finite(correction: np.ndarray) -> np.ndarray:
    """Replace infinities and NaNs with 0: a non-finite value takes no correction."""
    is_finite = np.isfinite(correction)
    return correction if is_finite.all() else np.where(is_finite, correction, 0)


def _add_correction(estimate: np.ndarray, correction: np.ndarray) -> DoubleDouble:
    """Return `estimate + correction` as a normalized pair, by fast two-sum."""
    correction = _replace_non_finite(correction)
    high = estimate + correction
    return DoubleDouble(high, correction - (high - estimate))


def _add_arrays(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    total = a.high + b.high
    b_part = total - a.high
    error = (a.high - (total - b_part)) + (b.high - b_part)  # Knuth's two-sum
    return _add_correction(total, error + a.low + b.low)


def _negate_array(a: DoubleDouble) -> DoubleDouble:
    return DoubleDouble(-a.high, -a.low)


def _truncate_significand(a: np.ndarray) -> np.ndarray:
    """Keep the 26 leading significand bits, so that a product of two results is exact."""
    return (a.view(np.int64) & -(2**27)).view(np.float64)


def _compute_product_error(a: np.ndarray, b: np.ndarray, product: np.ndarray) -> np.ndarray:
    """Return `a * b - product`, for a `product` within rounding error of `a * b`."""
    a_head, b_head = _truncate_significand(a), _truncate_significand(b)
    return (a_head * b_head - product) + a_head * (b - b_head) + (a - a_head) * b


def _multiply_arrays(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    product = a.high * b.high
    error = _compute_product_error(a.high, b.high, product)
    return _add_correction(product, error + a.high * b.low + a.low * b.high)


def _divide_arrays(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    quotient = np.asarray(a.high / b.high)
    error = _compute_product_error(quotient, b.high, a.high)
    return _add_correction(quotient, (a.low - error - quotient * b.low) / b.high)


def _from_decimals(values: list[Decimal]) -> DoubleDouble:
    return DoubleDouble(
        [float(value) for value in values],
        [float(_DECIMAL_CONTEXT.subtract(value, Decimal(float(value)))) for value in values],
    )


@cache
def _get_tables() -> tuple[DoubleDouble, float, float]:
    """Return each 2^(k / _TABLE_SIZE), and log(2) / _TABLE_SIZE as a 26-bit head and a tail."""
    with localcontext(_DECIMAL_CONTEXT):
        step = Decimal(2).ln() / _TABLE_SIZE
        ratio, powers = step.exp(), [Decimal(1)]
        while len(powers) < _TABLE_SIZE:
            powers.append(powers[-1] * ratio)
        head = float(_truncate_significand(np.array(float(step))))
        return _from_decimals(powers), head, float(step - Decimal(head))


def _look_up_power_of_two(steps: np.ndarray) -> tuple[DoubleDouble, np.ndarray]:
    """Return 2^(steps / _TABLE_SIZE) as a significand in [1, 2) and an integer exponent."""
    integer_steps = steps.astype(np.int32)
    index = (integer_steps & (_TABLE_SIZE - 1)).astype(np.intp)
    return _get_tables()[0][index], integer_steps >> _TABLE_BITS


def _exp(a: DoubleDouble) -> DoubleDouble:
    _, step, step_tail = _get_tables()
    high = np.clip(a.high, -800, 800)
    steps = np.rint(high / step)
    remainder = (high - steps * step) + (np.where(high == a.high, a.low, 0) - steps * step_tail)
    power, exponent = _look_up_power_of_two(steps)
    expm1 = remainder + remainder * remainder * (1 / 2 + remainder * (1 / 6 + remainder / 24))
    # Only `remainder` carries a NaN input, and a NaN correction is dropped: add it to the estimate.
    result = _add_correction(power.high + 0 * remainder, power.high * expm1 + power.low)
    return result._map_parts(lambda part: np.ldexp(part, exponent))


def _log(a: DoubleDouble, a_minus_one: DoubleDouble | None = None) -> DoubleDouble:
    """`a_minus_one` is the exact `a - 1`, which `log1p` passes to stay accurate near 1."""
    _, step, step_tail = _get_tables()
    estimate = np.log(a.high)
    steps = np.rint(_replace_non_finite(estimate) / step)
    power, exponent = _look_up_power_of_two(steps)
    remainder = (a._map_parts(lambda part: np.ldexp(part, -exponent)) - power) / power
    if a_minus_one is not None:
        remainder = _select_elements(steps == 0, a_minus_one, remainder)
    r = remainder.high
    higher_order_terms = r * r * (-1 / 2 + r * (1 / 3 + r * (-1 / 4 + r / 5)))
    result = DoubleDouble(steps * step) + steps * step_tail + remainder + higher_order_terms
    return _select_elements(np.isfinite(estimate), result, estimate)


def _tanh(a: DoubleDouble) -> DoubleDouble:
    """Its error is absolute: near 0, it is only as precise as float64."""
    decay = _exp(-2 * abs(a))
    magnitude = (1 - decay) / (1 + decay)
    return _select_elements(a.high < 0, -magnitude, magnitude)


def _select_elements(
    condition: np.ndarray, if_true: ArrayLike, if_false: ArrayLike
) -> DoubleDouble:
    a, b = _as_double_double(if_true), _as_double_double(if_false)
    return DoubleDouble(np.where(condition, a.high, b.high), np.where(condition, a.low, b.low))


def _concatenate_arrays(arrays: list[DoubleDouble]) -> DoubleDouble:
    highs, lows = zip(*((array.high, array.low) for array in arrays), strict=True)
    return DoubleDouble(np.concatenate(highs), np.concatenate(lows))


_ARITHMETIC: dict[np.ufunc, Callable[..., DoubleDouble]] = {
    np.add: _add_arrays,
    np.subtract: lambda a, b: _add_arrays(a, _negate_array(b)),
    np.multiply: _multiply_arrays,
    np.divide: _divide_arrays,
    np.negative: _negate_array,
    np.absolute: lambda a: _select_elements(a.high < 0, _negate_array(a), a),
    np.exp: _exp,
    np.log: _log,
    np.tanh: _tanh,
    np.log1p: lambda a: _log(1 + a, a),
}
_PREDICATES = {np.equal, np.not_equal, np.less, np.greater, np.isnan, np.isfinite}
"""These ignore `low`."""
_INDEXING_FUNCTIONS = {np.moveaxis, np.take_along_axis}
_FUNCTIONS: dict[Callable[..., np.ndarray], Callable[..., DoubleDouble]] = {
    np.where: _select_elements,
    np.concatenate: _concatenate_arrays,
}
