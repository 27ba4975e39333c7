"""Log-probabilities, entropy and the Kullback-Leibler divergence, and their gradients."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from impls.backends.numba.codegen.values import (
    Value,
    cast_width,
    fma,
    maximum,
    select,
)
from impls.backends.numba.ir.elementary import (
    FLOAT_FORMATS,
    LN2,
    evaluate_polynomial,
    exp,
    log,
)
from impls.backends.numba.ir.reductions import (
    Gather,
    KahanSum,
    Max,
    PlainSum,
    UnboundedSum,
)
from impls.backends.numba.ir.tracing import (
    RowTracer,
    select_unlikely,
)
from impls.backends.numba.kernels.common import (
    CONFIDENT_PROBABILITY,
    ExpSum,
    apply_mask,
    cap_logits,
    compute_prescale,
    divide_by_temperature,
    make_exp_sum_reductions,
    mask_ignored_rows,
    mask_invalid_labels,
    multiply_or_zero,
    replace_zero,
    shift_logits,
)
from impls.ops.divergence_terms import (
    HUGE,
    MAX_OFFSET,
    SERIES_COEFFICIENTS,
    SERIES_LIMIT,
    compute_huge_term,
    subtract_shifted,
)

_MAX_CANCELLATION = 16


class _Distribution:
    """The two passes that a row's log-probabilities and entropy need."""

    def __init__(
        self,
        rows: RowTracer,
        x: Value,
        temperature: Value | None,
        has_entropy: bool,
        gathers: Sequence[Gather] = (),
    ) -> None:
        self.row_max, *self.gathered = rows.reduce(Max(x), *gathers)
        z = shift_logits(rows.bits, x, self.row_max, temperature)
        self.terms, self.finite_z = exp(z), _clamp_like_exp(rows, z)
        moments = [KahanSum(self.terms * self.finite_z)] if has_entropy else []
        max_count, remainder, *totals = rows.reduce(
            *make_exp_sum_reductions(z, self.terms), *moments
        )
        self.exp_sum = ExpSum(max_count, remainder)
        self.mean_z = totals[0] / self.exp_sum.compute_total() if totals else rows.make_float(0)


def _clamp_like_exp(rows: RowTracer, z: Value) -> Value:
    return maximum(-FLOAT_FORMATS[rows.bits].exponent_bias * LN2, z)


def entropy(
    rows: RowTracer,
    x: Value,
    result: Value,
    where: Value | None = None,
    temperature: Value | None = None,
) -> None:
    distribution = _Distribution(rows, apply_mask(x, where), temperature, has_entropy=True)
    rows.write(result, distribution.exp_sum.log() - distribution.mean_z)


def log_probs(
    rows: RowTracer,
    x: Value,
    labels: Value,
    log_probs: Value,
    entropy: Value | None = None,
    temperature: Value | None = None,
    softcap: Value | None = None,
    where: Value | None = None,
    ignore_index: Value | None = None,
) -> None:
    x, _ = cap_logits(rows.bits, apply_mask(x, where), softcap)
    distribution = _Distribution(rows, x, temperature, entropy is not None, [Gather(x, labels)])
    label_z = shift_logits(rows.bits, distribution.gathered[0], distribution.row_max, temperature)
    log_total = mask_invalid_labels(rows, labels, distribution.exp_sum.log())
    rows.write(log_probs, mask_ignored_rows(labels, ignore_index, label_z - log_total))
    if entropy is not None:
        rows.write(
            entropy, mask_ignored_rows(labels, ignore_index, log_total - distribution.mean_z)
        )


