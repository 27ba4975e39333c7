"""Two primitives, which keep a call intact under JAX's transformations until it is lowered.

`op_p` is a call of any op. `linearized_p` is its Jacobian-vector product: linear in the tangents,
with the op's derivative rule as its transpose.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from impls.backends.jax.extension import (
    LoweringRuleContext,
    ShapedArray,
    Zero,
    define_primitive,
    is_undefined_primal,
    lower_fun,
)
from impls.backends.jax.rules import enable_x64_for
from impls.core import batching
from impls.core.autodiff import Derivative, ResultType, collect_values, get_derivative
from impls.core.spec import CallShapes
from impls.core.types import unpack_results
from impls.dispatch.selection import AUTO, select_backend
from impls.dispatch.table import call_op
from impls.kinds.jax import custom_call
from impls.kinds.jax.decomposition import compile_decomposition
from impls.kinds.jax.namespace import compute_partial_jvp, get_namespace, use_numpy_promotion
from impls.kinds.jax.static_call import StaticCall
from impls.ops import OP_SCHEMAS

type _MappedOutputs = tuple[Sequence[Array], list[int]]


@lru_cache(maxsize=1024)
def compile_primitive_call(call: StaticCall) -> Callable[..., Sequence[Array]]:
    def bind_primitive(*values: Array) -> Sequence[Array]:
        arrays = [*map(jnp.asarray, values)]  # needed only if jit is disabled
        # Unlike a kernel, JAX code can be sharded and can have symbolic sizes.
        has_mesh = any(not jax.typeof(array).sharding.mesh.empty for array in arrays)
        is_symbolic = any(jax.export.is_symbolic_dim(n) for array in arrays for n in array.shape)
        if has_mesh or is_symbolic:
            return _compute_in_jax(*arrays, call=call)
        return op_p.bind(*arrays, call=call)

    bind_primitive.__name__ = call.op_name
    return jax.jit(bind_primitive)


def _compute_in_jax(*arrays: Array, call: StaticCall) -> Sequence[Array]:
    """Compute the outputs without the op's own kernel."""
    with enable_x64_for(arrays):
        if select_backend("jax", call.infer_spec(arrays)) is None:
            return compile_decomposition(AUTO, call)(*arrays)
        return unpack_results(call_op("jax", call.op_name, call.merge_arguments(arrays)))


def _infer_result_types(*arrays: Array, call: StaticCall) -> list[ShapedArray]:
    spec, arguments = call.infer_spec(arrays), call.merge_arguments(arrays)
    shapes = CallShapes(spec, arguments)
    return [ShapedArray(shapes.get_shape(output), output.dtype) for output in spec.outputs]


def _lower_for_cpu(context: LoweringRuleContext, *operands: Any, call: StaticCall) -> Any:
    def trace_call(*arrays: Array) -> Sequence[Array]:
        outputs = custom_call.emit_kernel_call(call, arrays)
        return _compute_in_jax(*arrays, call=call) if outputs is None else outputs

    return lower_fun(trace_call, multiple_results=True)(context, *operands)


def _find_active(tangents: Sequence[Any]) -> dict[int, Array]:
    """Return the tangents that are not known to be zero, by index."""
    return {
        index: tangent
        for index, tangent in enumerate(tangents)
        if type(tangent) is not Zero and tangent.dtype != jax.float0
    }


def _map_function(
    function: Callable[..., Sequence[Array]], arrays: Sequence[Array], axes: Sequence[int | None]
) -> _MappedOutputs:
    outputs = jax.vmap(function, tuple(axes))(*arrays)
    return outputs, [0] * len(outputs)


@use_numpy_promotion()
def _batch_op(
    arrays: Sequence[Array], axes: Sequence[int | None], *, call: StaticCall
) -> _MappedOutputs:
    mapped_axes = {
        i: axis for i, axis in zip(call.positions, axes, strict=True) if axis is not None
    }
    if not batching.can_fold(call.schema, mapped_axes):
        return _map_function(partial(_compute_in_jax, call=call), arrays, axes)
    with enable_x64_for(arrays):
        arguments = call.merge_arguments(arrays)
        outputs = batching.call_folded(get_namespace(AUTO), call.schema, arguments, mapped_axes)
    return outputs, [0] * len(outputs)


