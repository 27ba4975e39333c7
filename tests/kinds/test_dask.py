"""Dask input returns lazy Dask arrays, whose values match those for the unchunked array."""

import pickle
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy import inf, nan

import impls
from impls.core.types import pack_results, unpack_results
from impls.testing import FUNCTIONS, OPS, make_op_input
from tests.support import (
    DTYPES,
    assert_close,
    assert_log_softmax,
    assert_matches_reference,
    assert_softmax,
    make_labels,
    make_random_logits,
    run_python,
    to_float32,
)

NORMALIZERS = ["softmax", "log_softmax", "logsumexp"]
SPECIAL_VALUE_ROWS = to_float32(
    [
        [0, 1, 2, 3, 4],
        [0, 1, nan, 3, 4],
        [-inf, -inf, 2, -inf, 4],
        [-inf, -inf, -inf, -inf, -inf],
        [inf, inf, 2, 3, inf],
        [inf, 1, nan, -inf, 4],
        [0, -40, -inf, -45, -50],
        [3e38, -3e38, 3e38, 0, 3e38],
        [3e8, 3e8, 3e8, 0, 0],
        [-3e38, -3e38, -3e38, -3e38, -3e38],
    ]
)


LAZY_OPS = [op for op in OPS if not op.endswith("+out")]


@pytest.fixture(autouse=True)
def synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


def call_and_compute(function, *arguments, **options):
    """Assert that the call is lazy and declares its dtypes and shapes, and compute its results."""
    with dask.config.set(
        scheduler=lambda *_, **__: pytest.fail("the call triggered a computation")
    ):
        lazy = unpack_results(function(*arguments, **options))
    results = dask.compute(*lazy)
    for lazy_result, result in zip(lazy, results, strict=True):
        assert isinstance(lazy_result, da.Array) and lazy_result.dtype == result.dtype
        assert all(
            n == m or np.isnan(n) for n, m in zip(lazy_result.shape, result.shape, strict=True)
        )
    return pack_results(results)


def convert_to_dask(value, size):
    return da.from_array(value, size) if isinstance(value, np.ndarray) else value


def to_unknown_row_count(array):
    lazy = da.from_array(array, 3)
    return lazy[da.ones(len(array), dtype=bool, chunks=3)]


@pytest.mark.parametrize("op", LAZY_OPS)
@pytest.mark.parametrize(("axis", "chunks"), [(-1, (2, 3, -1)), (1, (3, 2, 4))])
def test_every_function_is_lazy_and_correct(op, axis, chunks):
    op_input = make_op_input(op, make_random_logits((4, 5, 6), stddev=1), axis)
    arrays = (
        da.from_array(op_input.x, chunks),
        *(convert_to_dask(argument, 3) for argument in op_input.arguments[1:]),
    )
    options = {name: convert_to_dask(value, 4) for name, value in op_input.options.items()}
    assert_matches_reference(
        op_input, call_and_compute(getattr(impls, op_input.function), *arrays, axis, **options)
    )


