"""The definition of each kernel, written once for every dtype, schedule and thread count.

Operands are graph nodes and are passed by name, so arithmetic on them only builds a graph. Each
`rows.reduce` is one pass over the rows, and so is writing a per-element output.
"""

from impls.backends.numba.kernels.definitions.information import (
    entropy,
    kl_divergence,
    kl_divergence_other_vjp,
    kl_divergence_vjp,
    log_probs,
    log_probs_vjp,
)
from impls.backends.numba.kernels.definitions.losses import cross_entropy, mean_denominator
from impls.backends.numba.kernels.definitions.normalizers import (
    jacobian,
    jacobian_pairs,
    log_softmax,
    log_softmax_vjp,
    logsumexp,
    naive_softmax,
    softmax,
    softmax_vjp,
    unshifted_softmax,
)

__all__ = [
    "cross_entropy",
    "entropy",
    "jacobian",
    "jacobian_pairs",
    "kl_divergence",
    "kl_divergence_other_vjp",
    "kl_divergence_vjp",
    "log_probs",
    "log_probs_vjp",
    "log_softmax",
    "log_softmax_vjp",
    "logsumexp",
    "mean_denominator",
    "naive_softmax",
    "softmax",
    "softmax_vjp",
    "unshifted_softmax",
]
