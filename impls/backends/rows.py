"""For backends on NumPy arrays: allocates outputs, and views operands as rows along a last axis."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from impls.core import memory
from impls.core.spec import (
    PER_CLASS,
    PER_ELEMENT,
    PER_ROW,
    ROW_PARAMETER,
    TOP_K,
    TOTAL,
    CallShapes,
    OperandLayout,
    OpSpec,
)
from impls.core.types import Arguments, Axes, OpFunction, Results, pack_results

type RowFiller = Callable[[dict[str, Any]], None]
"""Fills the outputs among operands given by name. Arrays are (..., n), or (..., 1) if per row."""


def allocate_outputs(spec: OpSpec, arguments: Arguments) -> list[np.ndarray]:
    """Return an array for each output: the caller's, or an uninitialized one."""
    x, arrays = arguments[0], []
    for output in spec.outputs:
        if output.position is not None:
            arrays.append(arguments[output.position])
        elif output.layout is PER_ELEMENT:
            arrays.append(memory.allocate_like(x, output.dtype))
        else:
            sizes = CallShapes(spec, arguments).sizes if output.has_own_dims else None
            arrays.append(memory.allocate(spec.get_shape(output, x.shape, sizes), output.dtype))
    return arrays


def pack_outputs(spec: OpSpec, arrays: Sequence[np.ndarray]) -> Results:
    """Return the results of a call. A 0-d output that the caller did not provide is a scalar."""
    if len(arrays) == 1 and arrays[0].ndim:
        return arrays[0]
    return pack_results(
        [
            array if array.ndim or output.position is not None else array[()]
            for output, array in zip(spec.outputs, arrays, strict=True)
        ]
    )


def make_empty_results(spec: OpSpec, arguments: Arguments) -> Results:
    """Return the results for logits with no elements."""
    arrays = allocate_outputs(spec, arguments)
    for output, array in zip(spec.outputs, arrays, strict=True):
        array[...] = output.constant
    return pack_outputs(spec, arrays)


class RowView:
    """Merges the reduced `axes` into one last axis: as a view where the strides allow."""

    def __init__(self, x: np.ndarray, axes: Axes) -> None:
        self._x_shape = self.shape = x.shape
        self._order, self._axes = None, axes
        if axes != (x.ndim - 1,):
            batch_axes = [axis for axis in range(x.ndim) if axis not in axes]
            self._order = batch_axes + sorted(axes, key=lambda axis: -abs(x.strides[axis]))
            batch_shape = [x.shape[axis] for axis in batch_axes]
            self.shape = (*batch_shape, x.size // math.prod(batch_shape))
        self._per_row_shape = (*self.shape[:-1], 1)

    def __call__(self, layout: OperandLayout, value: Any) -> Any:
        """Return `value` arranged as rows. A scalar is unchanged."""
        if layout is PER_ELEMENT:
            array = np.asarray(value)
            array = array if array.shape == self._x_shape else np.broadcast_to(array, self._x_shape)
            return (
                array if self._order is None else array.transpose(self._order).reshape(self.shape)
            )
        if layout is PER_ROW:
            return value.reshape(self._per_row_shape)
        if layout is TOP_K:
            return np.moveaxis(value, self._axes[0], -1)
        if layout is ROW_PARAMETER:
            shape = [1 if axis in self._axes else n for axis, n in enumerate(self._x_shape)]
            return np.broadcast_to(value, shape).reshape(self._per_row_shape)
        if layout is TOTAL:
            return np.empty(self._per_row_shape)
        return np.broadcast_to(value, self.shape) if layout is PER_CLASS else value

    def write_back(
        self, spec: OpSpec, filled: Sequence[np.ndarray], outputs: Sequence[np.ndarray]
    ) -> None:
        """Complete the `outputs` whose `filled` rows are not views of them."""
        for operand, rows, output in zip(spec.outputs, filled, outputs, strict=True):
            if operand.layout is TOTAL:
                output[...] = rows.sum()
            elif len(spec.axes) > 1 and not np.may_share_memory(rows, output):
                transposed = np.asarray(output).transpose(self._order)
                transposed[...] = rows.reshape(transposed.shape)


def compile_row_filler(make_filler: Callable[[OpSpec], RowFiller], spec: OpSpec) -> OpFunction:
    """Implement `compile` for a backend whose kernels only fill rows along a last axis."""
    fill_rows = make_filler(spec)
    scales = [item.name for item in spec.inputs if item.layout is OperandLayout.MEAN_SCALE]
    run_prepass = compile_row_filler(make_filler, spec.get_prepass_spec()) if scales else None
    inputs = [(operand.name, operand.layout, operand.get_value) for operand in spec.inputs]
    needs_write_back = len(spec.axes) > 1 or any(item.layout is TOTAL for item in spec.outputs)

    def fill_outputs(*arguments: Any) -> Results:
        view, arrays = RowView(arguments[0], spec.axes), allocate_outputs(spec, arguments)
        views = {name: view(layout, get_value(arguments)) for name, layout, get_value in inputs}
        for index, output in enumerate(spec.outputs):
            views[output.name] = view(output.layout, arrays[index])
        with np.errstate(all="ignore"):
            if run_prepass:
                denominator = float(run_prepass(*arguments))
                views |= dict.fromkeys(scales, 1 / denominator if denominator else 0.0)
            fill_rows(views)
            if needs_write_back:
                view.write_back(spec, [views[output.name] for output in spec.outputs], arrays)
        return pack_outputs(spec, arrays)

    return fill_outputs