@pytest.mark.parametrize("op", LAZY_OPS)
@pytest.mark.parametrize("row_chunks", [3, -1])
def test_the_number_of_rows_may_be_unknown(op, row_chunks):
    op_input = make_op_input(op, make_random_logits((7, 5), stddev=1))
    x, *others = (
        to_unknown_row_count(argument) if np.ndim(argument) else argument
        for argument in op_input.arguments
    )
    options = {
        name: to_unknown_row_count(value) if np.ndim(value) == 2 else value
        for name, value in op_input.options.items()
    }
    function = getattr(impls, op_input.function)
    assert_matches_reference(
        op_input, call_and_compute(function, x.rechunk({1: row_chunks}), *others, **options)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("is_soft", [False, True])
def test_losses_with_every_option(dtype, reduction, is_soft):
    op_input = make_op_input(
        "cross_entropy_and_grad" + "+soft" * is_soft, make_random_logits((9, 7), dtype)
    )
    x, target = op_input.arguments
    op_input.options |= {"weight": np.arange(7.0), "label_smoothing": 0.1, "reduction": reduction}
    if not is_soft:
        target[:4] = op_input.options["ignore_index"] = -1  # a whole chunk
    for target_array in (target, da.from_array(target, 5)):
        lazy = da.from_array(x, 4)
        assert_matches_reference(
            op_input,
            call_and_compute(impls.cross_entropy_and_grad, lazy, target_array, **op_input.options),
        )


def test_a_mean_handles_an_overflowing_sum_and_all_rows_ignored():
    x = da.from_array(to_float32([[0, -3e38]] * 4), 2)
    assert_close(call_and_compute(impls.cross_entropy, x, [1] * 4), 3e38)
    loss, grad = call_and_compute(impls.cross_entropy_and_grad, x, [1] * 4, ignore_index=1)
    assert loss == 0 and not grad.any()


def test_a_gradient_chunk_of_a_mean_needs_only_its_own_logits():
    def assert_first_chunk(chunk, block_id):
        assert block_id == (0, 0)
        return chunk

    x = da.zeros((4, 2), chunks=2).map_blocks(assert_first_chunk, meta=np.empty((0, 0)))
    grad = impls.cross_entropy_and_grad(x, [0, 0, 1, 1])[1]
    assert_close(grad.blocks[0].compute(), [[-0.125, 0.125]] * 2)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_invalid_lazy_labels_raise_when_computed(reduction):
    labels = da.from_array(np.array([0, 1, 7, 0]), 2)
    loss = impls.cross_entropy(
        da.zeros((4, 3), chunks=2), labels, weight=[1, 2, 3], reduction=reduction
    )
    with pytest.raises(ValueError, match="label 7, out of range for 3"):
        loss.compute()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: impls.softmax(x, 2), "axis 2"),
        (lambda x: impls.softmax(x, temperature=0), "temperature"),
        (lambda x: impls.softmax(x, where=da.ones(4, dtype=bool)), "where of shape"),
        (lambda x: impls.softmax(x[0], where=x > 0), "where of shape"),
        (lambda x: impls.cross_entropy(x, da.zeros(3, dtype=int)), "target must have shape"),
        (lambda x: impls.cross_entropy(x, [0, 0, 0, 3]), "label 3"),
        (lambda x: impls.cross_entropy(x[x[:, 0] > 0], [0, 0]), "do not match"),
        (lambda x: impls.jacobian(x[x[:, 0] > 0], 0), r"axis 0.*x\.compute_chunk_sizes"),
    ],
)
def test_other_invalid_arguments_raise_before_computing(call, message):
    with pytest.raises(ValueError, match=message):
        call(da.zeros((4, 3), chunks=2))


def test_a_lazy_target_of_numpy_logits_is_computed():
    x = make_random_logits((4, 3))
    labels = make_labels(x)
    loss = impls.cross_entropy(x, da.from_array(labels, 2))
    assert type(loss) is np.float32 and loss == impls.cross_entropy(x, labels)


@pytest.mark.parametrize("chunks", [2, -1])
def test_logits_broadcast_to_b(chunks):
    x, b = make_random_logits((1, 5), np.float64), abs(make_random_logits((3, 4, 1), np.float64))
    actual = call_and_compute(impls.logsumexp, da.from_array(x, chunks), b=da.from_array(b, 2))
    assert_close(actual, impls.logsumexp(x, b=b), 1e-12)


def test_rechunked_rows_respect_the_chunk_size_limit():
    sizes = []
    y = da.ones((40, 1000), chunks=(40, 100)) / 1000
    record_sizes = dask.callbacks.Callback(
        posttask=lambda key, result, *_: sizes.append(np.size(result))
    )
    with dask.config.set({"array.chunk-size": 32000}), record_sizes:
        lazy = impls.softmax_vjp(y, 1)
        assert lazy.chunks == y.chunks
        assert abs(lazy).max().compute(optimize_graph=False) < 1e-15
    assert max(sizes) <= 4000


