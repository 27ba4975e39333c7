"""Each segment equals the dense function of its elements, on every backend."""

from math import inf, log, nan

import numpy as np
import pytest

from impls.testing.logits import make_edge_case_logits, make_overflow_rows, make_small_term_rows
from tests.segments import FUNCTIONS, NORMALIZERS, assert_matches_dense, make_ids
from tests.support import DTYPES, WIDE_DTYPES, assert_close, make_random_logits, to_float32

SIZES = [0, 1, 2, 0, 0, 3, 7, 8, 9, 15, 16, 17, 1, 1, 33, 64, 65, 131, 5, 0]
"""Around the lengths of a vector and of the unrolled loop, and more segments than one tile has."""
IDS = make_ids(SIZES, is_sorted=False)

each_function = pytest.mark.parametrize("function", FUNCTIONS)
each_normalizer = pytest.mark.parametrize("function", NORMALIZERS)


def check_call(backend, function, x, ids, num_segments=None, axis=0, **options):
    before = x.tobytes(), ids.tobytes()
    result = getattr(backend, function)(x, ids, num_segments, axis, **options)
    assert result.dtype == x.dtype
    assert_matches_dense(function, result, x, ids, num_segments, axis, **options)
    assert (x.tobytes(), ids.tobytes()) == before


def test_known_values(backend):
    x, ids = to_float32([1, 1000, 3]), [0, 2, 0]
    assert_close(backend.segment_softmax(x, ids), [0.119203, 1, 0.880797])
    assert_close(backend.segment_log_softmax(x, ids), [-2.126928, 0, -0.126928])
    assert_close(backend.segment_logsumexp(x, ids), [3.126928, -inf, 1000])


@pytest.mark.parametrize("dtype", DTYPES)
@each_function
def test_sorted_and_unsorted_ids(backend, function, dtype):
    for ids in (IDS, np.sort(IDS), np.sort(IDS)[::-1]):
        check_call(backend, function, make_random_logits(len(ids), dtype), ids, len(SIZES))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "u8", ">i4"])
def test_integer_dtypes_of_ids(backend, dtype):
    x, largest = make_random_logits(5), min(np.iinfo(dtype).max, 255)
    for ids in ([largest, 1, 0, 1, largest], [0, 1, 1, largest, largest]):
        check_call(backend, "segment_softmax", x, np.array(ids, dtype))
        check_call(backend, "segment_logsumexp", x, np.array(ids, dtype), 300)


@pytest.mark.parametrize("num_segments", [None, 2**63 - 1])
@each_normalizer
def test_sparse_huge_ids_need_no_memory(backend, function, num_segments):
    """The ids are equal in their low 32 bits."""
    for ids in (IDS << 58, np.sort(IDS) << 58):
        check_call(backend, function, make_random_logits(len(ids)), ids, num_segments)


@pytest.mark.parametrize(
    ("shape", "axis"), [((-1, 8), 0), ((3, -1), -1), ((2, -1, 19), 1), ((1, -1, 1), -2)]
)
@each_function
def test_other_axes(backend, function, shape, axis):
    x = make_random_logits([len(IDS) if size == -1 else size for size in shape])
    for ids in (IDS, np.sort(IDS)):
        check_call(backend, function, x, ids, None, axis)


@each_function
def test_strided_input(backend, function):
    x, ids = make_random_logits((8, 2 * len(IDS))), IDS.repeat(2)[::2]
    for view in (x.T[::2], x.T[::-2], np.broadcast_to(x[:, 0], (len(IDS), 8))):
        check_call(backend, function, view, ids)


@pytest.mark.parametrize(
    "temperature",
    [0.7, 3, np.float32(2), np.linspace(0.5, 2, 8), np.linspace(0.5, 2, 8, dtype="f4")[None]],
    ids=["float", "int", "scalar", "per head", "per head, 2-D"],
)
@each_normalizer
def test_temperatures(backend, function, temperature):
    check_call(backend, function, make_random_logits((len(IDS), 8)), IDS, temperature=temperature)


@pytest.mark.parametrize(("dtype", "result_dtype"), [("f2", "f4"), ("f4", "f8"), ("f4", "f2")])
@each_function
def test_result_dtype(backend, function, dtype, result_dtype):
    x = make_random_logits(len(IDS), dtype)
    result = getattr(backend, function)(x, IDS, dtype=result_dtype)
    assert result.dtype == result_dtype
    assert_matches_dense(function, result, x.astype("f8" if result_dtype == "f8" else dtype), IDS)


@pytest.mark.parametrize(("size", "head_shape"), [(3, ()), (19, ()), (9, (3,))])
@each_function
def test_special_values_stay_in_their_segment(backend, function, size, head_shape):
    x = make_edge_case_logits((42, size, *head_shape), 1).reshape(-1, *head_shape)
    ids, order = make_ids([size] * 42), np.random.default_rng(0).permutation(len(x))
    check_call(backend, function, x, ids)
    check_call(backend, function, x[order], ids[order])


@pytest.mark.parametrize("ids", [[0, 0, 1, 1], [1, 1, 0, 0]], ids=["sorted", "unsorted"])
def test_a_confident_element_keeps_its_log_probability(backend, ids):
    x = to_float32([0, -40, -15, 5])
    assert_close(backend.segment_log_softmax(x, ids), [-4.248354e-18, -40, -20, -2.061154e-9])
    assert_close(backend.segment_logsumexp(x, ids)[ids[0]], backend.logsumexp(x[:2]))


