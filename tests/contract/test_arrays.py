"""Array types, dtypes, axes, layouts, `out` and `where`."""

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from numpy import inf
from scipy import special

from impls.testing.logits import LAYOUTS
from tests.support import (
    DTYPES,
    assert_close,
    assert_softmax,
    make_labels,
    make_random_logits,
    to_float32,
)


def compute_all_results(backend, x, axis=-1):
    labels = make_labels(np.asarray(x), axis)
    return [
        backend.softmax(x, axis),
        backend.log_softmax(x, axis),
        backend.logsumexp(x, axis),
        backend.naive_softmax(x, axis),
        backend.jacobian(x, axis),
        backend.softmax_vjp(x, x, axis),
        backend.log_softmax_vjp(x, x, axis),
        backend.cross_entropy(x, labels, axis, reduction="none"),
        backend.cross_entropy_and_grad(x, labels, axis)[1],
    ]


@pytest.mark.parametrize(
    ("input_dtype", "expected"),
    [
        *zip(DTYPES, DTYPES, strict=True),
        (bool, float),
        ("u8", float),
        (">f4", "=f4"),
        (">i2", float),
    ],
)
def test_result_dtype(backend, input_dtype, expected):
    results = compute_all_results(backend, np.eye(2, 3).astype(input_dtype))
    for result in results:
        assert type(result) is np.ndarray and result.flags.writeable and result.dtype.isnative
    assert results.pop(-2).dtype == np.promote_types(expected, np.float32)  # the loss
    assert all(result.dtype == expected for result in results)


def test_promotion(backend):
    float16_ones, bfloat16_ones = np.ones(2, np.float16), np.ones(2, ml_dtypes.bfloat16)
    assert backend.softmax_vjp(float16_ones, np.ones(2)).dtype == np.float64
    assert backend.softmax_vjp(float16_ones, bfloat16_ones).dtype == np.float32
    assert backend.logsumexp(float16_ones, b=to_float32([1, 2])).dtype == np.float32
    assert backend.logsumexp(float16_ones, b=2).dtype == np.float16
    assert backend.softmax(float16_ones, temperature=np.float64(2)).dtype == np.float16
    assert backend.cross_entropy(float16_ones, [0.5, 0.5], weight=[1.0, 2.0]).dtype == np.float32


def test_a_full_reduction_returns_a_scalar(backend):
    for _ in range(3):  # a repeated call takes the fast path
        assert type(backend.logsumexp(to_float32([1, 2]))) is np.float32
        assert type(backend.cross_entropy(to_float32([[1, 2]]), np.array([0]))) is np.float32


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", [0, 1, -1, np.int8(1), None, (0, 2), (2, 1), (-1,), ()])
def test_axes(backend, axis, order):
    x = np.asarray(make_random_logits((3, 4, 5), np.float64), order=order)
    g, y = make_random_logits(x.shape, np.float64, seed=1), special.softmax(x, axis)
    assert_close(backend.softmax(x, axis), y, 1e-12)
    assert_close(backend.naive_softmax(x, axis), y, 1e-12)
    assert_close(np.exp(backend.log_softmax(x, axis)), y, 1e-12)
    assert_close(backend.softmax_vjp(y, g, axis), y * (g - (y * g).sum(axis, keepdims=True)), 1e-9)
    assert_close(backend.log_softmax_vjp(np.log(y), g, axis), g - y * g.sum(axis, keepdims=True))
    for keepdims in (False, True):
        expected = special.logsumexp(x, axis, keepdims=keepdims)
        assert_close(backend.logsumexp(x, axis, keepdims=keepdims), expected, 1e-12)


def make_misaligned_copy(x):
    view = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    view[...] = x
    return view


def make_record_field(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("logit", x.dtype)])
    records["logit"] = x
    return records["logit"]


VIEWS = {
    "fortran": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1],
    "strided": lambda x: x[::2, ::3],
    "misaligned": make_misaligned_copy,
    "record": make_record_field,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "broadcast rows": lambda x: np.broadcast_to(x[0], x.shape),
    "broadcast columns": lambda x: np.broadcast_to(x[:, :1], x.shape),
    "data frame": pd.DataFrame,
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("axis", [0, 1])
def test_layouts_agree_and_input_is_unchanged(backend, view, axis):
    x = VIEWS[view](np.random.default_rng(0).uniform(0.01, 0.02, (130, 7)))
    before = np.array(x, np.float64, order="C")
    expected_results = compute_all_results(backend, before.copy(), axis)
    for actual, expected in zip(
        compute_all_results(backend, x, axis), expected_results, strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=1e-14)
    assert np.array_equal(x, before)


