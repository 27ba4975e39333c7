"""The linear ops: a row op of `x @ w.T + bias`, which never holds all the logits.

Each has a second op that takes `wrt` and returns gradients. A backward pass calls it, or for a loss
that is being differentiated, the forward pass does.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from math import inf, prod
from typing import Any

from impls.core.autodiff import BackwardCall, differentiate_decomposition
from impls.core.namespace import ArrayNamespace
from impls.core.parameters import (
    Features,
    GradientNames,
    LayerWeights,
    LossScale,
    OtherFeatures,
    Reduction,
)
from impls.core.schema import GradientFusion, Gradients, OpSchema, Output, Parameter
from impls.core.spec import OpSpec
from impls.core.types import Arguments, Array, DType, Shape, unpack_results
from impls.ops.common import SOFTCAP, TEMPERATURE, WIDE_DTYPE
from impls.ops.cross_entropy import LOSS_OPTIONS, LOSSES
from impls.ops.information import DIVERGENCE_VJP_NAMES
from impls.ops.linear_blocks import LinearCall
from impls.ops.log_probs import (
    IGNORE_INDEX,
    LOG_PROBS_OUTPUTS,
    OUTPUT_GRADIENTS,
    RETURN_ENTROPY,
    TARGET,
)
from impls.ops.targets import compute_mean_denominator, invert_denominator

type _Outs = Mapping[int, Array | None]
type _Rows = Mapping[str, Any]
type _BlockResults = tuple[list[Array], Sequence[Array]]


def get_gradient_names(spec: OpSpec) -> tuple[str, ...]:
    """Return the parameters whose gradients are among the outputs of a loss's `spec`."""
    return tuple(output.name.removeprefix("d") for output in spec.outputs[1:])


def compute_row_scale(
    xp: ArrayNamespace,
    labels: Array,
    weight: Array | None,
    ignore_index: int | None,
    reduction: str,
    loss_scale: Array | None,
    dtype: DType,
) -> Array | float:
    """Return the factor of each row's loss and gradients: a scalar, or shaped like `labels`."""
    denominator: Array = 1
    if reduction == "mean":
        denominator = compute_mean_denominator(xp, labels, None, weight, ignore_index, dtype)
    return _divide_loss_scale(xp, loss_scale, denominator, labels.shape, dtype)


def _divide_loss_scale(
    xp: ArrayNamespace, loss_scale: Array | None, denominator: Array, shape: Shape, dtype: DType
) -> Array | float:
    scale: Array = invert_denominator(xp, denominator)
    if loss_scale is None:
        return scale
    scale = xp.astype(loss_scale, dtype) * scale
    return scale if scale.shape in ((), shape) else xp.broadcast_to(scale, shape)


def _reduce_losses(call: LinearCall, losses: Array) -> Array:
    is_summed = call.arguments["reduction"] != "none"
    return call.xp.astype(losses.sum() if is_summed else losses, call.result_dtype)


def _decompose_cross_entropy(call: LinearCall) -> list[Array]:
    xp, arguments = call.xp, call.arguments

    def compute_rows(logits: Sequence[Array], outs: _Outs, rows: _Rows) -> _BlockResults:
        options = ["none" if item.name == "reduction" else rows[item.name] for item in LOSS_OPTIONS]
        values = (*logits, rows["target"], -1, *options, None, None, *outs.values())
        results = xp.call_op("cross_entropy_and_grad" if outs else "cross_entropy", values)
        losses, *gradients = unpack_results(results)
        return [losses], gradients

    scale = compute_row_scale(
        xp,
        arguments["target"],
        arguments["weight"],
        arguments["ignore_index"],
        arguments["reduction"],
        arguments.get("loss_scale"),
        call.working_dtype,
    )
    [losses], gradients = call.run(compute_rows, ["target"], scale)
    return [_reduce_losses(call, losses), *gradients]


