"""Runs an op's decomposition as a jitted function of JAX arrays."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from impls.backends.jax.rules import enable_x64_for
from impls.backends.jax.sharding import (
    MeshAxes,
    broadcast_mesh_axes,
    call_with_auto_axes,
    get_mesh_axes,
)
from impls.core.spec import PER_ELEMENT, PER_ROW
from impls.kinds.jax.namespace import compute_partial_jvp, get_namespace, use_numpy_promotion
from impls.kinds.jax.static_call import StaticCall
from impls.ops import OP_SCHEMAS

type _ArrayFunction = Callable[..., Sequence[Array]]


@lru_cache(maxsize=1024)
def compile_decomposition(backend_name: str, call: StaticCall) -> _ArrayFunction:
    """The ops in the decomposition run on the backend `backend_name`."""
    xp, decomposition = get_namespace(backend_name), call.schema.decomposition
    assert decomposition

    @use_numpy_promotion()
    def compute_outputs(*arrays: Array) -> Sequence[Array]:
        return decomposition(xp, *call.merge_arguments(arrays))

    function = (
        _fuse_gradient(compute_outputs, backend_name, call)
        if call.schema.fusion and call.schema.is_linear
        else compute_outputs
    )

    def run_sharded(*arrays: Array) -> Sequence[Array]:
        arrays = tuple(map(jnp.asarray, arrays))  # needed only if jit is disabled
        return call_with_auto_axes(function, arrays, partial(_infer_result_axes, call, arrays))

    run_sharded.__name__ = call.op_name
    return jax.jit(run_sharded)


def _fuse_gradient(
    compute_loss: _ArrayFunction, backend_name: str, call: StaticCall
) -> _ArrayFunction:
    """Differentiate a loss with its fused op, which saves computing the logits twice."""
    xp, fusion, names = get_namespace(backend_name), call.schema.fusion, list(call.schema.positions)
    assert fusion
    decompose_fused = OP_SCHEMAS[fusion.op_name].decomposition
    assert decompose_fused

    def compute_jvp(
        arrays: Sequence[Array], tangents: Sequence[Array]
    ) -> tuple[Sequence[Array], Sequence[Array]]:
        active = {i: item for i, item in enumerate(tangents) if type(item) is not SymbolicZero}
        arguments, needs_grad = (
            call.merge_arguments(arrays),
            [names[call.positions[i]] for i in active],
        )
        with use_numpy_promotion(), enable_x64_for(arrays):
            extra = fusion.get_extra_arguments(xp, arguments, needs_grad)
            if extra is None:
                return compute_partial_jvp(compute_loss, arrays, active)
            loss, *gradients = decompose_fused(xp, *arguments, *extra)
            pairs = zip(gradients, active.values(), strict=True)
            terms = [(xp.widen(gradient) * tangent).sum() for gradient, tangent in pairs]
            return [loss], [sum(terms, jnp.zeros_like(loss)).astype(loss.dtype)]

    function = jax.custom_jvp(compute_loss)
    function.defjvp(compute_jvp, symbolic_zeros=True)
    return function


def _infer_result_axes(call: StaticCall, arrays: Sequence[Array]) -> list[MeshAxes]:
    """Shard a gradient like its argument, and a per-row output like the rows of the inputs."""
    schema, spec, arguments = call.schema, call.infer_spec(arrays), call.merge_arguments(arrays)
    per_row = [
        jnp.expand_dims(item.get_value(arguments), spec.axes)
        for item in spec.inputs
        if item.layout is PER_ROW and item.get_value(arguments).ndim
    ]
    mesh_axes = broadcast_mesh_axes([arguments[0], *per_row], spec.ndim)
    row_axes = tuple(name for axis, name in enumerate(mesh_axes) if axis not in spec.axes)
    by_layout = {PER_ELEMENT: mesh_axes, PER_ROW: row_axes}
    return [
        get_mesh_axes(arguments[schema.positions[output.gradient_of]])
        if output.gradient_of and schema.is_linear
        else by_layout.get(operand.layout, ())
        for output, operand in zip(schema.get_outputs(arguments), spec.outputs, strict=True)
    ]
