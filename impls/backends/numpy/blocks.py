"""Applies a formula to blocks of rows: cache-sized, in the working dtype, and in a fast layout."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import numpy as np

from impls.backends import rows
from impls.backends.numpy import formulas
from impls.backends.numpy.sums import BLOCK_SIZE
from impls.core.spec import OperandLayout, OpSpec

_MIN_INNER_LOOP_LENGTH = 48
"""NumPy's inner loop runs along the smallest stride, and is slow if it is shorter than this."""
_MIN_CONTIGUOUS_BATCH = 512
"""The shortest slice of a batch axis that is innermost in memory."""

type _Operands = dict[str, Any]
"""Arrays and scalars, by operand name."""


def make_block_loop(spec: OpSpec) -> rows.RowFiller:
    formula = getattr(formulas, spec.kernel_name)
    may_copy = formula not in formulas.DTYPE_PRESERVING_FORMULAS
    per_element = [
        spec.logits,
        *(output for output in spec.outputs if output.layout is OperandLayout.PER_ELEMENT),
    ]
    needs_conversion = any(operand.dtype != spec.working_dtype for operand in per_element)
    per_row_parameters = [
        operand.name for operand in spec.inputs if operand.layout is OperandLayout.ROW_PARAMETER
    ]

    def apply_to_blocks(operands: _Operands) -> None:
        x = operands[spec.logits.name]
        operands = operands | {
            name: operands[name].astype(spec.working_dtype) for name in per_row_parameters
        }
        length = x.shape[-1]
        transposes = length < _MIN_INNER_LOOP_LENGTH < x.size // length and x.flags.c_contiguous
        apply = formula
        if may_copy and (transposes or needs_conversion):
            apply = partial(_run_on_copy, formula, spec, "F" if transposes else "K")
        if x.size <= BLOCK_SIZE:
            apply(**operands)
            return
        for block in _split_batch(x, (slice(None),) * (x.ndim - 1)):
            apply(**_slice_operands(operands, block))

    return apply_to_blocks


def _split_batch(array: np.ndarray, block: tuple[slice, ...]) -> Iterator[tuple[slice, ...]]:
    """Split `block` along the batch axes, outermost first, until it has `BLOCK_SIZE` elements."""
    view = array[block]
    unsplit_axes = [i for i, index in enumerate(block) if index.stop is None and view.shape[i] > 1]
    if view.size <= BLOCK_SIZE or not unsplit_axes:
        yield block
        return
    axis = max(unsplit_axes, key=lambda axis: abs(view.strides[axis]))
    step = max(1, BLOCK_SIZE * view.shape[axis] // view.size)
    if abs(view.strides[axis]) == view.itemsize:
        step = max(step, _MIN_CONTIGUOUS_BATCH)
    for start in range(0, view.shape[axis], step):
        yield from _split_batch(
            array, (*block[:axis], slice(start, start + step), *block[axis + 1 :])
        )


def _slice_operands(operands: _Operands, block: tuple[slice, ...]) -> _Operands:
    return {name: v[block] if isinstance(v, np.ndarray) else v for name, v in operands.items()}


def _run_on_copy(
    formula: Callable[..., None], spec: OpSpec, order: Literal["F", "K"], /, **operands: np.ndarray
) -> None:
    """Run `formula` in place on a working-dtype copy of the logits, and copy that to the output."""
    copies = dict(operands)
    buffer = copies[spec.logits.name] = operands[spec.logits.name].astype(spec.working_dtype, order)
    if order == "F":
        for operand in spec.inputs:
            if operand.layout is OperandLayout.PER_ELEMENT:
                copies[operand.name] = np.asfortranarray(copies[operand.name])
    output_names = [
        output.name for output in spec.outputs if output.layout is OperandLayout.PER_ELEMENT
    ]
    formula(**copies | dict.fromkeys(output_names, buffer))
    for name in output_names:
        operands[name][...] = buffer
