import numpy as np
import pytest
import torch
from numpy import inf, nan

from impls.testing.accuracy import to_high_precision
from impls.testing.logits import LAYOUTS
from tests.support import (
    assert_close,
    assert_close_absolute,
    compute_reference_log_softmax,
    make_labels,
    make_random_logits,
    to_float32,
)

LN2 = np.log(2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_every_option_in_every_layout(fast_backend, layout, smoothing):
    shape, axis = LAYOUTS[layout]
    x, class_count = make_random_logits(shape, np.float64), shape[axis]
    labels, weight = make_labels(x, axis), np.random.default_rng(2).uniform(0.5, 2, class_count)
    log_y = np.moveaxis(compute_reference_log_softmax(x, axis), axis, -1)
    labels.flat[::3] = -100
    np.moveaxis(x, axis, -1)[labels < 0] = nan

    one_hot = labels[..., None] == np.arange(class_count)
    t = to_high_precision(
        ((1 - smoothing) * one_hot + smoothing / class_count) * weight * (labels >= 0)[..., None]
    )
    losses, grad = -(t * log_y).sum(-1), np.exp(log_y) * t.sum(-1, keepdims=True) - t
    total_weight = (one_hot * weight).sum()
    options = {"weight": weight, "label_smoothing": smoothing, "ignore_index": -100}
    expected = {
        "none": (losses, 1),
        "sum": (losses.sum(), 1),
        "mean": (losses.sum() / total_weight, total_weight),
    }
    for reduction, (loss, divisor) in expected.items():
        actual = fast_backend.cross_entropy_and_grad(
            x, labels, axis, reduction=reduction, **options
        )
        assert_close(actual[0], loss, 1e-13)
        assert_close_absolute(np.moveaxis(actual[1], axis, -1) * divisor, grad, atol=1e-13)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.3])
def test_a_one_hot_target_equals_its_labels(backend, reduction, smoothing):
    x, labels = make_random_logits((6, 4), np.float64), np.array([0, 3, 1, 1, 2, 0], np.uint8)
    options = {"weight": [1, 0, 2, 5], "label_smoothing": smoothing, "reduction": reduction}
    loss, grad = backend.cross_entropy_and_grad(x, labels, **options)
    for one_hot in (np.eye(4)[labels], np.eye(4, dtype=int)[labels]):
        assert_close(backend.cross_entropy(x, one_hot, **options), loss, 1e-12)
        assert_close(backend.cross_entropy_and_grad(x, one_hot, **options)[1], grad, 1e-12)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_integer_labels_match_pytorch(backend, reduction):
    x = make_random_logits((6, 4), np.float64)
    labels = np.array([0, 3, 1, 1, 2, 0])
    weight = np.arange(1.0, 5)
    options = {"label_smoothing": 0.1, "ignore_index": 1, "reduction": reduction}
    tensors = map(torch.tensor, (x, labels, weight))
    expected = torch.nn.functional.cross_entropy(*tensors, **options)
    assert_close(
        backend.cross_entropy(x, labels, weight=weight, **options), expected.numpy(), 1e-12
    )


@pytest.mark.parametrize("target", [2, [0.0, 0.0, 1.0]])
def test_a_masked_label_has_infinite_loss(backend, target):
    loss, grad = backend.cross_entropy_and_grad(to_float32([0, 0, -inf]), target)
    assert loss == inf
    assert_close(grad, [0.5, 0.5, 0])


def test_a_label_of_weight_zero_adds_no_loss_even_if_masked(backend):
    loss, grad = backend.cross_entropy_and_grad([[0, -inf], [0, 0]], [1, 0], weight=[1, 0])
    assert_close(loss, LN2)
    assert_close(grad, [[0, 0], [-0.5, 0.5]])


def test_smoothing_skips_masked_classes(backend):
    loss, grad = backend.cross_entropy_and_grad([0, 0, -inf], 0, label_smoothing=0.5)
    assert_close(loss, LN2)
    assert_close(grad, [-0.25, 0.25, 0])


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("ignore_index", [-100, 0, 255])
def test_ignored_rows_may_be_non_finite(backend, smoothing, ignore_index):
    x, labels = [[nan, 1], [inf, inf], [-inf, -inf]], [ignore_index] * 3
    options = {"ignore_index": ignore_index, "label_smoothing": smoothing}
    loss, grad = backend.cross_entropy_and_grad(x, labels, **options)
    assert loss == 0 and (grad == 0).all()
    assert backend.cross_entropy(x, labels, reduction="none", **options).tolist() == [0, 0, 0]


def test_a_mean_with_zero_total_weight_is_zero(backend):
    assert backend.cross_entropy(np.empty((0, 3)), []) == 0
    assert backend.cross_entropy([[1.0, 2.0]], [0], weight=[0, 1]) == 0
    assert backend.cross_entropy([[1.0, 2.0]], [[0.0, 0.0]]) == 0


def test_probability_targets_are_not_normalized(backend):
    loss, grad = backend.cross_entropy_and_grad([0, 0], [3.0, 1.0], reduction="sum")
    assert_close(loss, 4 * LN2)
    assert_close(grad, [-1, 1])


def test_a_cached_call_still_validates_labels(backend):
    x = np.zeros((2, 2), np.float32)
    for _ in range(3):
        assert_close(backend.cross_entropy(x, np.array([0, 1])), LN2)
    for invalid_label in (2, -1):
        with pytest.raises(ValueError, match=f"label {invalid_label}"):
            backend.cross_entropy(x, np.array([0, invalid_label]))
