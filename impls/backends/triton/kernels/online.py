"""Logits, their shift by the maximum, and the online reduction that every op builds on."""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl

from impls.backends.triton.kernels.arithmetic import (
    INF,
    LOG2_E,
    compute_inverse,
    find_row_max,
    log_of_sum,
    refine_inverse,
    sum_rows,
)
from impls.backends.triton.kernels.blocks import Block, Operand, load_elements, load_per_row

_TINY32, _MAX32 = (tl.constexpr(float(n)) for n in (np.finfo("f4").tiny, np.finfo("f4").max))
_TINY64 = tl.constexpr(float(np.finfo("f8").tiny))


class Scale(NamedTuple):
    """Per-row factors that divide by the temperature. Without one, they fold to constants."""

    prescale: tl.tensor
    """Applied before subtracting: a difference can overflow although its quotient does not."""
    natural: tl.tensor
    """1 / (temperature * prescale)."""
    binary: tl.tensor
    """That times log2(e), for `exp2`."""


class Shifted(NamedTuple):
    is_max: tl.tensor
    z: tl.tensor
    """(x - max) / temperature: 0 where x is +inf, and -inf in a fully masked row."""
    terms: tl.tensor
    """exp(z)."""


class ExpSum(NamedTuple):
    """The sum of exp(z), in two parts, so that adding 1 does not round small terms away."""

    max: tl.tensor
    max_count: tl.tensor
    """The number of maximal elements, whose terms are exactly 1."""
    remainder: tl.tensor
    """The sum of the other terms. It carries any NaN, which `max` may drop."""


@triton.jit
def load_logits(logits: Operand, where: Operand, block: Block) -> tl.tensor:
    x = load_elements(logits, block, -INF)
    if where is not None:
        x = tl.where(load_elements(where, block, 0), x, -INF)
    return x


@triton.jit
def load_scale(temperature: Operand, block: Block, DTYPE: tl.constexpr) -> Scale:
    if temperature is None:
        one = tl.full(block.rows.shape, 1, DTYPE)
        scale = Scale(one, one, tl.full(block.rows.shape, LOG2_E, DTYPE))
    else:
        scale = make_scale(load_per_row(temperature, block), DTYPE)
    return scale


@triton.jit
def make_scale(temperature: tl.tensor, DTYPE: tl.constexpr) -> Scale:
    """`temperature` is float64. An invalid one gives NaN."""
    is_valid = (temperature > 0) & (temperature < INF)
    lowest = tl.full((), _TINY64 if DTYPE == tl.float64 else _TINY32, tl.float64)
    temperature = tl.maximum(temperature, lowest)
    prescale = tl.where(temperature > 1, 0.25, 1.0)
    if DTYPE == tl.float64:
        natural = 1 / (temperature * prescale)
    else:
        divisor = tl.minimum(temperature, _MAX32) * prescale
        natural = refine_inverse(divisor, (1 / divisor.to(tl.float32)).to(tl.float64))
    natural = tl.where(is_valid, natural, float("nan"))
    return Scale(prescale.to(DTYPE), natural.to(DTYPE), (natural * LOG2_E).to(DTYPE))


@triton.jit
def divide_by_temperature(value: tl.tensor, scale: Scale) -> tl.tensor:
    return value * scale.prescale * scale.natural


@triton.jit
def shift_logits(x: tl.tensor, row_max: tl.tensor, scale: Scale) -> Shifted:
    offset = tl.where(row_max == -INF, 0.0, row_max)
    is_max = x == offset
    difference = tl.where(is_max, 0.0, x * scale.prescale - offset * scale.prescale)
    return Shifted(is_max, difference * scale.natural, tl.exp2(difference * scale.binary))


@triton.jit
def is_possible(x: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """Return whether the exact probability is above 0, even if it underflows."""
    return (x != -INF) & ((row_max != INF) | (x == INF))


@triton.jit
def combine_exp_sums(
    maxima: tl.tensor, max_counts: tl.tensor, remainders: tl.tensor, scale: Scale
) -> tl.tuple:
    """The online reduction: combine `ExpSum`s along axis 1, each rescaled to their maximum.

    Also return that rescaling, for the statistics that are accumulated beside them.
    """
    row_max = find_row_max(maxima)
    shifted = shift_logits(maxima, row_max, scale)
    max_count = sum_rows(tl.where(shifted.is_max, max_counts, 0)).to(maxima.dtype)
    rescaled = (max_counts + remainders) * shifted.terms
    remainder = sum_rows(tl.where(shifted.is_max, remainders, rescaled))
    return ExpSum(row_max, max_count, remainder), shifted


@triton.jit
def reduce_logits(x: tl.tensor, scale: Scale) -> tl.tuple:
    """An element is an `ExpSum` with one maximum and no remainder."""
    return combine_exp_sums(x, 1, 0.0, scale)


@triton.jit
def merge_exp_sums(
    partials: tl.tuple, FIRST: tl.constexpr, is_partial: tl.tensor, scale: Scale
) -> tl.tuple:
    """Combine the `ExpSum`s in three fields of `partials`, starting at the index `FIRST`."""
    maxima = tl.where(is_partial, partials[FIRST], -INF)
    return combine_exp_sums(maxima, partials[FIRST + 1], partials[FIRST + 2], scale)


@triton.jit
def get_exp_sum(statistics: tl.tuple, FIRST: tl.constexpr) -> ExpSum:
    return ExpSum(statistics[FIRST], statistics[FIRST + 1], statistics[FIRST + 2])


@triton.jit
def compute_normalizer(block_max: tl.tensor, exp_sum: ExpSum, scale: Scale) -> tl.tensor:
    """Return the factor that turns a block's terms, shifted by `block_max`, into probabilities."""
    return shift_logits(block_max, exp_sum.max, scale).terms * compute_inverse(
        compute_total(exp_sum)
    )


@triton.jit
def compute_total(exp_sum: ExpSum) -> tl.tensor:
    """Return the sum, or 1 for a fully masked row, so that its probabilities are 0."""
    return tl.maximum(exp_sum.max_count, 1.0) + exp_sum.remainder


@triton.jit
def compute_log_total(exp_sum: ExpSum) -> tl.tensor:
    return log_of_sum(tl.maximum(exp_sum.max_count, 1.0), exp_sum.remainder)


@triton.jit
def compute_logsumexp(exp_sum: ExpSum, scale: Scale) -> tl.tensor:
    return divide_by_temperature(exp_sum.max, scale) + compute_log_total(exp_sum)


@triton.jit
def compute_excess(exp_sum: ExpSum) -> tl.tensor:
    """Return the sum without the term of one maximum."""
    return exp_sum.max_count - 1 + exp_sum.remainder


@triton.jit
def compute_label_complement(x: tl.tensor, shifted: Shifted, exp_sum: ExpSum) -> tl.tensor:
    """Return (1 - p) * total as the sum of the other terms, or 0 where `x` is masked."""
    total, excess = compute_total(exp_sum), compute_excess(exp_sum)
    return tl.where(x == -INF, 0.0, tl.where(shifted.is_max, excess, total - shifted.terms))
