"""Runs `softmax`, `log_softmax` and `logsumexp` on rows that span chunks, without gathering them.

Each chunk is normalized on its own and then scaled by its fraction of the row's probability. The
fractions come from one maximum and one sum for each chunk, and only those move between workers.
"""

from collections.abc import Callable
from functools import partial
from math import prod

import dask.array as da
import numpy as np

from impls.core.namespace import Ops
from impls.core.spec import PER_ELEMENT, PER_ROW, OperandLayout
from impls.core.types import Array, Axes, DType, OpFunction
from impls.kinds.dask.chunked_call import ChunkedCall, Chunks

_SUPPORTED_OPERANDS = {
    *((name, PER_ELEMENT) for name in ("x", "where", "b", "out")),
    *((name, PER_ROW) for name in ("result", "sign")),
    ("temperature", OperandLayout.SCALAR),
}
_SIGNED_LOG = np.dtype([("result", np.float64), ("sign", np.float64)])


def supports(call: ChunkedCall) -> bool:
    spec = call.spec
    operands = {(operand.name, operand.layout) for operand in spec.inputs + spec.outputs}
    return (
        spec.op_name in _BUILDERS
        and operands <= _SUPPORTED_OPERANDS
        and any(len(call.chunks[axis]) > 1 for axis in spec.axes)
        and prod(map(sum, call.chunks)) != 0
    )


def build_outputs(call: ChunkedCall) -> list[Array]:
    return _BUILDERS[call.spec.op_name](call)


def _build_normalized(is_log: bool, call: ChunkedCall) -> list[Array]:
    spec, ops = call.spec, call.ops
    axes, dtype, temperature = spec.axes, spec.dtype, call.options["temperature"]
    normalize = partial(getattr(ops, spec.op_name), axis=axes, temperature=temperature)
    x = call.map_chunks(partial(_apply_mask, spec.working_dtype), spec.working_dtype)
    local = _map_chunks(normalize, x.dtype, x)
    compute_max, chunks = partial(_compute_max, axes), _get_summary_chunks(call)
    max_logits, max_locals = (
        _gather_rows(axes, _map_chunks(compute_max, np.float64, array, chunks=chunks))
        for array in (x, local)
    )
    compute = _compute_log_fractions if is_log else _compute_fractions
    fractions = _map_chunks(
        partial(compute, ops, normalize, axes), np.float64, max_logits, max_locals
    )
    rescale = partial(_rescale_chunk, np.add if is_log else np.multiply, dtype)
    return [_map_chunks(rescale, dtype, local, fractions.rechunk(dict.fromkeys(axes, 1)))]


def _build_logsumexp(call: ChunkedCall) -> list[Array]:
    """Take the logsumexp of the chunks' logsumexps. Each is stored with its sign in one record."""
    spec, ops = call.spec, call.ops
    axes, dtype = spec.axes, spec.dtype
    summarize = partial(_compute_signed_logsumexp, ops, axes, spec.working_dtype)
    partials = _gather_rows(
        axes, call.map_chunks(summarize, _SIGNED_LOG, _get_summary_chunks(call))
    )
    chunks = tuple((1,) if axis in axes else sizes for axis, sizes in enumerate(call.chunks))
    merged = _map_chunks(
        partial(_merge_logsumexps, ops, axes), _SIGNED_LOG, partials, chunks=chunks
    )
    if not spec.keepdims:  # the arrays of `array.query-planning` have no `squeeze`
        merged = merged[*(0 if axis in axes else slice(None) for axis in range(spec.ndim))]
    returns_sign = len(spec.outputs) > 1
    return [
        _map_chunks(partial(_extract_field, output.name, returns_sign, dtype), dtype, merged)
        for output in spec.outputs
    ]


_BUILDERS: dict[str, Callable[[ChunkedCall], list[Array]]] = {
    "softmax": partial(_build_normalized, False),
    "log_softmax": partial(_build_normalized, True),
    "logsumexp": _build_logsumexp,
}


def _map_chunks(
    function: Callable[..., np.ndarray], dtype: DType, *arrays: Array, chunks: Chunks | None = None
) -> Array:
    meta = np.empty((0,) * arrays[0].ndim, dtype)
    return da.map_blocks(
        function, *arrays, meta=meta, dtype=dtype, chunks=chunks or arrays[0].chunks
    )


def _get_summary_chunks(call: ChunkedCall) -> Chunks:
    """Return the chunks of an array with one number for each chunk of each row."""
    chunks = enumerate(call.chunks)
    return tuple((1,) * len(sizes) if axis in call.spec.axes else sizes for axis, sizes in chunks)


def _gather_rows(axes: Axes, summaries: Array) -> Array:
    return summaries.rechunk(dict.fromkeys(axes, -1))


def _apply_mask(
    dtype: np.dtype, /, x: np.ndarray, where: np.ndarray | None, **options: object
) -> np.ndarray:
    x = np.ma.filled(x.astype(dtype, copy=False), -np.inf)
    return x if where is None else np.where(np.ma.filled(where, False), x, -np.inf)


def _compute_max(axes: Axes, chunk: np.ndarray) -> np.ndarray:
    return chunk.max(axes, keepdims=True, initial=-np.inf).astype(np.float64)


def _compute_fractions(
    ops: Ops, softmax: OpFunction, axes: Axes, max_logits: np.ndarray, max_locals: np.ndarray
) -> np.ndarray:
    """A chunk's largest local probability is 1 over its sum of exponentials."""
    masses = softmax(max_logits) / np.where(max_locals > 0, max_locals, 1)
    total = masses.sum(axes, keepdims=True)
    return masses / np.where(total == 0, 1, total)


def _compute_log_fractions(
    ops: Ops, log_softmax: OpFunction, axes: Axes, max_logits: np.ndarray, max_locals: np.ndarray
) -> np.ndarray:
    log_masses = log_softmax(max_logits) - np.where(max_locals == -np.inf, 0, max_locals)
    return ops.log_softmax(log_masses, axes)


def _rescale_chunk(
    combine: np.ufunc, dtype: np.dtype, local: np.ndarray, fraction: np.ndarray
) -> np.ndarray:
    with np.errstate(all="ignore"):
        return combine(local, fraction.astype(local.dtype)).astype(dtype, copy=False)


def _compute_signed_logsumexp(
    ops: Ops,
    axes: Axes,
    dtype: DType,
    /,
    x: np.ndarray,
    b: np.ndarray | None,
    where: np.ndarray | None = None,
    **options: object,
) -> np.ndarray:
    x = x.astype(dtype, copy=False)
    result, sign = ops.logsumexp(x, axes, b=b, where=where, keepdims=True, return_sign=True)
    records = np.empty(result.shape, _SIGNED_LOG)
    records["result"], records["sign"] = result, sign
    return records


def _merge_logsumexps(ops: Ops, axes: Axes, partials: np.ndarray) -> np.ndarray:
    return _compute_signed_logsumexp(ops, axes, np.float64, partials["result"], partials["sign"])


def _extract_field(
    name: str, returns_sign: bool, dtype: np.dtype, records: np.ndarray
) -> np.ndarray:
    values = records[name] if returns_sign else np.where(records["sign"] < 0, np.nan, records[name])
    with np.errstate(all="ignore"):
        return values.astype(dtype)[()]
