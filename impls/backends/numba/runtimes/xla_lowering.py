"""Traces an op as an XLA custom call: arranges its operands, and builds its attribute."""

from collections.abc import Sequence

import numpy as np

from impls.backends.numba.linear.inputs import LinearLossInputs
from impls.backends.numba.linear.planner import plan_linear_loss
from impls.backends.numba.runtimes.xla import (
    build_attribute,
    build_linear_attribute,
    build_segment_attribute,
)
from impls.backends.numba.segments.planner import SegmentPlanner
from impls.core.backend import XlaCustomCall
from impls.core.dtypes import FLOAT64, INT64
from impls.core.namespace import ArrayNamespace
from impls.core.spec import OpSpec
from impls.core.types import Arguments, Array, ShapeDtype
from impls.ops.linear import compute_row_scale, get_gradient_names
from impls.ops.linear_blocks import LAYERS
from impls.ops.targets import get_ignore_index, wrap_to_int64


def lower_row_op(
    spec: OpSpec, arguments: Arguments, result_types: Sequence[ShapeDtype], emit_call: XlaCustomCall
) -> Sequence[Array] | None:
    traced = [operand for operand in spec.inputs if hasattr(operand.get_value(arguments), "dtype")]
    attribute = build_attribute(spec, arguments, [result.shape for result in result_types], traced)
    if attribute is None:
        return None
    traced.sort(key=lambda operand: not operand.is_array)
    return emit_call(attribute, [operand.get_value(arguments) for operand in traced], result_types)


def lower_segment_op(
    xp: ArrayNamespace,
    spec: OpSpec,
    arguments: Arguments,
    result_types: Sequence[ShapeDtype],
    emit_call: XlaCustomCall,
) -> Sequence[Array] | None:
    planner, shape = SegmentPlanner(spec), arguments[0].shape
    ids, id_limit = planner.ids.get_value(arguments), planner.get_id_limit(arguments)
    if id_limit == 0:
        return None
    if planner.is_reduction and id_limit > np.iinfo(ids.dtype).max:
        ids = ids.astype(INT64)  # the kernel gives the dropped elements the id `id_limit`
    inputs = [xp.broadcast_to(operand.get_value(arguments), shape) for operand in planner.arrays]
    scalars = [
        xp.asarray(item.get_value(arguments), spec.working_dtype) for item in planner.scalars
    ]
    plan, [result] = planner.plan_call(shape, ids, id_limit, drops_ids=True), result_types
    attribute = build_segment_attribute(plan, result.size * result.dtype.itemsize)
    return emit_call(attribute, [ids, *inputs, *scalars], result_types)


def lower_linear_loss(
    xp: ArrayNamespace,
    spec: OpSpec,
    arguments: Arguments,
    result_types: Sequence[ShapeDtype],
    emit_call: XlaCustomCall,
) -> Sequence[Array]:
    x, w, target, bias, weight, label_smoothing, _, reduction = arguments[:8]
    wrt, ignore_index = get_gradient_names(spec), wrap_to_int64(get_ignore_index(spec))
    dtype, labels, loss_scale = (
        spec.working_dtype,
        target.astype(INT64),
        arguments[-1] if wrt else None,
    )
    x, w = x.reshape(-1, x.shape[-1]), w.astype(dtype)
    bias, weight = (None if array is None else array.astype(dtype) for array in (bias, weight))
    scale = compute_row_scale(xp, labels, weight, ignore_index, reduction, loss_scale, FLOAT64)
    scale, is_summed = xp.asarray(scale, FLOAT64), reduction != "none"
    options = (label_smoothing, ignore_index, scale, wrt, spec.framework, is_summed)
    strides = [(array.shape[1] * array.itemsize, array.itemsize) for array in (x, w)]
    plan = plan_linear_loss(LinearLossInputs(x, w, labels, bias, weight, *options), *strides)

    # The custom call has every member of `LinearArrays`, and an unused one is empty.
    operands = [x, w, labels, bias, weight, None, scale]
    operands = [xp.zeros(0) if operand is None else operand for operand in operands]
    layer: dict[str, Array] = dict(zip(LAYERS[0], (x, w, bias), strict=True))
    buffers = [
        ShapeDtype(() if is_summed else x.shape[:1], FLOAT64),
        *(
            ShapeDtype(array.shape, array.dtype) if name in wrt else ShapeDtype((0,), FLOAT64)
            for name, array in layer.items()
        ),
        ShapeDtype((plan.workspace_bytes,), np.dtype(np.uint8)),
    ]
    sizes = [buffer.size * buffer.dtype.itemsize for buffer in buffers]
    *outputs, _ = emit_call(build_linear_attribute(plan, sizes), operands, buffers)
    pairs = zip([output for output in outputs if output.size], result_types, strict=True)
    return [output.astype(result.dtype).reshape(result.shape) for output, result in pairs]
