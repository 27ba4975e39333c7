"""Jagged nested tensors: a segment op along the ragged axis, or the op itself along another."""

from math import inf

import torch
from torch.fx.experimental.symbolic_shapes import is_nested_int

from impls.core.types import Arguments
from impls.dispatch.adapter import OpDispatcher
from impls.dispatch.alignment import get_reduced_axes
from impls.dispatch.table import get_ops

_OP_NAMES = ("softmax", "log_softmax", "logsumexp")
_UNSUPPORTED_OPTIONS = ("b", "out", "return_logsumexp", "return_sign")


def call_on_jagged(dispatcher: OpDispatcher, arguments: Arguments) -> torch.Tensor:
    schema, ops = dispatcher.schema, get_ops(dispatcher.backend_name)
    if schema.name not in _OP_NAMES:
        raise TypeError(f"{schema.name} takes no jagged tensor: only {', '.join(_OP_NAMES)} do")
    options = dict(zip(schema.positions, arguments, strict=True))
    x, axes = options.pop("x"), get_reduced_axes(schema, arguments)
    if len(axes) != 1 or axes == (0,):
        raise ValueError(f"axis must be one after the first for a jagged x, not {options['axis']}")
    for name in _UNSUPPORTED_OPTIONS:
        if options.get(name) is not None and options[name] is not False:
            raise TypeError(f"{name} is not supported for a jagged x")
    if getattr(options.get("temperature"), "ndim", 0):
        raise TypeError("temperature must be a scalar for a jagged x")

    [axis], values = axes, _apply_mask(x, options["where"])
    [ragged_axis] = [index for index, size in enumerate(x.shape) if is_nested_int(size)]
    common = {name: options[name] for name in ("temperature", "dtype") if name in options}
    is_reduction = schema.name == "logsumexp"
    drops_axis = is_reduction and not options["keepdims"]
    if axis != ragged_axis:
        result = getattr(ops, schema.name)(values, axis - 1, **common)
        result = result.unsqueeze(axis - 1) if is_reduction and not drops_axis else result
        ragged_axis -= drops_axis and axis < ragged_axis
    else:
        ids, function = _make_segment_ids(x, values.shape[axis - 1]), f"segment_{schema.name}"
        result = getattr(ops, function)(values, ids, 2 * x.shape[0] + 1, axis - 1, **common)
        if is_reduction:
            result = result.movedim(axis - 1, 0)[1::2].contiguous()
            return result if drops_axis else result.unsqueeze(axis)
    return torch.nested.nested_tensor_from_jagged(result, x.offsets(), x.lengths(), ragged_axis)


def _apply_mask(x: torch.Tensor, where: object) -> torch.Tensor:
    """Return the values of `x`."""
    if where is None:
        return x.values()
    if not isinstance(where, torch.Tensor) or where.shape != x.shape or where.dtype != torch.bool:
        raise TypeError("where must be a boolean tensor with the shape of the jagged x")
    return torch.where(where.values(), x.values(), -inf)


def _make_segment_ids(x: torch.Tensor, size: int) -> torch.Tensor:
    """Component i gets the id 2 i + 1. The even ids are for any unused values between them."""
    offsets, lengths = x.offsets(), x.lengths()
    starts = offsets[: x.shape[0]]
    bounds = torch.cat([starts, offsets[1:] if lengths is None else starts + lengths])
    steps = bounds.new_zeros(size + 1).index_add(0, bounds, torch.ones_like(bounds))
    return steps[:size].cumsum(0)
