"""`sample`, `sampling_mask` and `top_log_probs`."""

import numpy as np
import pytest
from numpy import inf, nan

import impls
from impls.testing import make_op_input
from tests.support import assert_close, assert_matches_reference, make_random_logits, to_float32

PYTHON_BACKEND = impls.backend("python")
ALL_FILTERS = {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "min_p": 0.02}


def compute_frequencies(backend, row, sample_count=240, **filters):
    """Return each index's frequency for evenly spaced uniforms, which makes it deterministic."""
    rows = np.tile(to_float32(row), (sample_count, 1))
    uniforms = (np.arange(sample_count) + 0.5) / sample_count
    counts = np.bincount(backend.sample(rows, uniforms, **filters), minlength=len(row))
    return (counts / sample_count).tolist()


def pad_row(row, length):
    """Pad `row` with -inf: the numba backend has another code path for long rows."""
    return [*row, *[-inf] * (length - len(row))]


def test_top_log_probs_are_sorted_with_ties_by_index(backend):
    log_probs, indices = backend.top_log_probs(to_float32([1, 3, 3, 0]), 2)
    assert_close(log_probs, [-0.781672] * 2, 1e-6)
    assert indices.tolist() == [1, 2] and indices.dtype == np.int64


@pytest.mark.parametrize("length", [4, 40])
@pytest.mark.parametrize(
    ("row", "filters", "expected"),
    [
        ([0, 0, 0, -1], {"top_k": 2}, [1 / 3] * 3),
        (np.log([0.5, 0.3, 0.2]), {"top_p": 0.6}, [5 / 8, 3 / 8]),
        (np.log([0.25, 0.5, 0.25]), {"top_p": 0.6}, [0.25, 0.5, 0.25]),
        (np.log([0.2, 0.4, 0.4]), {"top_p": 0}, [0, 0.5, 0.5]),
        (np.log([0.5, 0.3, 0.2]), {"top_k": 2, "top_p": 0.6}, [1]),
        (np.log([0.5, 0.3, 0.2]), {"top_p": 0.7, "min_p": 0.5}, [5 / 8, 3 / 8]),
        (np.log([0.5, 0.3, 0.2]), {"min_p": 0.5, "temperature": 0.5}, [1]),
        ([0, 3, 3, 2], {"min_p": 1}, [0, 0.5, 0.5]),
        ([0, 3, 3, 2], {"temperature": 0}, [0, 1]),
        ([0, 3, 3, 2], {"temperature": 1e-300}, [0, 0.5, 0.5]),
        ([inf, 3e38, inf], {"top_k": 3}, [0.5, 0, 0.5]),
        (np.log([0.5, 0.3, 0.2]), {"top_k": 10**30, "top_p": 1, "min_p": 0}, [0.5, 0.3, 0.2]),
    ],
)
def test_frequencies_after_filtering(backend, length, row, filters, expected):
    zero_padding = [0] * (length - len(expected))
    assert compute_frequencies(backend, pad_row(row, length), **filters) == expected + zero_padding
    if filters.get("temperature") != 1e-300:  # the mask keeps probabilities that underflow
        mask = backend.sampling_mask(to_float32(pad_row(row, length)), **filters)
        assert mask.tolist() == [frequency > 0 for frequency in expected + zero_padding]


@pytest.mark.parametrize("length", [4, 40])
@pytest.mark.parametrize(
    ("filters", "expected_indices", "expected_log_probs"),
    [({"top_p": 0.6}, [0, 1], [-0.470004, -0.980829]), ({"temperature": 0}, [0, 0], [0, 0])],
)
def test_log_probs_are_those_of_the_filtered_distribution(
    backend, length, filters, expected_indices, expected_log_probs
):
    x = to_float32(pad_row(np.log([0.5, 0.3, 0.2]), length))
    indices, log_probs = backend.sample(
        x, np.array([0.1, 0.9]), num_samples=2, return_log_prob=True, **filters
    )
    assert indices.tolist() == expected_indices
    assert_close(log_probs, expected_log_probs, 2e-6)


