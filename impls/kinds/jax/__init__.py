"""JAX arrays and tracers, which stay on their device and under their transformations."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from impls.backends import rows
from impls.backends.jax import extension
from impls.core import loading, memory
from impls.core.dtypes import FLOAT64, INT64
from impls.core.libraries import is_jax_array, is_tracer
from impls.core.spec import OperandLayout, OpSpec
from impls.core.types import Array, OpFunction, Results, Shape, unpack_results
from impls.dispatch.adapter import (
    Adapter,
    ArgumentTypes,
    CompiledCall,
    check_generator_count,
    get_row_generators,
)
from impls.dispatch.selection import select_backend
from impls.dispatch.table import call_op
from impls.dispatch.validation import validate_before
from impls.kinds.jax.decomposition import compile_decomposition
from impls.kinds.jax.static_call import compile_by_static_call
from impls.ops import OP_SCHEMAS


class _JaxAdapter(Adapter):
    framework = "jax"
    out_requirement = "must be None for JAX arrays"

    def is_canonical_array(self, value_type: type) -> bool:
        return is_jax_array(value_type) or super().is_canonical_array(value_type)

    def is_canonical_out(self, value_type: type) -> bool:
        return False

    def get_signature_reader(self, value_type: type) -> Callable[[Any], Hashable] | None:
        """An array's own `dtype` and `ndim` are Python properties, which take three calls."""
        if is_jax_array(value_type):
            return lambda array: (array.aval.dtype, len(array.aval.shape))
        return super().get_signature_reader(value_type)

    def get_device(self, x: Array) -> str:
        """A tracer has no device, and a jitted program runs on the default platform."""
        return jax.default_backend()

    def cast(self, value: Array | float, dtype: np.dtype | type) -> Array:
        """The type `float` means JAX's default float. The dtype float64 means just that."""
        with jax.enable_x64(dtype is FLOAT64 or _is_x64_enabled()):
            return super().cast(value, dtype)

    def draw_uniform(self, rng: Any, batch_shape: Shape, row_shape: Shape, x: Array) -> jax.Array:
        if keys := get_row_generators(rng, jax.Array, batch_shape):
            rng = jnp.stack(keys)
        if not isinstance(rng, jax.Array):
            raise TypeError(f"rng must be a key from jax.random for a JAX array, not {rng!r}")
        is_typed = jnp.issubdtype(rng.dtype, jax.dtypes.prng_key)
        key = rng if is_typed else jax.random.wrap_key_data(rng)
        with jax.enable_x64(True):
            if not key.ndim:
                return _draw_53_bits(key, batch_shape + row_shape)
            check_generator_count(key.size, batch_shape)
            draws = jax.vmap(partial(_draw_53_bits, shape=row_shape))(key.ravel())
            return draws.reshape(batch_shape + row_shape)

    def read_values(self, array: jax.Array) -> np.ndarray | None:
        return None if is_tracer(type(array)) else np.asarray(array)

    def compile(self, backend_name: str, spec: OpSpec, types: ArgumentTypes) -> CompiledCall:
        backend = select_backend(backend_name, spec)
        run = run_in_jax = _compile_in_jax("jax" if backend else backend_name, spec)
        if backend and backend.array_library != "jax" and extension.is_available():
            primitives = loading.import_module(f"{__name__}.primitives")
            run = compile_by_static_call(spec, primitives.compile_primitive_call)
        if any(operand.layout is OperandLayout.IGNORE_INDEX for operand in spec.inputs):
            run = _guard_ignore_index(run, backend_name, spec)
        if np.ndarray in types:
            run, run_in_jax = map(_pass_fresh_views, (run, run_in_jax))
        run = memory.guard_output_memory(_guard_float64(run, run_in_jax, spec), spec)
        return CompiledCall(validate_before(run, spec, types))

    def compile_for_numpy(self, backend_name: str, spec: OpSpec) -> OpFunction:
        run = _compile_in_jax(backend_name, spec)
        out_positions = {output.position for output in spec.outputs}

        def run_on_numpy(*arguments: Array) -> Results:
            inputs = [
                None if position in out_positions else _make_fresh_view(value)
                for position, value in enumerate(arguments)
            ]
            # Both settings are thread-local. The second serves callers inside a JAX trace.
            with jax.enable_x64(True), extension.evaluate_eagerly():
                results = unpack_results(run(*inputs))
            outputs = rows.allocate_outputs(spec, arguments)
            for output, result in zip(outputs, results, strict=True):
                output[...] = result
            return rows.pack_outputs(spec, outputs)

        return memory.guard_output_memory(run_on_numpy, spec, copy_count=2)


