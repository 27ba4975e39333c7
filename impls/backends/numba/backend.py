"""The numba backend's implementation of the backend interface."""

from collections.abc import Sequence
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from impls.backends.numba.kernels.layout import MAX_ARRAYS
from impls.backends.numba.launch.jacobian import compile_jacobian
from impls.backends.numba.launch.runner import get_kernel_names, get_runner
from impls.core import memory
from impls.core.backend import BackendImplementation, FusedLoss, TensorCall, XlaCustomCall
from impls.core.loading import LazyModule
from impls.core.namespace import ArrayNamespace
from impls.core.spec import OperandLayout, OpSpec
from impls.core.types import Arguments, Array, OpFunction, Results, ShapeDtype

if TYPE_CHECKING:
    from impls.backends.numba.gemm import blocked, sparse
    from impls.backends.numba.linear import op as linear
    from impls.backends.numba.runtimes import njit, tensors, xla, xla_lowering
    from impls.backends.numba.segments import op as segments
else:  # a row op on NumPy arrays needs none of these, and starts sooner without them
    blocked = LazyModule(f"{__package__}.gemm.blocked")
    sparse = LazyModule(f"{__package__}.gemm.sparse")
    linear = LazyModule(f"{__package__}.linear.op")
    njit = LazyModule(f"{__package__}.runtimes.njit")
    tensors = LazyModule(f"{__package__}.runtimes.tensors")
    xla = LazyModule(f"{__package__}.runtimes.xla")
    xla_lowering = LazyModule(f"{__package__}.runtimes.xla_lowering")
    segments = LazyModule(f"{__package__}.segments.op")

_UNFUSED_OPTIONS = {"temperature", "softcap", "z_loss"}


def _is_linear(spec: OpSpec) -> bool:
    return spec.kernel_name == "linear_cross_entropy"


def _is_pairwise(spec: OpSpec) -> bool:
    return any(output.layout is OperandLayout.PAIRWISE for output in spec.outputs)


def _has_too_many_arrays(spec: OpSpec) -> bool:
    """Only `sample` can, with a mask and every option for each row."""
    return sum(operand.is_array for operand in spec.inputs + spec.outputs) > MAX_ARRAYS


def _compile_with_applied_mask(spec: OpSpec) -> OpFunction:
    [mask] = [operand for operand in spec.inputs if operand.name == "where"]
    run = get_runner(spec._replace(inputs=tuple(item for item in spec.inputs if item != mask)))

    def mask_and_run(x: np.ndarray, *arguments: object) -> Results:
        return run(np.where(mask.get_value((x, *arguments)), x, x.dtype.type(-inf)), *arguments)

    return mask_and_run


class NumbaBackend(BackendImplementation):
    has_native_kernels = True

    def supports(self, spec: OpSpec) -> bool:
        if _is_linear(spec):
            return _UNFUSED_OPTIONS.isdisjoint(operand.name for operand in spec.inputs)
        if spec.has_segments:
            return all(operand.layout is not OperandLayout.ROW_PARAMETER for operand in spec.inputs)
        return spec.kernel_name in get_kernel_names()

    def compile(self, spec: OpSpec) -> OpFunction:
        if spec.framework == "njit":
            return njit.get_serial_runner(spec)
        if _is_linear(spec):
            return linear.LinearLossRunner(spec)
        if spec.has_segments:
            return segments.SegmentRunner(spec)
        if _has_too_many_arrays(spec):
            return _compile_with_applied_mask(spec)
        return compile_jacobian(spec) if _is_pairwise(spec) else get_runner(spec)

    def compile_tensor_call(self, call: TensorCall) -> OpFunction:
        return tensors.compile_tensor_call(call)

    def multiply_matrices(self, a: np.ndarray, w: np.ndarray, framework: str) -> np.ndarray:
        if not (w.size >= blocked.MIN_BLOCKED_SIZE and w.itemsize in w.strides and a.size):
            return super().multiply_matrices(a, w, framework)
        transposed = blocked.allocate_padded((w.shape[1], len(a)), a.dtype)
        blocked.multiply_blocked(w.T, a.T, transposed, False, framework)
        return transposed.T

    def add_product(
        self, total: np.ndarray | None, a: np.ndarray, b: np.ndarray, framework: str
    ) -> np.ndarray:
        is_small = len(a) * b.shape[1] < blocked.MIN_BLOCKED_SIZE
        if is_small or a.itemsize not in a.strides or not b.size:
            return super().add_product(total, a, b, framework)
        out = memory.allocate((len(a), b.shape[1]), a.dtype) if total is None else total
        blocked.multiply_blocked(a, b, out, total is not None, framework)
        return out

    def multiply_sparse(self, a: Array, b: np.ndarray) -> np.ndarray:
        return sparse.multiply_sparse(a, b)

    def plan_estimator_loss(self, *arrays: np.ndarray, **parameters: np.ndarray) -> FusedLoss:
        return linear.plan_estimator_loss(*arrays, **parameters)

    def get_xla_handler(self, include_directory: Path) -> int:
        return xla.compile_handler(include_directory)

    def lower_to_xla(
        self,
        xp: ArrayNamespace,
        spec: OpSpec,
        arguments: Arguments,
        result_types: Sequence[ShapeDtype],
        emit_call: XlaCustomCall,
    ) -> Sequence[Array] | None:
        if _is_linear(spec):
            return xla_lowering.lower_linear_loss(xp, spec, arguments, result_types, emit_call)
        if spec.has_segments:
            return xla_lowering.lower_segment_op(xp, spec, arguments, result_types, emit_call)
        if _is_pairwise(spec) or _has_too_many_arrays(spec):
            return None
        return xla_lowering.lower_row_op(spec, arguments, result_types, emit_call)
