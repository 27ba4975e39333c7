"""A row's log-probability at its label and its entropy, either of them optional, and their VJP."""

from typing import NamedTuple

import triton
import triton.language as tl

from impls.backends.triton.kernels.arithmetic import compute_inverse, multiply_or_zero, sum_rows
from impls.backends.triton.kernels.blocks import (
    Block,
    Operand,
    load_per_row,
    store_elements,
    store_per_row,
)
from impls.backends.triton.kernels.labels import check_labels, find_label, gather_label_logit
from impls.backends.triton.kernels.online import (
    compute_label_complement,
    compute_log_total,
    compute_total,
    divide_by_temperature,
    get_exp_sum,
    load_scale,
    merge_exp_sums,
    reduce_logits,
    shift_logits,
)
from impls.backends.triton.kernels.softcap import cap_logits, load_capped_logits


class Operands(NamedTuple):
    x: Operand
    where: Operand | None
    temperature: Operand | None
    softcap: Operand | None
    labels: Operand | None
    ignore_index: int | None
    class_count: int | None
    grad_log_probs: Operand | None
    grad_entropy: Operand | None
    log_probs: Operand | None
    entropy: Operand | None
    out: Operand | None
    DTYPE: tl.constexpr


@triton.jit
def reduce_block(operands: Operands, block: Block) -> tl.tuple:
    """After the `ExpSum` come the sum of exp(z) * z, and for `log_probs` the label's logit."""
    x, cap_derivative = load_capped_logits(operands.x, operands, block)
    scale = load_scale(operands.temperature, block, operands.DTYPE)
    exp_sum, shifted = reduce_logits(x, scale)
    if operands.entropy is None and operands.grad_entropy is None:
        moment = tl.zeros(block.rows.shape, x.dtype)
    else:
        moment = sum_rows(multiply_or_zero(shifted.terms, shifted.z))
    statistics = (exp_sum.max, exp_sum.max_count, exp_sum.remainder, moment)
    if operands.log_probs is not None:
        labels, label_lanes = find_label(operands, block)
        statistics += (gather_label_logit(operands, block, labels, label_lanes),)
    return (x, scale, cap_derivative), statistics


@triton.jit
def merge_partials(loaded: tl.tuple, partials: tl.tuple, is_partial: tl.tensor) -> tl.tuple:
    exp_sum, shifted = merge_exp_sums(partials, 0, is_partial, loaded[1])
    moments = partials[3] + (partials[1] + partials[2]) * shifted.z
    moment = sum_rows(multiply_or_zero(shifted.terms, moments))
    statistics = (exp_sum.max, exp_sum.max_count, exp_sum.remainder, moment)
    if len(partials) > 4:
        statistics += (sum_rows(partials[4]),)
    return statistics


@triton.jit
def write_results(operands: Operands, block: Block, loaded: tl.tuple, statistics: tl.tuple) -> None:
    exp_sum = get_exp_sum(statistics, 0)
    log_total, is_counted = check_labels(operands, block, compute_log_total(exp_sum))
    if operands.log_probs is not None:
        label_x = cap_logits(statistics[4], operands.softcap, block)[0]
        log_probs = shift_logits(label_x, exp_sum.max, loaded[1]).z - log_total
        store_per_row(operands.log_probs, block, tl.where(is_counted, log_probs, 0.0))
    if operands.entropy is not None:
        entropy = log_total - statistics[3] * compute_inverse(compute_total(exp_sum))
        if operands.ignore_index is not None:
            entropy = tl.where(is_counted, entropy, 0.0)
        store_per_row(operands.entropy, block, entropy)


@triton.jit
def write_gradient(
    operands: Operands, block: Block, loaded: tl.tuple, statistics: tl.tuple
) -> None:
    """The gradient is `grad_log_probs * (one_hot - p) - grad_entropy * p * (z - mean(z))`."""
    x, scale, cap_derivative = loaded
    exp_sum = get_exp_sum(statistics, 0)
    shifted, inverse = shift_logits(x, exp_sum.max, scale), compute_inverse(compute_total(exp_sum))
    factor, is_counted = check_labels(operands, block, divide_by_temperature(inverse, scale))
    gradient = tl.zeros(x.shape, x.dtype)
    if operands.grad_log_probs is not None:
        is_label = block.lanes == find_label(operands, block)[1]
        terms = tl.where(is_label, compute_label_complement(x, shifted, exp_sum), -shifted.terms)
        gradient = terms * (load_per_row(operands.grad_log_probs, block) * factor)
    if operands.grad_entropy is not None:
        terms = multiply_or_zero(shifted.terms, statistics[3] * inverse - shifted.z)
        gradient += terms * (load_per_row(operands.grad_entropy, block) * factor)
    store_elements(operands.out, block, tl.where(is_counted, gradient * cap_derivative, 0.0))
