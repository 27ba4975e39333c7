"""`log_probs`, and the options `softcap` and `z_loss` of the cross-entropies."""

import numpy as np
import pytest
from numpy import inf, nan

from impls.testing import make_op_input
from impls.testing.logits import make_edge_case_logits
from tests.support import assert_close, assert_matches_reference, to_float32

X = to_float32([1, 2, 3])


def test_known_values(backend):
    assert_close(backend.cross_entropy(to_float32([100, 40, 0]), 1, softcap=30), 3.843540, 1e-6)
    assert_close(backend.cross_entropy(X, 0, z_loss=0.01), 2.523724, 1e-6)
    results = backend.log_probs(X, 0, temperature=2, return_entropy=True)
    assert_close(results, [-1.680270, 1.020191], 1e-6)


def test_a_confident_row_has_an_accurate_log_probability_of_at_most_zero(backend):
    x = to_float32([[0, -40], [3e8, -inf], [inf, 0]])
    assert_close(backend.log_probs(x, [0, 0, 0]), [-4.248354e-18, 0, 0])


@pytest.mark.parametrize("softcap", [None, 5])
def test_an_ignored_row_gives_zeros_whatever_it_holds(backend, softcap):
    x = to_float32([[nan, 1], [-inf, -inf], [0, 0]])
    results = backend.log_probs(x, [7, 7, 1], softcap=softcap, ignore_index=7, return_entropy=True)
    assert_close(results, [[0, 0, -np.log(2)], [0, 0, np.log(2)]])


def test_softcap_keeps_masked_logits_at_minus_infinity_and_caps_plus_infinity(backend):
    x, where = to_float32([[inf, 0, -inf, nan]] * 3), np.arange(4) < 3
    options = {"softcap": 2, "temperature": 0.5, "where": where}
    log_y = 4 - np.logaddexp(4, 0)
    assert_close(backend.log_probs(x, [0, 2, 3], **options), [log_y, -inf, -inf])
    _, gradient = backend.cross_entropy_and_grad(x[0], 1, **options)
    assert_close(gradient, [0, -2 * np.exp(log_y), 0, 0])


def test_the_gradient_of_a_saturated_cap_does_not_cancel(backend):
    _, gradient = backend.cross_entropy_and_grad(to_float32([20, 20]), 0, softcap=1)
    assert_close(gradient, np.array([-0.5, 0.5]) / np.cosh(20) ** 2)


def test_a_huge_softcap_leaves_small_logits_unchanged(backend):
    assert_close(backend.log_probs(X, 0, softcap=1e30), -2.407606, 1e-6)


def test_z_loss_of_an_infinite_logsumexp_is_infinite_and_adds_no_gradient(backend):
    x = to_float32([[inf, inf], [-inf, -inf], [inf, 0]])
    losses, gradient = backend.cross_entropy_and_grad(
        x, [0, 0, 9], ignore_index=9, reduction="none", z_loss=0.1
    )
    assert_close(losses, [inf, inf, 0])
    assert_close(gradient, [[-0.5, 0.5], [0, 0], [0, 0]])


def test_z_loss_is_weighted_as_its_row_is(backend):
    x, weight = to_float32([[0, 0], [1, 1], [5, 5]]), to_float32([1, 3])
    loss = backend.cross_entropy(x, [0, 1, -1], weight=weight, ignore_index=-1, z_loss=0.5)
    log_2 = np.log(2)
    assert_close(loss, log_2 + 0.5 * (log_2**2 + 3 * (1 + log_2) ** 2) / 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "op",
    [
        "log_probs+entropy+softcap+ignore_index+temperatures+where",
        "cross_entropy_and_grad+softcap+z_loss+smoothing+temperatures+where+none",
        "cross_entropy_and_grad+softcap+z_loss+soft+none",
    ],
)
def test_combined_options_on_edge_case_rows(backend, op, dtype):
    op_input = make_op_input(op, make_edge_case_logits((29, 37), -1, dtype))
    if op_input.function != "log_probs":
        op_input.options["weight"] = np.linspace(0.5, 2, 37, dtype=dtype)
    assert_matches_reference(op_input, op_input.run(backend))


def test_empty_batch(backend):
    results = backend.log_probs(np.zeros((0, 3)), np.zeros(0, int), return_entropy=True)
    assert [result.shape for result in results] == [(0,), (0,)]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": [0, 3]}, ValueError, "label 3"),
        ({"target": [0, -1], "ignore_index": -100}, ValueError, "label -1"),
        ({"target": np.zeros((2, 3))}, TypeError, "target .* float64"),
        ({"target": [0, 1, 2]}, ValueError, r"target .* \(3,\)"),
        ({"temperature": 0.0}, ValueError, "temperature .* 0.0"),
        ({"axis": None}, TypeError, "axis .* None"),
    ],
)
def test_invalid_arguments_of_log_probs(backend, arguments, error, message):
    with pytest.raises(error, match=message):
        backend.log_probs(**{"x": np.zeros((2, 3), np.float32), "target": [0, 1]} | arguments)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *(("softcap", value, ValueError) for value in (0.0, -1.0, inf, nan)),
        *(("z_loss", value, ValueError) for value in (-0.1, inf, nan)),
        ("softcap", "30", TypeError),
        ("softcap", np.ones(2), TypeError),
        ("z_loss", None, TypeError),
    ],
)
def test_invalid_option_raises_after_a_valid_one(backend, name, value, error):
    backend.cross_entropy(X, 0, **{name: 0.5})  # caches the signature
    with pytest.raises(error, match=f"^{name} "):
        backend.cross_entropy(X, 0, **{name: value})
