"""Multiplies a saved gradient by the factor that a backward pass receives."""

import triton
import triton.language as tl

from impls.backends.triton.kernels.arithmetic import convert_dtype


@triton.jit
def scale_kernel(
    values: tl.tensor, factor: tl.tensor, size: int, DTYPE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """`loss.backward()` passes 1. Only the device can see that without a synchronization."""
    multiplier = convert_dtype(tl.load(factor), DTYPE)
    if multiplier != 1:
        for start in range(tl.program_id(0).to(tl.int64) * BLOCK, size, tl.num_programs(0) * BLOCK):
            offsets = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
            product = convert_dtype(tl.load(values + offsets, offsets < size), DTYPE) * multiplier
            tl.store(
                values + offsets, convert_dtype(product, values.dtype.element_ty), offsets < size
            )
