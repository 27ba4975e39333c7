"""Runs a segment op on NumPy arrays."""

import ctypes
from collections.abc import Callable
from functools import cache

import numpy as np

from impls.backends.numba.codegen.words import encode_float64, pack_records
from impls.backends.numba.kernels.arguments import LAUNCH_CONFIG_WORDS, KernelArguments, Status
from impls.backends.numba.launch.records import KernelEntry
from impls.backends.numba.launch.runner import (
    create_guarded_call,
    get_launcher_address,
    get_thread_pool,
)
from impls.backends.numba.segments.call import SegmentVariant
from impls.backends.numba.segments.planner import SegmentPlan, SegmentPlanner
from impls.backends.numba.segments.sorted_driver import compile_sorted_kernel
from impls.backends.numba.segments.unsorted_driver import compile_unsorted_kernel
from impls.core import memory
from impls.core.spec import OpSpec
from impls.core.types import Arguments, Array, OpFunction

type _Compiler = Callable[[SegmentVariant], tuple[int, str]]


class SegmentRunner:
    def __init__(self, spec: OpSpec) -> None:
        self._planner, self._framework = SegmentPlanner(spec), spec.framework

    def __call__(self, *arguments: Array) -> np.ndarray | None:
        """Return None if an id is out of range."""
        planner, x = self._planner, arguments[0]
        ids = np.ascontiguousarray(planner.ids.get_value(arguments))
        plan = planner.plan_call(x.shape, ids, planner.get_id_limit(arguments), drops_ids=False)
        inputs = [_to_contiguous(operand.get_value(arguments), x) for operand in planner.arrays]
        out = memory.allocate(plan.output_shape, planner.output.dtype)
        operands = [array.ctypes.data for array in (ids, *inputs, out)]
        operands += [encode_float64(operand.get_value(arguments)) for operand in planner.scalars]
        return out if _run_kernels(plan, operands, self._framework) else None

    def make_fast_path(self, example: Arguments, fallback: OpFunction) -> OpFunction:
        """Skip the validation of ids, which would take another pass over them."""
        planner = self._planner

        def run_if_valid(*arguments: Array) -> np.ndarray:
            x, id_limit = arguments[0], planner.get_id_limit(arguments)
            size = x.shape[planner.axis]
            is_valid = (
                x.size
                and planner.ids.get_value(arguments).shape == (size,)
                and id_limit > 0
                and (id_limit <= size or not planner.is_reduction)
                and all(operand.get_value(arguments).shape == x.shape for operand in planner.arrays)
                and all(
                    item.bounds[0] <= item.get_value(arguments) <= item.bounds[1]
                    for item in planner.scalars
                )
            )
            result = self(*arguments) if is_valid else None
            return fallback(*arguments) if result is None else result

        sizes = [operand.position for operand in planner.counts]
        return create_guarded_call(example, run_if_valid, fallback, sizes)


def _run_kernels(plan: SegmentPlan, operands: list[int], framework: str) -> bool:
    """Return False if an id is out of range. Sorted ids never compile the second kernel."""
    words = (ctypes.c_int64 * (KernelArguments.SIZE // 8))()
    first_operand, first_parameter = KernelArguments.OPERANDS // 8, KernelArguments.DIMENSIONS // 8
    words[:LAUNCH_CONFIG_WORDS] = [*plan.launch]
    words[first_operand : first_operand + len(operands)] = [*operands]
    words[first_parameter : first_parameter + len(plan.parameters)] = [*plan.parameters]
    pool = get_thread_pool(framework)
    parallel_for = pool.get_parallel_for() if plan.launch.max_workers > 1 else 0
    for compiler in (compile_sorted_kernel, compile_unsorted_kernel):
        launch, entry = _load_kernel(compiler, plan.variant)
        addresses = (pool.state.ctypes.data, parallel_for, entry.ctypes.data)
        status = launch(*addresses, ctypes.addressof(words), 1)
        if status == Status.OUT_OF_MEMORY:
            raise MemoryError("impls could not allocate the workspace of a segment kernel")
        if status == Status.OK:
            return True
    return False


@cache
def _load_kernel(
    compiler: _Compiler, variant: SegmentVariant
) -> tuple[Callable[..., int], np.ndarray]:
    entry = pack_records(KernelEntry(0, compiler(variant)[0], 0, 0))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(get_launcher_address()), entry


def _to_contiguous(array: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(
        array if array.shape == x.shape else np.broadcast_to(array, x.shape)
    )
