"""The `ArrayNamespace` for tensors. It creates each tensor on the device of another."""

from collections.abc import Callable
from typing import Any

import torch

from impls.core.namespace import ArrayNamespace
from impls.core.types import Shape


class TensorNamespace(ArrayNamespace):
    def astype(self, array: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return array.to(dtype)

    def matmul(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        """Autocast would round the product, and those of its backward pass, to 16 bits."""
        device = a.device.type
        if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
            return a @ b
        if torch.is_grad_enabled():  # a context here would not cover the backward pass
            return (a.double() @ b.double()).to(a.dtype)
        with torch.autocast(device, enabled=False):
            return a @ b

    def make_zeros(self, shape: Shape, dtype: torch.dtype, like: torch.Tensor) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=like.device)

    def make_buffer(self, shape: Shape, like: torch.Tensor) -> torch.Tensor:
        return like.new_empty(shape)  # batched if `like` is

    def make_indices(self, count: int, like: torch.Tensor) -> torch.Tensor:
        return torch.arange(count, device=like.device)

    def scatter(
        self, values: torch.Tensor, indices: torch.Tensor, axis: int, shape: Shape
    ) -> torch.Tensor:
        return self.make_zeros(shape, values.dtype, values).scatter_add(axis, indices, values)

    def take_slices(self, array: torch.Tensor, indices: torch.Tensor, axis: int) -> torch.Tensor:
        return array.index_select(axis, indices)

    def sum_segments(self, terms: torch.Tensor, ids: torch.Tensor, count: int) -> torch.Tensor:
        totals = self.make_zeros((count, *terms.shape[1:]), torch.float64, terms)
        return totals.index_add(0, ids, terms.double()).to(terms.dtype)

    def max_segments(
        self, values: torch.Tensor, ids: torch.Tensor, count: int, lowest: float
    ) -> torch.Tensor:
        indices = ids.view(-1, *[1] * (values.ndim - 1)).expand(values.shape)
        maxima = values.new_full((count, *values.shape[1:]), lowest)
        return maxima.scatter_reduce(0, indices, values.detach(), "amax")

    def vjp(
        self, function: Callable[..., Any], *primals: torch.Tensor
    ) -> tuple[Any, Callable[..., Any]]:
        return torch.func.vjp(function, *primals)
