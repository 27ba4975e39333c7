"""Chooses the linear loss's kernel, divides a call into blocks and tasks, and lays out its memory.

As for the row kernels, nothing that affects the bits of a result depends on the thread count.
"""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.cpu import CACHE_LINE
from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.words import encode_float64
from impls.backends.numba.gemm.blocked import choose_pitch
from impls.backends.numba.gemm.dense import TILE_VECTORS
from impls.backends.numba.ir.graph import OperandSignature
from impls.backends.numba.kernels.arguments import LAUNCH_CONFIG_WORDS, LaunchConfig
from impls.backends.numba.kernels.signature import KernelSignature
from impls.backends.numba.launch import numba_threads
from impls.backends.numba.launch.planner import TARGET_TASK_COUNT
from impls.backends.numba.linear.arguments import LinearParameters, LinearSignature, Order
from impls.backends.numba.linear.inputs import LinearLossInputs
from impls.core.dtypes import FLOAT64, INT64
from impls.core.spec import OperandLayout
from impls.core.types import Shape
from impls.ops.linear_blocks import MAX_LOGIT_BYTES

_MAX_BLOCK_ROWS = 256
_TARGET_BLOCK_BYTES = cpu.L2_BYTES // 4
_AMORTIZING_BLOCK_ROWS = 128
"""Enough rows to amortize a pass over a large `dw`, or a jump to the next column of `x`."""
_FEW_CLASSES = 48
"""Up to this many classes, copying `x` takes a noticeable part of the time."""
_DOT_PRODUCT_FEATURES_PER_CLASS = 4
"""From this ratio on, a horizontal sum for each logit is faster than transposing `x`."""
_FEW_FEATURES = 16
_MIN_TASK_LIMIT = 4
"""This many tasks are allowed even if summing their partial results is expensive."""
_MIN_TASK_ROWS = 512
"""With fewer, summing the tasks' partial results takes a noticeable part of the time."""
_MAX_PARTIAL_SUMS_BYTES = 2**22
_VECTOR_FMAS_PER_WORKER = 2**17
_REDUCTION_BYTES_PER_WORKER = 2**18


class _Sizes(NamedTuple):
    """Strides are in bytes. All fields after `rows` are also the first of `LinearParameters`."""

    rows: int
    features: int
    classes: int
    x_row_stride: int
    x_feature_stride: int
    w_class_stride: int
    w_feature_stride: int


class _Options(NamedTuple):
    """Everything else that a plan depends on."""

    x_dtype: np.dtype
    working_dtype: np.dtype
    wrt: tuple[str, ...]
    label_smoothing: float
    ignore_index: int | None
    has_row_scales: bool
    has_weight: bool
    has_bias: bool
    has_center: bool
    has_base_class: bool
    is_summed: bool


class LinearPlan(NamedTuple):
    signature: LinearSignature
    launch: LaunchConfig[int]
    parameters: LinearParameters[int]
    words: np.ndarray
    """`launch` followed by `parameters`."""
    workspace_bytes: int


