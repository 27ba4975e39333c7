"""Compiles a formula with `jax.jit`, together with the operand conversions that its spec needs."""

from collections.abc import Mapping
from functools import lru_cache, partial
from inspect import signature

import jax
import jax.numpy as jnp
from jax import Array

from impls.backends.jax import formulas
from impls.backends.jax.sharding import MeshAxes, broadcast_mesh_axes, call_with_auto_axes
from impls.core.spec import PREPASS_OUTPUT, Operand, OperandLayout, OpSpec
from impls.core.types import OpFunction, pack_results, unpack_results

type _Arguments = Mapping[int, Array]
"""The traced arguments of an op, by their position in its signature."""


@lru_cache(maxsize=1024)
def compile_formula(spec: OpSpec) -> OpFunction:
    """Return a jitted function that takes all of the op's arguments, in their declared order."""
    positions = [operand.position for operand in spec.inputs if operand.position is not None]

    def compute_outputs(*values: Array) -> Array | tuple[Array, ...]:
        arguments = dict(zip(positions, values, strict=True))
        # Formulas broadcast and promote as NumPy does, whatever strictness the caller has set.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            infer_axes = partial(_infer_output_axes, spec, arguments)
            outputs = call_with_auto_axes(partial(_apply_formula, spec), [arguments], infer_axes)
        return pack_results(outputs)

    compute_outputs.__name__ = spec.kernel_name  # shown in jaxprs and profiles
    compiled = jax.jit(compute_outputs)
    return lambda *arguments: compiled(*[arguments[position] for position in positions])


def _infer_output_axes(spec: OpSpec, arguments: _Arguments) -> list[MeshAxes]:
    """Return each output's sharding: that of the broadcast inputs, on the axes that it keeps."""
    operands = [operand for operand in spec.inputs if operand.is_array]
    arrays = [jnp.asarray(_convert_input(spec, operand, arguments)) for operand in operands]
    per_element = broadcast_mesh_axes(arrays, spec.ndim)
    keepdims = tuple(None if axis in spec.axes else name for axis, name in enumerate(per_element))
    batch = tuple(name for axis, name in enumerate(per_element) if axis not in spec.axes)
    by_layout = {
        OperandLayout.PER_ELEMENT: per_element,
        OperandLayout.PER_ROW: keepdims if spec.keepdims else batch,
        OperandLayout.TOP_K: keepdims,
        OperandLayout.PAIRWISE: batch + tuple(per_element[axis] for axis in spec.axes),
        OperandLayout.TOTAL: (),
    }
    return [by_layout[output.layout] for output in spec.outputs]


def _apply_formula(spec: OpSpec, arguments: _Arguments) -> list[Array]:
    """Run the formula of `spec`, after the prepass that a mean needs for its denominator."""
    formula = getattr(formulas, spec.kernel_name)
    inputs = {operand.name: _convert_input(spec, operand, arguments) for operand in spec.inputs}
    for operand in spec.inputs:
        if operand.layout is OperandLayout.MEAN_SCALE:
            [total] = _apply_formula(spec.get_prepass_spec(), arguments)
            inputs[operand.name] = jnp.where(total == 0, 0, 1 / jnp.where(total == 0, 1, total))
    # A formula receives these only if its signature names them.
    optional = {"dtype": spec.dtype, "requested_outputs": {output.name for output in spec.outputs}}
    options = {name: optional[name] for name in signature(formula).parameters if name in optional}
    results = unpack_results(formula(spec.axes, **inputs, **options))
    return [_convert_output(spec, *pair) for pair in zip(spec.outputs, results, strict=False)]


def _convert_input(spec: OpSpec, operand: Operand, arguments: _Arguments) -> Array | float:
    """Return the value of `operand` in the working dtype, shaped to broadcast with the logits."""
    if operand.position is None:
        return operand.constant
    value = arguments[operand.position]
    if not operand.is_array or operand.layout is OperandLayout.ROW_PARAMETER:
        return value
    value = jnp.asarray(value)
    if jnp.issubdtype(value.dtype, jnp.floating) and operand.name != "draws":
        value = value.astype(spec.promoted_dtype)
    if operand.layout is OperandLayout.PER_ROW:
        return jnp.expand_dims(value, spec.axes)
    if operand.layout is OperandLayout.PER_CLASS:
        return jnp.expand_dims(value, [axis for axis in range(spec.ndim) if axis not in spec.axes])
    return value


def _convert_output(spec: OpSpec, operand: Operand, result: Array) -> Array:
    """Give `result`, which has all the logits' axes, the shape and dtype that `operand` has."""
    if operand.layout is OperandLayout.TOTAL:
        result = result.sum()
    elif operand.layout is OperandLayout.PER_ROW and not spec.keepdims:
        result = result.squeeze(spec.axes)
    dtype = jax.dtypes.canonicalize_dtype(operand.dtype)
    return result if operand is PREPASS_OUTPUT else result.astype(dtype)
