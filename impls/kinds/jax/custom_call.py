"""Calls the preferred CPU backend's kernels from inside an XLA program."""

import ctypes
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jax
import numpy as np
from jax import Array

from impls.backends import registry
from impls.backends.jax.extension import LoweringRuleContext, is_single_device
from impls.backends.jax.formulas import clamp_temperature
from impls.core.backend import BackendImplementation
from impls.core.spec import CallShapes, Operand, OpSpec
from impls.core.types import ShapeDtype
from impls.dispatch.selection import AUTO
from impls.kinds.jax.namespace import get_namespace, use_numpy_promotion
from impls.kinds.jax.static_call import StaticCall

TARGET = "impls_kernel"


def supports_custom_call(context: LoweringRuleContext) -> bool:
    """XLA would gather a sharded array for a custom call, so the program must have one device."""
    return is_single_device(context) and ensure_handler_registered()


def _get_backend() -> BackendImplementation:
    return registry.load_backend(next(registry.iter_preferred_names("jax", "cpu")))


def emit_kernel_call(call: StaticCall, arrays: Sequence[Array]) -> Sequence[Array] | None:
    """Trace `call` as a custom call. Return None if no kernel can take `arrays`."""
    spec, arguments, backend = call.infer_spec(arrays), call.merge_arguments(arrays), _get_backend()
    if not backend.supports(spec) or not all(array.size for array in arrays):
        return None
    shapes = CallShapes(spec, arguments)
    result_types = [ShapeDtype(shapes.get_shape(output), output.dtype) for output in spec.outputs]
    for operand in spec.inputs:
        if operand.position in call.positions:
            arguments[operand.position] = _prepare_operand(
                spec, operand, arguments[operand.position]
            )
    with jax.enable_x64(True), use_numpy_promotion():
        return backend.lower_to_xla(get_namespace(AUTO), spec, arguments, result_types, _emit_call)


def _prepare_operand(spec: OpSpec, operand: Operand, value: Array) -> Array:
    """Give a traced scalar the working dtype, and turn an invalid temperature into NaN."""
    if operand.bounds[0] <= 0:  # only a temperature must be above 0
        return value if operand.is_array else value.astype(spec.working_dtype)
    clamped = clamp_temperature(value, spec.working_dtype)
    return clamped.astype(operand.dtype) if operand.is_array else clamped


def _emit_call(
    plan: np.ndarray, operands: Sequence[Array], result_types: Sequence[ShapeDtype]
) -> Sequence[Array]:
    structs = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in result_types]
    return jax.ffi.ffi_call(TARGET, structs)(*operands, plan=plan)


@cache
def ensure_handler_registered() -> bool:
    """Register the custom call's handler. If jaxlib rejects it, warn and return False."""
    try:
        # Until its CPU client exists, jaxlib queues a registration, and a rejection would then
        # make the creation of that client fail.
        jax.devices("cpu")
        handler = ctypes.c_void_p(_get_backend().get_xla_handler(Path(jax.ffi.include_dir())))
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="cpu")
    except (RuntimeError, AttributeError, TypeError, ValueError) as error:
        message = f"impls is using its slower jax backend, as XLA rejected its kernels: {error!r}"
        warnings.warn(message, stacklevel=2)
        return False
    return True