def plan_linear_loss(inputs: LinearLossInputs, x_strides: Shape, w_strides: Shape) -> LinearPlan:
    """Uses only the shapes and dtypes of the arrays in `inputs`, so they may be abstract."""
    x, w = inputs.x, inputs.w
    sizes = _Sizes._make((*x.shape, w.shape[0], *x_strides, *w_strides))
    options = _Options(
        x_dtype=x.dtype,
        working_dtype=w.dtype,
        wrt=inputs.wrt,
        label_smoothing=inputs.label_smoothing,
        ignore_index=inputs.ignore_index,
        has_row_scales=getattr(inputs.scale, "ndim", 0) > 0,
        has_weight=inputs.weight is not None,
        has_bias=inputs.bias is not None,
        has_center=inputs.center is not None,
        has_base_class=inputs.has_base_class,
        is_summed=inputs.is_summed,
    )
    signature, (rows, features, classes) = _choose_signature(sizes, options), sizes[:3]
    itemsize, lanes, needs_dw = signature.itemsize, signature.lanes, signature.dw_order is not None
    w_bytes, product_count = classes * features * itemsize, 1 + signature.needs_dx + needs_dw
    vector_fmas = rows * (classes + 4) * (features + 16) * product_count // lanes
    block_rows = _choose_block_rows(sizes, signature)
    task_count = max(1, vector_fmas // _VECTOR_FMAS_PER_WORKER)
    if signature.is_class_parallel:
        task_count = worker_count = min(task_count, numba_threads.MAX_THREADS)
        partial_sum_count, block_count = 0, 1
    else:
        task_limit = min(
            TARGET_TASK_COUNT, rows // _MIN_TASK_ROWS, _MAX_PARTIAL_SUMS_BYTES // w_bytes
        )
        task_count = min(task_count, max(task_limit, _MIN_TASK_LIMIT), -(-rows // block_rows))
        task_count = 1 << (task_count.bit_length() - 1)
        block_count = worker_count = min(task_count, numba_threads.MAX_THREADS)
        partial_sum_count = task_count - 1

    padded_features = _round_up(features, lanes)
    row_pitch = choose_pitch(padded_features * itemsize)
    column_pitch = choose_pitch(block_rows * itemsize)
    orders = (signature.x_order, signature.forward_order, signature.dw_order)
    *block_offsets, block_bytes = accumulate(
        (
            8 * block_rows,  # the losses
            block_rows * row_pitch * (Order.ROW_MAJOR in orders),
            padded_features * column_pitch * (Order.COLUMN_MAJOR in orders),
            padded_features * column_pitch * signature.needs_dx,
            (classes + 1) * column_pitch,
        )
    )
    sums_offset = classes * row_pitch * (signature.forward_order is Order.ROW_MAJOR)
    sums_bytes = _round_up(w_bytes * needs_dw + classes * itemsize + 8, CACHE_LINE)
    blocks_offset = sums_offset + partial_sum_count * sums_bytes
    parameters = LinearParameters(
        *sizes[1:],
        encode_float64(options.label_smoothing),
        options.ignore_index or 0,
        min(worker_count, partial_sum_count * sums_bytes // _REDUCTION_BYTES_PER_WORKER),
        *(row_pitch, column_pitch, sums_offset, sums_bytes, blocks_offset, *block_offsets),
    )
    launch = LaunchConfig(*[1] * LAUNCH_CONFIG_WORDS)._replace(
        config_key=0,
        element_count=max(1, vector_fmas),
        row_count=rows,
        task_count=task_count,
        max_workers=worker_count,
        tile_rows=block_rows,
        workspace_stride=block_bytes,
    )
    workspace_bytes = CACHE_LINE + blocks_offset + block_count * block_bytes
    return LinearPlan(signature, launch, parameters, np.array(launch + parameters), workspace_bytes)


def _choose_signature(sizes: _Sizes, options: _Options) -> LinearSignature:
    rows, features, classes, row_stride, feature_stride = sizes[:5]
    w_bytes = classes * features * options.working_dtype.itemsize
    has_few_classes = classes <= _FEW_CLASSES
    is_w_small = w_bytes <= cpu.L2_BYTES // (8 if rows < 2 * _MIN_TASK_ROWS else 2)

    is_matrix = rows > 1 and features > 1
    if abs(feature_stride) <= abs(row_stride) if is_matrix else rows == 1:
        order, major_stride, minor_stride, length = (
            Order.ROW_MAJOR,
            row_stride,
            feature_stride,
            features,
        )
    else:
        order, major_stride, minor_stride, length = (
            Order.COLUMN_MAJOR,
            feature_stride,
            row_stride,
            rows,
        )
    is_strided = minor_stride != options.x_dtype.itemsize
    is_contiguous = not is_strided and major_stride == length * minor_stride
    needs_transform = (
        options.x_dtype != options.working_dtype
        or options.ignore_index is not None
        or options.has_center
    )

    has_long_rows = (
        features >= _DOT_PRODUCT_FEATURES_PER_CLASS * classes and features > _FEW_FEATURES
    )
    dw_order = order if has_few_classes else Order.ROW_MAJOR
    if features <= _FEW_FEATURES:
        dw_order = Order.COLUMN_MAJOR
    return LinearSignature(
        loss=_make_loss_signature(
            options.working_dtype,
            has_row_scales=options.has_row_scales,
            has_weight=options.has_weight,
            has_smoothing=options.label_smoothing != 0,
            has_ignore_index=options.ignore_index is not None,
            has_gradient=bool(options.wrt),
        ),
        x_storage=_get_storage_type(options.x_dtype),
        x_order=order,
        is_x_strided=is_strided,
        reads_x_in_place=is_contiguous and not needs_transform and has_few_classes,
        forward_order=order if has_few_classes and has_long_rows else Order.COLUMN_MAJOR,
        dw_order=dw_order if "w" in options.wrt else None,
        needs_dx="x" in options.wrt,
        needs_dbias="bias" in options.wrt,
        has_bias=options.has_bias,
        has_center=options.has_center,
        has_base_class=options.has_base_class,
        is_summed=options.is_summed,
        is_class_parallel=not (has_few_classes or is_w_small),
    )


def _choose_block_rows(sizes: _Sizes, signature: LinearSignature) -> int:
    """Return the largest multiple of the GEMM tile's width that the cache or memory allows."""
    tile_width, itemsize = TILE_VECTORS * signature.lanes, signature.itemsize
    if signature.is_class_parallel:
        limit = MAX_LOGIT_BYTES // (sizes.classes * itemsize) - CACHE_LINE // itemsize
    else:
        copy_count = 1 + signature.transposes_x + signature.needs_dx
        row_bytes = (copy_count * sizes.features + sizes.classes) * itemsize
        limit = _TARGET_BLOCK_BYTES // row_bytes
        if sizes.classes > _FEW_CLASSES or signature.x_order is Order.COLUMN_MAJOR:
            limit = max(limit, min(_AMORTIZING_BLOCK_ROWS, cpu.L2_BYTES // row_bytes))
    block_rows = max(tile_width, min(_MAX_BLOCK_ROWS, limit) // tile_width * tile_width)
    return min(block_rows, _round_up(sizes.rows, tile_width))


@cache
def _make_loss_signature(
    working_dtype: np.dtype,
    has_row_scales: bool,
    has_weight: bool,
    has_smoothing: bool,
    has_ignore_index: bool,
    has_gradient: bool,
) -> KernelSignature:
    candidates = [
        ("x", OperandLayout.PER_ELEMENT, working_dtype, True),
        ("labels", OperandLayout.PER_ROW, INT64, True),
        ("scale", OperandLayout.PER_ROW if has_row_scales else OperandLayout.SCALAR, FLOAT64, True),
        ("weight", OperandLayout.PER_CLASS, working_dtype, has_weight),
        ("label_smoothing", OperandLayout.SCALAR, FLOAT64, has_smoothing),
        ("ignore_index", OperandLayout.IGNORE_INDEX, INT64, has_ignore_index),
        ("losses", OperandLayout.PER_ROW, FLOAT64, True),
        ("out", OperandLayout.PER_ELEMENT, working_dtype, has_gradient),
    ]
    operands = tuple(
        OperandSignature(name, layout, _get_storage_type(dtype), name in ("losses", "out"))
        for name, layout, dtype, is_present in candidates
        if is_present
    )
    return KernelSignature("cross_entropy", 8 * working_dtype.itemsize, operands, None)


_get_storage_type = cache(StorageType.from_dtype)


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
