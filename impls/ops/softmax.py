"""`softmax`, `log_softmax`, `naive_softmax` and `logsumexp`."""

from math import inf

from impls.core.namespace import ArrayNamespace
from impls.core.parameters import Factors, Flag, KeepDims, Out, normalize_axes
from impls.core.schema import Gradients, OpSchema, Output
from impls.core.types import Array
from impls.ops.common import (
    AXES,
    DTYPE,
    PER_ELEMENT_OUTPUT,
    TEMPERATURE,
    WHERE,
    AxisArgument,
    TemperatureArgument,
    X,
)


def differentiate_softmax(
    xp: ArrayNamespace,
    grad_out: Array | None,
    grad_logsumexp: Array | None,
    out: Array,
    logsumexp: Array | None,
    axis: AxisArgument,
    temperature: TemperatureArgument,
) -> Gradients:
    dx = 0 if grad_out is None else xp.ops.softmax_vjp(out, grad_out, axis, temperature=temperature)
    if grad_logsumexp is not None:
        axes = normalize_axes(axis, out.ndim)
        dx_of_total = out * xp.expand_rows(xp.widen(grad_logsumexp), axes) / temperature
        dx = dx + dx_of_total
    yield "x", dx
    # x / temperature is log(y) plus the logsumexp, which drops out where a row of dx sums to 0.
    gradient = -xp.widen(dx) * xp.log(xp.where(out == 0, 1, xp.widen(out)))
    if grad_logsumexp is not None:
        gradient = gradient - dx_of_total * xp.expand_rows(
            xp.replace_inf_with_zero(logsumexp), axes
        )
    yield "temperature", gradient


def differentiate_log_softmax(
    xp: ArrayNamespace,
    grad_out: Array | None,
    grad_logsumexp: Array | None,
    out: Array,
    logsumexp: Array | None,
    axis: AxisArgument,
    temperature: TemperatureArgument,
) -> Gradients:
    dx = 0
    if grad_out is not None:
        dx = xp.ops.log_softmax_vjp(out, grad_out, axis, temperature=temperature)
    if grad_logsumexp is not None:
        axes, y = normalize_axes(axis, out.ndim), xp.exp(xp.widen(out))
        dx_of_total = y * xp.expand_rows(xp.widen(grad_logsumexp), axes) / temperature
        dx = dx + dx_of_total
    yield "x", dx
    gradient = -xp.widen(dx) * xp.replace_inf_with_zero(out)
    if grad_logsumexp is not None:
        gradient = gradient - dx_of_total * xp.expand_rows(
            xp.replace_inf_with_zero(logsumexp), axes
        )
    yield "temperature", gradient


def _differentiate_naive_softmax(
    xp: ArrayNamespace, grad_out: Array, out: Array, axis: AxisArgument
) -> Gradients:
    yield "x", xp.ops.softmax_vjp(out, grad_out, axis)


def _differentiate_logsumexp(
    xp: ArrayNamespace,
    grad_result: Array,
    x: Array,
    axis: AxisArgument,
    b: Array | None,
    where: Array | None,
    keepdims: bool,
    result: Array,
) -> Gradients:
    axes = normalize_axes(axis, x.ndim if b is None else max(x.ndim, b.ndim))
    g = xp.where(result == -inf, 0, xp.widen(grad_result))
    g = g if keepdims else xp.expand_rows(g, axes)
    if b is None:
        yield "x", xp.ops.softmax(x, axis, where=where) * g
        return
    shape = xp.broadcast_shapes(x.shape, b.shape)
    x, b = (xp.broadcast_to(xp.astype(operand, g.dtype), shape) for operand in (x, b))
    x = x if where is None else xp.where(where, x, -inf)
    terms = xp.ops.softmax(x, axis, where=b != 0)
    # A b of 0 masks its x, but the gradient with respect to that b is nonzero, unless it overflows.
    offset = xp.ops.logsumexp(x, axis, where=b != 0, keepdims=True)
    masked_logits = xp.where(b == 0, x, -inf) - xp.where(offset == -inf, 0, offset)
    terms = terms + xp.exp(xp.where(xp.isfinite(xp.exp(masked_logits)), masked_logits, -inf))
    b = xp.where(terms == 0, 0, b)
    total = xp.sum_rows(b * terms, axes)
    db = terms * (g / xp.where(total == 0, inf, total))
    yield "b", db
    yield "x", b * db


_PARAMETERS = (
    X,
    AXES,
    TEMPERATURE,
    WHERE,
    DTYPE,
    Flag("return_logsumexp"),
    Out(PER_ELEMENT_OUTPUT),
)
_OUTPUTS = (
    PER_ELEMENT_OUTPUT,
    Output("logsumexp", "*batch", empty_value=-inf, only_if="return_logsumexp"),
)

SCHEMAS = (
    OpSchema("softmax", _PARAMETERS, _OUTPUTS, differentiate_softmax),
    OpSchema("log_softmax", _PARAMETERS, _OUTPUTS, differentiate_log_softmax),
    OpSchema("naive_softmax", (X, AXES), [PER_ELEMENT_OUTPUT], _differentiate_naive_softmax),
    OpSchema(
        "logsumexp",
        (
            X,
            AXES,
            Factors("b", "*batch classes"),
            WHERE,
            DTYPE,
            KeepDims("keepdims"),
            Flag("return_sign"),
        ),
        [
            Output("result", "*batch", empty_value=-inf),
            Output("sign", "*batch", only_if="return_sign"),
        ],
        _differentiate_logsumexp,
    ),
)
