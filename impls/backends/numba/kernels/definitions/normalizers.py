"""Softmax, log-softmax and logsumexp, and their derivatives."""

import math
from math import inf, nan

from impls.backends.numba.codegen.values import (
    Value,
    fma,
    make_float,
    maximum,
    minimum,
    select,
)
from impls.backends.numba.ir.elementary import (
    FLOAT_FORMATS,
    LN2,
    divide_by_double_word,
    exp,
    log,
    round_to_exponent,
    two_sum,
)
from impls.backends.numba.ir.reductions import (
    BoundedSum,
    DoubleWordSum,
    KahanSum,
    Max,
    PlainSum,
    UnboundedSum,
)
from impls.backends.numba.ir.tracing import (
    RowTracer,
    get_storage_type,
    select_unlikely,
)
from impls.backends.numba.kernels.common import (
    CONFIDENT_PROBABILITY,
    ExpSum,
    apply_mask,
    divide_by_temperature,
    make_exp_sum_reductions,
    replace_zero,
    scale_row_max,
    shift_logits,
)


def softmax(
    rows: RowTracer,
    x: Value,
    out: Value,
    where: Value | None = None,
    temperature: Value | None = None,
    logsumexp: Value | None = None,
) -> None:
    x = apply_mask(x, where)
    [row_max] = rows.reduce(Max(x))
    if temperature is None:
        terms, shift = _compute_precise_terms(rows, x, row_max)
    else:
        terms = exp(shift_logits(rows.bits, x, row_max, temperature))
        shift = scale_row_max(rows, row_max, temperature)
    rows.cache_intermediate(terms)
    total, error = rows.reduce(BoundedSum(terms))
    rows.write(out, divide_by_double_word(terms, replace_zero(total), error))
    if logsumexp is not None:
        rows.write(logsumexp, select(total == 0, -inf, shift + log(total, error)))


def unshifted_softmax(rows: RowTracer, x: Value, out: Value) -> None:
    """For logits whose exponentials are far from overflow and underflow."""
    terms = exp(x, 0.0, True)
    rows.cache_intermediate(terms)
    rows.write(out, divide_by_double_word(terms, *rows.reduce(DoubleWordSum(terms))))


def log_softmax(
    rows: RowTracer,
    x: Value,
    out: Value,
    where: Value | None = None,
    temperature: Value | None = None,
    logsumexp: Value | None = None,
) -> None:
    x = apply_mask(x, where)
    [row_max] = rows.reduce(Max(x))
    z = shift_logits(rows.bits, x, row_max, temperature)
    log_total = ExpSum(*rows.reduce(*make_exp_sum_reductions(z, exp(z)))).log()
    rows.write(out, z - log_total)
    if logsumexp is not None:
        rows.write(logsumexp, scale_row_max(rows, row_max, temperature) + log_total)


def naive_softmax(rows: RowTracer, x: Value, out: Value) -> None:
    # Scaling in two steps lets the last multiplication overflow or underflow as a plain exp would.
    power = select(x > 0, rows.make_float(64), -64.0)
    terms = exp(minimum((FLOAT_FORMATS[rows.bits].exponent_bias + 8) * LN2, x), power, True)
    terms = rows.round_like(terms * select(x > 0, rows.make_float(2.0**64), 2.0**-64), out)
    rows.cache_intermediate(terms)
    [total] = rows.reduce(UnboundedSum(terms))
    rows.write(out, terms / rows.round_like(total, out))


def logsumexp(
    rows: RowTracer,
    x: Value,
    result: Value,
    where: Value | None = None,
    b: Value | None = None,
    sign: Value | None = None,
) -> None:
    x = apply_mask(apply_mask(x, where), None if b is None else b != 0)
    [row_max] = rows.reduce(Max(x))
    z = shift_logits(rows.bits, x, row_max)
    if b is None:
        max_sum, remainder = rows.reduce(*make_exp_sum_reductions(z, exp(z)))
        log_total = ExpSum(max_sum, remainder).log()
    else:
        result_bits = max(32, get_storage_type(result).bits)
        terms = select(x == -inf, 0.0, b * exp(z, 0.0, False, result_bits))
        max_sum, remainder = rows.reduce(
            UnboundedSum(select(z == 0, terms, 0.0)), UnboundedSum(select(z == 0, 0.0, terms))
        )
        log_total = _log_abs_sum(max_sum, remainder)
    total = max_sum + remainder
    if sign is not None:
        rows.write(sign, select(total == 0, 0.0, minimum(1.0, maximum(-1.0, total * inf))))
    elif b is not None:
        log_total = select(total < 0, nan, log_total)
    rows.write(result, row_max + log_total)


