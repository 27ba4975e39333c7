"""`ChunkedCall`: a call on Dask arrays, and how the chunks of its operands correspond."""

from collections.abc import Callable
from functools import partial
from math import isnan
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from impls.core.namespace import Ops
from impls.core.spec import ROW_PARAMETER, ROW_VECTOR, SHARED, TOP_K, Operand, OpSpec
from impls.core.types import Arguments, Array, Axes, DType, ShapeDtype
from impls.dispatch.table import get_ops
from impls.ops import OP_SCHEMAS

type Chunks = tuple[tuple[Any, ...], ...]
"""For each axis, the sizes of its chunks. An unknown size is NaN."""

_ASSUMED_SIZE = 2
"""What validation sees of an unknown size. Any size that does not broadcast would do."""


class ChunkedCall(NamedTuple):
    backend_name: str
    spec: OpSpec
    options: dict[str, Any]
    """The arguments that are not arrays, by parameter name."""
    arrays: dict[Operand, Array]
    chunks: Chunks
    """Those of the logits after broadcasting."""

    @classmethod
    def from_arguments(cls, backend_name: str, spec: OpSpec, arguments: Arguments) -> ChunkedCall:
        options = dict(zip(OP_SCHEMAS[spec.op_name].positions, arguments, strict=True))
        arrays = {
            operand: da.asarray(options.pop(get_parameter_name(spec, operand)))
            for operand in spec.inputs
            if operand.is_array
        }
        # Along each axis, the first array that does not broadcast determines the chunks.
        chunks = [(1,)] * spec.ndim
        for operand, array in reversed(arrays.items()):
            axes = _get_aligned_axes(spec, operand, array.ndim)
            for axis, sizes in zip(axes, array.chunks, strict=False):
                if sum(sizes) != 1:
                    chunks[axis] = sizes
        return cls(backend_name, spec, options, arrays, tuple(chunks))

    @property
    def ops(self) -> Ops:
        return get_ops(self.backend_name)

    def map_chunks(
        self, task: Callable[..., object], dtype: DType, chunks: Chunks | None = None
    ) -> Array:
        """Call `task` on each chunk, with the call's arguments by name."""
        spec, operands, next_index = self.spec, [], self.spec.ndim
        for operand, array in self.arrays.items():
            axes = _get_aligned_axes(spec, operand, array.ndim)
            sizes = zip(axes, array.shape, strict=False)
            array_chunks = [(1,) if size == 1 else self.chunks[axis] for axis, size in sizes]
            # Each task gets the whole of any other axis, along an index of its own.
            own_indices = range(next_index, next_index := next_index + array.ndim - len(axes))
            array_chunks += [(size,) for size in array.shape[len(axes) :]]
            operands += [rechunk_known_axes(array, tuple(array_chunks)), (*axes, *own_indices)]
        names = [get_parameter_name(spec, operand) for operand in self.arrays]
        return da.blockwise(
            partial(_call_by_name, task, self.options, names),
            tuple(range(spec.ndim)),
            *operands,
            new_axes=dict.fromkeys(set(range(spec.ndim)).difference(*operands[1::2]), 1),
            adjust_chunks=dict(enumerate(chunks or self.chunks)),
            align_arrays=False,
            token=spec.op_name,
            meta=np.empty((0,) * spec.ndim, dtype),
        )


def rechunk_known_axes(array: Array, chunks: Chunks) -> Array:
    if not any(array.shape):  # `rechunk` ignores an array whose sizes are all 0
        return da.empty(array.shape, dtype=array.dtype, chunks=chunks) if array.ndim else array
    known = {axis: sizes for axis, sizes in enumerate(chunks) if not isnan(sum(sizes))}
    return array.rechunk(
        {axis: sizes for axis, sizes in known.items() if sizes != array.chunks[axis]}
    )


def get_source_axes(spec: OpSpec, operand: Operand) -> Axes:
    """Return the logits' axis for each axis of `operand`, or `~n` for a new axis of size n."""
    if operand.layout is ROW_PARAMETER:
        return tuple(range(spec.ndim))
    return tuple(~n for n in spec.get_shape(operand, tuple(~axis for axis in range(spec.ndim))))


def _get_aligned_axes(spec: OpSpec, operand: Operand, ndim: int) -> Axes:
    """Return the logits' axes along which an input of rank `ndim` lies, after broadcasting."""
    if operand.layout in (TOP_K, ROW_VECTOR):  # all but a last axis of its own
        return tuple(range(spec.ndim - 1))
    axes = () if operand.layout is SHARED else get_source_axes(spec, operand)
    return axes[max(len(axes) - ndim, 0) :]


def get_parameter_name(spec: OpSpec, operand: Operand) -> str:
    assert operand.position is not None
    return OP_SCHEMAS[spec.op_name].parameters[operand.position].name


def unwrap_chunk(chunk: Any) -> Any:
    """Dask nests a chunk in one list for each of its axes that the output lacks."""
    while isinstance(chunk, list):
        [chunk] = chunk
    return chunk


def _call_by_name(
    task: Callable[..., object], options: dict[str, Any], names: list[str], *chunks: object
) -> object:
    return task(**options, **dict(zip(names, map(unwrap_chunk, chunks), strict=True)))


def describe_array(value: object) -> object:
    """Replace a Dask array with what validation may see of it."""
    if not isinstance(value, da.Array):
        return value
    return ShapeDtype(tuple(_ASSUMED_SIZE if isnan(n) else n for n in value.shape), value.dtype)


def check_unknown_sizes(spec: OpSpec, arguments: Arguments) -> None:
    """Chunks of unknown size cannot be rechunked, so they must already correspond."""
    first_seen: dict[int, tuple[str, tuple[bool, int]]] = {}
    for operand in filter(lambda operand: operand.is_array, spec.inputs):
        name, array = get_parameter_name(spec, operand), operand.get_value(arguments)
        if operand.layout is SHARED and isnan(array.size):
            raise ValueError(f"{name} has unknown chunk sizes: call {name}.compute_chunk_sizes()")
        chunks = getattr(array, "chunks", [(size,) for size in array.shape])
        for axis, sizes in zip(_get_aligned_axes(spec, operand, array.ndim), chunks, strict=False):
            is_unknown = isnan(sum(sizes))
            if is_unknown and axis in spec.axes:
                raise ValueError(
                    f"{name} has unknown chunk sizes along axis {axis}, which is reduced: "
                    f"call {name}.compute_chunk_sizes()"
                )
            if sum(sizes) != 1:
                chunking = is_unknown, len(sizes) if is_unknown else 0
                other_name, other_chunking = first_seen.setdefault(axis, (name, chunking))
                if chunking != other_chunking:
                    raise ValueError(
                        f"the chunks of {other_name} and {name} do not match along axis {axis}, "
                        "where some sizes are unknown: call .compute_chunk_sizes()"
                    )
