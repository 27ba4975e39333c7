"""`entropy` and `kl_divergence`, and the ops for their backward passes."""

from collections.abc import Sequence
from functools import partial
from math import inf
from typing import NamedTuple

from impls.core.autodiff import differentiate_decomposition
from impls.core.namespace import ArrayNamespace
from impls.core.parameters import BroadcastOperand, Out, RowGradient, normalize_axes
from impls.core.schema import Gradients, OpSchema, Output
from impls.core.types import Array
from impls.ops.common import (
    AXES,
    GRADIENT_OUTPUT,
    SOFTCAP,
    TEMPERATURE,
    WHERE,
    WIDE_DTYPE,
    AxisArgument,
    TemperatureArgument,
    X,
)
from impls.ops.divergence_terms import HUGE, compute_huge_term
from impls.ops.softcap import cap_logits

DIVERGENCE_VJP_NAMES = {"x": "kl_divergence_vjp", "other": "kl_divergence_other_vjp"}


def _compute_probabilities(
    xp: ArrayNamespace,
    x: Array,
    axis: AxisArgument,
    temperature: TemperatureArgument,
    where: Array | None,
) -> tuple[Array, Array]:
    """Return the probabilities, and their logarithms with 0 in place of -inf."""
    x, options = xp.widen(x), {"temperature": temperature, "where": where}
    log_p = xp.ops.log_softmax(x, axis, **options)
    return xp.ops.softmax(x, axis, **options), xp.replace_inf_with_zero(log_p)


def _decompose_entropy_vjp(
    xp: ArrayNamespace,
    x: Array,
    grad_entropy: Array,
    axis: AxisArgument,
    temperature: TemperatureArgument,
    where: Array | None,
    out: Array | None,
) -> Sequence[Array]:
    p, log_p = _compute_probabilities(xp, x, axis, temperature, where)
    g = xp.expand_rows(xp.widen(grad_entropy), normalize_axes(axis, x.ndim)) / temperature
    return [xp.astype(xp.ops.softmax_vjp(p, log_p, axis) * -g, x.dtype)]


def _differentiate_entropy(
    xp: ArrayNamespace,
    grad_result: Array,
    x: Array,
    axis: AxisArgument,
    temperature: TemperatureArgument,
    where: Array | None,
    needs_grad: Sequence[str],
) -> Gradients:
    x = xp.widen(x) if "temperature" in needs_grad else x
    dx = xp.call_op("entropy_vjp", (x, grad_result, axis, temperature, where, None))
    yield "x", dx
    log_p = xp.ops.log_softmax(x, axis, temperature=temperature, where=where)
    yield "temperature", -dx * xp.replace_inf_with_zero(log_p)


class _DivergenceGradients(NamedTuple):
    x: Array
    other: Array
    temperature: Array
    """Its terms, one for each element."""


def _compute_divergence_gradients(
    xp: ArrayNamespace,
    x: Array,
    other: Array,
    grad_result: Array,
    axis: AxisArgument,
    temperature: TemperatureArgument,
    softcap: float | None,
    where: Array | None,
) -> _DivergenceGradients:
    """`grad_result` must be 0 where the divergence is infinite."""
    shape = xp.broadcast_shapes(x.shape, other.shape)
    axes, dtype = normalize_axes(axis, len(shape)), xp.get_working_dtype(x.dtype, other.dtype)
    (x, cap_derivative), (other, other_cap_derivative) = (
        cap_logits(xp, xp.broadcast_to(xp.astype(logits, dtype), shape), softcap, where)
        for logits in (x, other)
    )
    p, log_p = _compute_probabilities(xp, x, axis, temperature, None)
    q, log_q = _compute_probabilities(xp, other, axis, temperature, None)
    g = xp.expand_rows(xp.widen(grad_result), axes) / temperature
    d_other = (q - p) * xp.where(xp.sum_rows(p, axes) == 0, 0, g)

    # Where log(q) is huge or has overflowed, -p log(q) may still be finite.
    other_max = xp.amax(other, axes, keepdims=True) if axes and all(shape) else other
    half_gap = xp.replace_inf_with_zero(other_max) / 2 - xp.replace_inf_with_zero(other) / 2
    is_huge = (half_gap / (HUGE / 2) > temperature) & (other != -inf) & (g != 0)
    is_huge = is_huge & ((log_p != 0) | (p != 0))  # `log_p` holds 0 for -inf
    root = xp.exp(xp.where(is_huge, log_p, -inf) / 4)
    huge_terms = compute_huge_term(root, xp.where(is_huge, half_gap, 0), 2 / temperature)
    huge_terms, log_q = xp.astype(huge_terms, dtype), xp.where(is_huge, 0, log_q)
    dx = xp.ops.softmax_vjp(p, log_p - log_q, axis)
    dx = (dx + (huge_terms - p * xp.sum_rows(huge_terms, axes))) * g
    d_temperature = -(dx * log_p + d_other * log_q + huge_terms * g)
    return _DivergenceGradients(dx * cap_derivative, d_other * other_cap_derivative, d_temperature)


