"""Queries of PyTorch's thread-local state that have no public interface.

If a release lacks one of them, a conservative answer replaces it, which selects a slower path.
"""

import warnings
from collections.abc import Callable
from functools import partial
from operator import attrgetter

import torch

_missing_names: list[str] = []


def _get_private[T](name: str, fallback: T) -> T:
    try:
        return attrgetter(name)(torch)
    except AttributeError:
        _missing_names.append(f"torch.{name}")
        return fallback


def _assume_true() -> bool:
    return True


is_transforming: Callable[[], bool] = _get_private(
    "_C._are_functorch_transforms_active", _assume_true
)
count_dispatch_modes: Callable[[], int] = _get_private("_C._len_torch_dispatch_stack", _assume_true)
keeps_graph: Callable[[], bool] = _get_private(
    "_C._autograd._get_current_graph_task_keep_graph", _assume_true
)
_forward_ad = torch.autograd.forward_ad
_get_private("autograd.forward_ad._current_level", None)

if _missing_names:
    warnings.warn(
        f"impls takes a slower path for tensors, since PyTorch {torch.__version__} has no "
        + ", ".join(_missing_names),
        stacklevel=1,
    )


def is_forward_mode_active() -> bool:
    """Return False only if no tensor can have a tangent."""
    return getattr(_forward_ad, "_current_level", 0) >= 0


MODE_QUERIES = (
    is_transforming,
    count_dispatch_modes,
    partial(torch.overrides.has_torch_function_unary, None),  # true under any function mode
    is_forward_mode_active,
)
"""If all of these return false values, nothing intercepts a call on plain tensors."""


def has_storage(tensor: torch.Tensor) -> bool:
    """Return False for a batched tensor, such as those of `is_grads_batched`, or a sparse one."""
    try:
        tensor.untyped_storage()
    except RuntimeError:
        return False
    return True


def has_tangent(tensor: torch.Tensor) -> bool:
    try:
        return _forward_ad.unpack_dual(tensor).tangent is not None
    except RuntimeError:  # it has no batching rule for the tensors of `is_grads_batched`
        return False
