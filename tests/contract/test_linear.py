"""`linear_cross_entropy` and its gradients, on every backend and array type."""

import numpy as np
import pytest
from numpy import inf, nan

from impls.testing import linear
from tests.support import DTYPES, assert_close, make_random_logits, to_float32

MAX_ULPS = 32


def assert_matches_reference(backend, x, w, target, **options):
    before = x.tobytes(), w.tobytes()
    loss, gradients = backend.linear_cross_entropy_and_grad(x, w, target, **options)
    expected_loss, expected_gradients = linear.compute_reference(x, w, target, **options)
    assert before == (x.tobytes(), w.tobytes())
    dtypes = [np.result_type(np.float32, w), x.dtype, w.dtype, w.dtype]
    results = zip((loss, *gradients), (expected_loss, *expected_gradients), dtypes, strict=True)
    for actual, expected, dtype in results:
        assert (actual is None) == (expected is None)
        if actual is not None:
            assert (actual.shape, actual.dtype) == (expected.shape, dtype)
            assert linear.compute_max_ulp_error(actual, expected, dtype) <= (
                MAX_ULPS if actual.itemsize > 2 else 1
            )


def make_bias(w):
    return np.linspace(-1, 1, len(w)).astype(w.dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_dtypes(backend, dtype):
    x, w, target = linear.make_inputs(70, 19, 7, dtype)
    assert_matches_reference(
        backend, x.reshape(7, 10, 19), w, target.reshape(7, 10), bias=make_bias(w)
    )


@pytest.mark.parametrize(
    "sizes", [(1, 1, 2), (5003, 67, 13), (3, 2100, 5), (300, 33, 4100), (1100, 3, 17000)], ids=str
)
def test_sizes_with_many_blocks_of_rows_features_or_classes(fast_backend, sizes):
    x, w, target = linear.make_inputs(*sizes, np.float32)
    assert_matches_reference(fast_backend, x, w, target, bias=make_bias(w))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_options(backend, reduction, smoothing):
    x, w, target = linear.make_inputs(37, 5, 6, np.float32)
    target[::4] = -100
    options = {"ignore_index": -100, "label_smoothing": smoothing, "reduction": reduction}
    assert_matches_reference(
        backend, x, w, target.astype(np.int16), weight=make_bias(w) + 1, **options
    )


@pytest.mark.parametrize("wrt", [(), ["w"], ("bias", "x")], ids=str)
def test_only_the_requested_gradients_are_returned(backend, wrt):
    x, w, target = linear.make_inputs(20, 5, 3, np.float32)
    assert_matches_reference(backend, x, w, target, bias=make_bias(w), wrt=wrt)


def test_loss_without_gradients_of_a_single_row(backend):
    assert_close(
        backend.linear_cross_entropy(to_float32([1, 2]), to_float32([[0, 0], [0, -20]]), 0),
        4.248354e-18,
    )


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda array: array.repeat(2, 1)[:, ::2],
        lambda array: array[::-1].copy()[::-1],
    ],
    ids=["Fortran", "strided", "reversed"],
)
def test_layouts(backend, view):
    x, w, target = linear.make_inputs(83, 21, 7, np.float32)
    assert_matches_reference(backend, view(x), view(w), target, ignore_index=3)


def test_x_and_w_promote(backend):
    x, w, target = linear.make_inputs(20, 5, 3, np.float32)
    assert_matches_reference(backend, x.astype(np.float16), w, target)


def test_float16_logits_do_not_overflow(backend):
    x, w = np.float16([[300, 300]]), np.float16([[300, 300], [300, 300]])
    assert_close(backend.linear_cross_entropy(x, w, [0]), np.log(2))


@pytest.mark.parametrize("order", "CF")
def test_a_non_finite_ignored_row_affects_no_result(backend, order):
    x, w, target = linear.make_inputs(20, 5, 3, np.float32)
    x[target == 1] = [nan, inf, 0, 1, -inf]
    loss, (dx, dw, _) = backend.linear_cross_entropy_and_grad(
        np.asarray(x, order=order), w, target, ignore_index=1
    )
    expected_loss, (_, expected_dw, _) = linear.compute_reference(
        x[target != 1], w, target[target != 1]
    )
    assert_close(loss, expected_loss)
    assert linear.compute_max_ulp_error(dw, expected_dw, dw.dtype) <= MAX_ULPS
    assert not dx[target == 1].any()


def test_bias_can_mask_a_class_and_nan_stays_in_its_row(backend):
    x, w, bias = to_float32([[1], [nan]]), to_float32([[1], [1], [5]]), to_float32([0, 0, -inf])
    losses, (dx, _, _) = backend.linear_cross_entropy_and_grad(
        x, w, [0, 0], bias=bias, reduction="none"
    )
    assert_close(losses, [np.log(2), nan])
    assert_close(dx, [[0], [nan]])


