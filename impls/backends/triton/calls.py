"""Allocates a call's outputs, and arranges its operands as rows along a last axis."""

from collections.abc import Sequence
from math import prod

import torch

from impls.backends.triton import formulas
from impls.core.spec import (
    PER_ELEMENT,
    PER_ROW,
    ROW_PARAMETER,
    TOP_K,
    CallShapes,
    Operand,
    OperandLayout,
    OpSpec,
)
from impls.core.tensors import get_torch_dtype
from impls.core.types import Arguments, Array, OpFunction, Results, Shape, pack_results


def compile_row_op(spec: OpSpec) -> OpFunction:
    formula, dtype = getattr(formulas, spec.kernel_name), get_torch_dtype(spec.working_dtype)
    outputs = [(output, get_torch_dtype(output.dtype)) for output in spec.outputs]
    may_expand = any(operand.expands_logits for operand in spec.inputs)
    has_last_axis = spec.axes == (spec.ndim - 1,)

    def run_row_op(*arguments: Array) -> Results:
        x = arguments[0].expand(CallShapes(spec, arguments).shape) if may_expand else arguments[0]
        results = [_allocate_output(spec, output, dtype, x, arguments) for output, dtype in outputs]
        if not x.numel():
            for output, result in zip(spec.outputs, results, strict=True):
                result.fill_(output.constant)
            return pack_results(results)
        values = [x, *[_get_input(operand, arguments) for operand in spec.inputs[1:]], *results]
        arrange = _add_row_axis if has_last_axis else _move_row_axes
        operands = {
            operand.name: arrange(spec, operand, value, x.shape) if operand.is_array else value
            for operand, value in zip(spec.inputs + spec.outputs, values, strict=True)
        }
        formula(dtype, **operands)
        if len(spec.axes) > 1:
            _write_back(spec, operands, results)
        return pack_results(results)

    return run_row_op


def _get_input(operand: Operand, arguments: Arguments) -> Array | float | None:
    return None if operand.layout is OperandLayout.MEAN_SCALE else operand.get_value(arguments)


def _allocate_output(
    spec: OpSpec, output: Operand, dtype: torch.dtype, x: torch.Tensor, arguments: Arguments
) -> torch.Tensor:
    if output.position is not None:
        return arguments[output.position]
    if output.layout is PER_ELEMENT:
        return torch.empty_like(x, dtype=dtype)
    return x.new_empty(spec.get_shape(output, x.shape), dtype=dtype)


def _add_row_axis(
    spec: OpSpec, operand: Operand, value: torch.Tensor, shape: Shape
) -> torch.Tensor:
    return value.unsqueeze(-1) if operand.layout is PER_ROW and value.ndim < len(shape) else value


def _move_row_axes(
    spec: OpSpec, operand: Operand, value: torch.Tensor, shape: Shape
) -> torch.Tensor:
    """Return a view, unless several reduced axes cannot merge into one stride."""
    batch_shape = [size for axis, size in enumerate(shape) if axis not in spec.axes]
    if operand.layout is PER_ROW:
        return value.reshape(*batch_shape, 1)
    if operand.layout not in (PER_ELEMENT, ROW_PARAMETER, TOP_K):
        return value
    moved = value.expand(spec.get_shape(operand, shape)).permute(_get_axis_order(spec))
    return moved.reshape(*batch_shape, prod(moved.shape[len(batch_shape) :]))


def _get_axis_order(spec: OpSpec) -> list[int]:
    return [*(axis for axis in range(spec.ndim) if axis not in spec.axes), *spec.axes]


def _write_back(spec: OpSpec, operands: formulas.Operands, results: Sequence[torch.Tensor]) -> None:
    for output, result in zip(spec.outputs, results, strict=True):
        rows = operands[output.name]
        if rows.untyped_storage() is not result.untyped_storage():
            moved = result.permute(_get_axis_order(spec))
            moved.copy_(rows.view(moved.shape))
