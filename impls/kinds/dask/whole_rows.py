"""Runs any op on Dask arrays: rows are gathered into chunks, and each chunk is one call."""

from functools import partial
from math import isnan, prod
from typing import Any

import dask.array as da
import numpy as np

from impls.core.namespace import ArrayNamespace
from impls.core.spec import PER_ELEMENT, PER_ROW, SHARED, TOTAL, Operand, OperandLayout, OpSpec
from impls.core.types import Array, Axes, DType, Results, unpack_results
from impls.dispatch.table import call_op
from impls.kinds.dask.chunked_call import (
    ChunkedCall,
    Chunks,
    get_parameter_name,
    get_source_axes,
    rechunk_known_axes,
    unwrap_chunk,
)
from impls.ops import OP_SCHEMAS
from impls.ops.targets import compute_mean_denominator


def build_outputs(call: ChunkedCall) -> list[Array]:
    outputs, original_chunks = call.spec.outputs, call.chunks
    call = call._replace(chunks=_get_whole_row_chunks(call))
    sums_rows = any(output.layout in (TOTAL, SHARED) for output in outputs)
    arrays = _build_summed_outputs(call) if sums_rows else _build_chunk_outputs(call)
    return [
        rechunk_known_axes(array, original_chunks) if output.layout is PER_ELEMENT else array
        for output, array in zip(outputs, arrays, strict=True)
    ]


