"""Each backend agrees with the python backend on batches that mix all the edge-case rows."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy import inf, nan

import impls
from impls.testing import make_op_input
from impls.testing.accuracy import to_float64
from impls.testing.logits import make_edge_case_logits
from tests.support import assert_within_bound, make_labels, make_random_logits

PYTHON_BACKEND = impls.backend("python")
LAYOUTS = [((140, 5), -1), ((70, 45), -1), ((14, 1003), -1), ((2, 21, 70), 1)]


def make_custom_input(function, x, axis, *arguments, **options):
    """Like `make_op_input`, with `arguments` and `options` instead of the generated ones."""
    op_input = make_op_input(function, x, axis)
    op_input.arguments, op_input.options = arguments or op_input.arguments, options
    return op_input


def make_agreement_check(op_input):
    """Check the python backend against the reference, and return a check of a result against it.

    Both use the documented bound, so even a tiny probability has a relative tolerance.
    """
    expected_blocks = list(op_input.iter_expected_blocks())
    python_result = op_input.run(PYTHON_BACKEND)
    python_blocks = [
        (to_float64(actual), expected)
        for _, actual, expected in op_input.pair_with_expected(python_result, expected_blocks)
    ]
    for _, actual, expected in op_input.pair_with_expected(python_result, expected_blocks):
        assert_within_bound(actual, expected)

    def assert_agrees(result):
        for (_, actual, _), (python_values, bound) in zip(
            op_input.pair_with_expected(result, expected_blocks), python_blocks, strict=True
        ):
            assert actual.dtype == np.float32
            assert_within_bound(actual, bound._replace(value=python_values))
            np.testing.assert_allclose(actual, python_values, rtol=1e-4, atol=1e-4)

    return assert_agrees


@cache
def make_normalizer_and_vjp_cases(shape, axis):
    x, g = make_edge_case_logits(shape, axis), make_random_logits(shape, stddev=1, seed=1)
    y, log_y = PYTHON_BACKEND.softmax(x, axis), PYTHON_BACKEND.log_softmax(x, axis)
    g[log_y == -inf] = nan
    op_inputs = [
        make_custom_input(name, x, axis) for name in ("softmax", "log_softmax", "logsumexp")
    ]
    op_inputs += [
        make_custom_input("softmax_vjp", x, axis, y, g),
        make_custom_input("log_softmax_vjp", x, axis, log_y, g),
    ]
    return [(op_input, make_agreement_check(op_input)) for op_input in op_inputs]


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_normalizers_and_vjps(fast_backend, shape, axis):
    for op_input, assert_agrees in make_normalizer_and_vjp_cases(shape, axis):
        assert_agrees(op_input.run(fast_backend))


def make_loss_arguments(x, axis, variant):
    labels, class_count = make_labels(x, axis), x.shape[axis]
    if variant == "probabilities":
        return PYTHON_BACKEND.softmax(make_random_logits(x.shape, seed=2), axis).round(2), {}
    return labels, {
        "labels": {},
        "ignored": {"ignore_index": 1},
        "weighted": {"weight": np.arange(class_count, dtype=np.float32) % 3},
        "smoothed": {"label_smoothing": 0.2},
    }[variant]


@cache
def make_loss_case(shape, axis, variant):
    x = make_edge_case_logits(shape, axis)
    target, options = make_loss_arguments(x, axis, variant)
    op_input = make_custom_input(
        "cross_entropy_and_grad", x, axis, x, target, reduction="none", **options
    )
    return op_input, make_agreement_check(op_input)


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
@pytest.mark.parametrize("variant", ["labels", "ignored", "weighted", "smoothed", "probabilities"])
def test_losses(fast_backend, shape, axis, variant):
    op_input, assert_agrees = make_loss_case(shape, axis, variant)
    assert_agrees(op_input.run(fast_backend))


@pytest.mark.parametrize(("shape", "axis"), LAYOUTS)
def test_autodiff(shape, axis):
    x, g = make_edge_case_logits(shape, axis), make_random_logits(shape, stddev=1, seed=1)
    labels = make_labels(x, axis)

    def compute_gradient(function):
        return np.asarray(jax.jit(jax.grad(lambda x: function(x).sum()))(jnp.asarray(x)))

    assert_agrees = make_agreement_check(make_custom_input("softmax", x, axis))
    assert_agrees(compute_gradient(lambda x: impls.logsumexp(x, axis)))
    # The VJPs take the same forward results as autodiff uses.
    y, log_y = (
        np.asarray(function(jnp.asarray(x), axis))
        for function in (impls.softmax, impls.log_softmax)
    )
    assert_agrees = make_agreement_check(make_custom_input("softmax_vjp", x, axis, y, g))
    assert_agrees(compute_gradient(lambda x: impls.softmax(x, axis) * g))
    assert_agrees = make_agreement_check(make_custom_input("log_softmax_vjp", x, axis, log_y, g))
    assert_agrees(compute_gradient(lambda x: impls.log_softmax(x, axis) * g))

    def compute_losses(x):
        return impls.cross_entropy(x, labels, axis, reduction="none")

    _, assert_agrees = make_loss_case(shape, axis, "labels")
    assert_agrees((compute_losses(jnp.asarray(x)), compute_gradient(compute_losses)))
