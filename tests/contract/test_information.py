"""Entropy and the Kullback-Leibler divergence."""

import jax
import numpy as np
import pytest
from numpy import inf

import impls
from impls.testing import make_op_input
from tests import oracle
from tests.support import (
    WIDE_DTYPES,
    assert_close,
    assert_close_absolute,
    assert_matches_reference,
    assert_within_eps,
    make_random_logits,
    to_float32,
)


def test_known_values(backend):
    assert_close(backend.entropy(to_float32([0, -40])), 1.741825e-16)
    assert_close(backend.entropy(to_float32([5, 5, -inf])), 0.6931472, 1e-6)
    assert_close(backend.kl_divergence(to_float32([0, 0]), to_float32([0, 2**-10])), 1.192093e-07)
    assert_close(backend.kl_divergence(to_float32([0, -inf]), to_float32([0, 0])), 0.6931472, 1e-6)
    assert backend.kl_divergence(to_float32([0, 0]), to_float32([0, -inf])) == inf


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_against_mpmath(backend, dtype, temperature):
    x = make_random_logits(19, dtype)
    actual = backend.entropy(x, temperature=temperature)
    assert_within_eps(actual, float(oracle.entropy(x, temperature)), 16)
    for stddev in (1e-3, 0.3, 30):
        for offset in (0, 100):
            other = x + make_random_logits(19, dtype, stddev, seed=1) + offset
            expected = float(oracle.kl_divergence(x, other, temperature))
            assert_within_eps(
                backend.kl_divergence(x, other, temperature=temperature), expected, 400
            )


def test_kl_from_similar_log_probabilities(backend):
    x = make_random_logits((2, 5000)) + 60
    op_input = make_op_input("kl_divergence", x)
    op_input.arguments = (
        x,
        backend.log_softmax(x + make_random_logits(x.shape, stddev=1e-3, seed=1)),
    )
    result = op_input.run(backend)
    assert (result < 1e-6).all()
    assert_matches_reference(op_input, result)


@pytest.mark.parametrize("shape", [(40, 5), (3, 77)])
def test_no_result_is_negative_and_equal_rows_give_0(backend, shape):
    x = make_random_logits(shape)
    assert not backend.kl_divergence(x, x.copy()).any()
    assert not np.signbit(backend.kl_divergence(x, np.nextafter(x, np.float32(inf)))).any()
    assert not np.signbit(backend.entropy(x * 1000)).any()


def test_the_lowest_float_acts_as_a_mask(backend):
    lowest = np.finfo(np.float32).min
    x, other = to_float32([0, 0, lowest]), to_float32([0, 0, 0])
    assert_close(backend.entropy(x), np.log(2))
    assert_close(backend.kl_divergence(x, other), np.log(1.5))
    assert backend.kl_divergence(x, x) == 0


def make_overflow_cases(dtype):
    """Return `(x, other, temperature)` cases where log(q), or a weighted sum of it, overflows."""
    lowest, tiny = float(np.finfo(dtype).min), float(np.finfo(dtype).tiny)
    underflow = np.log(tiny)
    return [
        ([1, 2, -1e9], [1, 2.5, lowest], 0.7),  # p is 0
        ([1, 2, -3], [1, 2.5, lowest], 0.7),  # p is small
        ([0, 0, underflow - 9], [0, 0, lowest], 1),  # p underflows, but p log(q) does not
        ([0, 0, 0, 0], [0, lowest, lowest, lowest], 1),  # only the sum before division overflows
        ([0, -2, 0], [-lowest, lowest, -lowest], 1),  # the subtraction of the maximum overflows
        ([0, 0, 2 * underflow * tiny], [0, 0, lowest], tiny),
        ([1, 2, lowest], [1, 2.5, lowest], 0.7),
        ([lowest, lowest, lowest], [0, 0, lowest], 0.5),
    ]


def make_cancellation_cases(dtype):
    """Return `(x, other, temperature)` cases where `x - other` has an error above `temperature`."""
    eps, highest = float(np.finfo(dtype).eps), float(np.finfo(dtype).max)
    return [
        ([eps, eps, 0, 0], [100] * 4, eps**2 / 100),
        ([100] * 4, [eps, eps, eps, eps * (1 - eps)], eps**2),
        ([1e9, 1e9, 0, 0], [1e9 / eps**2] * 4, 1),
        ([1, 1 - eps / 2], [2 / eps + 2] * 2, 50 * eps),  # x - other rounds up, and then down
        ([highest, -highest], [highest, -0.999 * highest], highest),
    ]


def assert_kl_matches_mpmath(backend, dtype, x, other, temperature):
    x, other, temperature = np.array(x, dtype), np.array(other, dtype), float(dtype(temperature))
    expected = float(oracle.kl_divergence(x, other, temperature))
    actual = backend.kl_divergence(x, other, temperature=temperature)
    assert_within_eps(actual, expected, 400, max(expected, 1e-7))


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@pytest.mark.parametrize("index", range(len(make_overflow_cases(float))))
def test_kl_is_finite_where_log_q_overflows(backend, dtype, index):
    assert_kl_matches_mpmath(backend, dtype, *make_overflow_cases(dtype)[index])


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@pytest.mark.parametrize("index", range(len(make_cancellation_cases(float))))
def test_kl_is_accurate_for_rows_with_distant_maxima(backend, dtype, index):
    assert_kl_matches_mpmath(backend, dtype, *make_cancellation_cases(dtype)[index])


