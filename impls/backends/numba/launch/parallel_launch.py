"""Emits the launcher, which runs a kernel on a thread pool unless that is busy or has stalled.

Every kernel can also run on the calling thread alone, with a bit-identical result.
"""

from llvmlite import ir

from impls.backends.numba.codegen.control_flow import (
    emit_c_call,
    emit_call,
    emit_function,
    emit_if,
    emit_loop,
    emit_return,
)
from impls.backends.numba.codegen.memory import Pointer, load_record_at
from impls.backends.numba.codegen.values import Value, ValueLike, maximum, minimum, select, to_index
from impls.backends.numba.kernels.arguments import KernelArguments, Status
from impls.backends.numba.launch.records import KernelEntry
from impls.backends.numba.launch.thread_pool import ThreadPoolState

_TIME_SLICE_NS = 10**6
"""Roughly the shortest wait of a thread that has lost its core. A longer delay is a stall."""
_MAX_RECOVERY_NS = 40 * 10**6
"""The longest backoff after stalls of a few time slices, and so after contention has ended."""
_MAX_BACKOFF_NS = 10**9
_ELEMENTS_PER_TIMING = 16
_DEFAULT_NS_PER_16_ELEMENTS = 16
"""The expected time of a kernel, unless its serial calls were slower than this."""


def emit_launcher(module: ir.Module) -> Value:
    """Emit `launch(pool_state, parallel_for, kernel_entry, arguments, is_validated) -> Status`."""
    with emit_function(module, 0) as (performance_counter, _):
        now = Pointer.from_words(to_index(0))
        emit_c_call("PyTime_PerfCounterRaw", now.to_address())
        emit_return(now.load_word())

    with emit_function(module, 5, "launch") as (launch, parameters):
        pool_address, parallel_for, entry_address, arguments, is_validated = parameters
        pool: ThreadPoolState[Value] = load_record_at(pool_address, ThreadPoolState)
        entry: KernelEntry[Value] = load_record_at(entry_address, KernelEntry)
        clock = select(pool.clock == 0, performance_counter, pool.clock)
        element_count = KernelArguments.from_address(arguments).load_launch_config().element_count
        start, serial_ns = emit_call(clock), entry.serial_ns_per_16_elements
        lock = Pointer.from_address(pool_address).get_field(ThreadPoolState, "is_in_use")
        is_available = (parallel_for != 0) & (start >= pool.backoff_deadline)
        with emit_if(is_available), emit_if(lock.swap_atomic(1) == 0):
            status = emit_call(entry.address, arguments, parallel_for, is_validated)
            end = emit_call(clock)
            elapsed = end - start
            expected = element_count * maximum(_DEFAULT_NS_PER_16_ELEMENTS, serial_ns)
            delay = elapsed - expected // _ELEMENTS_PER_TIMING
            with emit_if(delay > _TIME_SLICE_NS):
                backoff = _choose_backoff(pool, start, delay)
                fields = Pointer.from_address(pool_address).get_field(
                    ThreadPoolState, "backoff_deadline"
                )
                fields.store_words([end + backoff, backoff])
            lock.swap_atomic(0)
            emit_return(status)
        status = emit_call(entry.address, arguments, 0, is_validated)
        measured = 1 + (emit_call(clock) - start) * _ELEMENTS_PER_TIMING // element_count
        best = select(serial_ns == 0, measured, minimum(measured, serial_ns))
        timing = Pointer.from_address(entry_address).get_field(
            KernelEntry, "serial_ns_per_16_elements"
        )
        timing.store(select(status == Status.OK, best, serial_ns))
        emit_return(status)
    return launch


def _choose_backoff(pool: ThreadPoolState[Value], start: Value, delay: Value) -> Value:
    """Return how long to run serially after a call that began at `start` stalled for `delay`.

    While stalls recur soon after it ends, the backoff grows until retries add 15% to the serial
    time. To stay within `_MAX_RECOVERY_NS`, they may add up to 40%.
    """
    is_repeat = start - pool.backoff_deadline < 10 * delay
    limit = maximum(minimum(_MAX_RECOVERY_NS, 7 * delay), minimum(_MAX_BACKOFF_NS, 5 * delay // 2))
    first_backoff = minimum(_MAX_RECOVERY_NS, delay)
    return select(is_repeat, minimum(limit, 4 * pool.backoff_ns), first_backoff)


def emit_parallel_call(
    parallel_for: Value,
    body: Value,
    arguments: Value,
    phase_count: ValueLike,
    task_count: Value,
    max_workers: Value,
) -> None:
    """Call `parallel_for`, or run `body` serially if that is 0 or there is only one worker."""
    is_parallel = (parallel_for != 0) & (max_workers > 1)
    with emit_if(is_parallel):
        emit_call(parallel_for, body, arguments, phase_count, task_count, max_workers)
    with emit_if(~is_parallel):
        for phase in emit_loop(0, phase_count):
            emit_call(body, arguments, phase, 0, 0, task_count)
