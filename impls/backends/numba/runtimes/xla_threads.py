"""Emits `parallel_for` for XLA's thread pool, with work stealing.

The caller may be one of the pool's threads, and the others may stay busy for long, so it never
waits for a worker to start. Each worker runs the chunks of its own range, and then any unclaimed
chunks of the other ranges.
"""

from typing import NamedTuple

from llvmlite import ir

from impls.backends.numba.codegen.control_flow import (
    emit_c_call,
    emit_call,
    emit_function,
    emit_if,
    emit_loop,
    emit_return_if,
)
from impls.backends.numba.codegen.cpu import CACHE_LINE
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.values import Value, maximum, minimum
from impls.backends.numba.runtimes.xla_ffi import XlaApi

API_PREFIX_BYTES = CACHE_LINE
"""`parallel_for` reads the call's `XlaApi` this many bytes before the `KernelArguments`."""
_CHUNKS_PER_WORKER = 8
_UNBOUNDED = 2**62


class _Phase(NamedTuple):
    """Allocated on the heap, since a worker may start after the call has returned.

    It is followed by one cache line per worker, which counts the claimed chunks of its range.
    """

    body: Value
    arguments: Value
    phase: Value
    task_count: Value
    worker_count: Value
    reference_count: Value
    started_workers: Value
    finished_chunks: Value


def emit_parallel_for(module: ir.Module) -> Value:
    with emit_function(module, 1) as (run_chunks, [address]):
        pointer = Pointer.from_address(address)
        state = pointer.load_record(_Phase)
        worker = pointer.get_field(_Phase, "started_workers").add_atomic(1)
        chunk_count = state.worker_count * _CHUNKS_PER_WORKER
        for offset in emit_loop(0, state.worker_count):
            owner = (worker + offset) % state.worker_count
            for _ in emit_loop(0, _CHUNKS_PER_WORKER):
                claimed = (pointer + CACHE_LINE * (1 + owner)).add_atomic(1)
                with emit_if(claimed < _CHUNKS_PER_WORKER):
                    chunk = owner * _CHUNKS_PER_WORKER + claimed
                    first, last = (state.task_count * i // chunk_count for i in (chunk, chunk + 1))
                    emit_call(state.body, state.arguments, state.phase, worker, first, last)
                    pointer.get_field(_Phase, "finished_chunks").add_atomic(1)

    with emit_function(module, 1) as (wait_for_chunks, [address]):
        pointer = Pointer.from_address(address)
        chunk_count = pointer.load_record(_Phase).worker_count * _CHUNKS_PER_WORKER
        for _ in emit_loop(0, _UNBOUNDED):
            finished = pointer.get_field(_Phase, "finished_chunks").load_atomic()
            emit_return_if(finished == chunk_count, 0)

    with emit_function(module, 1) as (release_state, [address]):
        reference_count = Pointer.from_address(address).get_field(_Phase, "reference_count")
        with emit_if(reference_count.add_atomic(-1) == 1):
            emit_c_call("free", address)

    with emit_function(module, 1) as (run_worker, [address]):
        emit_call(run_chunks, address)
        emit_call(release_state, address)

    with emit_function(module, 5) as (parallel_for, parameters):
        body, arguments, phase_count, task_count, max_workers = parameters
        api = load_record_at(arguments - API_PREFIX_BYTES, XlaApi)
        worker_count = maximum(1, minimum(max_workers, api.get_thread_count()))
        for phase in emit_loop(0, phase_count):
            address = emit_c_call("calloc", 1 + worker_count, CACHE_LINE)
            with emit_if(address == 0):
                emit_call(body, arguments, phase, 0, 0, task_count)
            with emit_if(address != 0):
                fields = [body, arguments, phase, task_count, worker_count, worker_count]
                Pointer.from_address(address).store_words(fields)
                for _ in emit_loop(1, worker_count):
                    with emit_if(~api.schedule(run_worker, address)):
                        emit_call(release_state, address)
                for function in (run_chunks, wait_for_chunks, release_state):
                    emit_call(function, address)
    return parallel_for