def test_kl_known_values_at_low_temperatures(backend):
    x, other = to_float32([1, 2, -1e9]), to_float32([1, 2.5, np.finfo(np.float32).min])
    assert_close(backend.kl_divergence(x, other, temperature=0.7), 0.03419, 2e-4)
    x, other = to_float32([1e-7, 1e-7, 0, 0]), to_float32([100] * 4)
    assert_close(backend.kl_divergence(x, other, temperature=1e-16), np.log(2))


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
def test_kl_is_infinite_where_q_is_0_even_if_log_p_overflows(backend, dtype):
    x = np.array([[0, np.finfo(dtype).min]] * 2 + [[inf, 0]], dtype)
    other = np.array([[0, -inf], [inf, 0], [0, -inf]], dtype)
    assert backend.kl_divergence(x, other, temperature=0.7).tolist() == [inf, inf, 0]


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
def test_kl_of_close_rows_with_infinite_logits(backend, dtype):
    x, other = np.array([inf, inf], dtype), np.array([0, 2**-10], dtype)
    assert_within_eps(
        backend.kl_divergence(x, other), float(oracle.kl_divergence([0, 0], other)), 400
    )


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(700, 4), (70, 9), (40, 77), (2, 140_000)])
def test_kl_of_an_overflowing_row_mixed_with_random_rows(fast_backend, shape, axis):
    x, other = make_random_logits(shape), make_random_logits(shape, seed=1)
    other[1, -1] = np.finfo(np.float32).min
    x[1, -1] = x[1].max() - 3
    expected = impls.backend("numpy").kl_divergence(x.astype(float), other, temperature=0.5)
    x, other = (np.ascontiguousarray(np.moveaxis(array, 1, axis)) for array in (x, other))
    assert_close(fast_backend.kl_divergence(x, other, axis, temperature=0.5), expected, 5e-5)


def compute_exact_kl_gradients(x, other, temperature):
    """Return the gradients with respect to `(x, other, temperature)`, in mpmath."""
    temperature = float(temperature)
    rows = [np.array(oracle.log_softmax(row, temperature)) for row in (x, other)]
    (log_p, log_q), (p, q) = rows, np.vectorize(oracle.mp.exp)(rows)
    dx = p * (log_p - log_q - p @ (log_p - log_q)) / temperature
    d_other = (q - p) / temperature
    return dx, d_other, -(dx @ log_p + d_other @ log_q)


def differentiate_kl(framework, *arguments):
    """Return the gradients of the divergence with respect to `(x, other, temperature)`."""
    if framework == "torch":
        import torch

        x, other, temperature = (torch.tensor(value, requires_grad=True) for value in arguments)
        divergence = impls.kl_divergence(x, other, temperature=temperature)
        return torch.autograd.grad(divergence, (x, other, temperature))

    def compute_kl(x, other, temperature):
        functions = impls if framework == "xla" else impls.backend(framework)
        return functions.kl_divergence(x, other, temperature=temperature)

    with jax.enable_x64(True):
        return jax.jit(jax.grad(compute_kl, (0, 1, 2)))(*arguments)


@pytest.mark.parametrize("framework", ["jax", "xla", "torch"])
@pytest.mark.parametrize("dtype", WIDE_DTYPES)
def test_kl_gradients_at_extreme_logits(framework, dtype):
    cases = [*make_overflow_cases(dtype)[:5], make_cancellation_cases(dtype)[0]]
    for case in cases:
        arguments = [np.array(value, dtype) for value in case]
        expected = compute_exact_kl_gradients(*arguments)
        actual = differentiate_kl(framework, *arguments)
        dx, d_other, d_temperature = map(oracle.to_float64, expected)
        # The temperature's gradient is a sum of multiples of d_other, which may cancel.
        scales = [abs(dx).max(), abs(d_other).max(), abs(d_temperature) + abs(d_other).max()]
        for gradient, exact, scale in zip(
            actual, (dx, d_other, d_temperature), scales, strict=True
        ):
            tolerance = 400 * np.finfo(dtype).eps * max(scale, 1e-7)
            assert_close_absolute(np.asarray(gradient, float), exact, tolerance)


def test_x_and_other_broadcast_and_promote(backend):
    x, other = make_random_logits((3, 1, 5)), make_random_logits((4, 5), np.float64, seed=1)
    broadcast = [np.array(array, float) for array in np.broadcast_arrays(x, other)]
    assert_close(backend.kl_divergence(x, other), backend.kl_divergence(*broadcast), 1e-12)
    assert_close(backend.kl_divergence(other, x), backend.kl_divergence(*broadcast[::-1]), 1e-12)
    with pytest.raises(ValueError, match=r"other of shape \(4,\)"):
        backend.kl_divergence(x, other[:, 0])


def test_tuple_axis_none_axis_and_empty_rows(backend):
    x, other = make_random_logits((3, 4, 5)), make_random_logits((3, 4, 5), seed=1)
    assert_close(backend.entropy(x, None), backend.entropy(x.ravel()))
    rows = [np.moveaxis(array, 1, 0).reshape(4, -1) for array in (x, other)]
    assert_close(backend.kl_divergence(x, other, (0, 2)), backend.kl_divergence(*rows))
    assert backend.entropy(np.zeros((2, 0))).tolist() == [0, 0]
