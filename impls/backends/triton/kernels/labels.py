"""Integer labels, for an op whose operands include `labels`, `ignore_index` and `class_count`."""

import triton
import triton.language as tl

from impls.backends.triton.kernels.arithmetic import INF
from impls.backends.triton.kernels.blocks import Block, gather_column, load_per_row


@triton.jit
def find_label(operands: tl.tuple, block: Block) -> tl.tuple:
    """Return each row's label, and its lane, which is -1 if the label is not in `block`."""
    labels = load_per_row(operands.labels, block)
    lanes = labels - block.origin
    is_here = (lanes >= 0) & (lanes < block.lanes.shape[1]) & is_class(operands, labels)
    return labels, tl.where(is_here, lanes, -1).to(tl.int32)


@triton.jit
def is_class(operands: tl.tuple, labels: tl.tensor) -> tl.tensor:
    return (labels >= 0) & (labels < operands.class_count)


@triton.jit
def gather_label_logit(
    operands: tl.tuple, block: Block, labels: tl.tensor, label_lanes: tl.tensor
) -> tl.tensor:
    """Return the masked logit, or 0 in any block but the label's own, since `out` may be `x`."""
    label_x = gather_column(operands.x, block, labels, label_lanes >= 0)
    if operands.where is not None:
        is_unmasked = gather_column(operands.where, block, labels, label_lanes >= 0)
        label_x = tl.where(is_unmasked | (label_lanes < 0), label_x, -INF)
    return label_x


@triton.jit
def check_labels(operands: tl.tuple, block: Block, value: tl.tensor) -> tl.tuple:
    """Return the per-row `value`, with NaN for an invalid label, and which rows are not ignored."""
    is_counted = block.is_row
    if operands.labels is not None:
        labels = load_per_row(operands.labels, block)
        value = tl.where(is_class(operands, labels), value, float("nan"))
        if operands.ignore_index is not None:
            is_counted = labels != operands.ignore_index
    return value, is_counted
