"""`linear_log_probs`, `linear_kl_divergence`, and the linear loss's `softcap` and `z_loss`."""

import numpy as np
import pytest
from numpy import inf, nan

from impls.testing import OpInput, linear
from impls.testing.checks.calling import flatten_outputs
from impls.testing.checks.linear_reference import LinearReference
from tests.contract.test_linear import MAX_ULPS, make_bias
from tests.support import DTYPES, assert_close, to_float32

LOSS, LOG_PROBS, DIVERGENCE = linear.FUNCTIONS[1:]


def make_arguments(function, sizes, dtype=np.float32):
    """Return the operands by name. A second layer has two more features."""
    row_count, feature_count, class_count = sizes
    x, w, target = linear.make_inputs(*sizes, dtype)
    if function != DIVERGENCE:
        return {"x": x, "w": w, "target": target}
    other_x, other_w, _ = linear.make_inputs(row_count, feature_count + 2, class_count, dtype, 1)
    return {"x": x, "w": w, "other_x": other_x, "other_w": other_w}


def assert_matches_reference(backend, function, arguments, **options):
    case = OpInput(function, (*arguments.values(),), -1, options, (*arguments,))
    reference = LinearReference(case)
    expected = [(output.value, np.result_type(np.float32, case.x)) for output in reference.outputs]
    if function == LOSS:
        gradients = reference.iter_gradients([np.ones(())], ("x", "w", "bias"))
        expected += [(gradient.value, case.x.dtype) for _, gradient in gradients]
    results = flatten_outputs(getattr(backend, function)(**arguments, **options))
    for actual, (value, dtype) in zip(results, expected, strict=True):
        assert (actual.shape, actual.dtype) == (value.shape, dtype)
        assert linear.compute_max_ulp_error(actual, value, dtype) <= MAX_ULPS


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("function", "options"), [(LOG_PROBS, {"return_entropy": True}), (DIVERGENCE, {})]
)
def test_values_and_dtypes(backend, function, options, dtype):
    arguments = make_arguments(function, (70, 19, 7), dtype)
    assert_matches_reference(backend, function, arguments, **options)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (LOG_PROBS, {"ignore_index": 2, "return_entropy": True}),
        (LOG_PROBS, {}),
        *(
            (DIVERGENCE, {"other_bias": np.arange(6, dtype=np.float32), "reduction": reduction})
            for reduction in ("mean", "sum", "none")
        ),
        (LOSS, {"z_loss": 0.1, "ignore_index": 2, "weight": np.arange(6, dtype=np.float32)}),
        (LOSS, {"z_loss": 0.1, "label_smoothing": 0.2, "reduction": "none"}),
    ],
)
def test_options_with_a_softcap(backend, function, options):
    arguments = make_arguments(function, (37, 5, 6))
    temperature = np.linspace(0.5, 2, 37, dtype=np.float32)[:, None]
    shared = {"bias": make_bias(arguments["w"]), "softcap": 3, "temperature": temperature}
    assert_matches_reference(backend, function, arguments, **shared, **options)


@pytest.mark.parametrize(
    ("function", "options"),
    [(LOG_PROBS, {"return_entropy": True}), (DIVERGENCE, {"reduction": "none"})],
)
def test_several_blocks_of_rows(fast_backend, function, options):
    arguments = make_arguments(function, (530, 3, 17000))
    assert_matches_reference(fast_backend, function, arguments, **options)


@pytest.mark.parametrize(
    ("function", "options"), [(LOG_PROBS, {}), (DIVERGENCE, {"reduction": "none"})]
)
@pytest.mark.parametrize("batch_shape", [(), (2, 3), (0,)])
def test_the_result_has_the_batch_shape(backend, function, options, batch_shape):
    arguments = make_arguments(function, (int(np.prod(batch_shape)), 5, 4))
    expected = getattr(backend, function)(**arguments, **options).reshape(batch_shape)
    for name in arguments.keys() & {"x", "other_x", "target"}:
        arguments[name] = arguments[name].reshape(batch_shape + arguments[name].shape[1:])
    assert_close(getattr(backend, function)(**arguments, **options), expected)


def test_an_ignored_row_gives_zeros_and_nan_stays_in_its_row(backend):
    x, w = to_float32([[1], [nan], [nan], [1]]), to_float32([[1], [1], [5]])
    results = backend.linear_log_probs(
        x, w, [0, 0, -1, 2], bias=to_float32([0, 0, -inf]), ignore_index=-1, return_entropy=True
    )
    log_2 = np.log(2)
    assert_close(results, [[-log_2, nan, 0, -inf], [log_2, nan, 0, log_2]])


@pytest.mark.parametrize("softcap", [None, 30])
def test_a_bias_can_mask_a_class_of_either_layer(backend, softcap):
    x, w, mask = to_float32([[1]]), to_float32([[0], [0]]), to_float32([0, -inf])
    assert_close(backend.linear_kl_divergence(x, w, x, w, bias=mask, softcap=softcap), np.log(2))
    assert backend.linear_kl_divergence(x, w, x, w, other_bias=mask, softcap=softcap) == inf


def test_the_divergence_of_nearly_equal_layers_has_a_small_relative_error(backend):
    x, w, gap = to_float32([[1]]), to_float32([[0], [0]]), 2.0**-8
    divergence = backend.linear_kl_divergence(x, w, x, to_float32([[0], [gap]]))
    assert_close(divergence, np.log(np.cosh(gap / 2)), 400 * np.finfo(np.float32).eps)


@pytest.mark.parametrize(
    ("function", "name", "value", "error"),
    [
        (LOG_PROBS, "w", np.ones((3, 5)), ValueError),
        (LOG_PROBS, "target", np.array([0, 3]), ValueError),
        (LOG_PROBS, "target", np.array([0.0, 1]), TypeError),
        (LOG_PROBS, "bias", np.ones(4), ValueError),
        (LOG_PROBS, "softcap", 0.0, ValueError),
        (LOG_PROBS, "temperature", -1.0, ValueError),
        (DIVERGENCE, "other_x", np.ones((3, 6)), ValueError),
        (DIVERGENCE, "other_w", np.ones((4, 6)), ValueError),
        (DIVERGENCE, "other_x", np.ones((2, 4)), ValueError),
        (DIVERGENCE, "other_bias", np.ones(4), ValueError),
        (DIVERGENCE, "softcap", -1.0, ValueError),
        (DIVERGENCE, "reduction", "max", ValueError),
        (LOSS, "z_loss", -1.0, ValueError),
    ],
)
def test_errors_name_the_argument(backend, function, name, value, error):
    with pytest.raises(error, match=f"^{name} "):
        getattr(backend, function)(**make_arguments(function, (2, 4, 3), float) | {name: value})
