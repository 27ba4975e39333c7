"""The `ArrayNamespace` for JAX arrays."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from impls.backends.jax.rules import define_jvp
from impls.core.namespace import ArrayNamespace, BlockFunction, balance_block_rows
from impls.core.types import Shape
from impls.dispatch.table import get_ops


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _sum_in_float64(terms: Array, ids: Array, count: int) -> Array:
    with jax.enable_x64(True):
        return jax.ops.segment_sum(terms.astype(jnp.float64), ids, count).astype(terms.dtype)


@define_jvp(_sum_in_float64)
def _differentiate_sum(
    count: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """A tangent keeps its dtype, since it may be transposed where x64 is off."""
    return _sum_in_float64(*primals, count), jax.ops.segment_sum(tangents[0], primals[1], count)


@jax.custom_jvp
def _subtract_infinities(array: Array) -> Array:
    return jnp.where(jnp.isinf(array), 0, array)


_subtract_infinities.defjvps(lambda tangent, result, array: tangent)


class _JaxNamespace(ArrayNamespace):
    def subtract_infinities(self, array: Array) -> Array:
        return _subtract_infinities(array)

    def scatter(self, values: Array, indices: Array, axis: int, shape: Shape) -> Array:
        grid = list(jnp.indices(indices.shape, sparse=True))
        grid[axis] = indices
        return jnp.zeros(shape, values.dtype).at[*grid].add(values)

    def sum_segments(self, terms: Array, ids: Array, count: int) -> Array:
        return _sum_in_float64(terms, ids, count)

    def max_segments(self, values: Array, ids: Array, count: int, lowest: float) -> Array:
        maxima = jnp.full((count, *values.shape[1:]), lowest, values.dtype)
        return maxima.at[ids].max(jax.lax.stop_gradient(values))

    def vjp(self, function: Callable[..., Any], *primals: Array) -> tuple[Any, Callable[..., Any]]:
        return jax.vjp(function, *primals)

    def map_row_blocks(
        self,
        compute_block: BlockFunction,
        operands: Sequence[Array],
        max_rows: int | None,
        is_kept: Array | None = None,
    ) -> tuple[list[Array], list[Array]]:
        """Use `scan`, since a Python loop would be unrolled into the program."""
        compute_block = jax.checkpoint(
            compute_block
        )  # or a backward pass keeps every block's logits
        row_count = operands[0].shape[0]
        if max_rows is None or row_count <= max_rows:
            return compute_block(*operands)
        block_rows = balance_block_rows(row_count, max_rows)
        scan_length = (row_count - 1) // block_rows
        scanned_rows = scan_length * block_rows

        def add_block(sums: list[Array], blocks: list[Array]) -> tuple[list[Array], list[Array]]:
            outputs, terms = compute_block(*blocks)
            return [*map(jnp.add, sums, terms, strict=True)], outputs

        last_outputs, sums = compute_block(*[operand[scanned_rows:] for operand in operands])
        blocks = [
            operand[:scanned_rows].reshape(scan_length, block_rows, *operand.shape[1:])
            for operand in operands
        ]
        sums, stacked_outputs = jax.lax.scan(add_block, sums, blocks)
        outputs = [
            jnp.concatenate([stacked.reshape(scanned_rows, *last.shape[1:]), last])
            for stacked, last in zip(stacked_outputs, last_outputs, strict=True)
        ]
        return outputs, sums


@cache
def get_namespace(backend_name: str) -> ArrayNamespace:
    return _JaxNamespace(jnp, get_ops(backend_name))


@contextmanager
def use_numpy_promotion() -> Iterator[None]:
    """Allow rank and dtype promotion, which rules rely on, whatever the caller has configured."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def compute_partial_jvp(
    function: Callable[..., Sequence[Array]], arrays: Sequence[Array], tangents: Mapping[int, Array]
) -> tuple[list[Array], list[Array]]:
    """Return `jax.jvp` of `function` with respect to the `arrays` that `tangents` has, by index."""

    def call_with_active(*active: Array) -> list[Array]:
        replaced = dict(zip(tangents, active, strict=True))
        return list(function(*[replaced.get(index, array) for index, array in enumerate(arrays)]))

    return jax.jvp(call_with_active, [arrays[index] for index in tangents], [*tangents.values()])
