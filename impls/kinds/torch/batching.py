"""The `torch.vmap` rule, for both the operators and the `autograd.Function`."""

from collections.abc import Sequence
from typing import Protocol

import torch

from impls.core import batching
from impls.core.schema import OpSchema
from impls.core.types import Arguments, unpack_results
from impls.kinds.torch.namespace import get_namespace


class VmapInfo(Protocol):
    batch_size: int


def call_mapped(
    schema: OpSchema,
    backend_name: str,
    info: VmapInfo,
    in_dims: Sequence[object],
    arguments: Arguments,
) -> Sequence[torch.Tensor]:
    """Return the outputs, each with the mapped axis first."""
    xp = get_namespace(backend_name)
    mapped_axes = {position: axis for position, axis in enumerate(in_dims) if type(axis) is int}
    if batching.can_fold(schema, mapped_axes):
        return batching.call_folded(xp, schema, arguments, mapped_axes)

    def call_on_slices(*slices: torch.Tensor) -> Sequence[torch.Tensor]:
        replaced = dict(zip(mapped_axes, slices, strict=True))
        sliced = [replaced.get(position, value) for position, value in enumerate(arguments)]
        if schema.decomposition and schema.is_linear:
            return schema.decomposition(xp, *sliced)
        return unpack_results(xp.call_op(schema.name, sliced))

    mapped = [arguments[position].movedim(axis, 0) for position, axis in mapped_axes.items()]
    if schema.is_linear:
        return torch.vmap(call_on_slices)(*mapped)
    results = [call_on_slices(*[tensor[i] for tensor in mapped]) for i in range(info.batch_size)]
    return [torch.stack(outputs) for outputs in zip(*results, strict=True)]
