"""The reference implementation matches mpmath, and uses no float type wider than float64."""

import re

import numpy as np
import pytest
from numpy import inf, nan

from impls.testing import CASES, reference
from impls.testing.accuracy import to_high_precision
from impls.testing.double_double import DoubleDouble
from tests import oracle
from tests.support import ROOT, make_random_logits

mp = oracle.mp
RELATIVE_TOLERANCE = 2.0**-64


def to_exact_values(array):
    parts = zip(oracle.to_mpf(array.high.flat), oracle.to_mpf(array.low.flat), strict=True)
    return [high + low for high, low in parts]


def assert_precise(actual, exact_values, scales=None):
    exact_values = np.ravel(np.array(exact_values, object))
    scales = abs(exact_values) if scales is None else np.ravel(scales)
    for value, exact_value, scale in zip(
        to_exact_values(actual), exact_values, scales, strict=True
    ):
        assert abs(value - exact_value) <= RELATIVE_TOLERANCE * scale


def make_random_values(seed, min_exponent, max_exponent):
    """Return signed values with full significands, between the given powers of 10."""
    rng = np.random.default_rng(seed)
    high = rng.choice([-1, 1], 200) * 10 ** rng.uniform(min_exponent, max_exponent, 200)
    return DoubleDouble(high, high * rng.uniform(-1, 1, 200) * 2.0**-54)


def test_arithmetic():
    a, b = make_random_values(0, -20, 20), make_random_values(1, -20, 20)
    x, y = (np.array(to_exact_values(operand), object) for operand in (a, b))
    assert_precise(a + b, x + y)
    assert_precise(a - b, x - y)
    assert_precise(a * b, x * y)
    assert_precise(a / b, x / y)
    assert_precise(
        a.reshape(2, -1).sum(-1), x.reshape(2, -1).sum(-1), abs(x).reshape(2, -1).sum(-1)
    )


@pytest.mark.parametrize(
    ("function", "mpmath_function", "x"),
    [
        (np.exp, mp.exp, make_random_values(2, -20, 2.83)),
        (np.exp, mp.exp, make_random_values(3, 1, 2.83)),
        (np.tanh, mp.tanh, make_random_values(8, -0.3, 3)),
        (np.log, mp.log, abs(make_random_values(4, -290, 308))),
        (np.log, mp.log, 1 + make_random_values(5, -9, -0.1)),
        (np.log1p, mp.log1p, make_random_values(6, -7, -0.1)),
        (np.log1p, mp.log1p, abs(make_random_values(7, -200, 9))),
    ],
)
def test_exp_and_log(function, mpmath_function, x):
    assert_precise(function(x), [*map(mpmath_function, to_exact_values(x))])


def test_a_long_sum_does_not_absorb_small_terms():
    terms = np.full(2**20, 1e-17 / 3)
    terms[0] = 1
    assert_precise(to_high_precision(terms).sum(), 1 + (len(terms) - 1) * mp.mpf(terms[1]))


def test_infinities_and_nan_match_float64():
    a = np.array([0, 1, -1, 1e308, -1e308, 5e-324, inf, -inf, nan])
    b = a[:, None]
    with np.errstate(all="ignore"):
        for function in (np.add, np.subtract, np.multiply, np.divide):
            np.testing.assert_array_equal(
                np.asarray(function(to_high_precision(a), to_high_precision(b))), function(a, b)
            )
        for function in (np.exp, np.log, np.log1p):
            np.testing.assert_allclose(
                np.asarray(function(to_high_precision(a))), function(a), rtol=3e-16
            )
        pairs = np.stack(np.broadcast_arrays(a, b), -1)
        np.testing.assert_array_equal(np.asarray(to_high_precision(pairs).sum(-1)), pairs.sum(-1))


@pytest.mark.parametrize(("stddev", "center"), [(0.01, 0), (3, 0), (90, -100), (3, 5000)])
def test_each_formula_matches_mpmath(stddev, center):
    x, g = make_random_logits(9, float, stddev) + center, make_random_logits(9, float, seed=1)

    def assert_matches_oracle(expected, exact_values):
        assert_precise(expected.value, exact_values, 4 * expected.scale)

    precise_x, precise_g = to_high_precision(x), to_high_precision(g)
    for temperature in (1, 0.7, 13):
        assert_matches_oracle(
            reference.softmax(precise_x, temperature), oracle.softmax(x, temperature)
        )
        assert_matches_oracle(
            reference.log_softmax(precise_x, temperature), oracle.log_softmax(x, temperature)
        )
    weights = to_high_precision(abs(g))
    assert_matches_oracle(reference.logsumexp(precise_x, weights), oracle.logsumexp(x, abs(g))[0])
    assert_matches_oracle(reference.jacobian(precise_x), oracle.jacobian(x))
    y, log_y = reference.softmax(precise_x).value, reference.log_softmax(precise_x).value
    assert_matches_oracle(reference.softmax_vjp(y, precise_g), oracle.softmax_vjp(x, g))
    assert_matches_oracle(reference.log_softmax_vjp(log_y, precise_g), oracle.log_softmax_vjp(x, g))
    outputs = reference.cross_entropy_and_grad(precise_x, weights)
    for expected, exact_values in zip(outputs, oracle.cross_entropy(x, abs(g)), strict=True):
        assert_matches_oracle(expected, exact_values)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.can_overflow])
def test_reference_reproduces_the_special_value_rows(name, dtype):
    for *operands, listed_result in CASES[name].special_value_rows:
        rows = [
            to_high_precision(np.array([operand], dtype if type(operand) is list else None))
            for operand in operands
        ]
        if name == "top_log_probs":
            rows[1] = operands[1]  # one k applies to all rows
        with np.errstate(all="ignore"):
            outputs = CASES[name].reference(*rows)
        pairs = (
            zip(outputs, listed_result, strict=True)
            if type(listed_result) is tuple
            else [(outputs, listed_result)]
        )
        for expected, exact_values in pairs:
            np.testing.assert_allclose(np.asarray(expected.value)[0], exact_values, rtol=1e-15)


def test_no_source_file_uses_a_platform_dependent_float_type():
    sources = [
        path
        for directory in ("impls", "tests", "benchmarks")
        for path in (ROOT / directory).rglob("*.py")
    ]
    long_double_pattern = re.compile(r"\b(np|numpy)\.(longdouble|float128)\b")
    assert sources and not [
        path for path in sources if long_double_pattern.search(path.read_text("utf-8"))
    ]
