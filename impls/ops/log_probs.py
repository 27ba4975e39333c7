"""`log_probs`, and the op for its backward pass."""

from collections.abc import Sequence

from impls.core.autodiff import BackwardCall, differentiate_decomposition
from impls.core.namespace import ArrayNamespace
from impls.core.parameters import Flag, IgnoreIndex, Labels, Out, RowGradient
from impls.core.schema import Gradients, OpSchema, Output
from impls.core.types import Array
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
from impls.ops.softcap import cap_logits
from impls.ops.targets import find_kept_rows


def _cap_kept_rows(
    xp: ArrayNamespace,
    x: Array,
    target: Array,
    axis: int,
    softcap: float | None,
    where: Array | None,
    ignore_index: int | None,
) -> tuple[Array, Array | float]:
    """An ignored row becomes fully masked."""
    is_kept = find_kept_rows(xp, target, ignore_index)
    is_kept = None if is_kept is None else xp.expand_rows(is_kept, (axis % x.ndim,))
    return cap_logits(xp, x, softcap, where, is_kept)


def _decompose_log_probs(
    xp: ArrayNamespace,
    x: Array,
    target: Array,
    axis: int,
    temperature: TemperatureArgument,
    softcap: float | None,
    where: Array | None,
    ignore_index: int | None,
    return_entropy: bool,
    dtype: object,
) -> Sequence[Array]:
    dtype = xp.get_working_dtype(x.dtype) if dtype is None else xp.parse_dtype(dtype)
    if softcap is not None or (return_entropy and ignore_index is not None):
        x = xp.astype(x, xp.get_working_dtype(x.dtype, dtype))
        x, where = _cap_kept_rows(xp, x, target, axis, softcap, where, ignore_index)[0], None
    options = {"temperature": temperature, "where": where, "dtype": dtype}
    losses = xp.ops.cross_entropy(
        x, target, axis, ignore_index=ignore_index, reduction="none", **options
    )
    log_probs = xp.astype(0 - losses, dtype)  # NumPy would widen a bfloat16
    return [log_probs, xp.ops.entropy(x, axis, **options)] if return_entropy else [log_probs]


def _decompose_vjp(
    xp: ArrayNamespace,
    x: Array,
    target: Array,
    grad_log_probs: Array | None,
    grad_entropy: Array | None,
    axis: int,
    temperature: TemperatureArgument,
    softcap: float | None,
    where: Array | None,
    ignore_index: int | None,
    out: Array | None,
) -> Sequence[Array]:
    capped, cap_derivative = _cap_kept_rows(xp, x, target, axis, softcap, where, ignore_index)
    dx = 0
    if grad_log_probs is not None:
        _, gradient = xp.ops.cross_entropy_and_grad(
            capped,
            target,
            axis,
            ignore_index=ignore_index,
            reduction="none",
            temperature=temperature,
        )
        dx = dx - gradient * xp.expand_rows(grad_log_probs, (axis % x.ndim,))
    if grad_entropy is not None:
        dx = dx + xp.call_op("entropy_vjp", (capped, grad_entropy, axis, temperature, None, None))
    return [xp.astype(dx * cap_derivative, x.dtype)]


def _differentiate_log_probs(xp: ArrayNamespace, call: BackwardCall) -> Gradients:
    if "temperature" in call.needs_grad:
        yield from differentiate_decomposition(xp, call)
    else:
        yield "x", xp.call_op(_VJP.name, call.make_vjp_arguments(_VJP))


LOG_PROBS_OUTPUTS = (
    Output("log_probs", "*batch"),
    Output("entropy", "*batch", only_if="return_entropy"),
)
OUTPUT_GRADIENTS = (RowGradient("grad_log_probs"), RowGradient("grad_entropy"))
TARGET, IGNORE_INDEX = Labels("target", "*batch"), IgnoreIndex("ignore_index")
RETURN_ENTROPY = Flag("return_entropy")
_OPTIONS = (SINGLE_AXIS, TEMPERATURE, SOFTCAP, WHERE, IGNORE_INDEX)
_VJP = OpSchema(
    "log_probs_vjp",
    (X, TARGET, *OUTPUT_GRADIENTS, *_OPTIONS, Out(GRADIENT_OUTPUT)),
    [GRADIENT_OUTPUT],
    differentiate_decomposition,
    decomposition=_decompose_vjp,
    is_internal=True,
)

SCHEMAS = (
    OpSchema(
        "log_probs",
        (X, TARGET, *_OPTIONS, RETURN_ENTROPY, WIDE_DTYPE),
        LOG_PROBS_OUTPUTS,
        _differentiate_log_probs,
        prepass="mean_denominator",  # for its check of the labels
        decomposition=_decompose_log_probs,
    ),
    _VJP,
)