def _decompose_divergence_vjp(index: int, xp: ArrayNamespace, *arguments: Array) -> Sequence[Array]:
    """Return the gradient of `arguments[index]`."""
    gradient = _compute_divergence_gradients(xp, *arguments[:-1])[index]
    return [xp.astype(gradient, arguments[index].dtype)]


def _differentiate_kl_divergence(
    xp: ArrayNamespace,
    grad_result: Array,
    x: Array,
    other: Array,
    axis: AxisArgument,
    temperature: TemperatureArgument,
    softcap: float | None,
    where: Array | None,
    result: Array,
    needs_grad: Sequence[str],
) -> Gradients:
    options = (xp.where(result == inf, 0, grad_result), axis, temperature, softcap, where)
    if "temperature" in needs_grad:
        yield from _compute_divergence_gradients(xp, x, other, *options)._asdict().items()
        return
    if x.shape != other.shape:  # a gradient is then summed, which 16 bits are too few for
        x, other = xp.widen(x), xp.widen(other)
    for name in needs_grad:
        yield name, xp.call_op(DIVERGENCE_VJP_NAMES[name], (x, other, *options, None))


def _decompose_capped_divergence(
    xp: ArrayNamespace,
    x: Array,
    other: Array,
    axis: AxisArgument,
    temperature: TemperatureArgument,
    softcap: float | None,
) -> Sequence[Array]:
    x, other = (cap_logits(xp, logits, softcap)[0] for logits in (x, other))
    return [xp.ops.kl_divergence(x, other, axis, temperature=temperature)]


_OTHER = BroadcastOperand("other", "*batch classes")
_OPTIONS = (AXES, TEMPERATURE, WHERE, WIDE_DTYPE)
_OUTPUTS = [Output("result", "*batch")]


def _make_divergence_vjp_schema(index: int, name: str) -> OpSchema:
    output = GRADIENT_OUTPUT._replace(gradient_of=name)
    return OpSchema(
        DIVERGENCE_VJP_NAMES[name],
        (X, _OTHER, RowGradient("grad_result"), AXES, TEMPERATURE, SOFTCAP, WHERE, Out(output)),
        [output],
        differentiate_decomposition,
        decomposition=partial(_decompose_divergence_vjp, index),
        is_internal=True,
    )


SCHEMAS = (
    OpSchema("entropy", (X, *_OPTIONS), _OUTPUTS, _differentiate_entropy),
    OpSchema(
        "entropy_vjp",
        (X, RowGradient("grad_entropy"), AXES, TEMPERATURE, WHERE, Out(GRADIENT_OUTPUT)),
        [GRADIENT_OUTPUT],
        differentiate_decomposition,
        kernel_name="log_probs_vjp",
        decomposition=_decompose_entropy_vjp,
        is_internal=True,
    ),
    OpSchema("kl_divergence", (X, _OTHER, *_OPTIONS), _OUTPUTS, _differentiate_kl_divergence),
    OpSchema(
        "capped_kl_divergence",
        (X, _OTHER, AXES, TEMPERATURE, SOFTCAP),
        _OUTPUTS,
        _differentiate_kl_divergence,
        kernel_name="kl_divergence",
        decomposition=_decompose_capped_divergence,
        is_internal=True,
    ),
    _make_divergence_vjp_schema(0, "x"),
    _make_divergence_vjp_schema(1, "other"),
)