ADAPTER = _JaxAdapter()


def _is_x64_enabled() -> bool:
    return jax.dtypes.canonicalize_dtype(FLOAT64) == FLOAT64


def _compile_in_jax(backend_name: str, spec: OpSpec) -> OpFunction:
    """Compile with a backend that is written in JAX, or else the op's decomposition."""
    if backend := select_backend(backend_name, spec):
        return backend.compile(spec)
    return compile_by_static_call(spec, partial(compile_decomposition, backend_name))


def _guard_float64(run: OpFunction, run_in_jax: OpFunction, spec: OpSpec) -> OpFunction:
    """With x64 off, JAX would round float64 input and draws. Only the results need rounding."""
    draws = [operand.position for operand in spec.inputs if operand.name == "draws"]
    if not draws and spec.promoted_dtype != FLOAT64:
        return run
    run_with_x64 = run if draws else run_in_jax

    def run_in_float64(*arguments: Array) -> Results:
        if _is_x64_enabled():
            return run(*arguments)
        inputs = [
            jnp.asarray(value) if is_jax_array(type(value)) and position not in draws else value
            for position, value in enumerate(arguments)
        ]
        with jax.enable_x64(True):
            return jax.tree.map(_cast_to_32_bits, run_with_x64(*inputs))

    return run_in_float64


def _cast_to_32_bits(result: jax.Array) -> jax.Array:
    return result.astype({FLOAT64: jnp.float32, INT64: jnp.int32}.get(result.dtype, result.dtype))


def _guard_ignore_index(run: OpFunction, backend_name: str, spec: OpSpec) -> OpFunction:
    """Replace an `ignore_index` that JAX would truncate to 32 bits, and its labels, with -1.

    Concrete labels have been validated, so no other label can be that large.
    """
    positions = OP_SCHEMAS[spec.op_name].positions
    target_position, ignore_position = positions["target"], positions["ignore_index"]

    def run_with_exact_labels(*arguments: Array) -> Results:
        labels, ignore_index = arguments[target_position], arguments[ignore_position]
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(labels.dtype))
        if limits.min <= ignore_index <= limits.max or is_tracer(type(labels)):
            return run(*arguments)
        labels, replaced = np.asarray(labels), list(arguments)
        replaced[target_position] = np.where(labels == ignore_index, -1, labels.astype(np.int32))
        replaced[ignore_position] = -1
        return call_op(backend_name, spec.op_name, replaced)

    return run_with_exact_labels


def _pass_fresh_views(run: OpFunction) -> OpFunction:
    return lambda *arguments: run(*map(_make_fresh_view, arguments))


def _make_fresh_view(value: Any) -> Any:
    """JAX caches its conversion of a NumPy array object, even across a change of x64."""
    return value.view() if isinstance(value, np.ndarray) else value


@partial(jax.jit, static_argnames="shape")
def _draw_53_bits(key: jax.Array, shape: Shape) -> jax.Array:
    """JAX cannot lower 64 random bits at once if the caller's x64 flag is off."""
    high, low = jax.random.bits(key, (2, *shape), jnp.uint32).astype(jnp.float64)
    return (high + jnp.floor(low * 2.0**-11) * 2.0**-21) * 2.0**-32
