"""Bind a case to a function on JAX arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ...testing import OpInput, UnsupportedError, get_case
from ...testing.checks.arrays import enable_x64_for
from ..cases.forward_backward import DifferentiatedCase
from ..harness.packages import import_or_skip
from ..harness.timing import Call
from .signatures import get_options_without_out

if TYPE_CHECKING:
    from jax import Array, Device

type JaxArray = Array
"""`jax.jit` evaluates annotations, so they need a name that exists without importing JAX."""
type JaxFunction = Callable[..., JaxArray | tuple[JaxArray, ...]]


def get_device(platform: str) -> Device:
    import jax

    try:
        return jax.devices(platform)[0]
    except RuntimeError:
        raise UnsupportedError(f"JAX finds no {platform} device") from None


def bind_on_device(function: JaxFunction, case: OpInput, arrays: Sequence[np.ndarray] = ()) -> Call:
    """Transfer `arrays` (default: `case.arguments`) now. The call blocks until it is complete."""
    import jax

    dtype = case.x.dtype
    with enable_x64_for(dtype):
        arguments = jax.device_put(arrays or case.arguments, get_device("cpu"))

    def call_and_wait() -> object:
        result = function(*arguments)
        (result[-1] if isinstance(result, tuple) else result).block_until_ready()
        return result

    def call_with_x64() -> object:
        with jax.enable_x64(True):
            return call_and_wait()

    return call_with_x64 if dtype == np.float64 else call_and_wait


def bind_jitted(forward: JaxFunction, case: OpInput) -> Call:
    """Run `forward(*arguments, **options)` under `jax.jit`, with autodiff if `case` needs it."""
    jax = import_or_skip("jax")
    options = get_options_without_out(case)
    array_options = {
        name: value for name, value in options.items() if isinstance(value, np.ndarray)
    }
    # An int operand, such as k, determines a shape and so cannot be traced.
    operands = [operand for operand in case.arguments[1:] if type(operand) is not int]
    static_operands = [operand for operand in case.arguments[1:] if type(operand) is int]
    step = case.x.strides[-1] // case.x.itemsize if case.is_view else 1

    def run_forward(x: JaxArray, *arrays: JaxArray) -> JaxArray | tuple[JaxArray, ...]:
        traced_options = dict(zip(array_options, arrays[len(operands) :], strict=True))
        traced_operands = arrays[: len(operands)]
        return forward(
            x[..., ::step], *traced_operands, *static_operands, **options | traced_options
        )

    # JAX arrays have no strides, so a strided view is passed at full width and sliced under jit.
    x = case.x if step == 1 else case.x.repeat(step, -1)
    inputs = (x, *operands, *array_options.values())
    function: JaxFunction = run_forward
    if isinstance(case, DifferentiatedCase):
        function = partial(_run_with_vjp, run_forward, case.wrt_positions, len(inputs))
        inputs += case.cotangents
    elif get_case(case.function).gradient_of:
        function = partial(_run_with_vjp, run_forward, [0], len(inputs))
    return bind_on_device(jax.jit(function), case, inputs)


def _run_with_vjp(
    forward: JaxFunction, positions: Sequence[int], input_count: int, *arrays: JaxArray
) -> tuple[JaxArray, ...]:
    """`arrays` are the inputs and then the cotangents, which default to ones."""
    import jax

    inputs, cotangents = arrays[:input_count], arrays[input_count:]

    def compute_outputs(*leaves: JaxArray) -> tuple[JaxArray, ...]:
        replaced = dict(enumerate(inputs)) | dict(zip(positions, leaves, strict=True))
        result = forward(*replaced.values())
        return result if isinstance(result, tuple) else (result,)

    if not positions:
        return compute_outputs()
    outputs, vjp = jax.vjp(compute_outputs, *(inputs[position] for position in positions))
    pairs = zip(cotangents or map(jax.numpy.ones_like, outputs), outputs, strict=True)
    return *outputs, *vjp(tuple(cotangent.astype(output.dtype) for cotangent, output in pairs))