def _decompose_divergence(call: LinearCall) -> list[Array]:
    xp, arguments = call.xp, call.arguments

    def compute_rows(logits: Sequence[Array], outs: _Outs, rows: _Rows) -> _BlockResults:
        options = (-1, rows["temperature"], rows["softcap"])
        losses = xp.call_op("capped_kl_divergence", (*logits, *options))
        g, names = xp.astype(losses != inf, losses.dtype), [*DIVERGENCE_VJP_NAMES.values()]
        return [losses], [
            xp.call_op(names[index], (*logits, g, *options, None, out))
            for index, out in outs.items()
        ]

    denominator = prod(call.batch_shape) if arguments["reduction"] == "mean" else 1
    scale = _divide_loss_scale(
        xp, arguments.get("loss_scale"), denominator, call.batch_shape, call.working_dtype
    )
    [losses], gradients = call.run(compute_rows, [], scale)
    return [_reduce_losses(call, losses), *gradients]


def _get_log_probs_options(rows: _Rows) -> Arguments:
    return -1, rows["temperature"], rows["softcap"], None, rows["ignore_index"]


def _decompose_log_probs(call: LinearCall) -> list[Array]:
    def compute_rows(logits: Sequence[Array], outs: _Outs, rows: _Rows) -> _BlockResults:
        values = (*logits, rows["target"], *_get_log_probs_options(rows), rows["return_entropy"])
        return [*unpack_results(call.xp.call_op("log_probs", (*values, None)))], []

    outputs, _ = call.run(compute_rows, ["target"])
    return [call.xp.astype(output, call.result_dtype) for output in outputs]


def _decompose_log_probs_vjp(call: LinearCall) -> list[Array]:
    per_row_names = ["target", *(parameter.name for parameter in OUTPUT_GRADIENTS)]

    def compute_rows(logits: Sequence[Array], outs: _Outs, rows: _Rows) -> _BlockResults:
        values = (*logits, *map(rows.get, per_row_names), *_get_log_probs_options(rows), outs[0])
        return [], [call.xp.call_op("log_probs_vjp", values)]

    return call.run(compute_rows, per_row_names)[1]


def _are_layer_names(schema: OpSchema, names: Collection[str]) -> bool:
    return set(names) <= {output.gradient_of for output in schema.outputs}


def _can_scale(xp: ArrayNamespace, reduction: str, gradients: Sequence[Array | None]) -> bool:
    """Return whether a backward pass can just multiply `gradients` by that of the loss.

    Per-row losses need a factor for each row, and float16 underflows before a scaled loss lifts it.
    """
    are_usable = (gradient is not None and gradient.dtype != xp.float16 for gradient in gradients)
    return reduction != "none" and all(are_usable)


def _differentiate_loss(xp: ArrayNamespace, call: BackwardCall) -> Gradients:
    """The rule of a loss, and of its fused op."""
    schema, arguments, needs_grad = call.schema, call.arguments, call.needs_grad
    fused = _SCHEMAS[schema.fusion.op_name] if schema.fusion else schema
    grad_losses = call.grad_outputs["losses"]
    grad_outputs = {
        name: gradient
        for name, gradient in call.grad_outputs.items()
        if name == "losses" or gradient is not None
    }
    saved = [call.gradients.get(name) for name in needs_grad]
    if len(grad_outputs) > 1 or not _are_layer_names(fused, needs_grad):
        # Second derivatives, and those with respect to the options.
        wrt = {"wrt": tuple(name.removeprefix("d") for name in [*grad_outputs][1:])}
        call = call._replace(arguments=arguments | wrt, grad_outputs=grad_outputs)
        yield from differentiate_decomposition(xp, call._replace(schema=fused))
    elif _can_scale(xp, arguments["reduction"], saved):
        for name, gradient in zip(needs_grad, saved, strict=True):
            yield name, xp.scale_saved_gradient(gradient, grad_losses)
    else:
        loss_scale = arguments.get("loss_scale")
        arguments = arguments | {
            "reduction": "sum" if arguments["reduction"] == "none" else arguments["reduction"],
            "wrt": tuple(needs_grad),
            "loss_scale": grad_losses if loss_scale is None else grad_losses * loss_scale,
        }
        yield from zip(needs_grad, xp.call_op(fused.name, [*arguments.values()])[1:], strict=True)


