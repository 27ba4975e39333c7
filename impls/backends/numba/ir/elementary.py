"""exp, log and division, on vectors of float32 or float64."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.values import (
    Value,
    ValueLike,
    count_avx_registers,
    fma,
    make_float,
    make_opaque_vector,
    make_traceable,
    maximum,
    pin_constant,
    reinterpret_bits,
    select,
)

LN2 = math.log(2)


class FloatFormat(NamedTuple):
    """The constants for one working dtype. `scripts/fit_exp.py` computes the exp coefficients."""

    fraction_bits: int
    exponent_bias: int
    ln2_high: float
    """The leading bits of ln 2: few enough that its product with any exponent is exact."""
    ln2_low: float
    precise_exp_coefficients: tuple[float, ...]
    """The minimax fit of exp on ±ln(2)/2, lowest power first, with an error below 0.03 eps."""
    fast_exp_coefficients: tuple[float, ...]
    """The fit of one degree less, with an error below 1 eps."""
    log_term_count: int

    @property
    def rounding_constant(self) -> float:
        """Adding this rounds a number to an integer, which is left in the sum's lowest bits."""
        return 1.5 * 2**self.fraction_bits

    @property
    def exact_shift_threshold(self) -> float:
        """If abs(max(x)) exceeds this, x - max(x) is exact wherever its exp does not underflow.

        Such an x is within a factor of 2 of the maximum (Sterbenz's lemma).
        """
        return 1.65 * self.exponent_bias


# fmt: off
FLOAT_FORMATS = {
    32: FloatFormat(
        23, 127, 0.693145751953125, 1.4286068203094173e-06,
        (1, 1, 0.49999993428912703, 0.1666652033611507, 0.04166839111641762, 0.00836875268138841,
         0.0013814555598627063),
        (1, 0.9999997061421847, 0.49999147411005695, 0.16667638343713628, 0.041898217825361225,
         0.008290285536150268),
        5,
    ),
    64: FloatFormat(
        52, 1023, 0.6931471803691238, 1.9082149292705877e-10,
        (1, 1, 0.5000000000000011, 0.16666666666666413, 0.04166666666652962, 0.008333333333494132,
         0.0013888888943788824, 0.00019841269507673193, 2.4801492919633325e-05,
         2.7557585045545726e-06, 2.7630316984549237e-07, 2.5000595268720676e-08),
        (1, 1.0000000000000056, 0.49999999999997974, 0.166666666665641, 0.04166666666820729,
         0.008333333383132378, 0.0013888888528416723, 0.00019841172845581082,
         2.4801900482196992e-05, 2.7639287705365927e-06, 2.7492063546126805e-07),
        10,
    ),
}
# fmt: on


@make_traceable
def evaluate_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule. `coefficients` starts with the lowest power."""
    # Short of registers, LLVM would finish one register's chain of FMAs before it starts the next,
    # and the FMA units would wait. Interleaved chains leave no register to pin a coefficient in.
    is_interleaved = count_avx_registers(x) in (2, 4)
    make_constant = make_float if is_interleaved else pin_constant
    *lower, result = (make_constant(coefficient, x.bits) for coefficient in coefficients)
    for coefficient in reversed(lower):
        result = fma(result, x, coefficient)
        result = make_opaque_vector(result) if is_interleaved else result
    return result


@make_traceable
def round_to_exponent(x: Value) -> Value:
    """Return round(x / ln 2): the k for which 2^k is nearest to exp(x)."""
    rounding_constant = FLOAT_FORMATS[x.bits].rounding_constant
    return fma(x, 1 / LN2, rounding_constant) - rounding_constant


@make_traceable
def exp(x: Value, power: ValueLike = 0.0, precise: bool = False, result_bits: int = 64) -> Value:
    """Return exp(x) / 2^power, which must not overflow. A subnormal result is flushed to 0.

    With x = n ln 2 + r, that is exp(r) 2^(n - power). Dividing by 2^power is free and exact, so a
    precise softmax shifts by it instead of by the maximum. Unless `precise`, the relative error
    may grow by a fraction of eps per unit of x. If `result_bits` is less than the width of `x`, a
    shorter polynomial is used.
    """
    r, scale = _reduce_exp_argument(x, power, precise)
    if precise or result_bits < x.bits:
        coefficients = FLOAT_FORMATS[min(result_bits, x.bits)].precise_exp_coefficients
    else:
        coefficients = FLOAT_FORMATS[x.bits].fast_exp_coefficients
    return evaluate_polynomial(r, coefficients) * scale


@make_traceable
def expm1(x: Value) -> Value:
    """Return exp(x) - 1, for an `x` of at most 0."""
    r, scale = _reduce_exp_argument(x, 0.0, precise=True)
    excess = r * evaluate_polynomial(r, FLOAT_FORMATS[x.bits].precise_exp_coefficients[1:])
    return fma(excess, scale, scale - 1)


def _reduce_exp_argument(x: Value, power: ValueLike, precise: bool) -> tuple[Value, Value]:
    """Return r and 2^(n - power), for x = n ln 2 + r."""
    constants = FLOAT_FORMATS[x.bits]
    x = maximum((power - constants.exponent_bias) * LN2, x)
    offset = constants.rounding_constant + constants.exponent_bias - power
    exponent = fma(x, pin_constant(1 / LN2, x.bits), offset)
    n = exponent - offset
    if precise or not cpu.HAS_FMA:
        low = pin_constant(-constants.ln2_low, x.bits)
        r = fma(n, low, fma(n, pin_constant(-constants.ln2_high, x.bits), x))
    else:
        r = fma(n, pin_constant(-LN2, x.bits), x)
    return r, reinterpret_bits(reinterpret_bits(exponent) << constants.fraction_bits)


def two_sum(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the rounded sum and its exact rounding error (Knuth's TwoSum)."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@make_traceable
def log(high: Value, low: Value) -> Value:
    """Return log(high + low), for a positive normal `high` and a `low` below its last bit."""
    constants = FLOAT_FORMATS[high.bits]
    fraction_bits, bias = constants.fraction_bits, constants.exponent_bias
    # high = m 2^k, with m between 1/sqrt(2) and sqrt(2).
    exponent = reinterpret_bits(high * math.sqrt(2)) >> fraction_bits
    inverse_scale = reinterpret_bits((2 * bias - exponent) << fraction_bits)
    k = reinterpret_bits(exponent | (bias + fraction_bits) << fraction_bits)
    k = k - (2.0**fraction_bits + bias)
    # log(1 + f) = 2 atanh(s)
    f = fma(low, inverse_scale, fma(high, inverse_scale, -1.0))
    s = f / (f + 2)
    series = evaluate_polynomial(s * s, [2 / (2 * i + 1) for i in range(constants.log_term_count)])
    return fma(k, LN2, s * series)


def divide_by_double_word(numerator: Value, high: Value, low: Value) -> Value:
    """Return numerator / (high + low), almost correctly rounded, in two multiplies per element."""
    if not cpu.HAS_FMA:
        return numerator / (high + low)
    inverse = 1 / high
    correction = inverse * fma(-inverse, low, fma(-inverse, high, 1.0))
    return fma(numerator, inverse, numerator * correction)


@make_traceable
def to_indicator(condition: Value, like: Value) -> Value:
    """Return 1.0 where `condition` holds and 0.0 elsewhere, with the width of `like`."""
    return select(condition, make_float(1, like.bits), 0.0)