@pytest.mark.parametrize("name", NORMALIZERS)
@pytest.mark.parametrize("chunks", [(4, 5), (4, 2), (10, 1), (10, (2, 0, 3))], ids=str)
def test_special_values(backend, name, chunks):
    lazy = getattr(backend, name)(da.from_array(SPECIAL_VALUE_ROWS, chunks))
    assert isinstance(lazy, da.Array)
    assert_close(lazy.compute(), getattr(impls, name)(SPECIAL_VALUE_ROWS))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("temperature", [1.0, 0.3])
@pytest.mark.parametrize("axis", [0, 1])
def test_accuracy_across_chunks(dtype, temperature, axis):
    x = make_random_logits((40, 300), dtype) + dtype(100)
    lazy = da.from_array(x, (7, 64))
    for function, assert_correct in [
        (impls.softmax, assert_softmax),
        (impls.log_softmax, assert_log_softmax),
    ]:
        result = function(lazy, axis, temperature=temperature)
        assert (result.dtype, result.chunks) == (x.dtype, lazy.chunks)
        assert_correct(result.compute(), x, axis, temperature)


@pytest.mark.parametrize("name", NORMALIZERS)
@pytest.mark.parametrize("axis", [None, (0, 2), 1])
def test_axes_masks_and_integers(name, axis):
    x = make_random_logits((4, 5, 6), int)
    where = make_random_logits((5, 6)) > -1
    function = getattr(impls, name)
    expected = function(x, axis, where=where)
    assert_close(function(da.from_array(x, 3), axis, where=where).compute(), expected)
    assert_close(function(x, axis, where=da.from_array(where, 2)), expected)
    masked_array = np.ma.array(x, mask=np.broadcast_to(~where, x.shape))
    assert_close(function(da.from_array(masked_array, 3), axis).compute(), expected)


def test_logsumexp_with_weights_and_signs():
    x, b = make_random_logits((6, 9), np.float64), make_random_logits(9, np.float64, seed=1)
    options = {"b": b, "keepdims": True, "return_sign": True}
    actual = dask.compute(*impls.logsumexp(da.from_array(x, 4), **options))
    assert_close(actual, impls.logsumexp(x, **options), 1e-12)
    assert_close(impls.logsumexp(da.from_array(x, 4), b=b).compute(), impls.logsumexp(x, b=b))


@pytest.mark.parametrize("name", ["softmax", "logsumexp", "entropy", "cross_entropy_and_grad"])
def test_dtype_option(name):
    x, *others = make_op_input(name, make_random_logits((4, 6), np.float16)).arguments
    for dtype in (np.float32, np.float64):
        actual = call_and_compute(getattr(impls, name), da.from_array(x, 3), *others, dtype=dtype)
        expected = getattr(impls, name)(x, *others, dtype=dtype)
        for result, expected_array in zip(
            unpack_results(actual), unpack_results(expected), strict=True
        ):
            assert result.dtype == expected_array.dtype
            assert_close(result, expected_array, 9 * np.finfo(expected_array.dtype).eps)


def test_k_above_the_row_length_raises_before_computing():
    with pytest.raises(ValueError, match="k must be at most"):
        impls.top_log_probs(da.zeros((2, 3)), 4)


def test_cancellation_between_chunks_loses_no_precision():
    x, b = to_float32([0, 0, 0, 0]), to_float32([1000, 0.001, -600, -400])
    assert_close(call_and_compute(impls.logsumexp, da.from_array(x, 2), b=b), np.log(0.001))


def test_a_masked_array_combines_with_where_of_unknown_length():
    x, b = make_random_logits((7, 3)), np.ma.array(to_float32([1, 2, 3]), mask=[False, True, False])
    actual = call_and_compute(
        impls.logsumexp, to_unknown_row_count(x), b=b, where=to_unknown_row_count(x > -2)
    )
    assert_close(actual, impls.logsumexp(x, b=b, where=x > -2))


