"""Emits `parallel_for` (see `thread_pool`) for the C interfaces of numba and PyTorch."""

from typing import NamedTuple

from llvmlite import ir

from impls.backends.numba.codegen.control_flow import (
    emit_c_call,
    emit_call,
    emit_function,
    emit_loop,
)
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.values import Value, minimum, to_index


class _Phase(NamedTuple):
    """One phase of a `parallel_for` call, whose workers take equal ranges of tasks."""

    body: Value
    arguments: Value
    number: Value
    task_count: Value
    worker_count: Value

    def emit_run(self, first_worker: Value, last_worker: Value) -> None:
        """Run the tasks of `range(first_worker, last_worker)` as `first_worker`."""
        first, last = (
            self.task_count * worker // self.worker_count for worker in (first_worker, last_worker)
        )
        emit_call(self.body, self.arguments, self.number, first_worker, first, last)


def emit_numba_parallel_for(layer_name: str, module: ir.Module, name: str) -> None:
    """A layer runs a gufunc loop, here over one array with an item of one byte for each worker."""
    with emit_function(module, 4) as (gufunc, (addresses, lengths, _, context)):
        phase = load_record_at(context, _Phase)
        first_worker = Pointer.from_address(addresses).load_word() - context
        for index in emit_loop(0, Pointer.from_address(lengths).load_word()):
            phase.emit_run(first_worker + index, first_worker + index + 1)

    with emit_function(module, 5, name) as (_, parameters):
        body, arguments, phase_count, task_count, max_workers = parameters
        thread_count = emit_c_call(f"{layer_name}_get_num_threads") & 0xFFFFFFFF  # a C int
        worker_count = minimum(max_workers, thread_count)
        for index in emit_loop(0, phase_count):
            phase = _Phase(body, arguments, index, task_count, worker_count)
            context = Pointer.from_words(*phase).to_address()
            # The array's address, length and stride. It is never read, so any address will do.
            array = (Pointer.from_words(word) for word in (context, worker_count, to_index(1)))
            loop = (gufunc, *map(Pointer.to_address, array), context)
            # The layer stores its last argument as the calling thread's `get_num_threads()`.
            emit_c_call(f"{layer_name}_parallel_for", *loop, 0, 1, thread_count)


def emit_torch_parallel_for(module: ir.Module, name: str) -> None:
    with emit_function(module, 3) as (callback, (first_worker, last_worker, context)):
        load_record_at(context, _Phase).emit_run(first_worker, last_worker)

    with emit_function(module, 5, name) as (_, parameters):
        body, arguments, phase_count, task_count, max_workers = parameters
        thread_count = Pointer.from_words(to_index(0))
        emit_c_call("torch_get_num_threads", thread_count.to_address())
        worker_count = minimum(max_workers, thread_count.load_word())
        for phase in emit_loop(0, phase_count):
            state = _Phase(body, arguments, phase, task_count, worker_count)
            context = Pointer.from_words(*state).to_address()
            emit_c_call("torch_parallel_for", 0, worker_count, 1, callback, context)