@pytest.mark.parametrize("length", [4, 40])
def test_the_mask_keeps_probabilities_that_underflow(backend, length):
    x = to_float32(pad_row([0, -3e38, -200], length))
    for filters in ({}, {"temperature": 1e-300}, {"top_k": 3}):
        assert np.flatnonzero(backend.sampling_mask(x, **filters)).tolist() == [0, 1, 2]


@pytest.mark.parametrize(("shape", "axis"), [((9, 7), -1), ((2, 300, 3), 1)])
def test_several_draws_equal_single_draws_under_the_mask(backend, shape, axis):
    op_input = make_op_input("sample+per_row+num_samples+log_prob", make_random_logits(shape), axis)
    (x, uniforms), (indices, log_probs) = op_input.arguments, op_input.run(backend)
    assert_matches_reference(op_input, (indices, log_probs))
    filters = {name: op_input.options[name] for name in ALL_FILTERS}
    assert (indices[..., 5] == backend.sample(x, uniforms[..., 5], axis, **filters)).all()
    options = {"where": backend.sampling_mask(x, axis, **filters)}
    expected = backend.log_probs(
        x, indices[..., 5], axis, temperature=filters["temperature"], **options
    )
    np.testing.assert_allclose(log_probs[..., 5], expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("num_samples", [None, 5])
def test_a_row_with_its_own_generator_depends_on_no_other_row(host_backend, num_samples):
    x = make_random_logits((3, 50), stddev=0.1)

    def sample_rows(rows):
        generators = [np.random.default_rng(row) for row in rows]
        return host_backend.sample(x[rows], generators, num_samples=num_samples).tolist()

    assert sample_rows([2, 0, 1]) == [sample_rows([row])[0] for row in (2, 0, 1)]
    with pytest.raises(ValueError, match=r"^rng "):
        host_backend.sample(x, [np.random.default_rng(0)] * 2, num_samples=num_samples)


def test_a_list_of_ints_is_one_seed(host_backend):
    x = np.zeros((3, 1000), np.float32)
    expected = host_backend.sample(x, np.random.default_rng([1, 2, 3]))
    assert host_backend.sample(x, [1, 2, 3]).tolist() == expected.tolist()


def test_a_long_tail_keeps_its_probability_mass(backend):
    row = to_float32([0] + [-18] * 100000)  # the tail's total probability is 0.0015207
    head_index, first_tail_index, last_tail_index = backend.sample(
        np.tile(row, (3, 1)), 1 - np.array([1522e-6, 1519e-6, 1e-9])
    )
    assert head_index == 0 and 0 < first_tail_index < 200 and last_tail_index > 99900


@pytest.mark.parametrize("shape", [(40, 7), (6, 700)])
@pytest.mark.parametrize("level_count", [2, 9, 10**6])
def test_every_backend_breaks_ties_identically(fast_backend, shape, level_count):
    x = to_float32(np.random.default_rng(0).integers(level_count, size=shape) * 4 / level_count)
    for filters in (ALL_FILTERS, {"top_p": 0.6}):
        uniforms = np.random.default_rng(1).random(shape[0])
        indices = fast_backend.sample(x, uniforms, **filters)
        assert indices.tolist() == PYTHON_BACKEND.sample(x, uniforms, **filters).tolist()
    for k in (3, shape[1]):
        top_indices = fast_backend.top_log_probs(x, k)[1]
        assert top_indices.tolist() == PYTHON_BACKEND.top_log_probs(x, k)[1].tolist()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [1, 15, 16, 17, 33, 255, 257, 1025, 9001])
