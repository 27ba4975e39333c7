"""Inputs and assertions for the segment functions."""

import numpy as np

from impls.testing import get_case, segments
from impls.testing.accuracy import to_high_precision
from tests.support import assert_within_bound

FUNCTIONS = segments.FUNCTIONS
NORMALIZERS = FUNCTIONS[:2]


def make_ids(sizes, is_sorted=True):
    ids = np.repeat(np.arange(len(sizes)), sizes)
    return ids if is_sorted else segments.shuffle_ids(ids)


def assert_matches_dense(function, actual, x, ids, num_segments=None, axis=0, **options):
    """Assert the shape of `actual`, and the dense function's error bound in each segment."""

    def to_rows(array):
        return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])

    x, ids, actual = map(np.asarray, (x, ids, actual))
    num_segments = int(ids.max()) + 1 if num_segments is None else num_segments
    shape = list(x.shape)
    shape[axis] = num_segments if function == "segment_logsumexp" else len(ids)
    assert actual.shape == tuple(shape)
    options = {name: to_rows(np.broadcast_to(value, x.shape)) for name, value in options.items()}
    with np.errstate(all="ignore"):
        expected = get_case(function).reference(
            to_high_precision(to_rows(x)), ids, num_segments, **options
        )
    assert_within_bound(to_rows(actual), expected)
