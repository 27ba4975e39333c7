import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from impls.testing.accuracy import get_working_finfo, to_float64, to_high_precision
from tests.support import WIDE_DTYPES, assert_log_softmax, assert_softmax

# Few shapes, because JAX recompiles for each one.
shapes = st.sampled_from([(1, 1), (2, 3), (4, 17), (3, 70)])
axes = st.sampled_from([0, -1])


@st.composite
def matrices(draw, elements=None):
    dtype = np.dtype(draw(st.sampled_from(WIDE_DTYPES)))
    width = 8 * dtype.itemsize
    finite_floats = st.floats(allow_nan=False, allow_infinity=False, width=width)
    elements = finite_floats | st.floats(-50, 50, width=width) if elements is None else elements
    return draw(arrays(dtype, draw(shapes), elements=elements))


@given(matrices(), axes)
def test_sums_to_one(backend, x, axis):
    y = backend.softmax(x, axis)
    assert ((y >= 0) & (y <= 1)).all()
    assert (
        abs(to_float64(to_high_precision(y).sum(axis) - 1)).max()
        <= 8 * get_working_finfo(x.dtype).eps
    )


@given(matrices(), axes, st.floats(2.0**-20, 2.0**20))
def test_meets_the_accuracy_bound(backend, x, axis, temperature):
    assert_softmax(backend.softmax(x, axis, temperature=temperature), x, axis, temperature)


@given(matrices(st.integers(-400, 400).map(lambda n: n / 8)), st.integers(-(10**6), 10**6))
def test_shift_invariance(backend, x, shift):
    assert_softmax(backend.softmax(x + shift), x)
    assert_log_softmax(backend.log_softmax(x + shift), x)


@given(matrices())
def test_monotonicity(backend, x):
    x = np.sort(x)
    y = backend.softmax(x)
    assert (np.diff(y) >= 0).all()
    assert (np.diff(y)[x[:, 1:] == x[:, :-1]] == 0).all()


@given(matrices(), st.floats(width=32))
def test_rows_are_independent(backend, x, value):
    modified = x.copy()
    modified[1:, 0] = value
    for function in (backend.softmax, backend.log_softmax, backend.logsumexp):
        assert np.array_equal(function(modified)[0], function(x)[0])


@given(matrices(), axes, st.sampled_from("CF"), st.tuples(*[st.sampled_from([1, -1, 2, -3])] * 2))
def test_any_layout(backend, x, axis, order, steps):
    buffer = np.full(np.multiply(x.shape, 3), np.nan, x.dtype, order)
    view = buffer[:: steps[0], :: steps[1]][: x.shape[0], : x.shape[1]]
    view[...] = x
    assert_softmax(backend.softmax(view, axis), x, axis)
