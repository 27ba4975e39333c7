"""`jacobian`, and its products with a vector: `softmax_vjp` and `log_softmax_vjp`."""

from math import inf

from impls.core.namespace import ArrayNamespace
from impls.core.parameters import Logits, Out, OutputGradient, normalize_axes
from impls.core.schema import Gradients, OpSchema, Output
from impls.core.types import Array, Axes
from impls.ops.common import (
    AXES,
    PER_ELEMENT_OUTPUT,
    SINGLE_AXIS,
    TEMPERATURE,
    WHERE,
    AxisArgument,
    TemperatureArgument,
    X,
)
from impls.ops.softmax import differentiate_softmax


def subtract_expectation(xp: ArrayNamespace, values: Array, y: Array, axes: Axes) -> Array:
    """Return `values - sum(y * values)`.

    For a class whose probability is near 1 the first subtraction cancels, and the second recovers
    what it rounded away.
    """
    for _ in range(2):
        values = values - xp.sum_rows(y * values, axes)
    return values


def _differentiate_jacobian(
    xp: ArrayNamespace,
    grad_out: Array,
    x: Array,
    axis: int,
    temperature: TemperatureArgument,
    where: Array | None,
) -> Gradients:
    """The Jacobian is `(diag(y) - y y^T) / temperature`, so differentiate through y."""
    grad_out = xp.widen(grad_out)
    y = xp.ops.softmax(xp.widen(x), axis, temperature=temperature, where=where)
    symmetrized = grad_out + xp.swapaxes(grad_out, -1, -2)
    outer = xp.moveaxis((symmetrized * xp.moveaxis(y, axis, -1)[..., None, :]).sum(-1), -1, axis)
    diagonal = xp.moveaxis(grad_out.diagonal(0, -2, -1), -1, axis)
    grad_y = (diagonal - outer) / temperature
    through_y = differentiate_softmax(xp, grad_y, None, y, None, axis, temperature)
    yield next(through_y)
    yield "temperature", next(through_y)[1] - y * (diagonal - outer / 2) / temperature**2


def _differentiate_softmax_vjp(
    xp: ArrayNamespace,
    grad_out: Array,
    y: Array,
    g: Array,
    axis: AxisArgument,
    temperature: TemperatureArgument,
) -> Gradients:
    dg = xp.ops.softmax_vjp(y, grad_out, axis, temperature=temperature)
    yield "g", dg
    axes, y = normalize_axes(axis, y.ndim), xp.widen(y)
    grad_out, g = (xp.where(y == 0, 0, xp.widen(array)) for array in (grad_out, g))
    dy = grad_out * (g - xp.sum_rows(y * g, axes)) - g * xp.sum_rows(y * grad_out, axes)
    yield "y", dy / temperature
    yield "temperature", -g * dg / temperature


def _differentiate_log_softmax_vjp(
    xp: ArrayNamespace,
    grad_out: Array,
    log_y: Array,
    g: Array,
    axis: AxisArgument,
    temperature: TemperatureArgument,
) -> Gradients:
    axes, y, is_masked = normalize_axes(axis, log_y.ndim), xp.exp(xp.widen(log_y)), log_y == -inf
    grad_out, g = (xp.where(is_masked, 0, xp.widen(array)) for array in (grad_out, g))
    dg = xp.where(is_masked, 0, subtract_expectation(xp, grad_out, y, axes)) / temperature
    yield "g", dg
    yield "log_y", -grad_out * y * xp.sum_rows(g, axes) / temperature
    yield "temperature", -g * dg / temperature


_VJP_PARAMETERS = (
    OutputGradient("g", "*batch classes"),
    AXES,
    TEMPERATURE,
    Out(PER_ELEMENT_OUTPUT),
)

SCHEMAS = (
    OpSchema(
        "jacobian",
        (X, SINGLE_AXIS, TEMPERATURE, WHERE),
        [Output("out", "*batch classes classes")],
        _differentiate_jacobian,
    ),
    OpSchema(
        "softmax_vjp",
        (Logits("y", "*batch classes"), *_VJP_PARAMETERS),
        [PER_ELEMENT_OUTPUT],
        _differentiate_softmax_vjp,
    ),
    OpSchema(
        "log_softmax_vjp",
        (Logits("log_y", "*batch classes"), *_VJP_PARAMETERS),
        [PER_ELEMENT_OUTPUT],
        _differentiate_log_softmax_vjp,
    ),
)
