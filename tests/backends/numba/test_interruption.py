"""A long call is divided into launches, between which Python runs its signal handlers."""

import signal

import numba
import numpy as np
import pytest
from scipy import sparse

import impls
from impls.backends.numba.gemm import blocked
from impls.backends.numba.gemm import sparse as sparse_gemm
from impls.backends.numba.linear import runner
from impls.backends.numba.linear.inputs import LinearLossInputs
from impls.testing import linear


@pytest.fixture
def interrupt_after(monkeypatch):
    """Return a function that makes `owner.name` raise SIGINT, and returns its list of calls."""

    def patch_function(owner, name):
        calls, original = [], getattr(owner, name)

        def call_and_raise_sigint(*arguments):
            calls.append(arguments)
            original(*arguments)
            signal.raise_signal(signal.SIGINT)

        monkeypatch.setattr(owner, name, call_and_raise_sigint)
        return calls

    # A background job ignores SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield patch_function
    signal.signal(signal.SIGINT, previous_handler)


def make_repeated_rows(row_count, feature_count):
    """Return a matrix that takes the memory of one row."""
    row = np.linspace(0, 1, feature_count, dtype=np.float32)
    return np.lib.stride_tricks.as_strided(row, (row_count, feature_count), (0, row.itemsize))


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_sigint_stops_the_fused_kernel_after_a_part_of_the_rows(interrupt_after, kind):
    arrays = make_repeated_rows(10**6, 2000), np.ones((20, 2000), np.float32), np.zeros(10**6, int)
    if kind == "torch":
        arrays = [*map(pytest.importorskip("torch").from_numpy, arrays)]
        arrays[1].requires_grad_()
    calls = interrupt_after(runner._Chunk, "launch")
    with pytest.raises(KeyboardInterrupt):
        impls.backend("numba").linear_cross_entropy(*arrays)
    [(chunk, *_)] = calls
    assert chunk.plan.launch.row_count < 10**5


def test_sigint_stops_a_fit_after_a_part_of_the_rows(interrupt_after):
    row_count, calls = 20_000, interrupt_after(runner._Chunk, "launch")
    model = impls.SoftmaxRegression(backend="numba")
    with pytest.raises(KeyboardInterrupt):
        model.fit(make_repeated_rows(row_count, 20_000), np.arange(row_count) % 20)
    [(chunk, *_)] = calls
    assert chunk.plan.launch.row_count < row_count / 10


def test_sigint_stops_a_block_after_a_part_of_the_classes(interrupt_after):
    x, w = np.ones((200, 4096), np.float32), make_repeated_rows(50_000, 4096)
    calls = interrupt_after(blocked, "_launch_product")
    with pytest.raises(KeyboardInterrupt):
        impls.backend("numba").linear_cross_entropy(x, w, np.zeros(200, int))
    [(_, w_part, *_)] = calls
    assert len(w_part) < len(w) / 2


def run_on_one_thread(function, *arguments):
    thread_count = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        return function(*arguments)
    finally:
        numba.set_num_threads(thread_count)


@pytest.mark.parametrize("is_summed", [False, True], ids=["row scales", "summed"])
@pytest.mark.parametrize(
    ("sizes", "order"),
    [((9001, 37, 11), "C"), ((9001, 37, 11), "F"), ((600, 70, 3001), "C")],
    ids=str,
)
def test_chunks_of_rows_are_accurate_at_any_thread_count(monkeypatch, sizes, order, is_summed):
    monkeypatch.setattr(runner, "_MAX_VECTOR_FMAS_PER_CHUNK", 2**19)
    x, w, target = linear.make_inputs(*sizes, np.float32)
    x, bias = np.asarray(x, order=order), w[:, 0].copy()
    counts = np.ones(len(x), int) if is_summed else 1 + np.arange(len(x)) % 3
    scale = np.ones(()) if is_summed else counts * 1.0
    options = (0.0, None, scale, ("x", "w", "bias"), "numpy", is_summed)
    launcher = runner.LinearLauncher(LinearLossInputs(x, w, target, bias, None, *options))
    assert launcher._other_chunks
    arguments = (x, w, target, bias, None, scale)
    losses, *gradients = results = launcher.run(*arguments)
    for actual, serial in zip(results, run_on_one_thread(launcher.run, *arguments), strict=True):
        assert actual.tobytes() == serial.tobytes()
    repeated = x.repeat(counts, 0), w, target.repeat(counts)
    loss, (dx, *sums) = linear.compute_reference(*repeated, bias=bias, reduction="sum")
    expected = loss, np.add.reduceat(dx, counts.cumsum() - counts), *sums
    for pair in zip((losses.sum(), *gradients), expected, strict=True):
        assert linear.compute_max_ulp_error(*pair, w.dtype) <= 32


@pytest.mark.parametrize("accumulates", [False, True])
@pytest.mark.parametrize("order", "CF")
def test_launch_count_does_not_change_a_blocked_product(monkeypatch, order, accumulates):
    rng = np.random.default_rng(0)
    a, b = np.asarray(rng.random((501, 403), np.float32), order=order), rng.random((403, 19), "f")
    expected, actual = np.ones((2, 501, 19), np.float32)
    blocked.multiply_blocked(a, b, expected, accumulates, "numpy")
    monkeypatch.setattr(blocked, "_MAX_VECTOR_FMAS_PER_LAUNCH", 2**17)
    blocked.multiply_blocked(a, b, actual, accumulates, "numpy")
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_allclose(actual, a @ b + accumulates, rtol=1e-5)


@pytest.mark.parametrize("sparse_format", ["csr", "csc"])
def test_sparse_product_in_several_launches(monkeypatch, interrupt_after, sparse_format):
    rng = np.random.default_rng(0)
    a = sparse.random_array((700, 900), density=0.1, format=sparse_format, rng=rng)
    b = rng.random((900, 5))
    expected = sparse_gemm.multiply_sparse(a, b)
    monkeypatch.setattr(sparse_gemm, "_MAX_VECTOR_OPS_PER_LAUNCH", 2**13)
    np.testing.assert_array_equal(sparse_gemm.multiply_sparse(a, b), expected)
    calls = interrupt_after(sparse_gemm, "run_tasks")
    with pytest.raises(KeyboardInterrupt):
        sparse_gemm.multiply_sparse(a, b)
    [(_, tasks, _)] = calls
    assert sum(task.last - task.first for task in tasks) < min(a.shape) / 4