def test_a_single_class_has_zero_loss_and_gradients(backend):
    loss, (dx, dw, _) = backend.linear_cross_entropy_and_grad(
        *linear.make_inputs(20, 5, 1, np.float32)
    )
    assert (loss, dx.tolist(), dw.tolist()) == (0, [[0] * 5] * 20, [[0] * 5])


def test_no_rows_and_no_features(backend):
    w = np.ones((2, 3), np.float32)
    loss, (dx, dw, _) = backend.linear_cross_entropy_and_grad(w[:0], w, np.zeros(0, int))
    assert (loss, dx.shape, dw.tolist()) == (0, (0, 3), [[0] * 3] * 2)
    assert_close(backend.linear_cross_entropy(w[:, :0], w[:, :0], [0, 1]), np.log(2))


@pytest.mark.parametrize(
    ("invalid_argument", "error"),
    [
        ({"w": np.ones((3, 5))}, ValueError),
        ({"w": np.ones((3, 4), complex)}, TypeError),
        ({"w": None}, TypeError),
        ({"w": np.ma.masked_all((3, 4))}, TypeError),
        ({"target": np.array([0, 3])}, ValueError),
        ({"target": np.array([0, -1])}, ValueError),
        ({"target": np.array([0])}, ValueError),
        ({"target": np.array([0.0, 1])}, TypeError),
        ({"bias": np.ones(4)}, ValueError),
        ({"weight": np.ones((3, 1))}, ValueError),
        ({"label_smoothing": 2}, ValueError),
        ({"ignore_index": 0.5}, TypeError),
        ({"reduction": "max"}, ValueError),
        ({"wrt": ("weight",)}, ValueError),
    ],
)
def test_errors_name_the_argument(backend, invalid_argument, error):
    arguments = {"w": np.ones((3, 4)), "target": np.array([0, 1])} | invalid_argument
    with pytest.raises(error, match=f"^{next(iter(invalid_argument))} "):
        backend.linear_cross_entropy_and_grad(np.ones((2, 4)), **arguments)


@pytest.mark.parametrize(
    "temperature", [0.5, np.linspace(0.5, 2, 10)[:, None]], ids=["scalar", "per row"]
)
def test_temperature_divides_the_logits(backend, temperature):
    x, w, target = linear.make_inputs(20, 5, 3, np.float64)
    x, target = x.reshape(2, 10, 5), target.reshape(2, 10)
    loss, (dx, dw, _) = backend.linear_cross_entropy_and_grad(x, w, target, temperature=temperature)
    expected_loss, (expected_dx, expected_dw, _) = linear.compute_reference(
        x / temperature, w, target
    )
    assert_close(loss, expected_loss, 1e-12)
    assert_close(dx, expected_dx / temperature, 1e-9)
    assert_close(dw, expected_dw, 1e-9)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_dtype_applies_to_the_loss_only(backend, dtype):
    x, w, target = linear.make_inputs(20, 5, 3, np.float32)
    loss, (dx, dw, _) = backend.linear_cross_entropy_and_grad(x, w, target, dtype=dtype)
    assert (loss.dtype, dx.dtype, dw.dtype) == (dtype, np.float32, np.float32)
    assert_close(loss, linear.compute_reference(x, w, target)[0], 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_invalid_call_raises_after_a_valid_one_with_its_signature(backend, reduction):
    x, w, target = linear.make_inputs(4, 3, 5, np.float32)
    valid = {
        "w": w,
        "target": target,
        "bias": w[:, 0],
        "weight": abs(w[:, 1]),
        "label_smoothing": 0.5,
    }
    invalid = [
        ("w", w[:, 1:]),
        ("target", target[1:]),
        ("target", target - 5),
        ("target", target + 5),
    ]
    invalid += [("bias", w[1:, 0]), ("weight", w[1:, 0]), ("label_smoothing", 1.5)]
    backend.linear_cross_entropy(x, **valid, reduction=reduction)
    for name, value in invalid:
        with pytest.raises(ValueError, match=f"^{name} "):
            backend.linear_cross_entropy(x, **valid | {name: value}, reduction=reduction)


@pytest.mark.parametrize("value", [inf, nan])
@pytest.mark.parametrize("row_count", [3, 70])
def test_dx_of_an_ignored_row_is_zero_for_non_finite_weights(backend, value, row_count):
    x, w = make_random_logits((row_count, 19)), make_random_logits((5, 19), seed=1)
    w[2, ::3] = value
    labels = np.where(np.arange(row_count) % 3 == 1, -100, 0)
    _, (dx, _, _) = backend.linear_cross_entropy_and_grad(x, w, labels, ignore_index=-100)
    assert_close(dx[labels == -100], np.zeros_like(x[labels == -100]))
    assert not np.isfinite(dx[labels == 0, 0]).any()
