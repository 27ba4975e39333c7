"""Runs the linear loss's kernel on NumPy arrays."""

from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from impls.backends.numba.codegen.cache import compile_function
from impls.backends.numba.codegen.control_flow import (
    emit_c_call,
    emit_call,
    emit_function,
    emit_return,
)
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.python_api import PythonObject, release_gil
from impls.backends.numba.codegen.python_function import as_python_function
from impls.backends.numba.codegen.values import select, to_index
from impls.backends.numba.codegen.words import pack_records
from impls.backends.numba.kernels.arguments import (
    LAUNCH_CONFIG_WORDS,
    KernelArguments,
    LaunchConfig,
)
from impls.backends.numba.launch.records import KernelEntry
from impls.backends.numba.launch.runner import get_launcher_address, get_thread_pool
from impls.backends.numba.launch.thread_pool import ThreadPool
from impls.backends.numba.linear.arguments import LinearArrays, LinearParameters, LinearSignature
from impls.backends.numba.linear.inputs import LinearLossInputs, LinearLossOutputs
from impls.backends.numba.linear.kernel import compile_linear_kernel
from impls.backends.numba.linear.planner import LinearPlan, plan_linear_loss
from impls.core import memory
from impls.core.namespace import balance_block_rows
from impls.core.types import OpFunction

_BYTE = np.dtype(np.uint8)
_MAX_VECTOR_FMAS_PER_CHUNK = 2**27
"""Roughly 0.1 s on one thread when reading `x` dominates."""


class _Chunk(NamedTuple):
    """Consecutive rows that one launch of the kernel processes."""

    first_row: int
    plan: LinearPlan
    entry_point: OpFunction

    def launch(self, pool: ThreadPool, *arrays: np.ndarray | None) -> None:
        """`arrays` are all but the last of `LinearArrays`, and start at `first_row`."""
        _, plan, entry_point = self
        parallel_for = pool.get_parallel_for() if plan.launch.max_workers > 1 else 0
        workspace = np.empty(plan.workspace_bytes, _BYTE)
        entry_point(parallel_for, pool.state, plan.words, None, *arrays, workspace)


class LinearLauncher:
    """Runs the kernel on any arrays with the shapes, strides and dtypes of those in `inputs`.

    A long call launches it once for each chunk of rows, so that Python can run signal handlers.
    """

    def __init__(self, inputs: LinearLossInputs) -> None:
        self._first_chunk, *self._other_chunks = _plan_chunks(inputs)
        self._thread_pool, self._wrt = get_thread_pool(inputs.framework), inputs.wrt
        self._loss_shape = () if inputs.is_summed else (len(inputs.x),)

    def run(
        self,
        x: np.ndarray,
        w: np.ndarray,
        labels: np.ndarray,
        bias: np.ndarray | None,
        weight: np.ndarray | None,
        scale: np.ndarray,
        center: np.ndarray | None = None,
    ) -> LinearLossOutputs:
        """The arguments are as in `LinearLossInputs`, but `scale` is always a float64 array."""
        wrt = self._wrt
        losses = np.empty(self._loss_shape)
        dx = memory.allocate(x.shape, x.dtype) if "x" in wrt else None
        dw = memory.allocate(w.shape, w.dtype) if "w" in wrt else None
        dbias = np.empty(len(w), w.dtype) if "bias" in wrt else None
        # The kernel reads only the addresses of the arrays, so the first chunk needs no slicing.
        self._first_chunk.launch(
            self._thread_pool, x, w, labels, bias, weight, center, scale, losses, dx, dw, dbias
        )
        for chunk in self._other_chunks:
            rows = slice(chunk.first_row, None)
            chunk_losses = losses[rows] if losses.ndim else np.empty(())
            chunk_dw, chunk_dbias = (
                None if total is None else memory.allocate(total.shape, total.dtype)
                for total in (dw, dbias)
            )
            chunk.launch(
                self._thread_pool,
                *(x[rows], w, labels.ravel()[rows], bias, weight, center),
                scale.ravel()[rows] if scale.ndim else scale,
                *(chunk_losses, None if dx is None else dx[rows], chunk_dw, chunk_dbias),
            )
            sums = (None if losses.ndim else losses, dw, dbias)
            for total, term in zip(sums, (chunk_losses, chunk_dw, chunk_dbias), strict=True):
                if total is not None and term is not None:
                    total += term
        return losses, dx, dw, dbias


def _plan_chunks(inputs: LinearLossInputs) -> list[_Chunk]:
    """The chunks do not depend on the thread count, so neither does the order of summation."""
    x, strides = inputs.x, (inputs.x.strides, inputs.w.strides)

    @cache
    def plan_rows(row_count: int) -> tuple[LinearPlan, OpFunction]:
        plan = plan_linear_loss(inputs._replace(x=x[:row_count]), *strides)
        return plan, _compile_entry_point(plan.signature)

    plan = plan_linear_loss(inputs, *strides)
    launch = plan.launch
    max_rows = max(launch.tile_rows, len(x) * _MAX_VECTOR_FMAS_PER_CHUNK // launch.element_count)
    if len(x) <= max_rows:
        return [_Chunk(0, plan, _compile_entry_point(plan.signature))]
    chunk_rows = balance_block_rows(len(x), max_rows)
    starts = range(0, len(x), chunk_rows)
    return [_Chunk(start, *plan_rows(min(chunk_rows, len(x) - start))) for start in starts]


@cache
def _compile_entry_point(signature: LinearSignature) -> OpFunction:
    entry = KernelEntry(0, compile_linear_kernel(signature), 0, 0)
    state = pack_records([get_launcher_address()], entry)
    return as_python_function(compile_function("linear entry point", _emit_entry_point), state)


def _emit_entry_point(module: ir.Module, name: str) -> None:
    """Emit a builtin of `parallel_for`, the pool's state, `plan.words`, None and the arrays."""
    with emit_function(module, 3, name) as (_, (state, objects, _)):
        parallel_for, pool, plan, none, *arrays = (
            PythonObject(Pointer.from_address(objects).load_word(i))
            for i in range(4 + len(LinearArrays._fields))
        )
        arguments = KernelArguments(Pointer.allocate(KernelArguments.SIZE))
        words = Pointer.from_address(plan.get_data())
        arguments.start.store_words(words.load_record(LaunchConfig))
        # None has no data field. Any address will do for an unused array.
        addresses = (
            select(item.address == none.address, plan.address, item.address) for item in arrays
        )
        arguments.operands.store_words(PythonObject(address).get_data() for address in addresses)
        parameters = (words + 8 * LAUNCH_CONFIG_WORDS).load_record(LinearParameters)
        (arguments.start + KernelArguments.DIMENSIONS).store_words(parameters)
        launch = Pointer.from_address(PythonObject(state).get_data()).load_word()
        entry = PythonObject(state).get_data() + 8
        target = (pool.get_data(), emit_c_call("PyLong_AsLongLong", parallel_for.address), entry)
        with release_gil(to_index(1) == 1):
            emit_call(launch, *target, arguments.start.to_address(), 1)
        emit_return(parallel_for.add_reference().address)  # any object but NULL
