"""The gradients of `kl_divergence`. `grad_result` must be 0 where the divergence is infinite.

That of `x` is `p * (d - mean(d))`, where d is log(p / q) up to a constant. Since d can overflow
although p * d does not, the kernel works with the *gap*, d * temperature / 4, which cannot.
"""

import triton
import triton.language as tl

from impls.backends.triton.kernels.arithmetic import (
    INF,
    LOG2_E,
    compute_inverse,
    find_row_max,
    sum_rows,
)
from impls.backends.triton.kernels.blocks import Block, load_per_row, store_elements
from impls.backends.triton.kernels.divergence import Loaded, Operands, load_pair
from impls.backends.triton.kernels.online import (
    ExpSum,
    Scale,
    Shifted,
    compute_excess,
    compute_total,
    divide_by_temperature,
    get_exp_sum,
    merge_exp_sums,
    reduce_logits,
    shift_logits,
)

_GAP_SCALE = tl.constexpr(0.25)


@triton.jit
def _compute_gaps(
    x: tl.tensor, x_max: tl.tensor, other: tl.tensor, other_max: tl.tensor
) -> tl.tensor:
    """A shifted logit of -inf counts as 0, since p or `grad_result` is then 0."""
    scale = Scale(_GAP_SCALE, 1.0, LOG2_E)
    z, other_z = shift_logits(x, x_max, scale).z, shift_logits(other, other_max, scale).z
    return tl.where(z == -INF, 0.0, z) - tl.where(other_z == -INF, 0.0, other_z)


@triton.jit
def _multiply_by_exp(gaps: tl.tensor, shifted: Shifted, factor: tl.tensor) -> tl.tensor:
    """Return gaps * exp(z) * factor, even if exp(z) alone underflows."""
    root = tl.exp2(shifted.z * (LOG2_E / 2))
    return (gaps * root) * (root * factor)


@triton.jit
def _make_partial(
    exp_sum: ExpSum, other_max: tl.tensor, shifted: Shifted, at_max: tl.tensor, elsewhere: tl.tensor
) -> tl.tuple:
    """The last two fields are the sums of p * gap over the maxima of `x`, and over the others."""
    return (
        exp_sum.max,
        exp_sum.max_count,
        exp_sum.remainder,
        other_max,
        sum_rows(tl.where(shifted.is_max, at_max, 0.0)),
        sum_rows(tl.where(shifted.is_max, elsewhere, at_max + elsewhere)),
    )


@triton.jit
def reduce_block(operands: Operands, block: Block) -> tl.tuple:
    loaded = load_pair(operands, block)
    exp_sum, shifted = reduce_logits(loaded.x, loaded.scale)
    other_max = find_row_max(loaded.other)
    gaps = _compute_gaps(loaded.x, exp_sum.max, loaded.other, other_max)
    terms = _multiply_by_exp(gaps, shifted, compute_inverse(compute_total(exp_sum)))
    return loaded, _make_partial(exp_sum, other_max, shifted, terms, 0.0)


@triton.jit
def merge_partials(loaded: Loaded, partials: tl.tuple, is_partial: tl.tensor) -> tl.tuple:
    """An element's gap is that within its block, plus the gap of the block's two maxima."""
    maxima, max_counts, remainders, other_maxima, at_max, elsewhere = partials
    exp_sum, shifted = merge_exp_sums(partials, 0, is_partial, loaded.scale)
    other_max = find_row_max(tl.where(is_partial, other_maxima, -INF))
    gaps = tl.where(is_partial, _compute_gaps(maxima, exp_sum.max, other_maxima, other_max), 0.0)
    inverse = compute_inverse(compute_total(exp_sum))
    factor = (max_counts + remainders) * inverse
    at_max = _multiply_by_exp(at_max, shifted, factor)
    at_max += _multiply_by_exp(gaps, shifted, max_counts * inverse)
    elsewhere = _multiply_by_exp(elsewhere, shifted, factor)
    elsewhere += _multiply_by_exp(gaps, shifted, remainders * inverse)
    return _make_partial(exp_sum, other_max, shifted, at_max, elsewhere)


@triton.jit
def write_gradient(operands: Operands, block: Block, loaded: Loaded, statistics: tl.tuple) -> None:
    exp_sum, scale = get_exp_sum(statistics, 0), loaded.scale
    other_max, at_max, elsewhere = statistics[3], statistics[4], statistics[5]
    shifted = shift_logits(loaded.x, exp_sum.max, scale)
    inverse = compute_inverse(compute_total(exp_sum))
    gaps = _compute_gaps(loaded.x, exp_sum.max, loaded.other, other_max)
    # For a confident class, subtracting its own term of the mean would cancel.
    is_only_max = shifted.is_max & (exp_sum.max_count == 1)
    centered = tl.where(
        is_only_max, gaps * (exp_sum.remainder * inverse) - elsewhere, gaps - (at_max + elsewhere)
    )
    factor = load_per_row(operands.grad_result, block) * inverse / _GAP_SCALE
    gradient = divide_by_temperature(_multiply_by_exp(centered, shifted, factor), scale)
    store_elements(
        operands.out, block, divide_by_temperature(gradient, scale) * loaded.cap_derivative
    )


@triton.jit
def write_other_gradient(
    operands: Operands, block: Block, loaded: Loaded, statistics: tl.tuple
) -> None:
    """The gradient of `other` is q - p. `statistics` are those of the divergence itself."""
    exp_sum, other_sum = get_exp_sum(statistics, 0), get_exp_sum(statistics, 3)
    shifted = shift_logits(loaded.x, exp_sum.max, loaded.scale)
    other_shifted = shift_logits(loaded.other, other_sum.max, loaded.scale)
    inverse = compute_inverse(compute_total(exp_sum))
    other_inverse = compute_inverse(compute_total(other_sum))
    # Where both probabilities are near 1, subtracting them would cancel.
    difference = tl.where(
        shifted.is_max & other_shifted.is_max,
        (compute_excess(exp_sum) - compute_excess(other_sum)) * inverse * other_inverse,
        other_shifted.terms * other_inverse - shifted.terms * inverse,
    )
    factor = tl.where(exp_sum.max == -INF, 0.0, load_per_row(operands.grad_result, block))
    gradient = difference * divide_by_temperature(factor, loaded.scale)
    store_elements(operands.out, block, gradient * loaded.other_cap_derivative)
