"""`softmax`, `log_softmax` and `logsumexp`, which differ only in what they write."""

from typing import NamedTuple

import triton
import triton.language as tl

from impls.backends.triton.kernels.blocks import Block, Operand, store_elements, store_per_row
from impls.backends.triton.kernels.online import (
    ExpSum,
    Scale,
    compute_log_total,
    compute_logsumexp,
    compute_normalizer,
    load_logits,
    load_scale,
    merge_exp_sums,
    reduce_logits,
    shift_logits,
)


class Operands(NamedTuple):
    x: Operand
    where: Operand | None
    temperature: Operand | None
    out: Operand | None
    logsumexp: Operand | None
    DTYPE: tl.constexpr


class Loaded(NamedTuple):
    x: tl.tensor
    scale: Scale
    terms: tl.tensor
    block_max: tl.tensor


@triton.jit
def reduce_block(operands: Operands, block: Block) -> tl.tuple:
    x = load_logits(operands.x, operands.where, block)
    scale = load_scale(operands.temperature, block, operands.DTYPE)
    exp_sum, shifted = reduce_logits(x, scale)
    return Loaded(x, scale, shifted.terms, exp_sum.max), exp_sum


@triton.jit
def merge_partials(loaded: Loaded, partials: tl.tuple, is_partial: tl.tensor) -> ExpSum:
    return merge_exp_sums(partials, 0, is_partial, loaded.scale)[0]


@triton.jit
def write_softmax(operands: Operands, block: Block, loaded: Loaded, exp_sum: ExpSum) -> None:
    normalizer = compute_normalizer(loaded.block_max, exp_sum, loaded.scale)
    store_elements(operands.out, block, loaded.terms * normalizer)
    _store_logsumexp(operands.logsumexp, block, exp_sum, loaded.scale)


@triton.jit
def write_log_softmax(operands: Operands, block: Block, loaded: Loaded, exp_sum: ExpSum) -> None:
    z = shift_logits(loaded.x, exp_sum.max, loaded.scale).z
    store_elements(operands.out, block, z - compute_log_total(exp_sum))
    _store_logsumexp(operands.logsumexp, block, exp_sum, loaded.scale)


@triton.jit
def write_logsumexp(operands: Operands, block: Block, loaded: Loaded, exp_sum: ExpSum) -> None:
    _store_logsumexp(operands.logsumexp, block, exp_sum, loaded.scale)


@triton.jit
def _store_logsumexp(output: Operand, block: Block, exp_sum: ExpSum, scale: Scale) -> None:
    if output is not None:
        store_per_row(output, block, compute_logsumexp(exp_sum, scale))
