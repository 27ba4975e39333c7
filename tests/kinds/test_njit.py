"""Calls from a user's `@njit` function."""

import ctypes
import importlib
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from numba import njit, prange
from numba.core.errors import TypingError
from numpy import inf, nan
from numpy.testing import assert_array_equal

import impls
from impls import log_softmax
from impls.kinds.njit import detours
from impls.testing.logits import make_edge_case_logits
from tests.backends.numba.test_threads import THREADING_LAYERS
from tests.support import (
    WIDE_DTYPES,
    assert_close,
    assert_log_softmax,
    assert_softmax,
    make_random_logits,
    run_python,
)


@njit
def compute_three_ops(x, axis, temperature):
    y = impls.softmax(x, axis, temperature=temperature)
    return y, log_softmax(x, axis=axis, temperature=temperature), impls.logsumexp(x, axis)


@njit
def softmax_into(x, out, temperature=1.0):
    return impls.softmax(x, out=out, temperature=temperature)


def call_twice(function, *arguments):
    """Return the second result: the first call of each signature runs in Python."""
    function(*arguments)
    return function(*arguments)


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@pytest.mark.parametrize("temperature", [1.0, 0.3])
def test_rows_of_every_short_length(dtype, temperature):
    for length in [*range(1, 36), 100, 4096, 4097]:
        x = make_random_logits(length, dtype)
        y, log_y, total = call_twice(compute_three_ops, x, -1, temperature)
        assert y.dtype == log_y.dtype == dtype
        assert_softmax(y, x, temperature=temperature)
        assert_log_softmax(log_y, x, temperature=temperature)
        assert_close(total, impls.logsumexp(x), 4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("axis", [0, 1, -1, -2])
@pytest.mark.parametrize(
    "view", [np.asarray, np.transpose, lambda x: x[::-2, 1::3]], ids=["C", "Fortran", "strided"]
)
def test_matrices_give_the_same_bits_as_in_python(view, axis):
    x = view(make_edge_case_logits((70, 45), -1))
    expected = compute_three_ops.py_func(x, axis, 2.0)
    for actual, expected_array in zip(
        call_twice(compute_three_ops, x, axis, 2.0), expected, strict=True
    ):
        assert_array_equal(actual, expected_array, strict=True)


def test_other_ranks_strides_and_all_axes():
    x = make_random_logits((3, 4, 5), np.float64)
    for view, axis in [(x, 1), (x[0, :, 1], 0), (x[0], None), (x[0, ::2, ::3], None)]:
        expected = compute_three_ops.py_func(view, axis, 1.0)
        for actual, expected_array in zip(
            call_twice(compute_three_ops, view, axis, 1.0), expected, strict=True
        ):
            assert_close(actual, expected_array, 1e-15)


def test_later_calls_do_not_enter_python(monkeypatch):
    calls = [
        (make_random_logits(8), -1, 1.0),
        (make_random_logits(8), 0, 0.5),
        (make_random_logits((9, 50)), 0, 1.0),
    ]
    first = [compute_three_ops(*arguments)[0] for arguments in calls]
    monkeypatch.delattr(detours, "take")
    for arguments, expected in zip(calls, first, strict=True):
        assert_close(compute_three_ops(*arguments)[0], expected, 1e-6)


def test_vjps_and_masks():
    @njit
    def compute_vjps(x, g, mask):
        y, log_y = impls.softmax(x, where=mask), impls.log_softmax(x, where=mask)
        return impls.softmax_vjp(y, g, temperature=2), impls.log_softmax_vjp(log_y, g)

    g, mask = make_random_logits(20, np.float64, seed=1), np.arange(20) % 3 > 0
    for x in (make_random_logits(20), make_random_logits((4, 20))):
        expected = compute_vjps.py_func(x, g, mask)
        for actual, expected_array in zip(
            call_twice(compute_vjps, x, g, mask), expected, strict=True
        ):
            assert actual.dtype == np.float64
            assert_close(actual, expected_array, 1e-12)


@pytest.mark.parametrize("length", [5, 40])
@pytest.mark.parametrize("shift", [0, 1, -1, 50])
def test_out_may_overlap_the_input(length, shift):
    softmax_into(make_random_logits(length), np.empty(length, np.float32))
    buffer = make_random_logits(120)
    x, out = buffer[1:][:length], buffer[1 + shift :][:length]
    expected = buffer.copy()
    expected[1 + shift :][:length] = impls.softmax(x)
    assert np.shares_memory(softmax_into(x, out), out)
    assert_close(buffer, expected, 1e-6)


def test_empty_arrays():
    y, _, total = call_twice(compute_three_ops, np.empty((2, 0), np.float32), 1, 1.0)
    assert y.shape == (2, 0)
    assert_close(total, [-inf, -inf])


def test_special_values_under_fastmath():
    with_fastmath = njit(fastmath=True)(compute_three_ops.py_func)
    rows = np.array([[0, nan, 1], [-inf, -inf, -inf], [inf, 0, inf], [-inf, 1000, 1000]])
    for x in (rows, *rows):
        expected = compute_three_ops.py_func(x, -1, 1.0)
        for actual, expected_array in zip(
            call_twice(with_fastmath, x, -1, 1.0), expected, strict=True
        ):
            assert_array_equal(actual, expected_array)
    with pytest.raises(ValueError, match="temperature"):
        with_fastmath(rows[0], -1, nan)


def test_inside_prange():
    @njit(parallel=True)
    def normalize_blocks(x, out):
        total = 0.0
        for i in prange(len(x)):
            impls.softmax(x[i], out=out[i])
            total += impls.logsumexp(x[i, 0])
        return total

    x = make_random_logits((8, 40, 1000))
    out = np.empty_like(x)
    assert_close(normalize_blocks(x, out), impls.logsumexp(x[:, 0]).sum())
    assert_array_equal(out, impls.softmax(x))


PRANGE_ERRORS = """
    import warnings
    import numba, numpy as np, pytest
    import impls

    @numba.njit
    def normalize_row(row, out, temperature):
        impls.softmax(row, temperature=temperature, out=out)

    @numba.njit(parallel=True)
    def normalize_rows(x, temperatures, axes, lengths):
        y, log_y, totals = np.full_like(x, -1), np.full_like(x, -1), np.full(len(x), -1.0)
        for i in numba.prange(len(x)):
            normalize_row(x[i], y[i, : lengths[i]], temperatures[i])
            log_y[i] = impls.log_softmax(x[i], temperature=temperatures[i])
            totals[i] = impls.logsumexp(x[i], axes[i])
        return y, log_y, totals

    x = np.random.default_rng(0).normal(size=(100, 5))
    for threads, row, action in [(2, 0, "always"), (2, 10, "error"), (2, 60, "always"),
                                 (1, 60, "always")]:
        numba.set_num_threads(threads)
        temperatures, axes, lengths = np.ones(100), np.zeros(100, int), np.full(100, 5)
        temperatures[row], axes[row + 1], lengths[row + 2] = 0, 3, 4
        y, log_y, totals = expected = impls.softmax(x), impls.log_softmax(x), impls.logsumexp(x)
        y[row] = log_y[row] = totals[row + 1] = np.nan
        y[row + 2] = [np.nan] * 4 + [-1]
        with warnings.catch_warnings(record=True, action=action) as caught:
            actual = normalize_rows(x, temperatures, axes, lengths)
        for actual_array, expected_array in zip(actual, expected):
            np.testing.assert_allclose(actual_array, expected_array, 1e-14)
        messages = " ".join(str(warning.message) for warning in caught)
        for cause in ("temperature must be", "axis 3 is out of range", "out must have shape"):
            assert cause in messages or action == "error"

    with pytest.raises(ValueError, match="temperature"):  # outside the loop, it still raises
        normalize_row(x[0], x[1], 0.0)
    print(numba.threading_layer())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs all three threading layers")
@pytest.mark.parametrize("layer", THREADING_LAYERS)
def test_an_error_in_prange_gives_nan_and_all_other_rows_are_computed(layer):
    environment = {"NUMBA_THREADING_LAYER": layer, "LD_LIBRARY_PATH": f"{sys.prefix}/lib"}
    assert run_python(PRANGE_ERRORS, NUMBA_NUM_THREADS=2, **environment).strip() == layer


@pytest.mark.skipif(sys.platform != "linux", reason="needs the OpenMP threading layer")
def test_an_error_in_prange_gives_nan_with_pytorchs_openmp_loaded_first():
    program = "\n    import torch" + PRANGE_ERRORS
    assert run_python(program, NUMBA_NUM_THREADS=2, NUMBA_THREADING_LAYER="omp").strip() == "omp"


def test_a_failure_to_compile_in_prange_gives_nan_until_it_succeeds(monkeypatch):
    @njit(parallel=True)
    def reduce_rows(x):
        totals = np.zeros(len(x))
        for i in prange(len(x)):
            totals[i] = impls.logsumexp(x[i])
        return totals

    x = make_random_logits((8, 5), np.float64)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="MemoryError"):
        patch.setattr(
            "impls.backends.numba.runtimes.njit.get_call_stub", Mock(side_effect=MemoryError)
        )
        assert np.isnan(reduce_rows(x)).all()
    assert_close(reduce_rows(x), impls.logsumexp(x), 1e-14)


def test_the_abi_that_release_0_1_compiled_into_cached_callers():
    """Replay the calls of that release's machine code, with its names and layouts hard-coded."""
    x, out = make_random_logits(6), np.zeros(6, np.float32)
    layout = np.array([6, 4])
    shape, strides = layout.ctypes.data, layout.ctypes.data + 8
    headers = np.array([[array.ctypes.data, 1, shape, strides] for array in (x, out)])
    temperature = np.float64(0.5).view(np.int64)
    words = np.array([headers[0].ctypes.data, -1, temperature, headers[1].ctypes.data])
    signature = "softmax x:float32[] axis:int temperature:float out:float32[]"

    stub = importlib.import_module("impls.kinds.njit.detours").take(signature, words.ctypes.data)
    assert_softmax(out, x, temperature=0.5)
    out[:] = 0
    run = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(ctypes.c_int64.from_address(stub).value)
    assert run(stub, words.ctypes.data) == 0
    assert_softmax(out, x, temperature=0.5)


def test_invalid_values_raise_as_in_python_and_write_nothing():
    x, out = make_random_logits(6), np.zeros(6, np.float32)
    softmax_into(x, out.copy(), 2.0)
    with pytest.raises(ValueError, match="temperature must be finite and above 0, not -1"):
        softmax_into(x, out, -1.0)
    with pytest.raises(ValueError, match=r"out must have shape \(6,\), not \(5,\)"):
        softmax_into(x, out[:5], 2.0)
    assert not out.any()
    for axis in (1, -2):
        with pytest.raises(ValueError, match=f"axis {axis} is out of range"):
            compute_three_ops(x, axis, 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: impls.softmax(x.astype(np.int64)), "x must be a float32 or float64 array"),
        (lambda x: impls.softmax([1.0, 2.0]), "x must be a float32 or float64 array"),
        (lambda x: impls.softmax(x, (0, 1)), "axis must be an integer or None"),
        (lambda x: impls.softmax(x, temperature="hot"), "temperature must be a real number"),
        (lambda x: impls.softmax(x, out=np.empty(3)), "out must have dtype float32"),
        (lambda x: impls.softmax(x, dim=0), "unexpected keyword argument 'dim'"),
        (lambda x: impls.logsumexp(x, b=x), "b is not supported"),
        (lambda x: impls.jacobian(x), "not among those that compile"),
    ],
)
def test_an_unsupported_argument_is_a_typing_error(call, message):
    with pytest.raises(TypingError, match=message):
        njit(call)(make_random_logits(3))


def test_cached_code_runs_in_another_process(tmp_path):
    (tmp_path / "model.py").write_text(
        "import impls, numba\n"
        "@numba.njit(cache=True, parallel=True)\n"
        "def normalize_rows(x):\n"
        "    for i in numba.prange(len(x)):\n"
        "        x[i] = impls.logsumexp(x[i]) + impls.softmax(x[i])\n"
    )
    program = """
        import sys, numpy as np
        sys.path.insert(0, sys.argv[1])
        from model import normalize_rows
        normalize_rows(x := np.zeros((4, 2)))
        print(len(normalize_rows.stats.cache_hits), *np.unique(x).round(6))
    """
    assert run_python(program, tmp_path) == "0 1.193147\n"
    assert run_python(program, tmp_path) == "1 1.193147\n"


def test_a_program_that_only_uses_numba_loads_no_kernels():
    program = """
        import sys, numba
        numba.njit(lambda: 0)()
        print("impls.kinds.njit" in sys.modules, "impls.backends.numba" in sys.modules)
    """
    assert run_python(program) == "True False\n"