def test_array_likes(backend, tmp_path):
    np.save(tmp_path / "x.npy", [0.0, 0.0])
    for x in ([0, 0], (0.0, False), range(1), pd.Series([3, 3]), np.load(tmp_path / "x.npy", "r")):
        y = backend.softmax(x)
        assert type(y) is np.ndarray and (y == 1 / len(x)).all()


def test_pandas_columns_of_mixed_and_nullable_types(backend):
    frame = pd.DataFrame({"a": [1, 2], "b": [0.5, None], "c": [True, False]})
    expected = backend.softmax([[1, 0.5, 1], [2, np.nan, 0]])
    assert_close(backend.softmax(frame), expected)
    assert_close(backend.softmax(frame.convert_dtypes()), expected)
    with pytest.raises(TypeError, match="x must hold"):
        backend.softmax(frame.assign(d=["1", "2"]))


def test_nullable_frames_keep_their_numeric_dtype(backend):
    x = pd.DataFrame({"a": [0, 0], "b": [0, None]}, dtype="Float32")
    y = backend.softmax(
        x, where=pd.DataFrame({"a": [True] * 2, "b": [True, False]}, dtype="boolean")
    )
    assert y.dtype == np.float32 and y.tolist() == [[0.5, 0.5], [1, 0]]
    for labels in (pd.DataFrame([[0, 1]], dtype="Int64"), pd.DataFrame([[0, 1]], dtype="UInt8")):
        assert_close(backend.cross_entropy(np.zeros((1, 2, 2)), labels), np.log(2))
    assert backend.softmax(x["a"]).dtype == np.float32


def test_an_overflowing_loss_is_infinite_without_a_warning_on_every_call(backend):
    for dtype, large in [(np.float16, 6e4), (np.float32, 3e38), (np.float64, 1.7e308)]:
        x = np.array([[large, -large], [large, 0], [large, 0]], dtype)
        for reduction in ("mean", "mean", "sum", "sum"):
            assert (
                backend.cross_entropy(x[:1], np.ones(1, int), reduction=reduction, dtype=dtype)
                == inf
            )
        assert backend.cross_entropy(x[1:], np.ones(2, int), reduction="sum", dtype=dtype) == inf


def test_a_scalar_is_a_row_of_length_one(backend):
    for x in (7.0, np.float64(7), np.array(7.0), np.array(7.0)):
        results = [backend.softmax(x), backend.log_softmax(x), backend.naive_softmax(x)]
        results += [backend.softmax_vjp(x, x), *backend.cross_entropy_and_grad(x, 0)]
        assert set(map(type, results)) == {np.float64}
    out = np.array(7.0)
    assert backend.softmax(7.0, out=out) is out and out == 1
    assert backend.cross_entropy_and_grad(7.0, [1.0], out=out)[1] is out and out == 0
    assert backend.log_softmax(7.0, None) == 0
    assert backend.logsumexp(7.0, 0) == 7
    assert backend.jacobian(7.0).tolist() == [[0]]
    assert backend.softmax_vjp(1.0, 5.0) == 0
    assert backend.cross_entropy_and_grad(7.0, 0) == (0, 0)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0)])
def test_empty_arrays(backend, shape):
    x = np.empty(shape, np.float32)
    for function in (backend.softmax, backend.log_softmax, backend.naive_softmax):
        assert function(x).shape == shape
    assert backend.softmax_vjp(x, x).shape == backend.log_softmax_vjp(x, x).shape == shape
    assert backend.jacobian(x).shape == (*shape, shape[1])
    assert backend.logsumexp(x).tolist() == [-inf] * shape[0]
    assert backend.logsumexp(x, b=x, return_sign=True)[1].tolist() == [0] * shape[0]
    loss, grad = backend.cross_entropy_and_grad(x, x)
    assert loss == 0 and grad.shape == shape


