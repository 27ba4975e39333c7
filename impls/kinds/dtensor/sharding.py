"""`ShardedCall`: what each mesh dimension divides in one call, and the placements that follow.

One rule places every operand. Along a mesh dimension that divides an axis, an operand with that
axis is sharded. If it lacks the axis, an input is replicated, while its gradient, like an output,
is a partial sum.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Placement, Replicate, Shard

from impls.core.spec import SHARED, TOTAL, CallShapes, Operand, OpSpec
from impls.core.tensors import get_torch_dtype
from impls.core.types import Arguments, Shape
from impls.kinds.torch.namespace import get_namespace
from impls.ops import OP_SCHEMAS

type LocalArguments = dict[str, Any]
"""A call's arguments by name, with this rank's shard of each tensor."""
type Placements = Sequence[Placement]


def _replace_partial(placements: Placements) -> list[Placement]:
    return [Replicate() if placement.is_partial() else placement for placement in placements]


def _get_shard(tensor: DTensor, placements: Placements) -> torch.Tensor:
    """Where `placements` is partial, the shard is replicated and its gradient is summed."""
    redistributed = tensor.redistribute(placements=_replace_partial(placements))
    return redistributed.to_local(grad_placements=placements)


class _CombineShards(torch.autograd.Function):
    """`DTensor.from_local` alone would give wrong second derivatives for a partial sum."""

    @staticmethod
    def forward(
        ctx: Any, shard: torch.Tensor, mesh: DeviceMesh, placements: Placements, shape: Shape
    ) -> DTensor:
        ctx.placements = placements
        stride = torch.empty(shape, device="meta").stride()
        tensor = DTensor.from_local(
            shard.contiguous(), mesh, placements, shape=torch.Size(shape), stride=stride
        )
        return tensor.redistribute(placements=_replace_partial(placements))

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[torch.Tensor | None, ...]:
        return _get_shard(gradient, ctx.placements), None, None, None


def combine_shards(
    shard: torch.Tensor, mesh: DeviceMesh, placements: Placements, shape: Shape
) -> DTensor:
    """Return the DTensor of global `shape`, with any partial sums reduced."""
    return _CombineShards.apply(shard, mesh, placements, shape)


class ShardedCall:
    def __init__(
        self, backend_name: str, spec: OpSpec, arguments: Arguments, can_split_rows: bool
    ) -> None:
        self.backend_name, self.spec, self.schema = backend_name, spec, OP_SCHEMAS[spec.op_name]
        self.xp, self.shapes = get_namespace(backend_name), CallShapes(spec, arguments)
        self.mesh, self.working_dtype = (
            arguments[0].device_mesh,
            get_torch_dtype(spec.working_dtype),
        )
        self._arguments = arguments
        self._tensors = {
            operand: self._convert_to_dtensor(operand.position)
            for operand in spec.inputs
            if operand.position is not None and torch.is_tensor(arguments[operand.position])
        }
        row_axes = {f"axis {axis}" for axis in range(spec.ndim) if axis not in spec.axes}
        class_axes = {"classes"} if self.schema.is_linear else {f"axis {i}" for i in spec.axes}
        divisible_axes = row_axes | class_axes if can_split_rows else row_axes
        self._divided_axes = [self._choose_axis(i, divisible_axes) for i in range(self.mesh.ndim)]
        """For each mesh dimension, the name of the axis that it divides, or None."""
        self.class_mesh_dims = [
            i for i, axis in enumerate(self._divided_axes) if axis in class_axes
        ]
        self.shard_count = prod(map(self.mesh.size, self.class_mesh_dims))
        """How many ranks share a row. This one has `shard_index` among them."""
        self.shard_index = 0
        for mesh_dim in self.class_mesh_dims:
            self.shard_index *= self.mesh.size(mesh_dim)
            self.shard_index += self.mesh.get_local_rank(mesh_dim)

    def localize_arguments(self) -> LocalArguments:
        shards = {
            operand.position: _get_shard(tensor, self._get_placements(operand, tensor.shape))
            for operand, tensor in self._tensors.items()
        }
        return {
            name: shards.get(i, self._arguments[i]) for name, i in self.schema.positions.items()
        }

    def wrap_output(self, operand: Operand, shard: torch.Tensor) -> DTensor:
        shape = self.shapes.get_shape(operand)
        output = combine_shards(shard, self.mesh, self._get_placements(operand, shape), shape)
        return output.to(get_torch_dtype(operand.dtype))

    def sum_over_ranks(self, term: torch.Tensor) -> torch.Tensor:
        """Sum a scalar over all shards of rows and of classes."""
        placements = self._get_placements(self.spec.logits._replace(layout=TOTAL), ())
        return _get_shard(combine_shards(term, self.mesh, placements, ()), placements)

    def gather_statistics(self, statistics: torch.Tensor) -> torch.Tensor:
        """Stack the per-row `statistics` of all shards of the classes along a new first axis."""
        splits_rows = [i in self.class_mesh_dims for i in range(self.mesh.ndim)]
        sharded = [Shard(0) if is_split else Replicate() for is_split in splits_rows]
        summed = [Partial() if is_split else Replicate() for is_split in splits_rows]
        shape = (self.shard_count, *statistics.shape)
        return _get_shard(combine_shards(statistics[None], self.mesh, sharded, shape), summed)

    def get_class_range(self) -> tuple[int, int]:
        """Return the start and the stop of this rank's classes, which `torch.chunk` divides."""
        start, stop = 0, self.shapes.sizes["classes"]
        for mesh_dim in self.class_mesh_dims:
            chunk_size = -((start - stop) // self.mesh.size(mesh_dim))
            start = min(stop, start + chunk_size * self.mesh.get_local_rank(mesh_dim))
            stop = min(stop, start + chunk_size)
        return start, stop

    def _convert_to_dtensor(self, position: int) -> DTensor:
        tensor, parameters = self._arguments[position], self.schema.parameters
        if not isinstance(tensor, DTensor):
            return DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        if tensor.device_mesh != self.mesh:
            raise ValueError(
                f"{parameters[position].name} is on {tensor.device_mesh}, but "
                f"{parameters[0].name} is on {self.mesh}"
            )
        return tensor

    def _name_axes(self, operand: Operand, shape: Shape) -> list[str | None]:
        """Name the axes of `operand`, which has `shape`. One that broadcasts has no name."""
        if not shape:
            return []
        # `get_shape` only rearranges sizes, so it rearranges names too.
        x_names: Any = tuple(f"axis {axis}" for axis in range(self.spec.ndim))
        dim_names: Any = {dim: dim for dim in operand.dims}
        names = self.spec.get_shape(operand, x_names, dim_names)[-len(shape) :]
        sizes = zip(names, shape, self.shapes.get_shape(operand)[-len(shape) :], strict=True)
        return [str(name) if size == full_size else None for name, size, full_size in sizes]

    def _choose_axis(self, mesh_dim: int, divisible_axes: set[str]) -> str | None:
        """Follow a layer's weights first, since gathering the features moves less data."""
        for operand in sorted(self._tensors, key=lambda operand: operand.layout is not SHARED):
            assert operand.position is not None
            tensor = self._tensors[operand]
            placement = tensor.placements[mesh_dim]
            if self.schema.parameters[operand.position].promotes and type(placement) is Shard:
                axis = self._name_axes(operand, tensor.shape)[placement.dim]
                if axis in divisible_axes:
                    return axis
        return None

    def _get_placements(self, operand: Operand, shape: Shape) -> list[Placement]:
        names = self._name_axes(operand, shape)
        return [
            Replicate()
            if axis is None
            else Shard(names.index(axis))
            if axis in names
            else Partial()
            for axis in self._divided_axes
        ]