def test_known_special_values(backend):
    x, ids = to_float32([inf, 1, inf, -inf, -inf, nan, 1, -inf]), make_ids([3, 2, 3])
    assert_close(backend.segment_softmax(x, ids), [0.5, 0, 0.5, 0, 0, nan, nan, nan])
    expected = [-log(2), -inf, -log(2), -inf, -inf, nan, nan, nan]
    assert_close(backend.segment_log_softmax(x, ids), expected)
    assert_close(backend.segment_logsumexp(x, ids), [inf, -inf, nan])


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@each_function
def test_extreme_magnitudes(backend, function, dtype):
    largest = np.finfo(dtype).max
    rows = make_overflow_rows(np.array([largest, -largest, 800, -800], dtype))
    x, ids = np.append(rows, [largest, -largest, 0]).astype(dtype), make_ids([3] * 5)
    for order in (ids, ids[::-1]):
        check_call(backend, function, x, order)
        for temperature in (1e-30, float(largest) / 8) if function in NORMALIZERS else ():
            check_call(backend, function, x, order, temperature=temperature)


@pytest.mark.parametrize("dtype", WIDE_DTYPES)
@pytest.mark.parametrize("function", ["segment_softmax", "segment_logsumexp"])
def test_error_does_not_grow_with_the_segment_size(fast_backend, function, dtype):
    """A naive sum drops the small terms, and accumulates the rounding errors of the equal ones."""
    x = make_small_term_rows(np.dtype(dtype), -1, 2**20)[0]
    x[2**19 :] -= np.log(np.finfo(dtype).eps) * 0.71
    for ids in (make_ids([len(x) - 2, 2]), 1 - make_ids([len(x) - 2, 2])):
        check_call(fast_backend, function, x, ids)


@each_function
def test_empty_input(backend, function):
    call, is_reduction = getattr(backend, function), function not in NORMALIZERS
    x, ids = np.zeros((0, 2), np.float32), np.zeros(0, int)
    assert_close(call(x, ids), x)
    assert_close(call(x[:, 0], []), x[:, 0])
    assert_close(call(x, ids, 3), np.full((3 * is_reduction, 2), -inf))
    assert_close(call(x.T, np.array([4, 0])), np.zeros((5 if is_reduction else 2, 0)))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"segment_ids": [0, -1, 0]}, ValueError, "id -1"),
        ({"segment_ids": [-3, -1, -2]}, ValueError, "id -"),
        ({"segment_ids": [0, 2, 0], "num_segments": 2}, ValueError, "id 2.*num_segments=2"),
        ({"segment_ids": [0, 2**32, 0], "num_segments": 2}, ValueError, f"id {2**32}"),
        ({"num_segments": 0}, ValueError, "num_segments=0"),
        ({"num_segments": -1}, ValueError, "num_segments"),
        ({"num_segments": 2.0}, TypeError, "num_segments"),
        ({"segment_ids": [0, 1]}, ValueError, "segment_ids"),
        ({"segment_ids": [[0, 1, 0]]}, ValueError, "segment_ids"),
        ({"segment_ids": 0}, ValueError, "segment_ids"),
        ({"segment_ids": [0.0, 1.0, 0.0]}, TypeError, "segment_ids"),
        ({"segment_ids": [0.0, nan, 0.0]}, TypeError, "segment_ids"),
        ({"segment_ids": [True, False, True]}, TypeError, "segment_ids"),
        ({"segment_ids": None}, TypeError, "segment_ids"),
        ({"axis": 1}, ValueError, "axis"),
        ({"axis": None}, TypeError, "axis"),
    ],
)
@pytest.mark.parametrize("function", ["segment_softmax", "segment_logsumexp"])
def test_invalid_arguments(backend, function, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(backend, function)(to_float32([1, 2, 3]), **{"segment_ids": [0, 1, 0]} | arguments)


@pytest.mark.parametrize("ids", [[-1, 0, 1], [0, 1, 2], [1, -1, 0], [1, 2, 0], [0, 1]], ids=str)
@pytest.mark.parametrize("function", ["segment_softmax", "segment_logsumexp"])
def test_ids_are_validated_after_a_valid_call(backend, function, ids):
    """A known signature may take a fast path."""
    call, x = getattr(backend, function), to_float32([1, 2, 3])
    for _ in range(3):
        call(x, np.array([0, 1, 1]), 2)
    with pytest.raises(ValueError, match="segment_ids"):
        call(x, np.array(ids), 2)


@pytest.mark.parametrize("temperature", [0, -1.0, nan, to_float32([1, 2, 3])])
def test_invalid_temperatures(backend, temperature):
    with pytest.raises(ValueError, match="temperature"):
        backend.segment_softmax(to_float32([1, 2, 3]), [0, 1, 0], temperature=temperature)


@pytest.mark.parametrize(
    ("last_id", "num_segments"), [(1, 2**50), (2**50, None), (2**63 - 1, None)]
)
def test_a_result_too_large_for_memory(backend, last_id, num_segments):
    with pytest.raises(MemoryError, match="num_segments.*stray"):
        backend.segment_logsumexp(to_float32([1, 2]), np.array([0, last_id]), num_segments)
