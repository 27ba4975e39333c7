"""`kl_divergence`, as `impls.ops.divergence_terms` describes it."""

from typing import NamedTuple

import triton
import triton.language as tl

from impls.backends.triton.kernels.arithmetic import (
    INF,
    LOG2_E,
    SERIES_LIMIT,
    compute_inverse,
    evaluate_series,
    sum_rows,
)
from impls.backends.triton.kernels.blocks import Block, Operand, store_per_block
from impls.backends.triton.kernels.online import (
    ExpSum,
    Scale,
    compute_total,
    divide_by_temperature,
    get_exp_sum,
    is_possible,
    load_scale,
    merge_exp_sums,
    reduce_logits,
    shift_logits,
)
from impls.backends.triton.kernels.softcap import load_capped_logits
from impls.ops import divergence_terms

_HUGE = tl.constexpr(divergence_terms.HUGE)


class Operands(NamedTuple):
    x: Operand
    other: Operand
    where: Operand | None
    temperature: Operand | None
    softcap: Operand | None
    grad_result: Operand | None
    result: Operand | None
    out: Operand | None
    DTYPE: tl.constexpr


class Loaded(NamedTuple):
    x: tl.tensor
    other: tl.tensor
    cap_derivative: tl.tensor
    other_cap_derivative: tl.tensor
    scale: Scale


@triton.jit
def load_pair(operands: Operands, block: Block) -> Loaded:
    x, cap_derivative = load_capped_logits(operands.x, operands, block)
    other, other_cap_derivative = load_capped_logits(operands.other, operands, block)
    scale = load_scale(operands.temperature, block, operands.DTYPE)
    return Loaded(x, other, cap_derivative, other_cap_derivative, scale)


@triton.jit
def reduce_block(operands: Operands, block: Block) -> tl.tuple:
    loaded = load_pair(operands, block)
    exp_sum = reduce_logits(loaded.x, loaded.scale)[0]
    return loaded, _join_exp_sums(exp_sum, reduce_logits(loaded.other, loaded.scale)[0])


@triton.jit
def merge_partials(loaded: Loaded, partials: tl.tuple, is_partial: tl.tensor) -> tl.tuple:
    exp_sum = merge_exp_sums(partials, 0, is_partial, loaded.scale)[0]
    return _join_exp_sums(exp_sum, merge_exp_sums(partials, 3, is_partial, loaded.scale)[0])


@triton.jit
def _join_exp_sums(first: ExpSum, second: ExpSum) -> tl.tuple:
    return (
        first.max,
        first.max_count,
        first.remainder,
        second.max,
        second.max_count,
        second.remainder,
    )


@triton.jit
def write_divergence(
    operands: Operands, block: Block, loaded: Loaded, statistics: tl.tuple
) -> None:
    """Here p and q are both multiplied by the total of `x`."""
    x, other, scale = loaded.x, loaded.other, loaded.scale
    exp_sum, other_sum = get_exp_sum(statistics, 0), get_exp_sum(statistics, 3)
    shifted = shift_logits(x, exp_sum.max, scale)
    other_shifted = shift_logits(other, other_sum.max, scale)
    total, other_total = compute_total(exp_sum), compute_total(other_sum)
    ratio = tl.where(total == other_total, 1.0, total * compute_inverse(other_total))
    p, log_ratio = shifted.terms, tl.log(ratio)

    # Outside the series, d must have the rounding errors of p and q, for those to cancel.
    rounded_d = shifted.z - other_shifted.z - log_ratio
    difference, error = _subtract_exactly(x * scale.prescale, exp_sum.max * scale.prescale)
    other_difference, other_error = _subtract_exactly(
        other * scale.prescale, other_sum.max * scale.prescale
    )
    d = ((difference - other_difference) + (error - other_error)) * scale.natural - log_ratio
    d = tl.where(d == d, d, rounded_d)
    p_times_d = tl.where(tl.abs(rounded_d) <= _HUGE, p * rounded_d, 0.0)
    direct_terms = p_times_d + tl.fma(other_shifted.terms, ratio, -p)
    terms = tl.where(tl.abs(d) < SERIES_LIMIT, p * evaluate_series(d), direct_terms)
    result = sum_rows(terms) * compute_inverse(total)
    result = tl.where(result < 0, 0.0, result)

    is_infinite = is_possible(x, exp_sum.max) & ~is_possible(other, other_sum.max)
    is_huge = rounded_d > _HUGE
    if tl.max((is_infinite | is_huge).to(tl.int32)) > 0:
        root = tl.exp2(shifted.z * (LOG2_E / 4))
        half_gap = other_sum.max * 0.5 - other * 0.5
        factor = divide_by_temperature(2 * compute_inverse(total), scale)
        huge_terms = (half_gap * root * root) * (factor * root * root)
        result += sum_rows(tl.where(is_infinite, INF, tl.where(is_huge, huge_terms, 0.0)))
    store_per_block(operands.result, block, tl.where(exp_sum.max == -INF, ratio * 0, result))


@triton.jit
def _subtract_exactly(a: tl.tensor, b: tl.tensor) -> tl.tuple:
    """Return a - b and its rounding error (Knuth's TwoSum)."""
    difference = a - b
    from_b = difference - a
    return difference, (a - (difference - from_b)) - (b + from_b)
