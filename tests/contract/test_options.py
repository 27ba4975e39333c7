"""Per-row temperatures, losses with `where` and `temperature`, `dtype` and `return_logsumexp`."""

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from numpy import inf, nan

from impls.core.types import unpack_results
from impls.testing import make_op_input
from tests.support import assert_close, make_labels, make_random_logits, to_float32

OPS_WITH_TEMPERATURE = [
    "softmax+logsumexp",
    "log_softmax+logsumexp",
    "jacobian",
    "softmax_vjp",
    "log_softmax_vjp",
    "cross_entropy_and_grad+none",
    "cross_entropy_and_grad+none+soft",
    "kl_divergence",
]


@pytest.mark.parametrize("op", OPS_WITH_TEMPERATURE)
def test_each_row_may_have_its_own_temperature(backend, op):
    op_input = make_op_input(op, make_random_logits((2, 3, 4), np.float64), 1)
    temperatures = [0.5, 3]
    op_input.options["temperature"] = np.array(temperatures)[:, None, None]
    batched_results = unpack_results(op_input.run(backend))
    for i, op_input.options["temperature"] in enumerate(temperatures):
        for actual, expected in zip(
            batched_results, unpack_results(op_input.run(backend)), strict=True
        ):
            assert_close(actual[i], expected[i], 1e-11)


def test_temperatures_of_any_real_type_are_clamped(backend):
    x = to_float32([[10, 20], [-3e38, 3e38], [0, 2]])
    y = backend.softmax(x, temperature=[[1e-300], [3e38], [2]])
    assert_close(y, [[0, 1], [0.1192029, 0.880797], [0.268941, 0.731059]])
    assert_close(backend.softmax(x, temperature=np.full((1, 1), 2, np.int8))[2], y[2])


def test_temperatures_along_several_axes(backend):
    x, temperature = make_random_logits((3, 4, 5)), to_float32([1, 2, 4, 8])[:, None]
    assert_close(
        backend.softmax(x, (0, 2), temperature=temperature),
        backend.softmax(x / temperature, (0, 2)),
    )


def test_a_series_of_temperatures_is_aligned_with_the_rows(backend):
    x = pd.DataFrame([[0.0, 1], [0, 2]], index=["a", "b"])
    y = backend.softmax(x, temperature=pd.Series({"b": 2, "a": 1}))
    assert_close(y, [[0.268941, 0.731059]] * 2)


def test_invalid_temperatures_are_rejected_on_every_call(backend):
    x = np.zeros((2, 2), np.float32)
    for invalid in (0, -1, inf, nan):
        backend.softmax(x, temperature=to_float32([[1], [2]]))
        with pytest.raises(
            ValueError, match=f"temperature must be finite and above 0, not {invalid}"
        ):
            backend.softmax(x, temperature=to_float32([[1], [invalid]]))
    for shape in [(2,), (2, 2), (3, 1), (1, 2, 1)]:
        with pytest.raises(ValueError, match=r"temperature\[:, None\]"):
            backend.softmax(x, temperature=np.ones(shape))


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "ignore_index": 1}])
def test_loss_equals_that_of_the_masked_and_scaled_logits(backend, options):
    x = make_random_logits((9, 6), np.float64)
    labels, where = make_labels(x) % 5, np.arange(6) < 5
    loss, grad = backend.cross_entropy_and_grad(np.where(where, x / 4, -inf), labels, **options)
    x[:, 5] = nan
    actual = backend.cross_entropy_and_grad(x, labels, temperature=4, where=where, **options)
    assert_close(actual[0], loss, 1e-12)
    assert_close(actual[1], grad / 4, 1e-12)


def test_loss_with_a_mask_or_an_extreme_temperature(backend):
    assert backend.cross_entropy(to_float32([0, 1]), 0, where=[False, True]) == inf
    assert_close(backend.cross_entropy(np.ma.array([0, 9, 0], mask=[0, 1, 0]), 0), np.log(2))
    loss, grad = backend.cross_entropy_and_grad(to_float32([0, 1e30]), 0, temperature=2**-40)
    assert loss == inf and grad.tolist() == [-(2**40), 2**40]


def test_dtype_sets_the_precision_of_a_bfloat16_loss(backend):
    x = np.array([0, 1, 2], ml_dtypes.bfloat16)
    assert backend.cross_entropy(x, 0, dtype=x.dtype) == 2.40625
    loss, grad = backend.cross_entropy_and_grad(x, 0, dtype=np.float32)
    assert_close(loss, 2.407606, 1e-6)
    assert (loss.dtype, grad.dtype) == (np.float32, x.dtype)
    assert backend.cross_entropy_and_grad(x, 0, dtype=np.float32, out=x)[1] is x


@pytest.mark.parametrize(
    "op", ["softmax+logsumexp", "log_softmax", "logsumexp", "cross_entropy", "kl_divergence"]
)
@pytest.mark.parametrize(
    ("input_dtype", "output_dtype", "rtol"),
    [("float16", "float32", 1e-5), ("float32", "float64", 1e-13), ("float64", "float16", 1e-3)],
)
def test_the_working_dtype_is_the_wider_of_input_and_output(
    backend, op, input_dtype, output_dtype, rtol
):
    op_input = make_op_input(op, make_random_logits((3, 5), input_dtype, stddev=1))
    op_input.options["dtype"] = output_dtype
    results = unpack_results(op_input.run(backend))
    op_input.arguments = [
        argument.astype(float) if argument.dtype == input_dtype else argument
        for argument in op_input.arguments
    ]
    del op_input.options["dtype"]
    for actual, expected in zip(results, unpack_results(op_input.run(backend)), strict=True):
        assert actual.dtype == output_dtype
        assert_close(actual, expected, rtol)


def test_a_narrower_output_dtype_does_not_round_the_input(backend):
    assert_close(backend.softmax(np.array([1e8, 1e8 + 1]), dtype="f4"), [0.268941, 0.731059])
    out = np.empty(2, np.float16)
    assert backend.softmax(to_float32([7e4, 7e4]), dtype=out.dtype, out=out).tolist() == [0.5, 0.5]


@pytest.mark.parametrize("dtype", [int, "complex64", "nonsense", 3])
def test_a_non_float_dtype_is_rejected(backend, dtype):
    with pytest.raises(TypeError, match="dtype must be float16"):
        backend.softmax(to_float32([0, 1]), dtype=dtype)


@pytest.mark.parametrize("function", ["softmax", "log_softmax"])
@pytest.mark.parametrize("temperature", [1, 0.5])
def test_return_logsumexp_does_not_change_the_first_output(backend, function, temperature):
    x = to_float32([[0, -40], [1e4, 1e4], [-300, -300], [-inf, -inf], [1, inf], [-inf, nan]])
    result, actual_logsumexp = getattr(backend, function)(
        x, temperature=temperature, return_logsumexp=True
    )
    np.testing.assert_array_equal(result, getattr(backend, function)(x, temperature=temperature))
    assert_close(actual_logsumexp, backend.logsumexp(x / temperature))