def test_numba_on_sorted_rows_with_any_k(dtype, length):
    row = np.sort(make_random_logits(length, dtype))
    x = np.stack([row, row[::-1], row * 0, row.round(), np.where(row > 6, row, -inf), row % 1] * 3)
    x[:, -1] = np.maximum(x[:, -1], -50)
    backend = impls.backend("numba")
    for k in sorted({1, min(length, 17), max(1, length // 3), max(1, length - 1), length}):
        op_input = make_op_input("top_log_probs", x)
        op_input.arguments = x, k
        assert_matches_reference(op_input, op_input.run(backend))
        op_input = make_op_input("sample", x)
        op_input.options = {"top_k": k, "top_p": np.repeat([1, 0.99, 0.5], 6)[:, None]}
        assert_matches_reference(op_input, op_input.run(backend))


@pytest.mark.parametrize("length", [3, 40])
def test_extreme_uniforms_never_select_a_masked_element(backend, length):
    x = np.tile(to_float32(pad_row([9, 0.1, 0.2], length)), (16, 1))
    indices = backend.sample(x, np.tile([0, 1 - 2**-53], 8), where=np.arange(length) > 0)
    assert indices.tolist() == [1, 2] * 8


def test_zero_temperature_rows_mixed_with_sampled_rows(backend):
    x, temperature = np.tile(to_float32([0, 1, 1]), (18, 1)), np.tile([0, 1], 9)[:, None]
    assert backend.sample(x, np.full(18, 0.99), temperature=temperature).tolist() == [1, 2] * 9


@pytest.mark.parametrize("shape", [(20, 4), (5, 40)])
@pytest.mark.parametrize("value", [nan, -inf])
def test_the_error_names_a_nan_or_fully_masked_row(backend, shape, value):
    x, uniforms = np.zeros(shape, np.float32), np.zeros(shape[0])
    backend.sample(x, uniforms)
    x[3], x[3, 1] = -inf, value
    with pytest.raises(ValueError, match="row 3 of x"):
        backend.sample(x, uniforms)
    with pytest.raises(ValueError, match="row 3 of x"):
        backend.sample(x, np.zeros((shape[0], 2)), num_samples=2, return_log_prob=True)
    for filters in ({}, {"temperature": 0}, ALL_FILTERS):
        assert np.flatnonzero(~backend.sampling_mask(x, **filters).any(-1)).tolist() == [3]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"temperature": -1.0}, ValueError, "temperature .* at least 0, not -1"),
        ({"top_k": -1}, ValueError, "top_k .* -1"),
        ({"top_k": 2.5}, TypeError, "top_k .* 2.5"),
        ({"top_k": [[1], [1.5], [2]]}, ValueError, "top_k .* 1.5"),
        ({"top_k": [1, 2, 3]}, ValueError, r"top_k\[:, None\]"),
        ({"top_p": 90.0}, ValueError, "top_p .* 90"),
        ({"min_p": nan}, ValueError, "min_p .* nan"),
        ({"rng": np.array([0, 1.0, 0])}, ValueError, "row 1 .* draw"),
        ({"rng": np.zeros(2)}, ValueError, r"rng must have shape \(3,\)"),
        ({"rng": "seed"}, TypeError, "rng must be"),
        ({"num_samples": 0}, ValueError, "num_samples .* 0"),
        ({"num_samples": 2.0}, TypeError, "num_samples .* 2.0"),
        ({"num_samples": 2}, ValueError, r"rng must have shape \(3, 2\)"),
        ({"axis": None}, TypeError, "axis .* None"),
        ({"x": np.zeros((3, 0))}, ValueError, "row 0"),
    ],
)
def test_invalid_arguments(backend, arguments, error, message):
    backend.sample(np.zeros((3, 3)), np.zeros(3), top_k=np.ones((3, 1)))  # caches the signature
    with pytest.raises(error, match=message):
        backend.sample(**{"x": np.zeros((3, 3)), "rng": np.zeros(3)} | arguments)


def test_k_is_validated_on_every_call(backend):
    backend.top_log_probs(np.zeros(5), 4)
    for k, error in [(4, ValueError), (0, ValueError), (2.0, TypeError), (None, TypeError)]:
        with pytest.raises(error, match=f"k must be .*not {k}"):
            backend.top_log_probs(np.zeros(3), k)


def test_empty_batch_and_scalar(backend):
    x = np.zeros((0, 3))
    assert backend.sample(x, np.zeros(0)).shape == (0,)
    assert [output.shape for output in backend.top_log_probs(x, 2)] == [(0, 2)] * 2
    assert backend.sample(x, np.zeros((0, 2)), num_samples=2).shape == (0, 2)
    assert backend.sampling_mask(x, top_k=1).shape == (0, 3)
    assert backend.sample(np.array(7.0), np.array(0.5)) == 0
    assert [output.tolist() for output in backend.top_log_probs(np.array(7.0), 1)] == [[0], [0]]
