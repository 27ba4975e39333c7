"""The pool reuses a freed block only when no view of it is left, and has a size limit."""

import tracemalloc
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import impls
from impls.core.memory import allocate
from tests.support import make_random_logits


@pytest.fixture(autouse=True)
def empty_pool():
    impls.release_memory()


def test_a_freed_result_is_reused():
    x = make_random_logits((64, 1000))
    address = impls.softmax(x).ctypes.data
    other_allocation = np.empty(
        x.nbytes + 64, np.uint8
    )  # would reuse the block if it had been freed
    assert impls.softmax(x).ctypes.data == address
    assert (
        not other_allocation.ctypes.data
        <= address
        < other_allocation.ctypes.data + other_allocation.size
    )


@pytest.mark.parametrize(
    "view", [lambda y: y, lambda y: y[3].T[::2], memoryview, np.from_dlpack, np.ma.asarray]
)
def test_a_result_is_not_reused_while_any_view_of_it_lives(view):
    live_view = view(impls.softmax(make_random_logits((64, 1000))))
    before = np.array(live_view)
    for seed in range(1, 5):
        impls.softmax(make_random_logits((64, 1000), seed=seed))
    np.testing.assert_array_equal(live_view, before)


@pytest.mark.parametrize(
    ("megabytes", "idle_megabytes"),
    [([10] * 5, 50), ([1] * 40, 32), ([200] * 3, 400), ([200, 300, 240], 240), ([600], 0)],
)
def test_idle_memory_is_bounded_and_can_be_released(megabytes, idle_megabytes):
    tracemalloc.start()
    try:
        results = [allocate((size * 10**6,), np.dtype(np.uint8)) for size in megabytes]
        del results
        assert tracemalloc.get_traced_memory()[0] // 10**6 == idle_megabytes
        impls.release_memory()
        assert tracemalloc.get_traced_memory()[0] // 10**6 == 0
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("live_count", [1, 4, 8])
def test_buffers_are_reused_while_several_results_are_alive(live_count):
    results, buffers = deque(maxlen=live_count), []
    for _ in range(30):
        results.append(allocate((12288, 1024), np.dtype(np.float32)))
        buffers.append(weakref.ref(results[-1].base))
        assert len({result.ctypes.data for result in results}) == len(results)
    assert len(set(map(id, buffers))) == live_count + 1


def test_long_lived_results_do_not_evict_a_buffer_that_is_being_reused():
    byte = np.dtype(np.uint8)
    buffer, long_lived = weakref.ref(allocate((2**20,), byte).base), []
    for _ in range(100):
        long_lived.append(allocate((2**17,), byte))
        assert allocate((2**20,), byte).base is buffer()


def test_threads_share_the_pool():
    """Without the GIL, any step that is not atomic fails within a few thousand iterations."""

    def fill_buffers(thread_id):
        for iteration in range(20_000):
            block = allocate((2**17 << iteration % 3,), np.dtype(np.uint8))
            block[0] = thread_id
            assert block[0] == thread_id
        return True

    with ThreadPoolExecutor(4) as executor:
        assert all(executor.map(fill_buffers, range(4)))


def test_results_of_increasing_size_reuse_blocks():
    x = make_random_logits(256 * 1000)
    blocks = [
        weakref.ref(impls.softmax(x[: 256 * n].reshape(256, n)).base) for n in range(500, 1000)
    ]
    assert len(set(map(id, blocks))) <= 6  # each block has one weak reference
