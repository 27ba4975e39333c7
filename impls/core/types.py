"""Type aliases, and the convention for returning one or several results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

type Array = Any
"""A NumPy, PyTorch, JAX or Dask array. They have no common static type."""
type DType = Any
"""A dtype of the same library as the arrays beside it."""
type Axes = tuple[int, ...]
type Shape = tuple[int, ...]
type Arguments = Sequence[Any]
"""All the arguments of an op, in the order of its schema."""
type Results = Any
"""An op's only output, or a tuple of its outputs."""
type OpFunction = Callable[..., Results]
"""Takes `Arguments` positionally."""
type Handler = Callable[[Arguments], Results]
"""Takes `Arguments` as one sequence."""


@dataclass(frozen=True, slots=True)
class ShapeDtype:
    """Describes an array whose values are unknown or not needed."""

    shape: Shape
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)


def pack_results(outputs: Sequence[Array]) -> Results:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def unpack_results(results: Results) -> tuple[Array, ...]:
    return results if type(results) is tuple else (results,)


def broadcast_shapes(name: str, operand_shape: Shape, shape: Shape) -> Shape:
    """Broadcast two shapes, or raise a `ValueError` that names the operand `name`."""
    if operand_shape == shape[len(shape) - len(operand_shape) :]:
        return shape
    try:
        return np.broadcast_shapes(operand_shape, shape)
    except ValueError:
        message = f"{name} of shape {operand_shape} does not broadcast to shape {shape}"
        raise ValueError(message) from None
