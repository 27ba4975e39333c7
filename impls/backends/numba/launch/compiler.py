"""Compiles a signature and a config to `kernel(arguments, parallel_for, is_validated) -> Status`.

`parallel_for` is the address of a thread pool's function (see `thread_pool`), or 0.
"""

from functools import cache, partial

from llvmlite import ir

from impls.backends.numba.codegen.cache import compile_function
from impls.backends.numba.codegen.control_flow import (
    emit_function,
    emit_if,
    emit_loop,
    emit_return,
    emit_return_if,
)
from impls.backends.numba.codegen.cpu import CACHE_LINE, VECTOR_BYTES
from impls.backends.numba.codegen.heap import allocate_bytes, free_bytes
from impls.backends.numba.codegen.memory import Pointer, emit_store_fence
from impls.backends.numba.codegen.values import Value, select, to_index
from impls.backends.numba.ir.graph import OperandSignature
from impls.backends.numba.kernels.arguments import KernelArguments, Status
from impls.backends.numba.kernels.config import (
    IntermediateStorage,
    KernelConfig,
    decode_config,
    encode_config,
)
from impls.backends.numba.kernels.signature import KernelSignature
from impls.backends.numba.launch.parallel_launch import emit_parallel_call
from impls.backends.numba.launch.planner import choose_worker_count
from impls.backends.numba.launch.records import format_kernel_key
from impls.backends.numba.schedules import SCHEDULE_EMITTERS
from impls.backends.numba.schedules.accumulator import TotalAccumulator
from impls.backends.numba.schedules.task import TaskIterator
from impls.backends.numba.selection import SELECTION_EMITTERS
from impls.core.spec import OperandLayout, OpSpec


@cache
def compile_kernel(signature: KernelSignature, config: KernelConfig[int]) -> int:
    """Return the kernel's address."""
    key = format_kernel_key(repr(signature), encode_config(config))
    return compile_function(key, partial(emit_kernel, signature, config))


def emit_kernel_for_spec(spec: OpSpec, config_key: int, module: ir.Module, name: str) -> None:
    emit_kernel(KernelSignature.from_spec(spec), decode_config(config_key), module, name)


def emit_kernel(
    signature: KernelSignature, config: KernelConfig[int], module: ir.Module, name: str
) -> None:
    operands = signature.operands
    main = _Stage(module, signature, operands, config)
    prepass = signature.prepass and _Stage(module, signature.prepass, operands, config)
    total_indices = [
        i for i, operand in enumerate(operands) if operand.layout is OperandLayout.TOTAL
    ]
    scale_indices = [
        i for i, operand in enumerate(operands) if operand.layout is OperandLayout.MEAN_SCALE
    ]
    assert len(total_indices) <= 1

    with emit_function(module, 3, name) as (_, (address, parallel_for, is_validated)):
        arguments = KernelArguments.from_address(address)
        has_scratch = config.intermediate_storage == IntermediateStorage.SCRATCH
        needs_workspace = config.is_split or has_scratch or total_indices or prepass
        allocation = _allocate_workspace(arguments, config) if needs_workspace else to_index(0)
        if prepass:
            total = prepass.emit_run(arguments, parallel_for)
            with emit_if((total != total) & (is_validated == 0)):  # a label may be out of range
                free_bytes(allocation)
                emit_return(Status.FALLBACK)
            for i in scale_indices:
                (arguments.operands + 8 * i).store(select(total == 0, 0.0, 1 / total))
        total = main.emit_run(arguments, parallel_for)
        for i in total_indices:
            output = Pointer.from_address(arguments.operands.load_word(i))
            output.store(operands[i].storage.encode(total))
        if needs_workspace:
            free_bytes(allocation)
        emit_return(Status.OK)


def _allocate_workspace(arguments: KernelArguments, config: KernelConfig[int]) -> Value:
    """Set `arguments.task_totals` and `arguments.workspace`. Returns the address to free."""
    launch = arguments.load_launch_config()
    workspace_count = launch.task_count if config.is_split else launch.max_workers
    size = 8 * launch.task_count + CACHE_LINE + workspace_count * launch.workspace_stride
    # The padding is for a vector that starts at the last element.
    allocation = allocate_bytes(size + VECTOR_BYTES)
    emit_return_if(allocation == 0, Status.OUT_OF_MEMORY)
    arguments.task_totals.store(allocation)
    arguments.workspace.store((allocation + 8 * launch.task_count + CACHE_LINE) & -CACHE_LINE)
    return allocation


class _Stage:
    """The prepass or the main computation. Construction emits its body for `parallel_for`."""

    def __init__(
        self,
        module: ir.Module,
        signature: KernelSignature,
        call_operands: tuple[OperandSignature, ...],
        config: KernelConfig[int],
    ) -> None:
        graph = None if signature.is_selection else signature.graph
        self._visits_elements = graph is None or graph.visits_elements
        self._has_total = any(
            operand.layout is OperandLayout.TOTAL for operand in signature.operands
        )
        with emit_function(module, arity=5) as (self._body, (address, phase, worker, first, last)):
            arguments = KernelArguments.from_address(address)
            tasks = TaskIterator(signature, call_operands, config, arguments, phase, worker)
            for task in tasks.iterate(first, last):
                if graph is None:
                    SELECTION_EMITTERS[signature.name, config.schedule](signature.bits, task).emit()
                else:
                    SCHEDULE_EMITTERS[config.schedule](graph, signature.bits, config, task).emit()
            if config.uses_nontemporal_stores:
                emit_store_fence()
        # The splits of a row synchronize after each pass.
        self._phase_count = 1 + len(graph.passes) if graph and config.is_split else 1

    def emit_run(self, arguments: KernelArguments, parallel_for: Value) -> Value:
        """Run all tasks. Returns the sum of their totals, if the stage has a total output."""
        launch, address = arguments.load_launch_config(), arguments.start.to_address()
        task_count, max_workers = launch.task_count, launch.max_workers
        if not self._visits_elements:
            max_workers = choose_worker_count(launch.row_count, max_workers)
        if self._has_total:
            Pointer.from_address(arguments.task_totals.load_word()).clear(8 * task_count)
        emit_parallel_call(
            parallel_for, self._body, address, self._phase_count, task_count, max_workers
        )
        total = TotalAccumulator(64, lanes=0)
        for task in emit_loop(0, task_count) if self._has_total else ():
            task_totals = Pointer.from_address(arguments.task_totals.load_word())
            total.accumulate((task_totals + 8 * task).load(True, 64))
        return total.finalize()[0]
