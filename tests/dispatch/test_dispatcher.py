"""The dispatch caches hold no array sizes, and never let an invalid call skip validation."""

import gc
import pickle
import sys
import tracemalloc

import numpy as np
import pytest

import impls
from impls.dispatch import dispatcher
from tests.support import assert_close, make_labels, make_random_logits


def measure_retained_bytes(function):
    gc.collect()
    tracemalloc.start()
    try:
        function()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["numpy", "numba"])
def test_new_shapes_retain_no_memory(name):
    backend, values = impls.backend(name), make_random_logits(10_000)

    def run_calls(sizes):
        for row_count, length in sizes:
            x = values[: row_count * length].reshape(row_count, length)
            backend.softmax(x, temperature=1 + 1 / length)
            backend.logsumexp(x, return_sign=True)
            backend.cross_entropy_and_grad(x, np.zeros(row_count, int), ignore_index=-100)

    sizes = [(row_count, length) for row_count in range(1, 100, 7) for length in range(1, 100)]
    run_calls(sizes[::2])
    assert measure_retained_bytes(lambda: run_calls(sizes[1::2])) < 10_000


def test_reference_counts_are_unchanged_by_valid_and_invalid_calls():
    x, labels, out = make_random_logits((5, 4)), np.arange(5) % 4, np.empty((5, 4), np.float32)

    def run_calls():
        for _ in range(300):
            impls.cross_entropy_and_grad(x, labels, out=out)
            impls.softmax(x.T, where=x.T > 0)
            for invalid in (labels + 9, labels[1:]):
                with pytest.raises(ValueError, match="target"):
                    impls.cross_entropy_and_grad(x, invalid, out=out)
                with pytest.raises(ValueError, match="target"):
                    impls.cross_entropy_and_grad(x, invalid)

    def get_reference_counts():
        gc.collect()
        return [*map(sys.getrefcount, (x, labels, out, x.dtype))]

    run_calls()
    before = get_reference_counts()
    assert measure_retained_bytes(run_calls) < 10_000
    assert get_reference_counts() == before


def test_the_fast_path_chain_is_bounded_for_unboundedly_many_signatures():
    backend, x, labels = impls.Backend("numba"), np.zeros((2, 1000)), np.array([5, 999])
    for ignore_index in range(3 * dispatcher.MAX_CACHED_SIGNATURES):
        total = backend.cross_entropy(x, labels, ignore_index=ignore_index, reduction="sum")
        assert_close(total, np.log(1000) * (1 if ignore_index == 5 else 2))
    fast_path, depth = backend._entries["cross_entropy"], 0
    while isinstance(fast_path.__self__, tuple):
        fast_path, depth = fast_path.__self__[1][3], depth + 1
    assert 0 < depth <= dispatcher.MAX_CACHED_SIGNATURES


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"axis": None},
        {"axis": (0, 1), "temperature": 2},
        {"axis": 0, "temperature": 0.5, "where": np.array(True)},
        {"out": np.empty((20, 10), np.float32)},
    ],
    ids=lambda options: " ".join(options),
)
def test_a_cached_signature_needs_no_python_and_gives_the_same_bits(monkeypatch, options):
    backend, x = impls.Backend("numba"), make_random_logits((20, 10))
    first = backend.softmax(x, **options).copy()
    monkeypatch.setattr(dispatcher, "map", None, raising=False)  # so that its Python path fails
    np.testing.assert_array_equal(backend.softmax(x, **options), first)
    np.testing.assert_array_equal(backend.softmax(pickle.loads(pickle.dumps(x)), **options), first)


def test_a_cached_signature_is_still_clamped(backend):
    x = np.array([0, 3e38], np.float32)
    for temperature, first in [(1e-60, 0), (2e300, 0.292842), (10**400, 0.292842)] * 2:
        assert_close(backend.softmax(x, temperature=temperature)[0], first)


def test_float_labels_are_rejected_after_a_call_with_empty_ones(backend):
    assert backend.cross_entropy(np.empty((0, 2)), np.empty(0)) == 0
    with pytest.raises(TypeError, match="integer labels"):
        backend.cross_entropy(np.zeros((1, 2)), np.zeros(1))


@pytest.mark.parametrize("dtype", ["i1", "u1", ">i2", "i4", "u4", "u8"])
def test_labels_of_any_integer_type(backend, dtype):
    x, largest = make_random_logits((40, 6), np.float64), np.iinfo(dtype).max
    labels = make_labels(x)
    expected = backend.cross_entropy(x[1:], labels[1:])
    labels = labels.astype(dtype)
    labels[0] = largest
    for _ in range(2):
        assert_close(backend.cross_entropy(x, labels, ignore_index=largest), expected, 1e-12)
        for ignore_index in (None, -1, largest + 1):
            with pytest.raises(ValueError, match=f"label {largest}"):
                backend.cross_entropy(x, labels, ignore_index=ignore_index)
