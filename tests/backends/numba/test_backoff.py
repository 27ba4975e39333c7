"""The launcher's choice between the thread pool and a serial call, tested with a mock clock."""

import ctypes
from typing import NamedTuple

import pytest

from impls.backends.numba.codegen.words import pack_records
from impls.backends.numba.kernels.layout import LAUNCH_CONFIG_WORDS, LaunchConfig
from impls.backends.numba.launch.records import KernelEntry
from impls.backends.numba.launch.runner import get_launcher_address
from impls.backends.numba.launch.thread_pool import ThreadPoolState
from tests.backends.numba.kernel_calls import make_c_function_type

MILLISECOND = 10**6
SERIAL_NS = 200_000


class MockCall(NamedTuple):
    start_ns: int
    duration_ns: int
    is_parallel: bool


def simulate_calls(call_count, serial_ns, get_parallel_ns):
    """`get_parallel_ns` takes the time since the first call, and returns a threaded call's time."""
    calls, now = [], [0]

    @make_c_function_type(3)
    def mock_kernel(arguments, parallel_for, is_validated):
        duration_ns = get_parallel_ns(now[0]) if parallel_for else serial_ns
        calls.append(MockCall(now[0], duration_ns, bool(parallel_for)))
        now[0] += duration_ns
        return 0

    mock_clock = make_c_function_type(0)(lambda: 10**12 + now[0])
    clock, kernel = (ctypes.cast(mock, ctypes.c_void_p).value for mock in (mock_clock, mock_kernel))
    pool = pack_records(ThreadPoolState(1, clock, 0, 0, 0))
    entry = pack_records(KernelEntry(0, kernel, 0, 0))
    arguments = pack_records(
        LaunchConfig(*[0] * LAUNCH_CONFIG_WORDS)._replace(element_count=256_000)
    )
    launch = make_c_function_type(5)(get_launcher_address())
    for _ in range(call_count):
        launch(pool.ctypes.data, 1, entry.ctypes.data, arguments.ctypes.data, 0)
    return calls


@pytest.mark.parametrize("serial_ns", [SERIAL_NS, 20 * MILLISECOND], ids=["fast CPU", "slow CPU"])
def test_an_idle_pool_is_used(serial_ns):
    calls = simulate_calls(1000, serial_ns, lambda _: serial_ns // 2)
    assert sum(call.is_parallel for call in calls) >= 990


@pytest.mark.parametrize("stall_ms", [2, 4, 8, 16, 100])
def test_contention_adds_less_than_half_of_the_serial_time(stall_ms):
    calls = simulate_calls(20_000, SERIAL_NS, lambda _: stall_ms * MILLISECOND)
    assert sum(call.duration_ns for call in calls) < 1.5 * SERIAL_NS * len(calls)


@pytest.mark.parametrize("stall_ms", [2, 4, 8, 16])
@pytest.mark.parametrize("contention_ms", [1, 30, 313, 1000])
def test_the_pool_is_used_again_within_50_ms_of_contention(stall_ms, contention_ms):
    end_ns = contention_ms * MILLISECOND
    calls = simulate_calls(
        6000, SERIAL_NS, lambda now: stall_ms * MILLISECOND if now < end_ns else SERIAL_NS // 2
    )
    last_stall = [call for call in calls if call.duration_ns > SERIAL_NS][-1]
    recovery_ns = max(end_ns, last_stall.start_ns + last_stall.duration_ns) + 50 * MILLISECOND
    assert {call.is_parallel for call in calls if call.start_ns >= recovery_ns} == {True}


def test_one_long_pause_causes_a_short_backoff():
    calls = simulate_calls(1000, SERIAL_NS, lambda now: SERIAL_NS // 2 if now else 10**10)
    assert sum(call.duration_ns for call in calls if not call.is_parallel) < 50 * MILLISECOND
