"""The vector-Jacobian products of softmax and log-softmax.

Each is `w - y * sum(w)`, where w is `y * g` for softmax and `g` for log-softmax. For a class whose
probability is near 1 that cancels, so its sums are kept apart. Its result is then
`w * (the other classes' y) - y * (the other classes' w)`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from impls.backends.triton.kernels.arithmetic import INF, LOG2_E, sum_rows
from impls.backends.triton.kernels.blocks import Block, Operand, load_elements, store_elements
from impls.backends.triton.kernels.online import divide_by_temperature, load_scale

CONFIDENT_PROBABILITY = tl.constexpr(0.75)


class Operands(NamedTuple):
    y: Operand
    """The result of the forward op, and so a logarithm for log-softmax."""
    g: Operand
    temperature: Operand | None
    out: Operand
    DTYPE: tl.constexpr


@triton.jit
def reduce_softmax_block(operands: Operands, block: Block) -> tl.tuple:
    y, g = load_elements(operands.y, block, 0), load_elements(operands.g, block, 0)
    return _reduce_products(y, y * g, y == 0)


@triton.jit
def reduce_log_softmax_block(operands: Operands, block: Block) -> tl.tuple:
    log_y, g = load_elements(operands.y, block, -INF), load_elements(operands.g, block, 0)
    return _reduce_products(tl.exp2(log_y * LOG2_E), g, log_y == -INF)


@triton.jit
def _reduce_products(y: tl.tensor, w: tl.tensor, is_masked: tl.tensor) -> tl.tuple:
    w, is_confident = tl.where(is_masked, 0.0, w), y > CONFIDENT_PROBABILITY
    confident_w = sum_rows(tl.where(is_confident, w, 0.0))
    other_w = sum_rows(tl.where(is_confident, 0.0, w))
    other_y = sum_rows(tl.where(is_confident, 0.0, y))
    return (y, w), (confident_w, other_w, other_y)


@triton.jit
def merge_partials(loaded: tl.tuple, partials: tl.tuple, is_partial: tl.tensor) -> tl.tuple:
    return sum_rows(partials[0]), sum_rows(partials[1]), sum_rows(partials[2])


@triton.jit
def write_gradient(operands: Operands, block: Block, loaded: tl.tuple, sums: tl.tuple) -> None:
    y, w = loaded
    confident_w, other_w, other_y = sums
    is_confident = y > CONFIDENT_PROBABILITY
    total = tl.where(is_confident, other_w, confident_w + other_w)
    dx = tl.fma(-y, total, tl.where(is_confident, w * other_y, w))
    dx = tl.where((y == 0) & (w == 0), 0.0, dx)  # even if the row's sum is not finite
    scale = load_scale(operands.temperature, block, operands.DTYPE)
    store_elements(operands.out, block, divide_by_temperature(dx, scale))