def _differentiate_op(
    arrays: Sequence[Array], tangents: Sequence[Any], *, call: StaticCall
) -> tuple[Sequence[Array], list[Any]]:
    active = {call.positions[i]: tangent for i, tangent in _find_active(tangents).items()}
    schema, arguments = call.schema, call.merge_arguments(arrays)
    visible_count = len(schema.get_outputs(arguments))
    if schema.fusion:
        needs_grad = [schema.parameters[position].name for position in active]
        extra = schema.fusion.get_extra_arguments(get_namespace(AUTO), arguments, needs_grad)
        if extra is not None:
            schema, arguments = OP_SCHEMAS[schema.fusion.op_name], [*arguments, *extra]
            call = StaticCall.from_arguments(schema.name, arguments, call.positions)
    outputs, derivative = op_p.bind(*arrays, call=call), get_derivative(schema, arguments)

    differentiable = outputs[: min(visible_count, derivative.output_count)]
    constant = outputs[len(differentiable) : visible_count]
    output_tangents = [Zero(jax.typeof(output).to_tangent_aval()) for output in constant]
    if differentiable:
        values = collect_values(arguments, outputs)
        saved = [values[index] for index in derivative.saved_indices]
        traced = tuple(
            position
            for position, index in enumerate(derivative.saved_indices)
            if index in call.positions or index >= len(arguments)
        )
        linearization = _Linearization(
            derivative,
            StaticCall.from_arguments(schema.name, saved, traced),
            tuple(active),
            tuple((output.shape, output.dtype) for output in differentiable),
        )
        operands = [*(saved[position] for position in traced), *active.values()]
        output_tangents[:0] = linearized_p.bind(*operands, linearization=linearization)
    return outputs[:visible_count], output_tangents


op_p = define_primitive(
    "impls",
    _compute_in_jax,
    _infer_result_types,
    batch=_batch_op,
    jvp=_differentiate_op,
    lower_for_cpu=_lower_for_cpu,
    can_lower_for_cpu=custom_call.supports_custom_call,
)


class _Linearization(NamedTuple):
    """The parameter of `linearized_p`, whose operands are the saved arrays, then the tangents."""

    derivative: Derivative
    saved: StaticCall
    """The values that the rule reads, split as a call's arguments are."""
    active_positions: tuple[int, ...]
    """The arguments that have a tangent."""
    result_types: tuple[ResultType, ...]

    def split_operands(self, operands: Sequence[Any]) -> tuple[list[Any], dict[int, Any]]:
        saved_count = len(self.saved.positions)
        tangents = dict(zip(self.active_positions, operands[saved_count:], strict=True))
        return self.saved.merge_arguments(operands[:saved_count]), tangents

    @use_numpy_promotion()
    def compute_jvp(self, *operands: Array) -> Sequence[Array]:
        saved, tangents = self.split_operands(operands)
        return self.derivative.compute_jvp(get_namespace(AUTO), tangents, saved, self.result_types)


@use_numpy_promotion()
def _transpose_linearized(
    cotangents: Sequence[Any], *operands: Any, linearization: _Linearization
) -> list[Array | None]:
    xp, (saved, tangents) = get_namespace(AUTO), linearization.split_operands(operands)
    types = {i: tangent.aval for i, tangent in tangents.items() if is_undefined_primal(tangent)}
    grad_outputs = [None if type(cotangent) is Zero else cotangent for cotangent in cotangents]
    needs_grad = [position in types for position in linearization.saved.schema.positions.values()]
    gradients = linearization.derivative.compute_vjp(xp, grad_outputs, saved, needs_grad)
    reduced = {
        position: xp.sum_to_shape(gradients[position], aval.shape, aval.dtype)
        for position, aval in types.items()
        if gradients[position] is not None
    }
    return [*[None] * len(linearization.saved.positions), *map(reduced.get, tangents)]


linearized_p = define_primitive(
    "impls_linearized",
    lambda *operands, linearization: linearization.compute_jvp(*operands),
    lambda *operands, linearization: [ShapedArray(*pair) for pair in linearization.result_types],
    batch=lambda operands, axes, linearization: _map_function(
        linearization.compute_jvp, operands, axes
    ),
    jvp=lambda operands, tangents, linearization: compute_partial_jvp(
        linearization.compute_jvp, operands, _find_active(tangents)
    ),
    transpose=_transpose_linearized,
)
