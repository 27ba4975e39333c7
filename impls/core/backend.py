"""The base class of backends. Each backend's package has one instance of it, named `BACKEND`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from inspect import signature
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from impls.core.namespace import ArrayNamespace
from impls.core.schema import OpSchema
from impls.core.spec import OpSpec
from impls.core.types import Arguments, Array, OpFunction, Results, ShapeDtype

type XlaCustomCall = Callable[[np.ndarray, Sequence[Array], Sequence[ShapeDtype]], Sequence[Array]]
"""Emits a call of the backend's XLA handler, from its attribute, operands and result types."""
type FusedLoss = Callable[[], tuple[np.ndarray, np.ndarray, np.ndarray]]
"""Returns each row's weighted loss and the gradients of their sum: `(losses, dw, dbias)`."""

_MAX_TEMPORARY_SIZE = 2**20
"""In elements, for a matrix product."""
_MAX_UNINTERRUPTED_FMAS = 2**33
"""Roughly 0.2 s on one thread."""


def accepts_operands(formula: Callable[..., object] | None, spec: OpSpec) -> bool:
    """Return whether `formula` exists, and has a parameter for each input of `spec`."""
    names = {operand.name for operand in spec.inputs}
    return formula is not None and names <= signature(formula).parameters.keys()


class UnsupportedOpError(NotImplementedError):
    """The chosen backend has no kernel for a call, and the op has no decomposition."""


@runtime_checkable
class KernelWithFastPath(Protocol):
    """What `BackendImplementation.compile` may return, to let calls skip dispatch in Python."""

    def __call__(self, *arguments: object) -> Results: ...

    def make_fast_path(self, example: Arguments, fallback: OpFunction) -> OpFunction:
        """Return a function for unvalidated calls.

        It runs the valid calls that have the signature of `example`, and passes all others to
        `fallback`.
        """


class ArrayDispatcher(Protocol):
    schema: OpSchema
    entry: OpFunction
    """Runs the op on NumPy arrays. It is replaced whenever a fast path is added."""


class TensorCall(NamedTuple):
    """Describes a function that runs an op on NumPy views of CPU tensors, and returns tensors."""

    dispatcher: ArrayDispatcher
    tensors: tuple[int, ...]
    """The positions of the tensors among the arguments."""
    out_position: int | None
    fallback: OpFunction
    """Takes any call that the function declines."""
    types: tuple[type, ...] = ()
    """If given, a call with other argument types is declined."""
    mode_queries: tuple[Callable[[], object], ...] = ()
    """A call is declined if one of these returns a true value."""
    record: OpFunction | None = None
    """If given, it takes the calls that autograd has to record."""


class BackendImplementation(ABC):
    """Only `supports` and `compile` are required. A backend imports no other backend."""

    array_library = "numpy"
    """The arrays that its kernels take and return: "numpy", "jax" or "torch"."""
    has_native_kernels = False
    """Whether it has `plan_estimator_loss`, and a thread pool that competes with that of BLAS."""

    def check_available(self) -> None:  # noqa: B027
        """Raise `ImportError` if it cannot run on this machine, although its package imports."""

    def get_default_device(self) -> str:
        """Return the device to which NumPy arrays are copied for a backend on tensors."""
        return "cpu"

    def supports_device(self, spec: OpSpec) -> bool:
        return spec.device == "cpu"

    @abstractmethod
    def supports(self, spec: OpSpec) -> bool:
        """Return whether it has a kernel for the op, options and dtypes of `spec`."""

    @abstractmethod
    def compile(self, spec: OpSpec) -> OpFunction:
        """Return a function that runs any validated call of `spec`, of any sizes and strides.

        NumPy logits are already broadcast, and never empty. An output that the caller provides
        may be the same array as an input, but overlaps none in any other way. For sizes at
        which a linear op's decomposition is better, the function may return `NotImplemented`.
        """

    def compile_tensor_call(self, call: TensorCall) -> OpFunction:
        """Return the function that `call` describes, if that can be faster than its fallback."""
        return call.fallback

    def scale_in_place(self, values: Array, factor: Array) -> Array:
        """Multiply a tensor on the backend's device by `factor`, which is often a 0-d 1."""
        return values.mul_(factor)

    def multiply_matrices(self, a: np.ndarray, w: np.ndarray, framework: str) -> np.ndarray:
        """Return `a @ w` for decompositions, in the dtype of `a` and in any memory order.

        A narrower `w` is converted one block at a time, and a long product is divided likewise, so
        that Python can run signal handlers. `framework` is as in `OpSpec`.
        """
        is_short = len(a) * w.size <= _MAX_UNINTERRUPTED_FMAS
        if w.size <= _MAX_TEMPORARY_SIZE or (w.dtype == a.dtype and is_short):
            return a @ w.astype(a.dtype, copy=False)
        (depth, width), product = w.shape, np.zeros((len(a), w.shape[1]), a.dtype)
        step = max(1, _MAX_TEMPORARY_SIZE // min(depth, width))
        for start in range(0, max(depth, width), step):
            block = slice(start, start + step)
            if depth > width:
                product += a[:, block] @ w[block].astype(a.dtype, copy=False)
            else:
                product[:, block] = a @ w[:, block].astype(a.dtype, copy=False)
        return product

    def add_product(
        self, total: np.ndarray | None, a: np.ndarray, b: np.ndarray, framework: str
    ) -> np.ndarray:
        """Add `a @ b` to `total` in place, or to zeros if that is None. It is in C order."""
        total = np.zeros((len(a), b.shape[1]), a.dtype) if total is None else total
        step = max(1, _MAX_TEMPORARY_SIZE // max(1, b.shape[1]))
        for start in range(0, len(a), step):
            block = slice(start, start + step)
            total[block] += self.multiply_matrices(a[block], b, framework)
        return total

    def multiply_sparse(self, a: Array, b: np.ndarray) -> np.ndarray:
        """Return `a @ b` for a CSR or CSC matrix `a`. The estimator uses it."""
        return a @ b

    def plan_estimator_loss(
        self,
        x: np.ndarray,
        labels: np.ndarray,
        row_weights: np.ndarray,
        center: np.ndarray,
        w: np.ndarray,
        bias: np.ndarray,
    ) -> FusedLoss:
        """Plan the linear loss of `(x - center) @ w.T + bias` in the dtype of `w`.

        Each call of the result reads the current contents of `w` and `bias`. If `w` has one row,
        there are two classes and the logit of class 0 is fixed at 0.
        """
        raise NotImplementedError

    def get_xla_handler(self, include_directory: Path) -> int:
        """Return the address of an XLA FFI handler, given the directory of jaxlib's headers.

        This and `lower_to_xla` let a backend on NumPy arrays run inside JAX programs.
        """
        raise NotImplementedError

    def lower_to_xla(
        self,
        xp: ArrayNamespace,
        spec: OpSpec,
        arguments: Arguments,
        result_types: Sequence[ShapeDtype],
        emit_call: XlaCustomCall,
    ) -> Sequence[Array] | None:
        """Trace a call on non-empty JAX arrays. Return None if no kernel can take them."""
        return None
