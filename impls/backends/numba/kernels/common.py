"""Steps that several kernels share. They accept traced nodes as well as emitted values."""

from math import inf, nan
from typing import NamedTuple

from impls.backends.numba.codegen.values import Value, cast_width, fma, make_float, maximum, select
from impls.backends.numba.ir.elementary import exp, expm1, log, to_indicator, two_sum
from impls.backends.numba.ir.reductions import KahanSum, PlainSum
from impls.backends.numba.ir.tracing import RowTracer, select_unlikely

CONFIDENT_PROBABILITY = 0.75
"""Above this probability, a class's gradient suffers cancellation and needs a correction."""


def apply_mask(x: Value, where: Value | None, fill: float = -inf) -> Value:
    return x if where is None else select(where, x, fill)


def cap_logits(bits: int, x: Value, softcap: Value | None) -> tuple[Value, Value | float]:
    """Return softcap * tanh(x / softcap), which is -inf where x is, and its derivative."""
    if softcap is None:
        return x, 1.0
    exponent = abs(x) * cast_width(-2 / softcap, bits)
    decay_minus_one = expm1(exponent)
    inverse = 1 / (decay_minus_one + 2)
    cap = cast_width(softcap, bits)
    capped = decay_minus_one * inverse * select(x < 0, cap, -cap)
    return select(x == -inf, x, capped), exp(exponent, 0.0, True) * (4 * inverse * inverse)


def divide_by_temperature(bits: int, value: Value, temperature: Value | None) -> Value:
    """Multiply by the reciprocal, which is computed in float64 and rounded to `bits`."""
    if temperature is None:
        return value
    return value * cast_width(1 / cast_width(temperature, 64), bits)


def compute_prescale(temperature: Value) -> Value:
    """Return a float64 power of two by which to scale logits and `temperature` before subtracting.

    A difference of logits can overflow although its quotient by a temperature above 1 does not.
    """
    return select(temperature > 1, make_float(0.25, 64), 1.0)


def shift_logits(bits: int, x: Value, row_max: Value, temperature: Value | None = None) -> Value:
    """Return (x - row_max) / temperature: 0 where x is +inf, and -inf in a fully masked row."""
    offset = select(row_max == -inf, 0.0, row_max)
    if temperature is None:
        z = x - offset
    else:
        prescale = compute_prescale(temperature)
        factor = cast_width(prescale, bits)
        difference = fma(x, factor, -(offset * factor))
        z = divide_by_temperature(bits, difference, cast_width(temperature, 64) * prescale)
    return select_unlikely(row_max == inf, select(x == inf, 0.0, z), z)


def make_exp_sum_reductions(z: Value, terms: Value) -> tuple[PlainSum, KahanSum]:
    """Return the reductions for the fields of an `ExpSum`, given `terms = exp(z)`."""
    is_max = to_indicator(z == 0, z)
    return PlainSum(is_max), KahanSum(terms - is_max)


class ExpSum(NamedTuple):
    """A row's sum of exp(z), in two parts, so that adding 1 does not round small terms away."""

    max_count: Value
    """The number of maximal elements, whose terms are exactly 1."""
    remainder: Value
    """The sum of the other terms."""

    def compute_total(self) -> Value:
        """Return the sum, or 1 for a fully masked row."""
        return maximum(1.0, self.max_count) + self.remainder

    def compute_total_minus_one(self) -> Value:
        return (self.max_count - 1) + self.remainder

    def compute_total_without(self, z: Value) -> Value:
        """Return the sum of all terms but that of the shifted logit `z`."""
        return select(z == 0, self.compute_total_minus_one(), self.compute_total() - exp(z))

    def log(self) -> Value:
        return log(*two_sum(maximum(1.0, self.max_count), self.remainder))


def replace_zero(total: Value) -> Value:
    """Replace the sum of a fully masked row, 0, by 1, so that its probabilities come out as 0."""
    return select(total == 0, 1.0, total)


def multiply_or_zero(factor: Value, value: Value) -> Value:
    """Return factor * value, or 0 where `factor` is 0, even if `value` is not finite."""
    return select(factor == 0, 0.0, factor * value)


def scale_row_max(rows: RowTracer, row_max: Value, temperature: Value | None) -> Value:
    return row_max if temperature is None else row_max / cast_width(temperature, rows.bits)


def mask_invalid_labels(rows: RowTracer, labels: Value, value: Value) -> Value:
    """Return `value`, or NaN for a row whose label is out of range."""
    return apply_mask(value, (labels >= 0) & (labels < rows.length), nan)


def mask_ignored_rows(labels: Value | None, ignore_index: Value | None, value: Value) -> Value:
    if labels is None or ignore_index is None:
        return value
    return select(labels != ignore_index, value, 0.0)
