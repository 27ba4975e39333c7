"""A softmax with one Triton program for each row. Importing it needs a GPU or the interpreter."""

import torch
import triton
import triton.language as tl


@triton.jit
def _softmax_kernel(x_pointer, y_pointer, length, BLOCK_SIZE: tl.constexpr):
    columns = tl.arange(0, BLOCK_SIZE)
    offsets = tl.program_id(0).to(tl.int64) * length + columns
    row = tl.load(x_pointer + offsets, columns < length, -float("inf"))
    terms = tl.exp(row - tl.max(row, 0))
    tl.store(y_pointer + offsets, terms / tl.sum(terms, 0), columns < length)


def softmax(x):
    x = x.contiguous()
    y, (row_count, length) = torch.empty_like(x), x.shape
    _softmax_kernel[(row_count,)](x, y, length, triton.next_power_of_2(length))
    return y
