"""`cross_entropy` and `cross_entropy_and_grad`."""

from collections.abc import Collection, Sequence
from functools import partial
from math import inf
from typing import Any

from impls.core.autodiff import differentiate_function
from impls.core.namespace import ArrayNamespace
from impls.core.parameters import (
    ClassWeights,
    IgnoreIndex,
    LabelSmoothing,
    Out,
    Reduction,
    Target,
    ZLoss,
)
from impls.core.schema import GradientFusion, Gradients, OpSchema, Output
from impls.core.types import Arguments, Array, OpFunction, unpack_results
from impls.ops.common import (
    GRADIENT_OUTPUT,
    SINGLE_AXIS,
    SOFTCAP,
    TEMPERATURE,
    WHERE,
    WIDE_DTYPE,
    TemperatureArgument,
    X,
)
from impls.ops.jacobian import subtract_expectation
from impls.ops.softcap import cap_logits
from impls.ops.targets import (
    align_with_axis,
    compute_mean_denominator,
    compute_row_weights,
    encode_one_hot,
    find_kept_rows,
    invert_denominator,
)


def _decompose_cross_entropy(
    has_gradient: bool,
    xp: ArrayNamespace,
    x: Array,
    target: Array,
    axis: int,
    weight: Array | None,
    label_smoothing: float,
    ignore_index: int | None,
    reduction: str,
    temperature: TemperatureArgument,
    softcap: float | None,
    z_loss: float,
    where: Array | None,
    dtype: object,
    out: Array | None = None,
) -> Sequence[Array]:
    """Add `softcap` and `z_loss` to the loss that lacks them."""
    axis, has_labels = axis % x.ndim, target.ndim != x.ndim
    loss_dtype = xp.get_working_dtype(x.dtype) if dtype is None else xp.parse_dtype(dtype)
    working_dtype, axes = xp.get_working_dtype(x.dtype, loss_dtype), (axis,)
    is_kept = find_kept_rows(xp, target, ignore_index) if has_labels else None
    row_mask = None if is_kept is None else xp.expand_rows(is_kept, axes)
    capped, cap_derivative = cap_logits(xp, xp.astype(x, working_dtype), softcap, where, row_mask)
    options = (weight, label_smoothing, ignore_index, reduction, temperature, None, 0.0, None, None)
    if has_gradient:
        loss, dx = xp.call_op("cross_entropy_and_grad", (capped, target, axis, *options, None))
    else:
        loss = xp.call_op("cross_entropy", (capped, target, axis, *options))
    if z_loss:
        targets = (xp, target, None if has_labels else axis, weight, ignore_index, working_dtype)
        factor = z_loss * compute_row_weights(*targets)
        if reduction == "mean":
            factor = factor * invert_denominator(xp, compute_mean_denominator(*targets))
        y, log_total = xp.ops.softmax(capped, axis, temperature=temperature, return_logsumexp=True)
        finite_total = xp.replace_inf_with_zero(log_total)
        terms = xp.where(
            xp.isinf(log_total) & (factor != 0), inf, factor * finite_total * finite_total
        )
        loss = loss + (terms if reduction == "none" else terms.sum())
        if has_gradient:
            dx = dx + y * xp.expand_rows(2 * factor * finite_total, axes) / temperature
    loss = xp.astype(loss, loss_dtype)
    return [loss, xp.astype(dx * cap_derivative, x.dtype)] if has_gradient else [loss]


