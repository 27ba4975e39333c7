"""The fused kernel stays in bounds on any CPU, and does not depend on the thread count."""

import numba
import numpy as np
import pytest

import impls
from impls.backends.numba.linear.inputs import LinearLossInputs
from impls.backends.numba.linear.runner import LinearLauncher
from impls.testing import linear
from tests.backends.numba.guard_pages import GuardedBuffer
from tests.backends.numba.test_cpu_targets import AVX2, ON_X86, TARGETS
from tests.support import run_python

# The first flag makes the kernels use 64-byte vectors, and the second makes LLVM split them.
EMULATED_AVX512 = AVX2 | {"NUMBA_CPU_FEATURES": AVX2["NUMBA_CPU_FEATURES"] + ",+avx512f,-avx512f"}
ALL_TARGETS = TARGETS | ({"64-byte vectors": EMULATED_AVX512} if ON_X86 else {})


def compute_loss_and_gradients(x, w, target):
    loss, gradients = impls.linear_cross_entropy_and_grad(x, w, target, bias=w[:, 0])
    return loss, *gradients


def check_against_guard_pages():
    buffers = [GuardedBuffer() for _ in range(3)]
    tails = [(n, 71 - n, 2 + n % 13) for n in range(1, 71, 3)]
    for sizes in [*tails, (70, 9, 16001), (38, 101, 1500)]:
        arrays = linear.make_inputs(*sizes, np.float32)
        loss, gradients = linear.compute_reference(*arrays, bias=arrays[1][:, 0])
        for at_end in (False, True):
            x, w, target = (
                buffer.copy(a, at_end) for buffer, a in zip(buffers, arrays, strict=True)
            )
            if sizes[0] % 2:
                x = buffers[0].copy(arrays[0].T, at_end).T
            for actual, expected in zip(
                compute_loss_and_gradients(x, w, target), (loss, *gradients), strict=True
            ):
                assert linear.compute_max_ulp_error(actual, expected, x.dtype) <= 32, sizes


@pytest.mark.parametrize("target", ALL_TARGETS)
def test_tails_against_guard_pages(target):
    source = "from tests.backends.numba.test_linear import *; check_against_guard_pages()"
    run_python(source, **ALL_TARGETS[target])


@pytest.mark.parametrize("sizes", [(9001, 37, 11), (600, 70, 3001)], ids=["rows", "classes"])
def test_the_bits_do_not_depend_on_the_threads(sizes):
    arrays, thread_count = linear.make_inputs(*sizes, np.float32), numba.get_num_threads()
    parallel = compute_loss_and_gradients(*arrays)
    numba.set_num_threads(1)
    try:
        serial = compute_loss_and_gradients(*arrays)
    finally:
        numba.set_num_threads(thread_count)
    assert [array.tobytes() for array in serial] == [array.tobytes() for array in parallel]


@pytest.mark.parametrize(
    ("sizes", "order", "dtypes"),
    [
        ((3001, 50, 2), "C", "ff"),
        ((3001, 50, 2), "F", "fd"),
        ((700, 9, 11), "F", "df"),
        ((300, 70, 3001), "C", "dd"),
    ],
    ids=str,
)
def test_launcher_with_a_center_a_base_class_and_row_scales(sizes, order, dtypes):
    x, w, target = linear.make_inputs(*sizes, np.float64)
    x, w = np.asarray(x + 1000, dtypes[0], order), np.asfortranarray(w, dtypes[1])
    center, counts, bias = x.mean(0), 1 + np.arange(len(x)) % 3, w[:, 0].copy()
    inputs = LinearLossInputs(
        x, w[1:], target, bias[1:], None, 0.0, None, counts * 1.0, ("w", "bias")
    )
    launcher = LinearLauncher(inputs._replace(center=center, has_base_class=True))
    w[0] = bias[0] = 0
    for _ in range(2):
        w *= 0.5
        losses, _, *actual = launcher.run(x, w[1:], target, bias[1:], None, inputs.scale, center)
        repeated = (x - center).repeat(counts, 0), w, target.repeat(counts)
        loss, (_, *expected) = linear.compute_reference(*repeated, bias=bias, reduction="sum")
        for pair in ((losses.sum(), loss), *zip(actual, (a[1:] for a in expected), strict=True)):
            assert linear.compute_max_ulp_error(*pair, w.dtype) <= 32
