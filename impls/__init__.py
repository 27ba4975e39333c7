"""Fast, overflow-proof softmax on five interchangeable backends.

The functions' signatures and documentation are in `impls.interface.functions`.
"""

from typing import TYPE_CHECKING

from impls.backends.registry import available_backends
from impls.core.memory import release_memory
from impls.interface.functions import Backend, backend, default_backend

if TYPE_CHECKING:
    from impls.bench.fastest import fastest
    from impls.regression import SoftmaxRegression as SoftmaxRegression

softmax = default_backend.softmax
log_softmax = default_backend.log_softmax
logsumexp = default_backend.logsumexp
naive_softmax = default_backend.naive_softmax
jacobian = default_backend.jacobian
softmax_vjp = default_backend.softmax_vjp
log_softmax_vjp = default_backend.log_softmax_vjp
cross_entropy = default_backend.cross_entropy
cross_entropy_and_grad = default_backend.cross_entropy_and_grad
entropy = default_backend.entropy
kl_divergence = default_backend.kl_divergence
top_log_probs = default_backend.top_log_probs
sample = default_backend.sample
linear_cross_entropy = default_backend.linear_cross_entropy
linear_cross_entropy_and_grad = default_backend.linear_cross_entropy_and_grad
log_probs = default_backend.log_probs
sampling_mask = default_backend.sampling_mask
linear_log_probs = default_backend.linear_log_probs
linear_kl_divergence = default_backend.linear_kl_divergence
segment_log_softmax = default_backend.segment_log_softmax
segment_logsumexp = default_backend.segment_logsumexp
segment_softmax = default_backend.segment_softmax

# SoftmaxRegression is left out so that `from impls import *` works without scikit-learn.
__all__ = [
    "Backend",
    "available_backends",
    "backend",
    "cross_entropy",
    "cross_entropy_and_grad",
    "entropy",
    "fastest",
    "jacobian",
    "kl_divergence",
    "linear_cross_entropy",
    "linear_cross_entropy_and_grad",
    "linear_kl_divergence",
    "linear_log_probs",
    "log_probs",
    "log_softmax",
    "log_softmax_vjp",
    "logsumexp",
    "naive_softmax",
    "release_memory",
    "sample",
    "sampling_mask",
    "segment_log_softmax",
    "segment_logsumexp",
    "segment_softmax",
    "softmax",
    "softmax_vjp",
    "top_log_probs",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        from impls.core.loading import import_module

        if name == "fastest":
            return import_module("impls.bench.fastest").fastest
        if name == "SoftmaxRegression":
            return import_module("impls.regression").SoftmaxRegression
        raise AttributeError(f"module 'impls' has no attribute {name!r}")