def test_an_empty_array_may_have_many_chunks():
    x = da.arange(6.0, chunks=2)
    assert call_and_compute(impls.logsumexp, x[x < 0].compute_chunk_sizes()) == -inf


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_graph_pickles_and_has_the_same_keys_every_time(name):
    op_input = make_op_input(name, make_random_logits((4, 5), stddev=1))
    arrays = [convert_to_dask(argument, 2) for argument in op_input.arguments]
    first, second = (unpack_results(getattr(impls, name)(*arrays)) for _ in range(2))
    assert [output.name for output in first] == [output.name for output in second]
    assert_matches_reference(
        op_input, pack_results(dask.compute(*pickle.loads(pickle.dumps(first))))
    )


@pytest.mark.parametrize("name", sorted(set(FUNCTIONS) - {"sample", "top_log_probs"}))
@pytest.mark.parametrize("shape", [(0, 4), (4, 0), ()])
def test_empty_and_scalar_arrays(name, shape):
    function, x = getattr(impls, name), np.zeros(shape)
    others = [np.zeros(shape, int)] * (
        len(make_op_input(name, make_random_logits(2)).arguments) - 1
    )
    if name == "log_probs":  # it takes only labels, which a row with no classes must ignore
        function, others = partial(function, ignore_index=0), [np.zeros(shape[:-1], int)]
    actual = call_and_compute(function, da.zeros(shape, chunks=2), *others)
    for result, expected in zip(
        unpack_results(actual), unpack_results(function(x, *others)), strict=True
    ):
        assert_close(result, expected)


@pytest.mark.parametrize("name", NORMALIZERS)
def test_normalizers_are_lazy_and_never_gather_a_row(name):
    sizes = []
    x = da.ones((2, 1000), chunks=(2, 100))
    record_sizes = dask.callbacks.Callback(
        posttask=lambda key, result, *_: sizes.append(np.size(result))
    )
    with record_sizes:
        lazy = getattr(impls, name)(x).sum()
        assert not sizes
        lazy.compute(optimize_graph=False)
    assert max(sizes) == 200


def test_unknown_chunk_sizes_and_out_are_rejected():
    x = da.arange(4.0, chunks=2)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        impls.softmax(x[x > 0])
    with pytest.raises(TypeError, match="out"):
        impls.softmax(x, out=np.zeros(4))


def test_on_a_cluster_of_processes():
    x = np.concatenate([SPECIAL_VALUE_ROWS, make_random_logits((30, 5))])
    cluster = LocalCluster(n_workers=2, processes=True, host="127.0.0.1", dashboard_address=None)
    with cluster, Client(cluster) as client:
        for name in NORMALIZERS:
            function = getattr(impls, name)
            assert_close(client.compute(function(da.from_array(x, (20, 2)))).result(), function(x))
        x, labels = x[len(SPECIAL_VALUE_ROWS) :], np.arange(30) % 5
        lazy = impls.cross_entropy_and_grad(da.from_array(x, (20, 2)), da.from_array(labels, 7))
        for result, expected in zip(lazy, impls.cross_entropy_and_grad(x, labels), strict=True):
            assert_close(client.compute(result).result(), expected)


def test_every_function_with_query_planning():
    program = """
        import dask
        dask.config.set({"array.query-planning": True})
        import dask.array as da, numpy as np, impls
        from impls.testing import OPS, make_op_input

        x = np.random.default_rng(0).normal(size=(4, 6))
        backend = impls.backend("numpy")
        calls = [("logsumexp", (x, axis), {}) for axis in (0, None)]
        for op_input in (make_op_input(op, x) for op in OPS):
            if "out" not in op_input.options:
                calls.append((op_input.function, (*op_input.arguments, -1), op_input.options))
        for name, (first, *others), options in calls:
            function = getattr(backend, name)
            expected = function(first, *others, **options)
            actual = function(da.from_array(first, (2, 3)), *others, **options)
            pairs = zip(actual, expected) if type(actual) is tuple else [(actual, expected)]
            for lazy, array in pairs:
                np.testing.assert_allclose(lazy.compute(), array, 1e-6, 1e-12, err_msg=name)
    """
    run_python(program)