def log_probs_vjp(
    rows: RowTracer,
    x: Value,
    out: Value,
    labels: Value | None = None,
    grad_log_probs: Value | None = None,
    grad_entropy: Value | None = None,
    temperature: Value | None = None,
    softcap: Value | None = None,
    where: Value | None = None,
    ignore_index: Value | None = None,
) -> None:
    """The gradient is `grad_log_probs * (one_hot - p) - grad_entropy * p * (z - mean(z))`."""
    x, cap_derivative = cap_logits(rows.bits, apply_mask(x, where), softcap)
    per_element = [value for value in (x, cap_derivative) if isinstance(value, Value)]
    gathers = [] if labels is None else [Gather(value, labels) for value in per_element]
    distribution = _Distribution(rows, x, temperature, grad_entropy is not None, gathers)
    rows.cache_intermediate(distribution.terms)
    factor = divide_by_temperature(rows.bits, 1 / distribution.exp_sum.compute_total(), temperature)
    factor = factor if labels is None else mask_invalid_labels(rows, labels, factor)
    log_prob_factor = factor * (0.0 if grad_log_probs is None else grad_log_probs)

    def compute_entropy_part(finite_z: Value) -> Value | float:
        if grad_entropy is None:
            return 0.0
        return (distribution.mean_z - finite_z) * (grad_entropy * factor)

    at_label = None
    if labels is not None:
        label_x = distribution.gathered[0]
        label_cap_derivative = 1.0 if softcap is None else distribution.gathered[1]
        label_z = shift_logits(rows.bits, label_x, distribution.row_max, temperature)
        others = apply_mask(distribution.exp_sum.compute_total_without(label_z), label_x != -inf, 0)
        entropy_part = exp(label_z) * compute_entropy_part(_clamp_like_exp(rows, label_z))
        gradient = (others * log_prob_factor + entropy_part) * label_cap_derivative
        at_label = (labels, mask_ignored_rows(labels, ignore_index, gradient))
    gradient = distribution.terms * (compute_entropy_part(distribution.finite_z) - log_prob_factor)
    rows.write(out, mask_ignored_rows(labels, ignore_index, gradient * cap_derivative), at_label)


class _Logits(NamedTuple):
    """One of the two operands of a divergence."""

    x: Value
    """Masked and capped."""
    cap_derivative: Value | float
    max: Value
    z: Value


def _shift_pair(
    rows: RowTracer,
    pair: tuple[Value, Value],
    where: Value | None,
    temperature: Value | None,
    softcap: Value | None,
) -> list[_Logits]:
    capped = [cap_logits(rows.bits, apply_mask(x, where), softcap) for x in pair]
    maxima = rows.reduce(*(Max(x) for x, _ in capped))
    return [
        _Logits(x, cap_derivative, row_max, shift_logits(rows.bits, x, row_max, temperature))
        for (x, cap_derivative), row_max in zip(capped, maxima, strict=True)
    ]


def kl_divergence(
    rows: RowTracer,
    x: Value,
    other: Value,
    result: Value,
    where: Value | None = None,
    temperature: Value | None = None,
    softcap: Value | None = None,
) -> None:
    """See `impls.ops.divergence_terms`. Here p and q are both multiplied by `total`."""
    pair = _shift_pair(rows, (x, other), where, temperature, softcap)
    (x, _, x_max, z), (other, _, other_max, other_z) = pair
    p, other_terms = exp(z), exp(other_z)
    rows.cache_intermediate(p)
    unit = rows.make_float(1) if temperature is None else cast_width(temperature, rows.bits)

    def weigh_unless_huge(d: Value) -> Value:
        """Return p d. Its sum is NaN or inf for a row that may have a huge or an infinite term."""
        return select(x - other >= unit * (HUGE / 2), inf, multiply_or_zero(p, d))

    *totals, moment = rows.reduce(*map(KahanSum, (p, other_terms, weigh_unless_huge(z - other_z))))
    total, other_total = map(replace_zero, totals)
    ratio = total / other_total
    log_ratio, q_minus_p = log(ratio, rows.make_float(0)), fma(other_terms, ratio, -p)
    # This difference is off by a few eps of its parts, so it serves unless they nearly cancel.
    direct = moment - log_ratio * total
    is_direct = direct * _MAX_CANCELLATION > total + abs(moment) + abs(log_ratio * total)

    # Outside the series, d must have the rounding errors of p and q, for those to cancel.
    rounded_d = z - other_z - log_ratio

    def compute_term(d: Value, p_times_d: Value) -> Value:
        series_term = p * (d * d) * evaluate_polynomial(d, SERIES_COEFFICIENTS[rows.bits])
        return select(abs(d) < SERIES_LIMIT, series_term, p_times_d + q_minus_p)

    gap = subtract_shifted(x, other, x_max, other_max)
    d = divide_by_temperature(rows.bits, gap, temperature) - log_ratio
    terms = compute_term(d, weigh_unless_huge(rounded_d))
    divergence = select(is_direct, direct, *rows.reduce(KahanSum(terms), only_if=~is_direct))

    # XLA flushes subnormal numbers, such as the reciprocal of the largest temperature, to 0.
    is_moderate = (abs(x_max - other_max) < unit * MAX_OFFSET) & (unit < HUGE)
    is_extreme = ~((divergence < inf) & is_moderate)
    d = _subtract_shifted(rows.bits, [x, x_max, other, other_max], temperature) - log_ratio
    p_times_d = select(abs(rounded_d) <= HUGE, p * rounded_d, 0.0)
    x_floor, other_floor = _get_support_floor(rows, x_max), _get_support_floor(rows, other_max)
    is_infinite = (x >= x_floor) & (other < other_floor)
    scale = divide_by_temperature(rows.bits, 2 / total, temperature)
    huge_term = compute_huge_term(exp(z * 0.25), other_max * 0.5 - other * 0.5, scale)
    ordinary_total, extreme_total = rows.reduce(
        KahanSum(compute_term(select(d == d, d, rounded_d), p_times_d)),
        UnboundedSum(select(is_infinite, inf, select(rounded_d > HUGE, huge_term, 0.0))),
        only_if=is_extreme,
    )
    divergence = select(is_extreme, ordinary_total, divergence)
    divergence = maximum(0.0, divergence / total) + extreme_total
    rows.write(result, select(x_max == -inf, ratio * 0, divergence))


