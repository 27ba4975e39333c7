"""`softcap`, which replaces each logit with `softcap * tanh(x / softcap)`."""

import triton
import triton.language as tl

from impls.backends.triton.kernels.arithmetic import (
    INF,
    LOG2_E,
    SERIES_LIMIT,
    compute_inverse,
    evaluate_series,
)
from impls.backends.triton.kernels.blocks import Block, Operand, load_per_row
from impls.backends.triton.kernels.online import load_logits


@triton.jit
def cap_logits(x: tl.tensor, softcap: Operand, block: Block) -> tl.tuple:
    """Return the capped logits, which are -inf where `x` is, and their derivatives.

    Without `softcap`, the derivative is the constant 1, which the compiler folds.
    """
    if softcap is None:
        cap_derivative = tl.full(block.rows.shape, 1, x.dtype)
    else:
        cap = load_per_row(softcap, block)
        exponent = tl.abs(x) * (2 * compute_inverse(cap))
        decay = tl.exp2(exponent * -LOG2_E)
        # 1 - decay cancels for a small exponent. The extra term keeps the series within 1 ULP.
        series = exponent - evaluate_series(exponent, EXTRA_FLOAT32_TERM_COUNT=1)
        inverse = compute_inverse(1 + decay)
        tanh = tl.where(exponent < SERIES_LIMIT, series, 1 - decay) * inverse
        x = tl.where(x == -INF, x, tanh * tl.where(x < 0, -cap, cap))
        cap_derivative = decay * (4 * inverse * inverse)
    return x, cap_derivative


@triton.jit
def load_capped_logits(logits: Operand, operands: tl.tuple, block: Block) -> tl.tuple:
    """Apply the `where` and the `softcap` of `operands`, and return what `cap_logits` does."""
    return cap_logits(load_logits(logits, operands.where, block), operands.softcap, block)
