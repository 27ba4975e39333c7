"""The segment functions under JAX's transformations."""

from functools import partial
from itertools import product
from math import inf, nan

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import impls
from impls.backends.numba.launch.planner import ELEMENTS_PER_WORKER
from impls.testing.segments import draw_ids, shuffle_ids
from tests.segments import FUNCTIONS, NORMALIZERS, assert_matches_dense
from tests.support import assert_close, assert_close_absolute, make_random_logits, to_float32

IDS = np.array([2, 0, 2, 1, 2, 0], np.int32)
X = make_random_logits((6, 2), stddev=1)

each_function = pytest.mark.parametrize("function", FUNCTIONS)
each_backend = pytest.mark.parametrize("ops", [impls, impls.backend("jax")], ids=["auto", "jax"])


def apply_dense(function, x, **options):
    dense = getattr(impls.backend("jax"), function.removeprefix("segment_"))
    results = [dense(x[index == IDS], 0, **options) for index in range(3)]
    if function in NORMALIZERS:
        return jnp.concatenate(results)[IDS.argsort(stable=True).argsort()]
    return jnp.stack(results)


@pytest.mark.parametrize("is_x64", [False, True])
@each_backend
@each_function
def test_values_and_derivatives(function, ops, is_x64):
    def compute_derivatives(call, x, ids):
        def compute_loss(x):
            options = {"temperature": 1 + x[0] ** 2} if function in NORMALIZERS else {}
            return jnp.sin(call(x, ids, **options)).sum()

        return call(x, ids), jax.jvp(jax.value_and_grad(compute_loss), [x], [x[::-1]])

    with jax.enable_x64(is_x64):
        x = X.astype(np.float64 if is_x64 else np.float32)
        actual, expected = (
            jax.tree.leaves(jax.jit(partial(compute_derivatives, call))(x, IDS))
            for call in (
                partial(getattr(ops, function), num_segments=3),
                lambda x, _, **options: apply_dense(function, x, **options),
            )
        )
    assert_matches_dense(function, actual[0], x, IDS)
    for result, expected_result in zip(actual, expected, strict=True):
        assert result.dtype == x.dtype
        assert_close_absolute(np.float64(result), expected_result, 64 * np.finfo(x.dtype).eps)


@each_backend
@each_function
def test_jacobians_at_special_values_equal_the_dense_ones(function, ops):
    call = partial(getattr(ops, function), segment_ids=IDS, num_segments=3)
    actual, expected = (jax.jit(jax.jacrev(f)) for f in (call, partial(apply_dense, function)))
    for values in ([0, 0, -40, 1, -70, -40], [inf, -inf, 0, -inf, inf, -inf]):
        assert_close(actual(to_float32(values)), expected(to_float32(values)))


@pytest.mark.parametrize("num_segments", [2, 100])
@each_backend
@each_function
def test_traced_ids_out_of_range_are_dropped(function, ops, num_segments):
    def call_and_differentiate(x, ids):
        result, pullback = jax.vjp(lambda x: getattr(ops, function)(x, ids, num_segments), x)
        return result, *pullback(1 + jnp.arange(len(result), dtype=x.dtype))

    run = jax.jit(call_and_differentiate)
    actual = run(to_float32([1, nan, 3, 9, 4]), np.int32([0, -1, 0, num_segments, 1]))
    expected = run(to_float32([1, -inf, 3, -inf, 4]), np.int32([0, 0, 0, 0, 1]))
    assert_matches_dense(
        function, actual[0], to_float32([1, -inf, 3, -inf, 4]), [0, 0, 0, 0, 1], num_segments
    )
    assert_close(actual[1], expected[1])
    assert not actual[1][1::2].any()


