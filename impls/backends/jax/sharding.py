"""Runs unannotated `jax.numpy` code on arrays that are sharded on Explicit mesh axes.

On such axes JAX refuses a contraction, gather or sort along a sharded axis unless it is given the
result's sharding. So the whole call runs with Auto axes, and only its results are annotated.
"""

from collections.abc import Callable, Sequence

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

type MeshAxes = tuple[str | tuple[str, ...] | None, ...]
"""For each axis of an array, the Explicit mesh axes over which it is sharded."""


def get_mesh_axes(array: Array) -> MeshAxes:
    return tuple(jax.typeof(array).sharding.spec.partitions)


def broadcast_mesh_axes(arrays: Sequence[Array], ndim: int) -> MeshAxes:
    """Return the sharding of `arrays` broadcast to rank `ndim`. Earlier arrays take precedence."""
    result: list[str | tuple[str, ...] | None] = [None] * ndim
    used_names: set[str] = set()
    for array in arrays:
        for axis, partition in enumerate(get_mesh_axes(array), ndim - array.ndim):
            names = {partition} if isinstance(partition, str) else set(partition or ())
            if result[axis] is None and not names & used_names:
                result[axis] = partition
                used_names |= names
    return tuple(result)


def call_with_auto_axes(
    function: Callable[..., Sequence[Array]],
    arguments: Sequence[object],
    infer_result_axes: Callable[[], Sequence[MeshAxes]],
) -> Sequence[Array]:
    """Return `function(*arguments)`. If an argument has Explicit sharding, so do the results."""
    sharded = [array for array in jax.tree.leaves(arguments) if any(get_mesh_axes(array))]
    if not sharded:
        return function(*arguments)
    mesh = jax.typeof(sharded[0]).sharding.mesh
    shardings = [NamedSharding(mesh, PartitionSpec(*axes)) for axes in infer_result_axes()]
    wrapped = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    return wrapped(*arguments)
