"""The memory that the CPU backends allocate besides their results."""

import tracemalloc

import numpy as np
import pytest

import impls
from impls.testing import linear
from tests.support import make_random_logits


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
@pytest.mark.parametrize(("shape", "axis"), [((2000, 1000), 1), ((2000, 1000), 0), ((2**21,), 0)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_numpy_needs_at_most_one_temporary(name, shape, axis, dtype):
    x, function = make_random_logits(shape, dtype), getattr(impls.backend("numpy"), name)
    tracemalloc.start()
    try:
        result = function(x, axis)
        temporaries = tracemalloc.get_traced_memory()[1] - result.nbytes
    finally:
        tracemalloc.stop()
    assert temporaries < x.nbytes + 2**21  # and a few blocks of fixed size


@pytest.mark.parametrize("name", ["numpy", "numba"])
def test_the_logits_are_never_materialized(name):
    arrays = linear.make_inputs(4096, 4, 2**14, np.float32)
    loss = impls.backend(name).linear_cross_entropy
    tracemalloc.start()
    try:
        loss(*arrays)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * 4096 * 2**14 / 4
