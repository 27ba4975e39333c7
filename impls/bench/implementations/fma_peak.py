"""The roofline of matrix products: multiply-adds on all threads, with no memory traffic."""

import ctypes
from functools import partial

from llvmlite import ir

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.cache import compile_function
from impls.backends.numba.codegen.control_flow import (
    Variable,
    emit_function,
    emit_loop,
    emit_return,
)
from impls.backends.numba.codegen.values import (
    count_true_lanes,
    fma,
    make_float,
    pin_constant,
    sum_pairwise,
)
from impls.backends.numba.launch import numba_threads

from ...testing import UnsupportedError
from ..cases.linear import LinearCase
from ..harness.timing import Call

_CHAIN_COUNT = 12
"""Enough independent accumulators to cover the latency of two FMA units."""


def bind_fma_loop(case: LinearCase) -> Call:
    """Return a call that executes as many multiply-adds as `case` needs."""
    if not (launcher_address := numba_threads.thread_pool.get_parallel_for()):
        raise UnsupportedError("has no thread pool")
    launch = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(launcher_address)
    operand_bytes = case.multiply_add_count * max(4, case.x.itemsize)
    iteration_count = operand_bytes // (cpu.VECTOR_BYTES * _CHAIN_COUNT)
    kernel = compile_function(f"{_CHAIN_COUNT} chains of multiply-adds", _emit_kernel)
    return partial(launch, kernel, 0, 1, iteration_count, numba_threads.MAX_THREADS)


def _emit_kernel(module: ir.Module, name: str) -> None:
    with emit_function(module, 5, name) as (_, (*_, start, stop)):
        half, lane_count = pin_constant(0.5, 32), cpu.VECTOR_BYTES // 4
        accumulators = [Variable(make_float(i, 32, lane_count)) for i in range(_CHAIN_COUNT)]
        for _ in emit_loop(start, stop):
            for accumulator in accumulators:
                accumulator.set(fma(accumulator.get(), half, half))
        total = sum_pairwise([accumulator.get() for accumulator in accumulators])
        emit_return(count_true_lanes(total > 0))
