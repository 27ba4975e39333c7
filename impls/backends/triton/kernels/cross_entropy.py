"""The cross-entropy and its gradient: for plain labels, and for a target with a value per class."""

from typing import NamedTuple

import triton
import triton.language as tl

from impls.backends.triton.kernels.arithmetic import (
    INF,
    compute_inverse,
    multiply_or_zero,
    sum_rows,
)
from impls.backends.triton.kernels.blocks import (
    Block,
    Operand,
    gather_column,
    load_elements,
    load_per_row,
    scatter_column,
    store_elements,
    store_per_block,
    store_per_row,
)
from impls.backends.triton.kernels.labels import (
    check_labels,
    find_label,
    gather_label_logit,
    is_class,
)
from impls.backends.triton.kernels.online import (
    ExpSum,
    Scale,
    Shifted,
    compute_excess,
    compute_label_complement,
    compute_log_total,
    compute_logsumexp,
    compute_normalizer,
    compute_total,
    divide_by_temperature,
    get_exp_sum,
    load_scale,
    merge_exp_sums,
    reduce_logits,
    shift_logits,
)
from impls.backends.triton.kernels.softcap import cap_logits, load_capped_logits

_UNIFORM_UNIT = tl.constexpr(2.0**-32)
"""Stands for 1 / (the number of unmasked classes) until that is known, so that no sum overflows."""


class Operands(NamedTuple):
    x: Operand
    where: Operand | None
    temperature: Operand | None
    softcap: Operand | None
    z_loss: Operand | None
    labels: Operand | None
    probabilities: Operand | None
    weight: Operand | None
    label_smoothing: Operand | None
    ignore_index: int | None
    class_count: int
    denominator: Operand | None
    """Divides the losses and the gradient. If it is 0, they are 0."""
    losses: Operand
    out: Operand | None
    DTYPE: tl.constexpr


class Masses(NamedTuple):
    """Sums of a weighted target t."""

    at_max: tl.tensor
    elsewhere: tl.tensor
    dot: tl.tensor
    """The sum of t * z."""


@triton.jit
def _compute_row_factor(operands: Operands, block: Block) -> tl.tuple:
    """Return the factor of each row's outputs, NaN for an invalid label, and which rows count."""
    factor = tl.full(block.rows.shape, 1, operands.DTYPE)
    if operands.denominator is not None:
        denominator = load_per_row(operands.denominator, block)
        factor = tl.where(denominator == 0, 0.0, compute_inverse(denominator))
    return check_labels(operands, block, factor)


@triton.jit
def _compute_penalty(z_loss: Operand, block: Block, exp_sum: ExpSum, scale: Scale) -> tl.tuple:
    """Return z_loss * logsumexp^2, and its derivative, which is 0 for an infinite logsumexp."""
    logsumexp = compute_logsumexp(exp_sum, scale)
    product = load_per_row(z_loss, block) * logsumexp
    return product * logsumexp, tl.where(tl.abs(logsumexp) == INF, 0.0, 2 * product)


@triton.jit
def reduce_label_block(operands: Operands, block: Block) -> tl.tuple:
    x, cap_derivative = load_capped_logits(operands.x, operands, block)
    scale = load_scale(operands.temperature, block, operands.DTYPE)
    labels, label_lanes = find_label(operands, block)
    label_x = gather_label_logit(operands, block, labels, label_lanes)
    factor, is_counted = _compute_row_factor(operands, block)
    exp_sum, shifted = reduce_logits(x, scale)
    loaded = (
        shifted.terms * cap_derivative,
        scale,
        exp_sum.max,
        labels,
        label_lanes,
        factor,
        is_counted,
    )
    return loaded, (exp_sum.max, exp_sum.max_count, exp_sum.remainder, label_x)


@triton.jit
def merge_label_partials(loaded: tl.tuple, partials: tl.tuple, is_partial: tl.tensor) -> tl.tuple:
    exp_sum = merge_exp_sums(partials, 0, is_partial, loaded[1])[0]
    return exp_sum.max, exp_sum.max_count, exp_sum.remainder, sum_rows(partials[3])


@triton.jit
def write_label_loss(
    operands: Operands, block: Block, loaded: tl.tuple, statistics: tl.tuple
) -> None:
    terms, scale, block_max, labels, label_lanes, factor, is_counted = loaded
    exp_sum = get_exp_sum(statistics, 0)
    label_x, label_cap_derivative = cap_logits(statistics[3], operands.softcap, block)
    label = shift_logits(label_x, exp_sum.max, scale)
    loss, gradient_factor = compute_log_total(exp_sum) - label.z, factor
    if operands.z_loss is not None:
        penalty, extra_mass = _compute_penalty(operands.z_loss, block, exp_sum, scale)
        loss += penalty
    if operands.weight is not None:
        weight = gather_column(operands.weight, block, labels, is_class(operands, labels))
        loss = multiply_or_zero(weight, loss) + exp_sum.remainder * 0  # which propagates NaN
        gradient_factor = factor * weight
    store_per_row(operands.losses, block, tl.where(is_counted, loss * factor, 0.0))

    if operands.out is not None:
        gradient_factor = divide_by_temperature(gradient_factor, scale)
        normalizer = compute_normalizer(block_max, exp_sum, scale)
        at_label = -compute_label_complement(label_x, label, exp_sum)
        if operands.z_loss is not None:
            normalizer *= 1 + extra_mass
            at_label += extra_mass * label.terms
        gradient = terms * (normalizer * gradient_factor)
        if operands.ignore_index is not None:
            gradient = tl.where(is_counted, gradient, 0.0)
        store_elements(operands.out, block, gradient)
        at_label = (
            at_label
            * compute_inverse(compute_total(exp_sum))
            * gradient_factor
            * label_cap_derivative
        )
        scatter_column(operands.out, block, labels, at_label, is_counted & (label_lanes >= 0))


