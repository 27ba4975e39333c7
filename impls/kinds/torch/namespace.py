"""The namespaces in which derivative rules run on tensors."""

from functools import cache

import torch

from impls.backends import registry
from impls.core.namespace import ArrayNamespace
from impls.core.tensor_namespace import TensorNamespace
from impls.dispatch.table import get_ops

_ONE = torch.ones((), device="cpu")


class _InPlaceTensorNamespace(TensorNamespace):
    """For a backward pass that is the last to read the gradients that the forward pass saved."""

    def scale_saved_gradient(self, gradient: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        gradient = gradient.detach()
        if not gradient.is_cpu:
            for name in registry.iter_preferred_names("torch", gradient.device.type):
                return registry.load_backend(name).scale_in_place(gradient, factor)
        # `loss.backward()` passes 1. On the CPU, reading it needs no synchronization.
        is_one = factor.is_cpu and not factor.ndim and factor.equal(_ONE)
        return gradient if is_one else gradient.mul_(factor)


@cache
def get_namespace(backend_name: str, overwrites_saved: bool = False) -> ArrayNamespace:
    namespace_type = _InPlaceTensorNamespace if overwrites_saved else TensorNamespace
    return namespace_type(torch, get_ops(backend_name))