@pytest.mark.parametrize("shape", [(3 * ELEMENTS_PER_WORKER + 5,), (2, 41, 3)])
@each_function
def test_results_with_padding_ids_equal_those_with_masked_logits(function, shape):
    axis, num_segments = len(shape) // 2, 23
    x, length = make_random_logits(shape), shape[len(shape) // 2]
    call = jax.jit(partial(getattr(impls, function), num_segments=num_segments, axis=axis))
    sorted_ids = np.arange(length, dtype=np.int32) * 20 // length
    for valid_ids, dropped, padding_id in product(
        (sorted_ids, shuffle_ids(sorted_ids)),
        (np.s_[:0], np.s_[:3], np.s_[-9:], np.s_[5::7], np.s_[:]),
        (-1, num_segments),
    ):
        ids, masked_x, padded_x = valid_ids.copy(), x.copy(), x.copy()
        ids[dropped] = padding_id
        masked_x.swapaxes(0, axis)[dropped], padded_x.swapaxes(0, axis)[dropped] = -inf, nan
        assert_matches_dense(function, call(padded_x, ids), masked_x, valid_ids, num_segments, axis)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_negative_traced_ids_are_dropped_beside_the_largest_id(dtype):
    largest = np.iinfo(dtype).max
    x, ids = to_float32([1, nan, 2, 3, 9]), np.array([largest, -1, 0, largest, ~largest], dtype)
    with jax.enable_x64(True):
        assert_close(jax.jit(impls.segment_softmax)(x, ids), [0.119203, 0, 1, 0.880797, 0])
        result = jax.jit(partial(impls.segment_logsumexp, num_segments=300))(x, ids)
    masked_x = np.where((ids >= 0) & (ids <= 127), x, -inf)
    assert_matches_dense("segment_logsumexp", result, masked_x, ids.clip(0, 127), 300)


@each_function
def test_every_traced_id_is_dropped_if_there_are_no_segments(function):
    result = jax.jit(partial(getattr(impls, function), num_segments=0))(X, IDS)
    expected_value = 0 if function == "segment_softmax" else -inf
    assert_close(result, np.full((len(X) * (function in NORMALIZERS), 2), expected_value))


@each_function
def test_results_on_xla_and_numba_threads_are_bitwise_equal(function):
    ids = draw_ids("heavy-tailed", 5 * ELEMENTS_PER_WORKER + 3).astype(np.int32)
    call, x = getattr(impls, function), make_random_logits(len(ids))
    for order in (ids, shuffle_ids(ids)):
        np.testing.assert_array_equal(call(jnp.asarray(x), order), call(x, order))


@each_backend
def test_only_logsumexp_needs_num_segments_for_traced_ids(ops):
    assert_matches_dense("segment_softmax", jax.jit(ops.segment_softmax)(X, IDS), X, IDS)
    result = jax.jit(lambda x: ops.segment_logsumexp(x, IDS))(X)
    assert_matches_dense("segment_logsumexp", result, X, IDS)
    with pytest.raises(TypeError, match="needs num_segments"):
        jax.jit(ops.segment_logsumexp)(X, IDS)
    with pytest.raises(TypeError, match="num_segments"):
        jax.jit(ops.segment_logsumexp)(X, IDS, 3)


@pytest.mark.parametrize("num_segments", [None, 2**60])
@each_backend
def test_ids_are_not_truncated_without_x64(ops, num_segments):
    ids = IDS.astype(np.int64) << 40
    result = ops.segment_softmax(jnp.array(X), ids, num_segments)
    assert_matches_dense("segment_softmax", result, X, ids)
    ids = IDS.astype(np.uint32) << 30
    result = jax.jit(partial(ops.segment_softmax, num_segments=num_segments))(X, ids)
    assert_matches_dense("segment_softmax", result, X, ids)


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
@each_backend
@pytest.mark.parametrize("function", FUNCTIONS[::2])
def test_vmap_over_logits_ids_or_both(function, ops, in_axes):
    xs = np.stack([X, X if in_axes[0] is None else -X])
    all_ids = np.stack([IDS, IDS if in_axes[1] is None else IDS[::-1] // 2])
    arguments = [
        a[0] if axis is None else a for a, axis in zip((xs, all_ids), in_axes, strict=True)
    ]
    call = jax.vmap(partial(getattr(ops, function), num_segments=3), in_axes)
    for result, x, ids in zip(jax.jit(call)(*arguments), xs, all_ids, strict=True):
        assert_matches_dense(function, result, x, ids, 3)
