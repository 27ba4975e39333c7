"""Shared inputs, assertions of the documented error bounds, and a subprocess runner."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from impls.testing import reference
from impls.testing.accuracy import (
    Expected,
    compute_error_to_bound_ratio,
    to_float64,
    to_high_precision,
)
from impls.testing.logits import make_random_logits as make_random_logits

ROOT = Path(__file__).parents[1]

WIDE_DTYPES = [np.float32, np.float64]


def __getattr__(name):
    """`DTYPES` is lazy: importing ml_dtypes is slow, and most subprocesses do not need it."""
    if name != "DTYPES":
        raise AttributeError(name)
    import ml_dtypes

    return [np.float16, ml_dtypes.bfloat16, *WIDE_DTYPES]


def to_float32(values):
    return np.array(values, np.float32)


def make_labels(x, axis=-1):
    return np.random.default_rng(1).integers(x.shape[axis], size=np.delete(x.shape, axis))


def compute_distance_from_max(x, axis=-1, temperature=1.0):
    """Return the error bounds' `d = (max(x) - x) / temperature`. The maximum must be finite."""
    return (to_float64(x).max(axis, keepdims=True) - to_float64(x)) / temperature


def compute_expected(function, x, axis, temperature):
    """Apply the reference `function` along `axis`."""
    with np.errstate(all="ignore"):
        expected = function(to_high_precision(np.moveaxis(np.asarray(x), axis, -1)), temperature)
    return Expected(
        *(np.moveaxis(field, -1, axis) if hasattr(field, "shape") else field for field in expected)
    )


def compute_reference_softmax(x, axis=-1, temperature=1.0):
    """Use this for arrays that are too large for the mpmath oracle."""
    return compute_expected(reference.softmax, x, axis, temperature).value


def compute_reference_log_softmax(x, axis=-1, temperature=1.0):
    return compute_expected(reference.log_softmax, x, axis, temperature).value


def assert_within_bound(actual, expected):
    """Assert that `actual` is within the bound of `expected`, with NaN at the same indices."""
    actual = np.asarray(actual)
    assert actual.shape == expected.value.shape
    error_ratios = compute_error_to_bound_ratio(actual, expected)
    worst_index = np.unravel_index(np.argmax(error_ratios), actual.shape)
    expected_value = to_float64(expected.value)[worst_index]
    assert error_ratios[worst_index] <= 1, (
        f"at {worst_index}: got {actual[worst_index]!r}, expected {expected_value!r}"
    )


def assert_within_eps(actual, expected, eps_count, scale=None):
    """Allow an error of `eps_count * eps * scale`, plus one rounding of a 16-bit result.

    `eps` is that of the working dtype, and `scale` defaults to `abs(expected)`.
    """
    expected = expected if hasattr(expected, "shape") else to_float64(expected)
    assert not np.isnan(expected).any()
    scale = abs(to_float64(expected)) if scale is None else scale
    assert_within_bound(actual, Expected(expected, scale, eps_count))


def assert_softmax(y, x, axis=-1, temperature=1.0):
    expected = compute_expected(reference.softmax, x, axis, temperature)
    assert_within_eps(y, expected.value, expected.eps_count, expected.scale)


def assert_log_softmax(log_y, x, axis=-1, temperature=1.0):
    expected = compute_expected(reference.log_softmax, x, axis, temperature)
    assert_within_eps(log_y, expected.value, expected.eps_count, expected.scale)


def assert_matches_reference(op_input, result, expected_blocks=None):
    """Assert the documented dtype, shape and error bound of each output in `result`."""
    expected_blocks = expected_blocks or op_input.iter_expected_blocks()
    for _, actual, expected in op_input.pair_with_expected(result, expected_blocks):
        assert actual.dtype == op_input.case.get_output_dtype(op_input.x.dtype, expected)
        assert_within_bound(actual, expected)


def assert_close(actual, expected, rtol=1e-5):
    """Compare with a relative tolerance only. NaN equals NaN, and 0 equals only 0."""
    actual = np.asarray(actual).astype(np.float64)
    np.testing.assert_allclose(actual, np.asarray(expected).astype(np.float64), rtol, strict=True)


def assert_close_absolute(actual, expected, atol):
    """Compare with `rtol=0`: NumPy's default is as large as a float32 rounding error."""
    np.testing.assert_allclose(
        actual, to_float64(expected), rtol=0, atol=atol, equal_nan=False, strict=True
    )


def make_environment(**variables):
    """Return `os.environ` plus `variables`, for a subprocess that can import `tests`."""
    variables = {"PYTHONPATH": ROOT} | variables
    return os.environ | {name: str(value) for name, value in variables.items()}


def run_python(source, *arguments, timeout=300, **variables):
    """Run `source` in a new process, assert that it succeeds, and return its stdout."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    environment = make_environment(**variables)
    process = subprocess.run(
        command, env=environment, capture_output=True, errors="replace", timeout=timeout
    )
    assert process.returncode == 0, process.stderr[-4000:]
    return process.stdout
