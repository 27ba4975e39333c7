"""The estimator's access to a backend: the only module here that uses library internals."""

from collections.abc import Callable

from numpy import ndarray
from scipy import sparse

from impls.backends import CPU_NAMES as BACKEND_NAMES
from impls.backends import registry
from impls.core.backend import FusedLoss
from impls.interface.functions import get_backend

__all__ = ["BACKEND_NAMES", "BackendKernels", "FusedLoss", "SparseMatmul"]

type SparseMatmul = Callable[[sparse.sparray, ndarray], ndarray]
"""Multiplies a CSR or CSC matrix by a dense matrix."""


class BackendKernels:
    """The kernels of the backend called `name`, or of the default backend if `name` is None."""

    def __init__(self, name: str | None) -> None:
        name = name or registry.get_default_name()
        backend = registry.load_backend(name)
        self.cross_entropy_and_grad = get_backend(name).cross_entropy_and_grad
        self.multiply_sparse: SparseMatmul = backend.multiply_sparse
        self.has_native_kernels = backend.has_native_kernels
        self.prepare_fused_loss = backend.plan_estimator_loss