def _differentiate_cross_entropy(
    xp: ArrayNamespace,
    grad_losses: Array | None,
    grad_out: Array | None,
    x: Array,
    target: Array,
    axis: int,
    weight: Array | None,
    label_smoothing: float,
    ignore_index: int | None,
    reduction: str,
    temperature: TemperatureArgument,
    softcap: float | None,
    z_loss: float,
    where: Array | None,
    dtype: object,
    out: Array | None,
    needs_grad: Sequence[str],
) -> Gradients:
    """`out` is the gradient that `cross_entropy_and_grad` returned, if that was the op."""
    axis %= x.ndim
    axes = (axis,)
    options = (
        weight,
        label_smoothing,
        ignore_index,
        reduction,
        temperature,
        softcap,
        z_loss,
        where,
    )
    if (softcap or z_loss) and (grad_out is not None or needs_grad != ["x"]):
        names, values = _FUSED_SCHEMA.positions, (x, target, axis, *options, dtype, None)
        yield from differentiate_function(
            xp,
            partial(_decompose_cross_entropy, grad_out is not None, xp),
            dict(zip(names, values, strict=True)),
            needs_grad,
            [grad_losses] if grad_out is None else [grad_losses, grad_out],
        )
        return
    has_labels = target.ndim != x.ndim
    is_plain = has_labels and weight is None and not (label_smoothing or z_loss)
    if x.dtype == xp.float16 and is_plain and grad_out is None and needs_grad == ["x"]:
        # This kernel scales the gradient before it rounds, with no float32 copy of the logits.
        factor = -xp.widen(grad_losses)
        if reduction == "mean":
            row_count = compute_mean_denominator(xp, target, None, None, ignore_index, factor.dtype)
            factor = factor * invert_denominator(xp, row_count)
        inputs = (x, target, xp.broadcast_to(factor, target.shape), None, axis, temperature)
        yield "x", xp.call_op("log_probs_vjp", (*inputs, softcap, where, ignore_index, None))
        return
    g = 0 if grad_losses is None else xp.expand_rows(grad_losses, axes)
    if out is None or out.dtype == xp.float16:  # it underflows where a scaled loss would not
        arguments = (xp.widen(x), target, axis, *options, None, None)
        out = xp.call_op("cross_entropy_and_grad", arguments)[1]
    if grad_out is None:
        yield "x", xp.scale_saved_gradient(out, g)

    # With u = class_weights * smoothed, a row's loss is -scale * sum(u * log_y).
    x = xp.widen(x)
    class_weights = (
        1 if weight is None else align_with_axis(xp.astype(weight, x.dtype), axis, x.ndim)
    )
    is_kept = find_kept_rows(xp, target, ignore_index) if has_labels else None
    t = encode_one_hot(xp, target, is_kept, x, axis) if has_labels else xp.astype(target, x.dtype)
    is_kept = None if is_kept is None else xp.expand_rows(is_kept, axes)
    x = x if where is None else xp.where(where, x, -inf)
    y = xp.ops.softmax(x, axis, temperature=temperature, where=is_kept)
    log_y = xp.replace_inf_with_zero(
        xp.ops.log_softmax(x, axis, temperature=temperature, where=is_kept)
    )
    is_unmasked = (x != -inf) if is_kept is None else (x != -inf) & is_kept
    unmasked = xp.astype(is_unmasked, x.dtype)
    class_count = xp.sum_rows(unmasked, axes)
    uniform = unmasked / xp.where(class_count == 0, 1, class_count)
    smoothed = (1 - label_smoothing) * t + label_smoothing * uniform
    scale = invert_denominator(xp, (t * class_weights).sum()) if reduction == "mean" else 1
    du = -g * log_y
    d_temperature = du * out
    if grad_out is not None:
        grad_out = xp.where(is_unmasked, xp.widen(grad_out), 0)
        row_weight = xp.sum_rows(class_weights * smoothed, axes) * scale
        hessian_product = row_weight * xp.ops.softmax_vjp(
            y, grad_out, axis, temperature=temperature
        )
        yield "x", out * g + hessian_product / temperature
        d_temperature = d_temperature - (hessian_product * log_y + grad_out * out) / temperature
        centered = subtract_expectation(xp, grad_out, y, axes)
        du = du - xp.where(is_unmasked, centered, -xp.sum_rows(y * grad_out, axes)) / temperature
    yield "temperature", d_temperature

    d_denominator = 0
    if reduction == "mean":
        loss = -(class_weights * smoothed * log_y).sum() * scale
        d_denominator = -(g * loss + (0 if grad_out is None else (grad_out * out).sum()))
    yield "target", (du * (1 - label_smoothing) + d_denominator) * class_weights * scale
    yield "weight", xp.moveaxis((du * smoothed + d_denominator * t) * scale, axis, -1)


def _get_fused_arguments(
    xp: ArrayNamespace, arguments: Arguments, needs_grad: Collection[str]
) -> Arguments | None:
    """A float16 gradient would have to be recomputed in the backward pass anyway."""
    return None if arguments[0].dtype == xp.float16 else (None,)


def _call_batched(
    xp: ArrayNamespace,
    function: OpFunction,
    x: Array,
    reduction: str,
    dtype: object,
    **options: Any,
) -> Sequence[Array]:
    """Reduce each index of axis 0, which is the axis of `vmap`, separately."""
    if reduction == "none":
        return unpack_results(function(x, reduction=reduction, dtype=dtype, **options))
    loss_dtype = xp.get_working_dtype(x.dtype) if dtype is None else xp.parse_dtype(dtype)
    wide_x = xp.astype(x, xp.get_working_dtype(x.dtype, loss_dtype))
    losses, *gradients = unpack_results(function(wide_x, reduction="none", **options))
    outputs = [xp.sum_rows(losses, tuple(range(1, losses.ndim))).reshape(x.shape[:1]), *gradients]
    if reduction == "mean":
        target, weight, ignore_index = options["target"], options["weight"], options["ignore_index"]
        class_axis = options["axis"] if target.ndim == x.ndim else None
        denominator = compute_mean_denominator(
            xp, target, class_axis, weight, ignore_index, wide_x.dtype, outer_ndim=1
        )
        scale: Array = invert_denominator(xp, denominator)
        outputs = [
            output
            * (align_with_axis(scale, 0, output.ndim) if getattr(scale, "ndim", 0) else scale)
            for output in outputs
        ]
    return tuple(map(xp.astype, outputs, (loss_dtype, x.dtype), strict=False))


LOSS_OPTIONS = (
    ClassWeights("weight", "classes"),
    LabelSmoothing("label_smoothing"),
    IgnoreIndex("ignore_index"),
    Reduction("reduction"),
    TEMPERATURE,
    SOFTCAP,
    ZLoss("z_loss"),
)
LOSSES = Output("losses", "*batch")
_PARAMETERS = (X, Target("target", "*batch"), SINGLE_AXIS, *LOSS_OPTIONS, WHERE, WIDE_DTYPE)
_FUSED_SCHEMA = OpSchema(
    "cross_entropy_and_grad",
    (*_PARAMETERS, Out(GRADIENT_OUTPUT)),
    [LOSSES, GRADIENT_OUTPUT],
    _differentiate_cross_entropy,
    kernel_name="cross_entropy",
    prepass="mean_denominator",
    decomposition=partial(_decompose_cross_entropy, True),
    call_batched=_call_batched,
)

SCHEMAS = (
    OpSchema(
        "cross_entropy",
        _PARAMETERS,
        [LOSSES],
        _differentiate_cross_entropy,
        prepass="mean_denominator",
        decomposition=partial(_decompose_cross_entropy, False),
        fusion=GradientFusion(_FUSED_SCHEMA.name, _get_fused_arguments),
        call_batched=_call_batched,
    ),
    _FUSED_SCHEMA,
)