def kl_divergence_vjp(
    rows: RowTracer,
    x: Value,
    other: Value,
    grad_result: Value,
    out: Value,
    where: Value | None = None,
    temperature: Value | None = None,
    softcap: Value | None = None,
) -> None:
    """The gradient of `x` is `p * (d - mean(d))`, where d is log(p / q) up to a constant."""
    pair = _shift_pair(rows, (x, other), where, temperature, softcap)
    (_, cap_derivative, _, z), (other, _, other_max, other_z) = pair
    terms = exp(z)
    rows.cache_intermediate(terms)
    gap = maximum(-4 * HUGE, z) - maximum(-4 * HUGE, other_z)
    d = select(gap > HUGE, 0.0, gap)
    total, moment, max_gap = rows.reduce(KahanSum(terms), KahanSum(terms * d), Max(gap))
    inverse = 1 / replace_zero(total)
    centered = d - moment * inverse
    # As in `softmax_vjp`.
    [residual] = rows.reduce(PlainSum(terms * centered), only_if=inverse > CONFIDENT_PROBABILITY)

    is_extreme = (max_gap > HUGE) & (grad_result != 0)
    scale = divide_by_temperature(rows.bits, 2 * inverse, temperature)
    huge_term = compute_huge_term(exp(z * 0.25), other_max * 0.5 - other * 0.5, scale)
    huge_term = select(gap > HUGE, huge_term, 0.0)
    [huge_total] = rows.reduce(UnboundedSum(huge_term), only_if=is_extreme)
    dx = terms * (centered - (residual * inverse + huge_total)) * inverse
    dx = select_unlikely(is_extreme, dx + huge_term, dx)
    rows.write(
        out, dx * divide_by_temperature(rows.bits, grad_result, temperature) * cap_derivative
    )


def kl_divergence_other_vjp(
    rows: RowTracer,
    x: Value,
    other: Value,
    grad_result: Value,
    out: Value,
    where: Value | None = None,
    temperature: Value | None = None,
    softcap: Value | None = None,
) -> None:
    """The gradient of `other` is q - p."""
    pair = _shift_pair(rows, (x, other), where, temperature, softcap)
    (_, _, x_max, z), (_, cap_derivative, _, other_z) = pair
    terms, other_terms = exp(z), exp(other_z)
    rows.cache_intermediate(terms)
    parts = rows.reduce(
        *make_exp_sum_reductions(z, terms), *make_exp_sum_reductions(other_z, other_terms)
    )
    exp_sum, other_sum = ExpSum(*parts[:2]), ExpSum(*parts[2:])
    inverse, other_inverse = 1 / exp_sum.compute_total(), 1 / other_sum.compute_total()
    # Where both probabilities are near 1, subtracting them would cancel.
    excess_gap = exp_sum.compute_total_minus_one() - other_sum.compute_total_minus_one()
    difference = select(
        z + other_z == 0,
        excess_gap * inverse * other_inverse,
        other_terms * other_inverse - terms * inverse,
    )
    g = divide_by_temperature(rows.bits, select(x_max == -inf, 0.0, grad_result), temperature)
    rows.write(out, difference * g * cap_derivative)


def _subtract_shifted(bits: int, logits: list[Value], temperature: Value | None) -> Value:
    """Return `subtract_shifted(*logits) / temperature`, without intermediate overflow."""
    if temperature is None:
        return subtract_shifted(*logits)
    prescale = compute_prescale(temperature)
    gap = subtract_shifted(*(value * cast_width(prescale, bits) for value in logits))
    return divide_by_temperature(bits, gap, cast_width(temperature, 64) * prescale)


def _get_support_floor(rows: RowTracer, row_max: Value) -> Value:
    """Return the lowest logit whose exact probability is above 0, even if it underflows."""
    lowest = float(np.finfo(f"float{rows.bits}").min)
    return select(row_max == inf, rows.make_float(inf), lowest)
