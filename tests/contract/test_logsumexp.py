"""`b` and `return_sign`."""

import numpy as np
import pytest
from numpy import inf, nan
from scipy import special

from impls.testing.logits import LAYOUTS
from tests import oracle
from tests.support import (
    WIDE_DTYPES,
    assert_close,
    assert_within_eps,
    make_random_logits,
    to_float32,
)


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@pytest.mark.parametrize("seed", range(4))
def test_against_mpmath(backend, dtype, seed):
    x, b = make_random_logits(9, dtype, seed=seed), make_random_logits(9, dtype, seed=seed + 9)
    expected, sign = oracle.logsumexp(x, b)
    cancellation = float(oracle.mp.exp(oracle.logsumexp(x, abs(b))[0] - expected))
    actual, actual_sign = backend.logsumexp(x, b=b, return_sign=True)
    assert actual_sign == sign
    assert_within_eps(
        actual, float(expected), 8, max(abs(float(expected)), abs(x.max()), cancellation)
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_agrees_with_scipy(fast_backend, layout):
    shape, axis = LAYOUTS[layout]
    x, b = make_random_logits(shape, np.float64), make_random_logits(shape, np.float64, seed=1)
    actual = fast_backend.logsumexp(x, axis, b=b, return_sign=True, keepdims=True)
    assert_close(actual, special.logsumexp(x, axis, b=b, return_sign=True, keepdims=True), 1e-9)


def test_x_and_b_broadcast_against_each_other(backend):
    x, b = make_random_logits(4, np.float64), np.array([[1.0], [2.0], [3.0]])
    for axis in (0, 1, None):
        assert_close(backend.logsumexp(x, axis, b=b), special.logsumexp(x, axis, b=b))


@pytest.mark.parametrize(
    ("x", "b", "expected", "sign"),
    [
        ([0, 0], [1, -1], -inf, 0),
        ([0, 0], [1, -3], np.log(2), -1),
        ([0, 0], [0, 0], -inf, 0),
        ([nan, 1], [0, 1], 1, 1),
        ([inf, 1], [0, 1], 1, 1),
        ([1000, 1], [0, 1], 1, 1),
        ([inf, 1], [-1, 1], inf, -1),
        ([inf, inf], [-1, 1], nan, None),
        ([0, 0], [nan, 1], nan, nan),
        ([-inf, -inf], [1, 1], -inf, 0),
        ([0, -40], [1, 1], 4.248354e-18, 1),
        ([0, -110], [1e-30, 1e30], -40.922447, 1),
    ],
)
def test_edge_cases(backend, x, b, expected, sign):
    actual, actual_sign = backend.logsumexp(to_float32(x), b=to_float32(b), return_sign=True)
    assert_close(actual, expected)
    if sign is not None:
        assert_close(actual_sign, sign)
    assert_close(backend.logsumexp(to_float32(x), b=to_float32(b)), nan if sign == -1 else expected)


def test_sign_without_b(backend):
    _, sign = backend.logsumexp([[0, -5], [-inf, -inf], [inf, 0], [0, nan]], return_sign=True)
    assert_close(sign, [1, 0, 1, nan])


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
def test_sums_near_1_are_accurate(backend, dtype):
    b = np.append(np.linspace(0.4, 2.1, 1701), 0.5858).astype(dtype)
    expected = oracle.to_float64([oracle.mp.log(factor) for factor in oracle.to_mpf(b)])
    assert_within_eps(backend.logsumexp(np.zeros(1, dtype), b=b[:, None]), expected, 8)
