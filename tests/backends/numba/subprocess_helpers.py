"""Functions for the programs that these tests run in subprocesses. It imports little."""

import hashlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

import impls
from impls.testing.logits import LARGE_LAYOUTS
from tests.support import assert_softmax, make_labels, make_random_logits

NUMPY_BACKENDS = ["python", "numpy", "numba"]


def check_softmax(backend_name="numba", seed=0):
    """Check one call that is large enough to use threads."""
    x = make_random_logits((70, 1000), seed=seed)
    assert_softmax(impls.backend(backend_name).softmax(x), x)
    return True


def run_on_eight_threads(function):
    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(function, range(64)))


def check_in_forked_child():
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0
        return
    try:
        signal.alarm(120)
        os._exit(0 if all(map(check_softmax, NUMPY_BACKENDS)) else 1)
    finally:
        os._exit(1)


@numba.njit(parallel=True, nogil=True)
def run_user_prange_loop(n):
    total = 0
    for i in numba.prange(n):
        total += i % 3
    return total


def hash_results():
    digest = hashlib.sha256()
    for shape, axis in LARGE_LAYOUTS.values():
        x = make_random_logits(shape)
        loss, grad = impls.cross_entropy_and_grad(x, make_labels(x, axis), axis)
        for result in (impls.softmax(x, axis), loss, grad):
            digest.update(np.asarray(result).tobytes())
    return digest.hexdigest()
