"""The `vmap` rule of every op: the mapped axis becomes one more batch axis of a single call."""

from collections.abc import Mapping, Sequence

from impls.core.namespace import ArrayNamespace
from impls.core.parameters import ArrayParameter, Axis, BroadcastOperand, Logits, normalize_axes
from impls.core.schema import OpSchema
from impls.core.spec import BATCH
from impls.core.types import Arguments, Array, unpack_results

type MappedAxes = Mapping[int, int]
"""For the position of each mapped argument, its mapped axis."""


def can_fold(schema: OpSchema, mapped_axes: MappedAxes) -> bool:
    """Return False if the mapped calls differ in an operand that all rows share, such as class
    weights. A linear op is mapped through its decomposition instead."""
    has_batch = all(BATCH in schema.parameters[position].dims for position in mapped_axes)
    return has_batch and not schema.is_linear


def call_folded(
    xp: ArrayNamespace, schema: OpSchema, arguments: Arguments, mapped_axes: MappedAxes
) -> Sequence[Array]:
    """Return the outputs, each with the mapped axis first."""
    [size] = {arguments[position].shape[axis] for position, axis in mapped_axes.items()}
    ndim = max(
        value.ndim - (position in mapped_axes)
        for position, value in enumerate(arguments)
        if isinstance(schema.parameters[position], Logits | BroadcastOperand) and value is not None
    )
    folded = {}
    for position, (parameter, value) in enumerate(zip(schema.parameters, arguments, strict=True)):
        is_mapped, is_logits = position in mapped_axes, isinstance(parameter, Logits)
        if isinstance(parameter, Axis):
            axes = tuple(axis + 1 for axis in normalize_axes(value, ndim))
            value = axes[0] if parameter.is_single else axes
        elif (
            isinstance(parameter, ArrayParameter) and BATCH in parameter.dims and value is not None
        ):
            if is_mapped:
                value = xp.moveaxis(value, mapped_axes[position], 0)
            elif not parameter.broadcasts:
                value = xp.broadcast_to(value, (size, *value.shape))
            if is_logits or (is_mapped and parameter.broadcasts):
                value = value.reshape(size, *[1] * (ndim + 1 - value.ndim), *value.shape[1:])
        folded[parameter.name] = value
    if schema.call_batched:
        return schema.call_batched(xp, getattr(xp.ops, schema.name), **folded)
    return unpack_results(xp.call_op(schema.name, list(folded.values())))
