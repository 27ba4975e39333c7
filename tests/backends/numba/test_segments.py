"""What only the numba backend promises for segments, and the paths that its threads take."""

import tracemalloc

import numpy as np
import pytest

import impls
from impls.backends.numba.launch import numba_threads
from impls.backends.numba.launch.planner import ELEMENTS_PER_WORKER
from impls.testing.segments import draw_ids, shuffle_ids
from tests.segments import FUNCTIONS, assert_matches_dense
from tests.support import make_random_logits, run_python

NUMBA = impls.backend("numba")
SIZE = 5 * ELEMENTS_PER_WORKER + 3
ID_FACTORIES = {
    "heavy-tailed": lambda size: draw_ids("heavy-tailed", size),
    "one large segment": lambda size: np.clip(np.arange(size) - size + 4, 0, None),
    "single elements": np.arange,
    "mostly empty": lambda size: np.arange(size) // 3 * 17,
    "two sorted halves": lambda size: np.arange(size) % (size // 2),
}
each_id_factory = pytest.mark.parametrize("make_ids", ID_FACTORIES.values(), ids=ID_FACTORIES)


@pytest.mark.parametrize("head_shape", [(), (3,)])
@pytest.mark.parametrize("function", ["segment_softmax", "segment_logsumexp"])
@each_id_factory
def test_results_do_not_depend_on_the_task_count(monkeypatch, make_ids, function, head_shape):
    x = make_random_logits((SIZE, *head_shape))
    for ids in (make_ids(SIZE), shuffle_ids(make_ids(SIZE))):
        results = []
        for count in (1, 2, 5):
            monkeypatch.setattr(numba_threads, "MAX_THREADS", count)
            results.append(getattr(NUMBA, function)(x, ids))
        assert len({result.tobytes() for result in results}) == 1
        assert_matches_dense(function, results[0], x, ids)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize("function", FUNCTIONS[::2])
@each_id_factory
def test_memory_is_two_numbers_for_each_element_or_segment(make_ids, function, is_sorted):
    x, ids = make_random_logits(SIZE), make_ids(SIZE)
    ids = ids if is_sorted else shuffle_ids(ids)
    getattr(NUMBA, function)(x, ids)
    impls.release_memory()
    tracemalloc.start()
    try:
        result = getattr(NUMBA, function)(x, ids)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    segment_count = len(result) if function == "segment_logsumexp" else len(np.unique(ids))
    assert peak_bytes - result.nbytes <= 2 * 8 * (SIZE + segment_count)


def test_no_access_outside_the_arrays():
    program = "from tests.backends.numba.guard_pages import *; print(check_segments())"
    # The debug allocator aborts at a write outside a workspace, and fills it with a pattern.
    assert int(run_python(program, PYTHONMALLOC="debug")) > 0


def test_a_count_of_tied_maxima_beyond_float32_precision():
    size = 2**24 + 2**22
    x, ids = np.zeros(size, np.float32), np.zeros(size, np.int32)
    ids[0] = size // 2  # so that the tables are too large to have several copies
    np.testing.assert_allclose(impls.segment_logsumexp(x, ids)[0], np.log(size - 1), rtol=1e-6)
