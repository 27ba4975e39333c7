"""Values that other libraries compute incorrectly, or that define a convention."""

import numpy as np
import pytest
from numpy import inf, nan

from tests.support import assert_close, to_float32

EXP_MINUS_40 = 4.248354e-18


def test_softmax_values(backend):
    assert_close(backend.softmax(to_float32([0.3, 2.9, 4.0])), [0.0182113, 0.245192, 0.736597])


def test_subtracting_the_maximum_prevents_overflow(backend):
    x = to_float32([1010, 1000, 990])
    assert_close(backend.softmax(x), [0.999955, 4.53979e-05, 2.06106e-09])
    assert_close(backend.naive_softmax(x), [nan, nan, nan])


def test_jacobian_values(backend):
    y = np.array([0.0182113, 0.245192, 0.736597])
    assert_close(backend.jacobian(to_float32([0.3, 2.9, 4.0])), np.diag(y) - np.outer(y, y))


def test_an_infinite_logit_has_probability_one(backend):
    assert_close(backend.softmax(to_float32([1, inf, 2])), [0, 1, 0])


def test_small_results_of_a_confident_row_are_accurate(backend):
    x = to_float32([0, -40])
    assert_close(backend.log_softmax(x)[0], -EXP_MINUS_40)
    assert_close(backend.logsumexp(x), EXP_MINUS_40)
    assert_close(backend.cross_entropy(x, 0), EXP_MINUS_40)
    assert_close(backend.jacobian(x).diagonal(), [EXP_MINUS_40, EXP_MINUS_40])
    assert_close(
        backend.softmax_vjp(backend.softmax(x), to_float32([1, 0])), [EXP_MINUS_40, -EXP_MINUS_40]
    )


def test_a_fully_masked_row_has_zero_gradient(backend):
    y = backend.softmax(to_float32([[0, 1], [-inf, -inf]]))
    assert_close(
        backend.softmax_vjp(y, to_float32([[1, 0], [0, 0]])), [[0.196612, -0.196612], [0, 0]]
    )


def test_large_equal_logits(backend):
    x = to_float32([3e8, 3e8])
    assert_close(backend.softmax(x), [0.5, 0.5])  # the gradient of logsumexp
    assert_close(backend.cross_entropy(x, 0), 0.693147)


def test_integers_do_not_wrap(backend):
    assert_close(backend.softmax(np.array([-100, 100], np.int8)), [1.383897e-87, 1])


def test_float16_is_summed_in_float32(backend):
    assert (backend.softmax(np.zeros((4096, 2), np.float16), 0) == 1 / 4096).all()
    assert backend.logsumexp(np.zeros(70000, np.float16)) == 11.15625


def test_many_small_terms_are_not_absorbed(backend):
    row = to_float32([0] + [-17] * 100000)
    assert_close(backend.softmax(row)[0], 0.9958771, 1e-6)
    assert_close(backend.softmax(np.stack([row, row], 1), 0)[0], [0.9958771] * 2, 1e-6)


def test_temperature_divides_after_the_shift(backend):
    assert_close(backend.softmax(to_float32([1e10, 0]), temperature=0.7), [1, 0])
    assert_close(backend.softmax(to_float32([10, 20]), temperature=1e-38), [0, 1])


def test_float64_stays_float64(backend):
    assert_close(backend.softmax(np.array([1e8, 1e8 + 1])), [0.268941, 0.731059])


def test_a_masked_class_adds_no_loss(backend):
    x = to_float32([0, 1, -inf])
    assert_close(backend.cross_entropy(x, to_float32([0, 1, 0])), 0.3132617)
    assert_close(backend.cross_entropy(x, 1, label_smoothing=0.1), 0.3632617)


def test_a_negative_label_does_not_wrap(backend):
    with pytest.raises(ValueError, match="-1"):
        backend.cross_entropy(to_float32([[0, 1]]), [-1])


def test_a_weighted_one_hot_target_equals_its_label(backend):
    for target in (to_float32([[0, 1]]), [1]):
        assert_close(backend.cross_entropy(to_float32([[0, 1]]), target, weight=[1, 3]), 0.3132617)
