"""The analytic derivatives, against mpmath, finite differences and JAX's autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from impls.testing.accuracy import to_float64
from tests import oracle
from tests.support import (
    DTYPES,
    WIDE_DTYPES,
    assert_close_absolute,
    assert_within_eps,
    compute_distance_from_max,
    make_random_logits,
)

TEMPERATURES = [1.0, 0.6]
X, G = make_random_logits((3, 5), np.float64, 2), make_random_logits((3, 5), np.float64, seed=1)
TARGETS = {
    "labels": np.array([4, 0, 2]),
    "probabilities": abs(make_random_logits((3, 5), np.float64, 0.3, 2)),
}
WEIGHT = np.array([1, 0.5, 2, 3, 0.25])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("temperature", TEMPERATURES)
@pytest.mark.parametrize("stddev", [1, 12])
def test_jacobian_against_mpmath(backend, dtype, temperature, stddev):
    x = make_random_logits(7, dtype, stddev)
    d = compute_distance_from_max(x, -1, temperature)
    d = np.maximum(d, np.sort(d)[1])  # the top class's bound uses the second class's d
    expected = oracle.to_float64(oracle.jacobian(x, temperature))
    # An element is a product of two probabilities.
    assert_within_eps(
        backend.jacobian(x, temperature=temperature), expected, 16 + 2 * (d + d[:, None])
    )


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@pytest.mark.parametrize("temperature", TEMPERATURES)
def test_vjps_against_mpmath(backend, dtype, temperature):
    x, g = make_random_logits(23, dtype), make_random_logits(23, dtype, seed=1)
    y, scale = oracle.to_float64(oracle.softmax(x, temperature)), abs(to_float64(g)) / temperature
    actual = backend.softmax_vjp(y.astype(dtype), g, temperature=temperature)
    expected = oracle.to_float64(oracle.softmax_vjp(x, g, temperature))
    assert_within_eps(actual, expected, 8, y * (scale + (y * scale).sum()))
    log_y = oracle.to_float64(oracle.log_softmax(x, temperature))
    actual = backend.log_softmax_vjp(log_y.astype(dtype), g, temperature=temperature)
    expected = oracle.to_float64(oracle.log_softmax_vjp(x, g, temperature))
    assert_within_eps(actual, expected, 8 - log_y, scale + y * scale.sum())


@pytest.mark.parametrize("dtype", [np.float16, DTYPES[1]])
def test_16_bit_vjps_are_rounded_once(backend, dtype):
    y, g = np.array([0.5, 0.25, 0.125, 0.125], dtype), make_random_logits(4, dtype)
    expected = to_float64(y) * (to_float64(g) - to_float64(y) @ to_float64(g))
    assert_within_eps(backend.softmax_vjp(y, g), expected, 8, abs(to_float64(g)).max())
    actual = backend.log_softmax_vjp(np.array([0, -30, -30, -30], dtype), g)
    assert_within_eps(
        actual, to_float64(g) - np.eye(4)[0] * to_float64(g).sum(), 8, abs(to_float64(g)).sum()
    )


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
def test_loss_against_mpmath(backend, dtype):
    x, target = make_random_logits(23, dtype), abs(make_random_logits(23, dtype, 0.1, seed=1))
    loss, grad = oracle.cross_entropy(x, target)
    actual_loss, actual_grad = backend.cross_entropy_and_grad(x, target, reduction="sum")
    assert_within_eps(actual_loss, float(loss), 8)
    scale = target + oracle.to_float64(oracle.softmax(x)) * target.sum()
    assert_within_eps(
        actual_grad, oracle.to_float64(grad), 8 + 2 * compute_distance_from_max(x), scale
    )


def compute_finite_differences(function, x, step=1e-5):
    perturbations = step * np.eye(x.size).reshape(-1, *x.shape)
    derivatives = [
        (function(x + perturbation) - function(x - perturbation)) / (2 * step)
        for perturbation in perturbations
    ]
    return np.reshape(derivatives, x.shape)


def compute_jax_gradient(function, x):
    with jax.enable_x64(True):
        return np.asarray(jax.grad(function)(x))


def compute_jax_softmax(x, axis, temperature=1.0):
    terms = jnp.exp(x / temperature)
    return terms / terms.sum(axis, keepdims=True)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("temperature", TEMPERATURES)
def test_softmax_against_finite_differences_and_autodiff(backend, axis, temperature):
    def compute_objective(x):
        return (backend.softmax(x, axis, temperature=temperature) * G).sum()

    y = backend.softmax(X, axis, temperature=temperature)
    jacobian = backend.jacobian(X, axis, temperature=temperature)
    jacobian_product = np.moveaxis(
        np.einsum("ri,rij->rj", np.moveaxis(G, axis, -1), jacobian), -1, axis
    )
    jax_gradient = compute_jax_gradient(
        lambda x: (compute_jax_softmax(x, axis, temperature) * G).sum(), X
    )
    for actual in (backend.softmax_vjp(y, G, axis, temperature=temperature), jacobian_product):
        assert_close_absolute(actual, compute_finite_differences(compute_objective, X), atol=1e-8)
        assert_close_absolute(actual, jax_gradient, atol=1e-14)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("temperature", TEMPERATURES)
def test_log_softmax_against_finite_differences_and_autodiff(backend, axis, temperature):
    def compute_objective(x):
        return (backend.log_softmax(x, axis, temperature=temperature) * G).sum()

    log_y = backend.log_softmax(X, axis, temperature=temperature)
    actual = backend.log_softmax_vjp(log_y, G, axis, temperature=temperature)
    assert_close_absolute(actual, compute_finite_differences(compute_objective, X), atol=1e-7)
    jax_gradient = compute_jax_gradient(
        lambda x: (jnp.log(compute_jax_softmax(x, axis, temperature)) * G).sum(), X
    )
    assert_close_absolute(actual, jax_gradient, atol=1e-13)


@pytest.mark.parametrize("target_type", TARGETS)
@pytest.mark.parametrize("weight", [None, WEIGHT])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_loss_against_finite_differences_and_autodiff(backend, target_type, weight, smoothing):
    target, options = TARGETS[target_type], {"weight": weight, "label_smoothing": smoothing}
    t = np.eye(5)[target] if target_type == "labels" else target
    weights = 1 if weight is None else weight

    def compute_jax_loss(x):
        smoothed = (1 - smoothing) * t + smoothing / 5
        return (
            -(weights * smoothed * jnp.log(compute_jax_softmax(x, -1))).sum() / (weights * t).sum()
        )

    loss, grad = backend.cross_entropy_and_grad(X, target, **options)
    with jax.enable_x64(True):
        assert loss == pytest.approx(float(compute_jax_loss(X)), rel=1e-13, abs=0)
    assert_close_absolute(grad, compute_jax_gradient(compute_jax_loss, X), atol=1e-14)
    derivatives = compute_finite_differences(
        lambda x: backend.cross_entropy(x, target, **options), X
    )
    assert_close_absolute(grad, derivatives, atol=1e-8)


def test_a_masked_class_has_zero_derivatives(backend):
    jacobian = backend.jacobian([0.0, np.nan, 0.0], where=[True, False, True])
    assert jacobian.tolist() == [[0.25, 0, -0.25], [0, 0, 0], [-0.25, 0, 0.25]]


def test_an_oversized_jacobian_raises_before_allocating(backend):
    with pytest.raises(MemoryError, match=r"400,000\.0 GB.*softmax_vjp"):
        backend.jacobian(np.zeros(10**7, np.float32))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_class_whose_probability_underflows_keeps_its_derivatives(backend, dtype):
    x, one_hot = np.array([0, -1000], dtype), np.array([0, 1], dtype)
    assert backend.log_softmax_vjp(x, one_hot).tolist() == [-1, 1]
    for target in (1, one_hot):
        assert backend.cross_entropy_and_grad(x, target)[1].tolist() == [1, -1]
    assert backend.cross_entropy_and_grad(x, 0, label_smoothing=0.5)[1].tolist() == [0.25, -0.25]
