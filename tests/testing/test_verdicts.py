"""`assert_conforms`: its statuses, its causes and its errors."""

import contextlib
import types

import jax
import numpy as np
import pytest
import torch

import impls
from impls.testing import assert_conforms
from impls.testing.checks import causes, streams
from impls.testing.checks.errors import Failure
from impls.testing.checks.examples import Example
from impls.testing.checks.float16_sums import is_float16_sum_overflow
from tests.cli import faulty_softmax
from tests.testing.mutants import MODELS


def check_quickly(function, op=None, dtype="float32", **options):
    return assert_conforms(function, op, dtypes=[dtype], quick=True, **options)


def get_failure(function, op=None, dtype="float32", **options):
    """Return the first paragraph after the verdict."""
    with pytest.raises(AssertionError) as error:
        check_quickly(function, op, dtype, **options)
    return str(error.value).split("\n\n")[1]


def get_statuses(report):
    return {finding.check_name: finding.status for finding in report.findings}


@pytest.mark.parametrize(
    ("name", "cause", "minimal_shape"),
    [
        ("softmax_without_shift", causes.NO_SHIFT, "1 x 1"),
        ("softmax_with_global_max", causes.GLOBAL_MAXIMUM, "2 x 1"),
        ("softmax_over_all_axes", causes.SHARED_ROWS, "2 x 1"),
        ("softmax_in_place", "It writes to x", "1 x 1"),
        ("softmax_cached_by_shape", causes.SCENARIO_CAUSES["reused input"], "6 x 3"),
        ("softmax_ignoring_axis", causes.IGNORED_AXIS.format(1), "1 x 2"),
        ("softmax_assuming_c_order", causes.LAYOUT, "2 x 2"),
    ],
)
def test_common_bug_is_diagnosed_on_a_minimal_input(name, cause, minimal_shape):
    failure = get_failure(getattr(faulty_softmax, name))
    assert cause in failure and f" {minimal_shape} float32" in failure


@pytest.mark.parametrize(
    ("bug", "cause"),
    [
        ("max starts at 0", causes.NEGATIVE_ROWS),
        ("masked block gives NaN", causes.MASK),
        ("no rescaling", None),
        ("max misses the vector tail", None),
        ("tail block skipped", None),
    ],
)
def test_tiled_kernel_gets_only_a_confirmed_cause(bug, cause):
    failure = get_failure(MODELS["online_softmax"][1](bug))
    assert cause in failure if cause else "cause" not in failure


@pytest.mark.parametrize(
    "name", ["softmax_in_base_two", "softmax_ignoring_temperature", "softmax_with_float16_sum"]
)
def test_unknown_bug_gets_no_cause(name):
    assert "cause" not in get_failure(getattr(faulty_softmax, name))


def test_sequential_sum_fails_only_in_float16():
    function = faulty_softmax.softmax_with_sequential_sum
    assert get_statuses(check_quickly(function))["long sums"] == "PASS"
    assert "float16" in get_failure(function, dtype="float16")


@pytest.mark.parametrize(("length", "expected"), [(65000, False), (66000, True)])
def test_sum_beyond_the_range_of_float16_is_recognized(length, expected):
    example = Example("softmax", np.zeros((1, length), np.float16))
    failure = Failure("mismatch", actual=np.zeros(1))
    assert is_float16_sum_overflow(example, failure) == expected


def test_loss_of_a_single_row_is_not_taken_for_a_loss_per_row():
    function = impls.backend("numpy").cross_entropy
    assert not check_quickly(function, "cross_entropy+weight", shapes=[(10,)]).notes


def test_rejected_input_fails_only_with_strict():
    def softmax(x):
        if x.shape[-1] > 1024:
            raise NotImplementedError("row too long")
        return impls.backend("numpy").softmax(x)

    report = check_quickly(softmax)
    assert (get_statuses(report)["row lengths"], report.max_row_length) == ("WARN", 1024)
    assert "row too long" in get_failure(softmax, strict=True)


def test_exception_on_an_ordinary_call_fails():
    def softmax(x):
        return faulty_softmax.softmax_correct(x.reshape(len(x), -1, 2).reshape(x.shape))

    assert "It raises ValueError" in get_failure(softmax)


def test_strict_requires_a_float32_loss_for_float16_input():
    def entropy(x):
        return impls.backend("numpy").entropy(x).astype(x.dtype)

    assert "is float16, not float32." in get_failure(entropy, dtype="float16", strict=True)


def test_float16_result_for_float32_input_fails():
    assert "actual" in get_failure(lambda x: faulty_softmax.softmax_correct(x).astype(np.float16))


def test_wrong_jax_gradient_fails():
    def softmax(x):
        return jax.nn.softmax(x / 2 + jax.lax.stop_gradient(x / 2))

    assert "the gradient of x" in get_failure(jax.jit(softmax), shapes=[(7, 33)])


def test_timeout_runs_the_function_in_a_child_process():
    assert "expected" in get_failure(faulty_softmax.softmax_in_base_two, timeout=60)
    assert check_quickly(faulty_softmax.softmax_correct, timeout=60).case_count > 50


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (lambda x: 1 / 0, {}, TypeError, "ZeroDivisionError"),
        (lambda x: None, {}, TypeError, "returns NoneType"),
        ("softmax", {}, TypeError, "must be callable"),
        (np.exp, {"op": "absent"}, ValueError, "unknown op"),
        (np.exp, {"dtypes": "float32"}, TypeError, "sequence of dtypes"),
        (np.exp, {"dtypes": [np.int32]}, ValueError, "unknown dtype"),
        (np.exp, {"shapes": (3, 4)}, TypeError, "sequence of shapes"),
        (np.exp, {"shapes": [(3, 0)]}, ValueError, "positive lengths"),
        (np.exp, {"device": "tpu"}, ValueError, "unknown device"),
    ],
)
def test_invalid_call_is_an_error_and_not_a_failure(function, options, error, message):
    with pytest.raises(error, match=message):
        assert_conforms(function, **options)


def test_stream_scenarios_return_the_outputs_for_the_real_input(monkeypatch):
    """With synchronous stand-ins for the streams. tests/cli/test_check_cuda.py needs a GPU."""
    cuda = types.SimpleNamespace(
        Stream=object, default_stream=object, stream=contextlib.nullcontext
    )
    cuda.synchronize, cuda._sleep = lambda: None, lambda cycle_count: None
    monkeypatch.setattr(torch, "cuda", cuda)
    x = torch.arange(3.0)
    assert streams.run_with_late_input(lambda: [x + 1], x)[0].tolist() == [1, 2, 3]
    assert streams.run_with_busy_streams(lambda: [x + 1])[0].tolist() == [1, 2, 3]