def _get_fused_arguments(
    fused: OpSchema, xp: ArrayNamespace, arguments: Arguments, needs_grad: Collection[str]
) -> Arguments | None:
    if not _are_layer_names(fused, needs_grad):
        return None
    inputs = [arguments[fused.positions[name]] for name in needs_grad]  # for the gradients' dtypes
    can_scale = _can_scale(xp, arguments[fused.positions["reduction"]], inputs)
    return (tuple(needs_grad), None) if can_scale else None


def _differentiate_log_probs(xp: ArrayNamespace, call: BackwardCall) -> Gradients:
    vjp = _SCHEMAS["linear_log_probs_vjp"]
    if _are_layer_names(vjp, call.needs_grad):
        gradients = unpack_results(xp.call_op(vjp.name, call.make_vjp_arguments(vjp)))
        yield from zip(call.needs_grad, gradients, strict=True)
    else:
        yield from differentiate_decomposition(xp, call)


def _make_schema(
    name: str,
    parameters: Sequence[Parameter],
    outputs: Sequence[Output],
    decompose: Callable[[LinearCall], list[Array]],
    **fields: Any,
) -> OpSchema:
    """If `parameters` include `wrt`, the gradient of each layer argument follows `outputs`."""
    names = [parameter.name for parameter in parameters]
    gradients = [
        Output(f"d{item.name}", " ".join(item.dims), only_if="wrt", gradient_of=item.name)
        for item in parameters
        if item.promotes and WRT in parameters
    ]

    def decompose_by_name(xp: ArrayNamespace, *values: object) -> list[Array]:
        return decompose(LinearCall(xp, dict(zip(names, values, strict=False))))

    outputs = [*outputs, *gradients]
    return OpSchema(name, parameters, outputs, decomposition=decompose_by_name, **fields)


def _make_loss_schemas(
    name: str,
    parameters: Sequence[Parameter],
    decompose: Callable[[LinearCall], list[Array]],
    is_fused_internal: bool,
) -> tuple[OpSchema, OpSchema]:
    make = partial(_make_schema, outputs=[LOSSES], decompose=decompose, vjp=_differentiate_loss)
    fused = make(
        f"{name}_and_grad",
        (*parameters, WRT, LossScale("loss_scale", "*batch")),
        kernel_name=name,
        is_internal=is_fused_internal,
    )
    fusion = GradientFusion(fused.name, partial(_get_fused_arguments, fused))
    return make(name, parameters, fusion=fusion), fused


WRT = GradientNames("wrt")
_X, _W = Features("x", "*batch features"), LayerWeights("w", "classes features")
_BIAS = LayerWeights("bias", "classes", is_optional=True)
_LOG_PROBS_PARAMETERS = (_X, _W, TARGET, _BIAS, TEMPERATURE, SOFTCAP, IGNORE_INDEX)

SCHEMAS = (
    *_make_loss_schemas(
        "linear_cross_entropy",
        (_X, _W, TARGET, _BIAS, *LOSS_OPTIONS, WIDE_DTYPE),
        _decompose_cross_entropy,
        is_fused_internal=False,
    ),
    _make_schema(
        "linear_log_probs",
        (*_LOG_PROBS_PARAMETERS, RETURN_ENTROPY, WIDE_DTYPE),
        LOG_PROBS_OUTPUTS,
        _decompose_log_probs,
        vjp=_differentiate_log_probs,
    ),
    _make_schema(
        "linear_log_probs_vjp",
        (*_LOG_PROBS_PARAMETERS, WIDE_DTYPE, *OUTPUT_GRADIENTS, WRT),
        [],
        _decompose_log_probs_vjp,
        vjp=differentiate_decomposition,
        is_internal=True,
    ),
    *_make_loss_schemas(
        "linear_kl_divergence",
        (
            _X,
            _W,
            OtherFeatures("other_x", "*batch other_features"),
            LayerWeights("other_w", "classes other_features"),
            _BIAS,
            LayerWeights("other_bias", "classes", is_optional=True),
            TEMPERATURE,
            SOFTCAP,
            Reduction("reduction"),
            WIDE_DTYPE,
        ),
        _decompose_divergence,
        is_fused_internal=True,
    ),
)
_SCHEMAS = {schema.name: schema for schema in SCHEMAS}