def _get_whole_row_chunks(call: ChunkedCall) -> Chunks:
    """Merge chunks along the reduced axes, and split batch axes to fit `array.chunk-size`."""
    spec = call.spec
    chunks = tuple(
        (sum(sizes),) if axis in spec.axes else sizes for axis, sizes in enumerate(call.chunks)
    )
    shape = tuple(map(max, chunks))
    if isnan(prod(shape)) or not prod(shape):
        return chunks
    outputs = [output for output in spec.outputs if output.layout is not SHARED]
    growth = max(prod(spec.get_shape(output, shape)) // prod(shape) for output in outputs)
    if growth <= 1 and chunks == call.chunks:
        return chunks
    max_chunks = da.core.normalize_chunks(
        tuple(-1 if axis in spec.axes else "auto" for axis in range(spec.ndim)),
        shape,
        dtype=np.dtype((np.void, max(growth, 1) * spec.dtype.itemsize)),
    )
    return tuple(
        tuple(min(step, size - start) for size in sizes for start in range(0, size, step))
        for sizes, step in zip(chunks, map(max, max_chunks), strict=True)
    )


def _build_chunk_outputs(call: ChunkedCall) -> list[Array]:
    """A shared output gets a leading axis for each of the logits', indexed by chunk."""
    spec = call.spec
    results = call.map_chunks(partial(_run_op, call.backend_name, spec.op_name), object)
    sizes = {
        dim: size
        for operand, array in call.arrays.items()
        if operand.layout is SHARED
        for dim, size in zip(operand.dims, array.shape, strict=True)
    }
    return [_extract_output(results, spec, index, sizes) for index in range(len(spec.outputs))]


def _run_op(backend_name: str, op_name: str, /, **arguments: object) -> Results:
    return call_op(
        backend_name, op_name, [arguments[name] for name in OP_SCHEMAS[op_name].positions]
    )


def _extract_output(results: Array, spec: OpSpec, index: int, sizes: dict[str, int]) -> Array:
    """Each chunk of `results` is the tuple that one call returned."""
    output, all_axes = spec.outputs[index], tuple(range(spec.ndim))
    if is_shared := output.layout is SHARED:
        axes = [*all_axes, *(~sizes[dim] for dim in output.dims)]
    else:
        axes = list(get_source_axes(spec, output))
    new_axes = {}
    for position, axis in enumerate(axes):
        if axis < 0 or axis in axes[:position]:
            axes[position] = spec.ndim + position
            new_axes[axes[position]] = ~axis if axis < 0 else results.shape[axis]
    return da.blockwise(
        partial(_get_result, index, all_axes if is_shared else ()),
        tuple(axes),
        results,
        all_axes,
        new_axes=new_axes,
        adjust_chunks=dict.fromkeys(all_axes, 1) if is_shared else None,
        align_arrays=False,
        token=f"{spec.op_name}-{output.name}",
        meta=np.empty((0,) * len(axes), output.dtype),
    )


def _get_result(index: int, inserted_axes: Axes, results: Results) -> np.ndarray:
    result = unpack_results(unwrap_chunk(results))[index]
    return np.expand_dims(result, inserted_axes) if inserted_axes else result


def _build_summed_outputs(call: ChunkedCall) -> list[Array]:
    """Chunks give unreduced results in the working dtype, which are scaled, summed and rounded."""
    spec, parameters = call.spec, OP_SCHEMAS[call.spec.op_name].parameters
    unreduced_outputs = tuple(
        output._replace(
            layout=PER_ROW if output.layout is TOTAL else output.layout, dtype=spec.working_dtype
        )
        for output in spec.outputs
    )
    widened = {
        operand: array.astype(spec.working_dtype)
        for operand, array in call.arrays.items()
        if parameters[operand.position or 0].promotes
    }
    unreduced = call._replace(
        spec=spec._replace(outputs=unreduced_outputs),
        options=call.options | {"reduction": "none", "dtype": None},
        arrays=call.arrays | widened,
    )
    is_mean = any(operand.layout is OperandLayout.MEAN_SCALE for operand in spec.inputs)
    denominator = _build_mean_denominator(call) if is_mean else 1.0
    return [
        _reduce_output(output, array, denominator, spec.ndim)
        for output, array in zip(spec.outputs, _build_chunk_outputs(unreduced), strict=True)
    ]


def _reduce_output(output: Operand, array: Array, denominator: Array | float, ndim: int) -> Array:
    if output.layout is TOTAL:
        array, denominator = _build_sum(_build_quotient(array, denominator, np.float64)), 1.0
    elif output.layout is SHARED:
        array = _build_sum(array, tuple(range(ndim)))
    return _build_quotient(array, denominator, output.dtype)


def _build_quotient(array: Array, denominator: Array | float, dtype: DType) -> Array:
    meta = np.empty((0,) * array.ndim, dtype)
    return da.map_blocks(partial(_divide_chunk, dtype), array, denominator, meta=meta)


@np.errstate(all="ignore")
def _divide_chunk(dtype: DType, chunk: np.ndarray, denominator: float) -> np.ndarray:
    scale = 1 / np.float64(denominator) if denominator else 0.0
    return np.multiply(chunk, scale, out=np.empty_like(chunk, dtype), casting="unsafe")[()]


def _build_sum(array: Array, axes: Axes | None = None) -> Array:
    return da.reduction(array, _sum_chunk, _sum_chunk, axes, dtype=array.dtype, name="total")


def _sum_chunk(chunk: Array, axis: Axes, keepdims: bool) -> np.ndarray:
    with np.errstate(all="ignore"):
        return chunk.sum(axis, keepdims=keepdims)


def _build_mean_denominator(call: ChunkedCall) -> Array:
    """It does not depend on the logits, or Dask would hold all of them until it is known."""
    spec = call.spec
    if "target" not in OP_SCHEMAS[spec.op_name].positions:  # a mean over rows
        x = call.arrays[spec.logits]
        if not isnan(row_count := prod(x.shape[:-1])):
            return float(row_count)
        return _build_sum(da.ones_like(x[..., :1], np.float64))
    arrays = {
        operand: array
        for operand, array in call.arrays.items()
        if get_parameter_name(spec, operand) in ("target", "weight")
    }
    has_labels = any(operand.name == "labels" for operand in arrays)
    task = partial(_compute_chunk_denominator, spec.ndim, None if has_labels else spec.axes[0])
    unit_chunks = tuple((1,) * len(sizes) for sizes in call.chunks)
    return _build_sum(call._replace(arrays=arrays).map_chunks(task, np.float64, unit_chunks))


def _compute_chunk_denominator(
    ndim: int, class_axis: int | None, /, target: np.ndarray, **arguments: Any
) -> np.ndarray:
    xp, options = ArrayNamespace(np), (arguments["weight"], arguments["ignore_index"])
    with np.errstate(all="ignore"):
        denominator = compute_mean_denominator(
            xp, np.asarray(target), class_axis, *options, np.float64
        )
    return np.full((1,) * ndim, denominator, np.float64)
