"""The linear loss's kernel, which is parallel either over blocks of rows or within each block."""

from collections.abc import Callable
from functools import cache, partial

from llvmlite import ir

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.cache import compile_function
from impls.backends.numba.codegen.control_flow import emit_function, emit_if, emit_loop
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import Value, divide_ceil, minimum, to_index
from impls.backends.numba.gemm.dense import TILE_ROWS, compile_gemm
from impls.backends.numba.gemm.vectors import Span, iterate_vectors
from impls.backends.numba.kernels.arguments import KernelArguments
from impls.backends.numba.launch.parallel_launch import emit_parallel_call
from impls.backends.numba.linear.arguments import LinearSignature, Order
from impls.backends.numba.linear.block import Block
from impls.backends.numba.linear.workspace import Workspace

_PHASES_PER_BLOCK = 4
"""In a class-parallel kernel, one for each step of a `Block`."""

type _BodyEmitter = Callable[[Workspace, Value, Value, Span], None]
"""Takes the workspace, the phase, the worker and its range of tasks."""


@cache
def compile_linear_kernel(signature: LinearSignature) -> int:
    """Return the address of `kernel(arguments, parallel_for, unused)`."""
    compile_gemm(signature.bits)
    if signature.uses_dot_products:
        compile_gemm(signature.bits, is_b_transposed=True)
    return compile_function(repr(signature), partial(_emit_kernel, signature))


def _emit_kernel(signature: LinearSignature, module: ir.Module, name: str) -> None:
    _ = signature.loss.graph  # traced now, since that is not possible while emitting code

    def emit_body(emit: _BodyEmitter) -> Value:
        with emit_function(module, 5) as (body, (arguments, phase, worker, first, last)):
            workspace = Workspace(signature, KernelArguments.from_address(arguments))
            emit(workspace, phase, worker, (first, last))
        return body

    is_class_parallel = signature.is_class_parallel
    main = emit_body(_emit_class_parallel if is_class_parallel else _emit_row_parallel)
    reduction = None if is_class_parallel else emit_body(_emit_task_reduction)

    with emit_function(module, 3, name) as (_, (arguments, parallel_for, _)):
        workspace = Workspace(signature, KernelArguments.from_address(arguments))
        launch, task_count = workspace.launch, workspace.launch.task_count
        if signature.forward_order is Order.ROW_MAJOR:
            _pack_weights(workspace)
        block_count = divide_ceil(launch.row_count, launch.tile_rows)
        phase_count = _PHASES_PER_BLOCK * block_count if is_class_parallel else 1
        emit_parallel_call(
            parallel_for, main, arguments, phase_count, task_count, launch.max_workers
        )
        if reduction is not None:
            workers = workspace.parameters.reduction_workers
            emit_parallel_call(parallel_for, reduction, arguments, 1, task_count, workers)


def _pack_weights(workspace: Workspace) -> None:
    """Copy `w` to aligned rows, so that the dot products' vector loads cross no cache line."""
    parameters, bits, itemsize = (
        workspace.parameters,
        workspace.signature.bits,
        workspace.signature.itemsize,
    )
    feature_stride = parameters.w_feature_stride
    for w_row in emit_loop(0, parameters.class_count):
        source = Pointer.from_address(workspace.arrays.w + w_row * parameters.w_class_stride)
        target = Pointer.from_address(workspace.start + w_row * parameters.row_pitch)
        with emit_if(feature_stride == itemsize):
            target.copy_from(source, parameters.feature_count * itemsize)
        with emit_if(feature_stride != itemsize):
            for i in emit_loop(0, parameters.feature_count):
                (target + i * itemsize).store((source + i * feature_stride).load(True, bits))


def _partition_range(workspace: Workspace, tasks: Span, total: Value, unit: int = 1) -> Span:
    """Return the part of `range(total)` that belongs to `tasks`, in multiples of `unit`."""
    task_count = workspace.launch.task_count
    start, stop = (divide_ceil(total, unit) * task // task_count * unit for task in tasks)
    return start, minimum(total, stop)


def _emit_row_parallel(workspace: Workspace, phase: Value, worker: Value, tasks: Span) -> None:
    parameters = workspace.parameters
    block_count = divide_ceil(workspace.launch.row_count, workspace.launch.tile_rows)
    for task in emit_loop(*tasks):
        start, stop = _partition_range(workspace, (task, task + 1), block_count)
        for index in emit_loop(start, stop):
            block = Block(workspace, index, index - start, task, worker)
            sizes = (block.row_count, parameters.class_count, parameters.feature_count)
            rows, classes, features = ((to_index(0), size) for size in sizes)
            block.packer.pack(rows)
            block.compute_logits(classes)
            block.compute_loss(rows)
            block.compute_gradients(classes, features)


def _emit_class_parallel(workspace: Workspace, phase: Value, worker: Value, tasks: Span) -> None:
    parameters, lanes = workspace.parameters, workspace.signature.lanes
    index = phase // _PHASES_PER_BLOCK
    block = Block(workspace, index, index, to_index(0), to_index(0))
    rows = _partition_range(workspace, tasks, block.row_count, lanes)
    classes = _partition_range(workspace, tasks, parameters.class_count, TILE_ROWS)
    features = _partition_range(workspace, tasks, parameters.feature_count, lanes)
    steps = (
        partial(block.packer.pack, rows),
        partial(block.compute_logits, classes),
        partial(block.compute_loss, rows),
        partial(block.compute_gradients, classes, features),
    )
    for step_index, emit_step in zip(range(_PHASES_PER_BLOCK), steps, strict=True):
        with emit_if(phase % _PHASES_PER_BLOCK == step_index):
            emit_step()


def _emit_task_reduction(workspace: Workspace, phase: Value, worker: Value, tasks: Span) -> None:
    """Add the partial sums of tasks 1, 2 and so on, in that order, to the outputs."""
    signature, parameters = workspace.signature, workspace.parameters
    dw_size = parameters.class_count * parameters.feature_count
    outputs = (
        (signature.is_summed, workspace.locate_total_loss, to_index(1), 64),
        (signature.needs_dbias, workspace.locate_dbias, parameters.class_count, signature.bits),
        (signature.dw_order is not None, workspace.locate_dw, dw_size, signature.bits),
    )
    for is_requested, locate, size, bits in outputs:
        lanes, itemsize = cpu.get_lane_count(bits), bits // 8
        for task in emit_loop(1, workspace.launch.task_count) if is_requested else ():
            output, partial_sum = (Pointer.from_address(locate(i)) for i in (to_index(0), task))
            for i, mask in iterate_vectors(*_partition_range(workspace, tasks, size, lanes), bits):
                total = (output + i * itemsize).load(True, bits, lanes, mask)
                term = (partial_sum + i * itemsize).load(True, bits, lanes, mask)
                (output + i * itemsize).store(total + term, mask)
