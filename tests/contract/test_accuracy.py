import ml_dtypes
import numpy as np
import pytest

import impls
from impls.testing import make_op_input
from impls.testing.accuracy import get_working_finfo, to_float64, to_high_precision
from impls.testing.logits import LAYOUTS
from tests import oracle
from tests.support import (
    DTYPES,
    WIDE_DTYPES,
    assert_log_softmax,
    assert_matches_reference,
    assert_softmax,
    assert_within_eps,
    compute_distance_from_max,
    compute_reference_softmax,
    make_random_logits,
)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("temperature", [1.0, 0.7, 13.0])
@pytest.mark.parametrize(("stddev", "center"), [(0.01, 0), (3, 0), (25, -100), (3, 5000)])
def test_against_mpmath(backend, dtype, temperature, stddev, center):
    x = (make_random_logits(19, np.float64, stddev) + center).astype(dtype)
    d = compute_distance_from_max(x, -1, temperature)
    y = backend.softmax(x, temperature=temperature)
    assert_within_eps(y, oracle.to_float64(oracle.softmax(x, temperature)), 8 + 2 * d)
    log_y = oracle.to_float64(oracle.log_softmax(x, temperature))
    actual = backend.log_softmax(x, temperature=temperature)
    assert_within_eps(actual, log_y, 8, np.maximum(1, abs(log_y)))
    expected_logsumexp = float(oracle.logsumexp(x)[0])
    assert_within_eps(
        backend.logsumexp(x),
        expected_logsumexp,
        8,
        max(1, abs(expected_logsumexp), abs(float(x.max()))),
    )


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_numba_softmax_is_within_4_ulp(layout, dtype):
    shape, axis = LAYOUTS[layout]
    shift_threshold = (
        1.65 * get_working_finfo(dtype).maxexp
    )  # the kernel shifts differently above it
    for stddev, center in [
        (0.1, 0),
        (3, 0),
        (30, 0),
        (200, 0),
        (20, -shift_threshold),
        (20, shift_threshold),
        (9, 1e5),
    ]:
        x = (make_random_logits(shape, np.float64, stddev) + center).astype(dtype)
        expected = compute_reference_softmax(x, axis)
        ulp = np.ldexp(1.0, np.frexp(to_float64(expected))[1] - 1)
        assert_within_eps(impls.backend("numba").softmax(x, axis), expected, 4, ulp)


@pytest.mark.parametrize("length", [16_000, 250_000, 3_000_001])
@pytest.mark.parametrize("gap", [15.9, 16.5, 17.3, 18.1])
def test_numba_softmax_is_within_4_ulp_on_many_terms_near_one_eps(length, gap):
    x = make_random_logits((length,), np.float32, 1e-5) - np.float32(gap)
    x[length // 2] = 0.34
    terms = np.exp(x.astype(np.float64))
    expected = terms / terms.sum()
    ulp = np.ldexp(1.0, np.frexp(expected)[1] - 1)
    assert_within_eps(impls.backend("numba").softmax(x), expected, 4, ulp)


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("gap", [3.0, 20.0, 60.0])
def test_confident_rows(fast_backend, layout, dtype, gap):
    shape, axis = LAYOUTS[layout]
    x = make_random_logits(shape, dtype, 0.5) - dtype(gap + np.log(shape[axis]))
    x_rows = np.moveaxis(x, axis, -1)
    x_rows[..., 1] = 0
    others = np.delete(x_rows, 1, -1)
    others_sum = np.exp(to_high_precision(others)).sum(-1)
    eps_count = 8 - 2 * to_float64(others.max(-1))
    labels = np.ones(others_sum.shape, int)
    one_hot = np.zeros_like(x)
    np.moveaxis(one_hot, axis, -1)[..., 1] = 1

    log_y = fast_backend.log_softmax(x, axis)
    assert_within_eps(log_y.take(1, axis), -np.log1p(others_sum), eps_count)
    assert_within_eps(fast_backend.logsumexp(x, axis), np.log1p(others_sum), eps_count)
    for target in (labels, one_hot):
        loss, grad = fast_backend.cross_entropy_and_grad(x, target, axis, reduction="none")
        assert_within_eps(loss, np.log1p(others_sum), eps_count)
        assert_within_eps(grad.take(1, axis), -others_sum / (1 + others_sum), eps_count)
    dx = fast_backend.softmax_vjp(fast_backend.softmax(x, axis), one_hot, axis)
    assert_within_eps(dx.take(1, axis), others_sum / (1 + others_sum) / (1 + others_sum), eps_count)
    dx = fast_backend.log_softmax_vjp(log_y, one_hot, axis)
    assert_within_eps(dx.take(1, axis), others_sum / (1 + others_sum), eps_count)


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@pytest.mark.parametrize(("shape", "axis"), [((2**22 + 1,), 0), ((2**20, 2), 0)])
@pytest.mark.parametrize("function", ["softmax", "log_softmax"])
def test_error_does_not_grow_with_length(function, shape, axis, dtype):
    x = make_random_logits(shape, dtype, 0.01) - dtype(14)
    x[0] = 0
    op_input = make_op_input(function, x, axis)
    expected_blocks = list(op_input.iter_expected_blocks())  # slower than all backends together
    for name in impls.available_backends():
        if name != "python":
            assert_matches_reference(op_input, op_input.run(impls.backend(name)), expected_blocks)


@pytest.mark.parametrize("dtype", DTYPES)
def test_largest_and_lowest_finite_logits(backend, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    x = np.array([[largest, largest], [-largest, -largest], [largest, -largest]], dtype)
    assert backend.softmax(x).tolist() == [[0.5, 0.5], [0.5, 0.5], [1, 0]]
    assert backend.logsumexp(x).tolist() == [largest, -largest, largest]
    # The difference overflows, but its quotient by the temperature is 2.
    assert_softmax(backend.softmax(x[2], temperature=largest), x[2], -1, largest)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value_is_converted_and_rounded_correctly(fast_backend, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(invalid="ignore"):
        values = values[np.isfinite(values.astype(np.float32))]
    x = np.stack([values, np.zeros_like(values)], -1)
    assert_softmax(fast_backend.softmax(x), x)
    assert_log_softmax(fast_backend.log_softmax(x), x)