def make_calls_with_out(backend, x, axis):
    other, labels = make_random_logits(x.shape, x.dtype, seed=2), make_labels(x, axis)
    return [
        lambda x, **options: backend.softmax(x, axis, **options),
        lambda x, **options: backend.log_softmax(x, axis, **options),
        lambda x, **options: backend.softmax_vjp(x, other, axis, **options),
        lambda x, **options: backend.softmax_vjp(other, x, axis, **options),
        lambda x, **options: backend.log_softmax_vjp(x, other, axis, **options),
        lambda x, **options: backend.cross_entropy_and_grad(x, labels, axis, **options)[1],
        lambda x, **options: backend.cross_entropy_and_grad(x, other, axis, **options)[1],
        lambda x, **options: backend.cross_entropy_and_grad(other, x, axis, **options)[1],
    ]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_out_may_be_an_input(fast_backend, layout, dtype):
    shape, axis = LAYOUTS[layout]
    for call in make_calls_with_out(fast_backend, make_random_logits(shape, dtype), axis):
        x = make_random_logits(shape, dtype, 1.0)
        expected = call(x)
        assert call(x, out=x) is x
        np.testing.assert_array_equal(x, expected)


OVERLAPS = {
    "same": lambda buffer: buffer[:6, :6],
    "shifted": lambda buffer: buffer[1:7, 1:7],
    "transposed": lambda buffer: buffer[:6, :6].T,
    "reversed": lambda buffer: buffer[5::-1, 5::-1],
    "disjoint and strided": lambda buffer: buffer[6:, ::2],
}


@pytest.mark.parametrize("overlap", OVERLAPS)
def test_out_may_overlap_in_any_way(backend, overlap):
    for call in make_calls_with_out(backend, np.empty((6, 6)), -1):
        buffer = make_random_logits((12, 12), np.float64, 1.0)
        expected, out = call(buffer[:6, :6].copy()), OVERLAPS[overlap](buffer)
        assert call(buffer[:6, :6], out=out) is out
        assert_close(out, expected, 1e-9)


def test_out_with_several_axes(backend):
    x, out = make_random_logits((3, 4, 5)), np.empty((5, 4, 3), np.float32).T
    assert backend.softmax(x, (0, 2), out=out) is out
    assert_close(out, special.softmax(x, (0, 2)))


@pytest.mark.parametrize("shape", [(), (6,), (140, 1), (140, 6), (2, 1, 6), (2, 1, 1)])
@pytest.mark.parametrize("axis", [-1, 1])
def test_where_broadcasts(backend, shape, axis):
    x, where = make_random_logits((2, 140, 6)), np.random.default_rng(3).random(shape) < 0.7
    expected = backend.softmax(np.where(where, x, -inf), axis)
    assert_close(backend.softmax(x, axis, where=where), expected)


def test_the_mask_of_a_masked_array_acts_as_where(backend):
    x = np.ma.array([0.0, 9, 0, 0], mask=[0, 1, 0, 0])
    assert_close(backend.softmax(x, where=[True, True, True, False]), [0.5, 0, 0.5, 0])
    assert_close(backend.softmax([x, x])[1], [1 / 3, 0, 1 / 3, 1 / 3])
    assert_close(backend.logsumexp(x), np.log(3))
    assert_close(backend.logsumexp(np.zeros(4), b=x + 1), np.log(3))
    assert not backend.jacobian(x)[1].any()


def test_a_cached_call_uses_the_current_layout_dtype_and_options(backend):
    x = make_random_logits((4, 4))
    for _ in range(3):
        for array, axis, temperature in [
            (x, -1, 1.0),
            (x, 0, 1.0),
            (x.T, 0, 1.0),
            (x.T, 0, 2.0),
            (x.T, 0, 3.0),
            (x[:2], 0, 3.0),
            (x.astype(float), -1, 1.0),
        ]:
            for _ in range(3):
                y = backend.softmax(array, axis, temperature=temperature)
                assert_softmax(y, array, axis, temperature)


def test_a_cached_call_still_validates_out(backend):
    buffer = make_random_logits(13)
    x, overlapping = buffer[:12].reshape(3, 4), buffer[1:].reshape(3, 4)
    for out in (np.empty_like(x), np.empty_like(x), overlapping, x, x, overlapping):
        before = x.copy()
        assert backend.softmax(x, out=out) is out
        assert_softmax(out, before)
    read_only = np.empty_like(x)
    read_only.flags.writeable = False
    with pytest.raises(ValueError, match="writable"):
        backend.softmax(x, out=read_only)
    with pytest.raises(TypeError, match="dtype"):
        backend.softmax(x, out=np.empty_like(x, np.int32))
