"""The error measures detect a broken softmax, and give only values that asv can track."""

from functools import partial

import numpy as np
import pytest

from impls.bench.conformance.accuracy import measure_max_error, measure_softmax_error
from impls.bench.conformance.overflow import count_failed_probes
from impls.bench.harness.implementation import Implementation
from impls.bench.harness.workload import DTYPES
from impls.testing import UnsupportedError
from impls.testing.accuracy import MAX_ULPS, Expected, compute_ulp_errors

PROBE_COUNT = 3 * 2 * 64  # layouts, signs and magnitudes


def wrap_softmax(function):
    def bind_case(case):
        if case.op != "softmax":
            raise UnsupportedError("has only softmax")
        return partial(function, case.x, case.axis)

    return Implementation("test", "candidate", bind_case)


def sum_in_float64(terms, axis):
    return terms.sum(axis, float, keepdims=True)


def softmax(x, axis, exp=np.exp, sum_terms=sum_in_float64):
    terms = exp(x - x.max(axis, keepdims=True))
    return (terms / sum_terms(terms, axis)).astype(x.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, -1e300])
def test_invalid_output_gives_finite_capped_values(value, dtype):
    broken = wrap_softmax(lambda x, axis: np.full(x.shape, value))
    errors = [measure_max_error(broken, "softmax", dtype), measure_softmax_error(broken, dtype, 3)]
    assert errors == [MAX_ULPS] * 2
    assert set(map(type, errors)) == {float}
    failure_count = count_failed_probes(broken, dtype, ["softmax"])
    assert (type(failure_count), failure_count) == (int, PROBE_COUNT)


def test_function_that_raises_fails_every_probe():
    broken = wrap_softmax(lambda x, axis: 1 / 0)
    assert count_failed_probes(broken, "float32", ["softmax"]) == PROBE_COUNT


def test_inexact_exp_and_sequential_sum_increase_the_error():
    def measure_error(**overrides):
        return measure_max_error(wrap_softmax(partial(softmax, **overrides)), "softmax", "float32")

    assert measure_error() < 70
    assert measure_error(exp=lambda z: np.exp(z) * (1 + 1e-4 * np.sin(z))) > 500
    assert measure_error(sum_terms=lambda terms, axis: terms.cumsum(axis).take([-1], axis)) > 500


def test_one_ulp_is_the_gap_to_the_next_float():
    values = np.array([1, 1.99, 2, 1e-30], np.float32)
    actual, expected = np.nextafter(values, np.inf), values.astype(float)
    assert (
        compute_ulp_errors(actual, Expected(expected, expected), actual.dtype).tolist() == [1] * 4
    )
