"""Arrays of several GB. `make test-large` needs about 10 GB of memory and 1 GB of disk."""

import tracemalloc

import numpy as np
import pytest

import impls
from impls.bench.harness.memory import measure_peak_bytes
from tests.support import (
    assert_close,
    assert_softmax,
    compute_reference_softmax,
    make_labels,
    make_random_logits,
)

pytestmark = pytest.mark.large


@pytest.fixture(params=["numba", "numpy"])
def cpu_backend(request):
    return impls.backend(request.param)


def test_one_row_of_more_than_2_to_the_31(cpu_backend):
    n = 2**31 + 77
    x = np.zeros(n, np.float32)
    x[-1] = 20
    total = n - 1 + np.exp(20.0)
    assert_close(impls.logsumexp(x), np.log(total), 1e-6)
    loss, grad = cpu_backend.cross_entropy_and_grad(x, n - 1, out=x)
    assert_close(loss, np.log(total) - 20, 1e-6)
    assert_close(
        [grad[:-1].min(), grad[:-1].max(), grad[-1]], np.array([1, 1, 1 - n]) / total, 2e-6
    )
    x[:-1], x[-1] = 0, 20
    y = cpu_backend.softmax(x, out=x)
    assert_close([y[:-1].min(), y[:-1].max(), y[-1]], np.array([1, 1, np.exp(20)]) / total, 2e-6)


@pytest.mark.parametrize(("length", "axis"), [(3, 1), (1001, 1), (1001, 0)])
def test_many_rows_of_more_than_2_to_the_31(cpu_backend, length, axis):
    row = make_random_logits(length)
    shape = (2**31 // length + 77, length)
    x = np.empty(shape, np.float32) if axis else np.empty(shape[::-1], np.float32).T
    x[...] = row
    x[-1] = row[::-1]
    y = cpu_backend.softmax(x, out=x)
    assert_softmax(y[[0, -1]], np.stack([row, row[::-1]]))
    for first in range(0, len(y) - 1, 2**16):
        assert (y[:-1][first : first + 2**16] == y[0]).all()


@pytest.mark.parametrize("axis", [0, 1, None])
def test_memory_maps_need_no_temporary(cpu_backend, axis, tmp_path):
    data = make_random_logits((8000, 4001))
    np.save(tmp_path / "x.npy", data)
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    out = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", x.dtype, x.shape)
    cpu_backend.softmax(x, axis, out=out)  # compiles
    tracemalloc.start()
    try:
        assert cpu_backend.softmax(x, axis, out=out) is out
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 20
    finally:
        tracemalloc.stop()
    stored = np.load(tmp_path / "y.npy")
    if axis is None:
        assert_close(stored.ravel()[::997], compute_reference_softmax(data.ravel())[::997])
    else:
        assert_softmax(stored.take([0, -1], 1 - axis), data.take([0, -1], 1 - axis), axis)


def test_the_gradient_can_overwrite_the_logits_without_a_temporary():
    x = make_random_logits((1024, 50257))
    labels = make_labels(x)
    assert (
        measure_peak_bytes(lambda: impls.cross_entropy_and_grad(x, labels, out=x)) < x.nbytes / 20
    )


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((122880, 1024), 1), ((640, 128256), 1), ((1, 167772160), 1), ((1024, 40960), 0)],
)
def test_only_the_result_is_allocated_for_very_large_inputs(shape, axis):
    x = np.ones(shape, np.float32)
    assert measure_peak_bytes(lambda: impls.softmax(x, axis)) < 1.05 * x.nbytes
