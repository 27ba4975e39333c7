"""Calls a machine-code function once for each of a few records, on a thread pool."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain

import numpy as np
from llvmlite import ir

from impls.backends.numba.codegen.cache import compile_function
from impls.backends.numba.codegen.control_flow import emit_call, emit_function, emit_if, emit_loop
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.words import pack_records
from impls.backends.numba.kernels.arguments import LAUNCH_CONFIG_WORDS, LaunchConfig
from impls.backends.numba.launch.records import KernelEntry
from impls.backends.numba.launch.runner import get_launcher_address, get_thread_pool


def run_tasks(
    function: int, records: Sequence[tuple[int, ...]], expected_ns: int, framework: str = "numpy"
) -> None:
    """`function` takes a record's address. The launcher detects stalls from `expected_ns`."""
    count, thread_pool = len(records), get_thread_pool(framework)
    launch_config = LaunchConfig(*[1] * LAUNCH_CONFIG_WORDS)._replace(
        element_count=expected_ns + 1, task_count=count, max_workers=count
    )
    words = [*launch_config, function, len(records[0]), *chain.from_iterable(records)]
    arguments = np.array(words, np.int64)
    launch, entry = _compile_launcher()
    parallel_for = thread_pool.get_parallel_for() if count > 1 else 0
    launch(thread_pool.state.ctypes.data, parallel_for, entry.ctypes.data, arguments.ctypes.data, 1)


@cache
def _compile_launcher() -> tuple[Callable[..., int], np.ndarray]:
    entry = pack_records(KernelEntry(0, compile_function("tasks", _emit_kernel), 0, 0))
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(get_launcher_address()), entry


def _emit_kernel(module: ir.Module, name: str) -> None:
    with emit_function(module, 5) as (body, (arguments, _, _, first, last)):
        function, record_words = (
            Pointer.from_address(arguments).load_word(LAUNCH_CONFIG_WORDS + i) for i in range(2)
        )
        for task in emit_loop(first, last):
            emit_call(function, arguments + 8 * (LAUNCH_CONFIG_WORDS + 2 + task * record_words))

    with emit_function(module, 3, name) as (_, (arguments, parallel_for, _)):
        task_count = load_record_at(arguments, LaunchConfig).task_count
        with emit_if(parallel_for != 0):
            emit_call(parallel_for, body, arguments, 1, task_count, task_count)
        with emit_if(parallel_for == 0):
            emit_call(body, arguments, 0, 0, 0, task_count)
