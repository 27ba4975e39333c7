"""A reduction that XLA:CPU compiles to a loop, with its terms computed inside the loop.

XLA does that for a reducer that it does not recognize. Its all-reduce rejects such a reducer, and
a trace cannot see sharding on Auto mesh axes. So this is a primitive, which is lowered to an
ordinary reduction in any program that XLA may partition.
"""

from collections.abc import Sequence
from functools import cache
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from impls.backends.jax import extension
from impls.core.types import Axes

type Reducer = Literal["sum", "max"]


def reduce_in_loop(arrays: Sequence[Array], axes: Axes, reducer: Reducer) -> list[Array]:
    """Reduce each of `arrays`, which have one shape and dtype, over `axes`, which are kept.

    They share one loop. It has no derivative, and "max" may drop a NaN.
    """
    return _get_primitive().bind(*arrays, axes=axes, reducer=reducer)


def _reduce_with_standard_reducer(*arrays: Array, axes: Axes, reducer: Reducer) -> list[Array]:
    if reducer == "max":
        return [jnp.max(x, axes, keepdims=True, initial=-jnp.inf) for x in arrays]
    return [jnp.sum(x, axes, keepdims=True) for x in arrays]


def _reduce_with_custom_reducer(*arrays: Array, axes: Axes, reducer: Reducer) -> list[Array]:
    def combine(a: Array, b: Array) -> Array:
        if reducer == "max":
            return lax.select(a > b, a, b)
        # The select changes no sum; it only keeps XLA from recognizing one.
        return lax.select(b != b, b, a + b) if len(arrays) == 1 else a + b

    initial = tuple(np.array(-np.inf if reducer == "max" else 0, x.dtype) for x in arrays)
    results = lax.reduce(arrays, initial, lambda a, b: tuple(map(combine, a, b, strict=True)), axes)
    return [jnp.expand_dims(result, axes) for result in results]


def _infer_results(
    *arrays: extension.ShapedArray, axes: Axes, reducer: Reducer
) -> list[extension.ShapedArray]:
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(arrays[0].shape))
    return [x.update(shape=shape) for x in arrays]


def _batch_reduction(
    operands: Sequence[Array], batch_axes: Sequence[int | None], *, axes: Axes, reducer: Reducer
) -> tuple[list[Array], Sequence[int]]:
    pairs = zip(operands, batch_axes, strict=True)
    arrays = jnp.broadcast_arrays(
        *(x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs)
    )
    return reduce_in_loop(arrays, tuple(axis + 1 for axis in axes), reducer), [0] * len(arrays)


@cache
def _get_primitive() -> extension.Primitive:
    return extension.define_primitive(
        "impls_reduce_in_loop",
        _reduce_with_standard_reducer,
        _infer_results,
        batch=_batch_reduction,
        lower_for_cpu=extension.lower_fun(_reduce_with_custom_reducer),
        can_lower_for_cpu=extension.is_unpartitioned,
    )