jacobian = softmax
"""The first of the Jacobian's two kernels."""


def jacobian_pairs(
    rows: RowTracer, y: Value, y_i: Value, i: Value, out: Value, temperature: Value | None = None
) -> None:
    """Write row `i` of the Jacobian, given the probabilities `y` and their element `y_i`."""
    # For a confident class, 1 - y_i would cancel, so it is computed as the sum of the others.
    is_confident = y_i > CONFIDENT_PROBABILITY
    others = select(y > CONFIDENT_PROBABILITY, 0.0, y)
    [complement] = rows.reduce(KahanSum(others), only_if=is_confident)
    factor = divide_by_temperature(rows.bits, y_i, temperature)
    rows.write(out, fma(-factor, y, 0.0), (i, factor * select(is_confident, complement, 1 - y_i)))


def softmax_vjp(
    rows: RowTracer, y: Value, g: Value, out: Value, temperature: Value | None = None
) -> None:
    mean, max_y = rows.reduce(KahanSum(y * g), Max(y))
    # Where y is 0, g must be masked only if g or g - mean may be non-finite.
    needs_mask = ~(abs(mean) < 2.0 ** (FLOAT_FORMATS[rows.bits].exponent_bias - 64))
    [masked_mean] = rows.reduce(KahanSum(apply_mask(y * g, y != 0, 0.0)), only_if=needs_mask)
    centered = g - select(needs_mask, masked_mean, mean)
    # In a confident row, the top class's g cancels against the mean. The mean of the centered
    # values is the rounding error of that subtraction, and so the gradient that would be lost.
    terms = apply_mask(y * centered, y != 0, 0.0)
    [residual] = rows.reduce(PlainSum(terms), only_if=max_y > CONFIDENT_PROBABILITY)
    dx = divide_by_temperature(rows.bits, y * (centered - residual), temperature)
    rows.write(out, select_unlikely(needs_mask, apply_mask(dx, y != 0, 0.0), dx))


def log_softmax_vjp(
    rows: RowTracer, log_y: Value, g: Value, out: Value, temperature: Value | None = None
) -> None:
    is_unmasked = log_y != -inf
    g, y = apply_mask(g, is_unmasked, 0.0), exp(log_y, 0.0, True)
    total, max_log_y = rows.reduce(KahanSum(g), Max(log_y))
    centered = fma(y, -total, g)
    is_confident = max_log_y > math.log(CONFIDENT_PROBABILITY)
    [residual] = rows.reduce(KahanSum(centered), only_if=is_confident)
    dx = divide_by_temperature(rows.bits, fma(y, -residual, centered), temperature)
    rows.write(out, apply_mask(dx, is_unmasked, 0.0))


def _compute_precise_terms(rows: RowTracer, x: Value, row_max: Value) -> tuple[Value, Value]:
    """Return `(exp(x - shift), shift)` for a shift near `row_max`, without rounding x - shift.

    The shift is a multiple of ln 2, which `exp` applies to the exponent. Only a row far from 0 is
    shifted by its maximum, and there the subtraction is exact.
    """
    threshold = FLOAT_FORMATS[rows.bits].exact_shift_threshold
    is_far = (abs(row_max) > threshold) & (row_max != -inf)
    power = round_to_exponent(select(abs(row_max) <= threshold, row_max, 0.0))
    terms = exp(select_unlikely(is_far, select(x == inf, 0.0, x - row_max), x), power, True)
    return terms, select(is_far, row_max, power * LN2)


def _log_abs_sum(a: Value, b: Value) -> Value:
    """Return log(abs(a + b)) for any float64 values, rescaled into the domain of `log`."""
    total, error = two_sum(a, b)
    magnitude = abs(total)
    power = select(magnitude < 2.0**-900, make_float(-128, 64), 0.0)
    power = select(magnitude > 2.0**900, 128.0, power)
    scale = select(magnitude < 2.0**-900, make_float(2.0**128, 64), 1.0)
    scale = select(magnitude > 2.0**900, 2.0**-128, scale)
    result = fma(power, LN2, log(magnitude * scale, select(total < 0, -error, error) * scale))
    return select(magnitude == 0, -inf, select(magnitude == inf, inf, result))