@triton.jit
def _combine_masses(
    at_max: tl.tensor, elsewhere: tl.tensor, dots: tl.tensor, shifted: Shifted
) -> Masses:
    """Combine `Masses` along axis 1, as `combine_exp_sums` does. An element's are `(t, 0, 0)`."""
    return Masses(
        sum_rows(tl.where(shifted.is_max, at_max, 0.0)),
        sum_rows(tl.where(shifted.is_max, elsewhere, at_max + elsewhere)),
        sum_rows(multiply_or_zero(at_max + elsewhere, shifted.z) + dots),
    )


@triton.jit
def reduce_soft_block(operands: Operands, block: Block) -> tl.tuple:
    """Smoothing needs the number of unmasked classes, so its uniform target is summed apart."""
    x, cap_derivative = load_capped_logits(operands.x, operands, block)
    scale = load_scale(operands.temperature, block, operands.DTYPE)
    if operands.labels is None:
        target = load_elements(operands.probabilities, block, 0)
    else:
        target = (block.lanes == find_label(operands, block)[1]).to(x.dtype)
    uniform = tl.where(x == -INF, 0.0, tl.full(x.shape, _UNIFORM_UNIT, x.dtype))
    if operands.weight is not None:
        weight = load_elements(operands.weight, block, 0)
        target, uniform = target * weight, uniform * weight
    exp_sum, shifted = reduce_logits(x, scale)
    masses = _combine_masses(target, 0.0, 0.0, shifted)
    statistics = (exp_sum.max, exp_sum.max_count, exp_sum.remainder)
    statistics += (masses.at_max, masses.elsewhere, masses.dot)
    if operands.label_smoothing is not None:
        masses = _combine_masses(uniform, 0.0, 0.0, shifted)
        unmasked_count = sum_rows((x != -INF).to(tl.int32)).to(x.dtype)
        statistics += (masses.at_max, masses.elsewhere, masses.dot, unmasked_count)
    return (x, scale, target, uniform, cap_derivative), statistics


@triton.jit
def merge_soft_partials(loaded: tl.tuple, partials: tl.tuple, is_partial: tl.tensor) -> tl.tuple:
    exp_sum, shifted = merge_exp_sums(partials, 0, is_partial, loaded[1])
    masses = _combine_masses(partials[3], partials[4], partials[5], shifted)
    statistics = (exp_sum.max, exp_sum.max_count, exp_sum.remainder)
    statistics += (masses.at_max, masses.elsewhere, masses.dot)
    if len(partials) > 6:
        masses = _combine_masses(partials[6], partials[7], partials[8], shifted)
        statistics += (masses.at_max, masses.elsewhere, masses.dot, sum_rows(partials[9]))
    return statistics


@triton.jit
def write_soft_loss(
    operands: Operands, block: Block, loaded: tl.tuple, statistics: tl.tuple
) -> None:
    x, scale, target, uniform, cap_derivative = loaded
    exp_sum = get_exp_sum(statistics, 0)
    at_max, elsewhere, dot = statistics[3], statistics[4], statistics[5]
    if operands.label_smoothing is not None:
        smoothing = load_per_row(operands.label_smoothing, block)
        keep = (1 - smoothing).to(x.dtype)
        spread = (smoothing / (tl.maximum(statistics[9], 1.0) * _UNIFORM_UNIT)).to(x.dtype)
        target = keep * target + spread * uniform
        at_max = keep * at_max + spread * statistics[6]
        elsewhere = keep * elsewhere + spread * statistics[7]
        dot = multiply_or_zero(keep, dot) + spread * statistics[8]
    mass = at_max + elsewhere
    factor, is_counted = _compute_row_factor(operands, block)
    loss = mass * compute_log_total(exp_sum) - dot
    if operands.z_loss is not None:
        penalty, extra_mass = _compute_penalty(operands.z_loss, block, exp_sum, scale)
        row_weight = statistics[3] + statistics[4]  # before smoothing, as in the mean
        loss += multiply_or_zero(row_weight, penalty)
        mass, elsewhere = mass + row_weight * extra_mass, elsewhere + row_weight * extra_mass
    store_per_row(operands.losses, block, tl.where(is_counted, loss * factor, 0.0))

    if operands.out is not None:
        shifted, inverse = (
            shift_logits(x, exp_sum.max, scale),
            compute_inverse(compute_total(exp_sum)),
        )
        # y * mass - target, rearranged for a maximal element so that no large terms cancel.
        excess = compute_excess(exp_sum)
        max_gradient = tl.fma(target, -excess, elsewhere + (at_max - target)) * inverse
        gradient = tl.fma(shifted.terms, mass * inverse, tl.where(x == -INF, 0.0, -target))
        gradient = tl.where(shifted.is_max, max_gradient, gradient)
        gradient *= divide_by_temperature(factor, scale)
        store_elements(operands.out, block, tl.where(is_counted, gradient * cap_derivative, 0.0))


class MassOperands(NamedTuple):
    """For the denominator of a mean over probabilities, which needs no statistics."""

    probabilities: Operand
    weight: Operand | None
    result: Operand
    DTYPE: tl.constexpr


@triton.jit
def reduce_mass_block(operands: MassOperands, block: Block) -> tl.tuple:
    target = load_elements(operands.probabilities, block, 0)
    if operands.weight is not None:
        target *= load_elements(operands.weight, block, 0)
    return (target,), (sum_rows(target),)


@triton.jit
def write_mass(
    operands: MassOperands, block: Block, loaded: tl.tuple, statistics: tl.tuple
) -> None:
    store_per_block(operands.result, block, statistics[0])
