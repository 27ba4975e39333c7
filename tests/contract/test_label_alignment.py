"""A pandas or xarray argument is aligned with labeled logits by its labels, or is rejected."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from tests.support import assert_close, make_random_logits

X, G = make_random_logits((3, 3), np.float64), make_random_logits((3, 3), np.float64, seed=1)
WHERE, LABELS, WEIGHT = G > 0, np.array([2, 0, 1]), np.array([1.0, 2.0, 5.0])
ROWS, CLASSES = ["p", "q", "r"], ["a", "b", "c"]


def to_data_frame(values):
    return pd.DataFrame(values, ROWS, CLASSES)


def to_data_array(values):
    return xr.DataArray(values, {"row": ROWS, "class": CLASSES})


def permute_table(table):
    return (
        table[[1, 2, 0]][:, [2, 0, 1]].T
        if isinstance(table, xr.DataArray)
        else table.iloc[[1, 2, 0], [2, 0, 1]]
    )


@pytest.mark.parametrize("add_labels", [to_data_frame, to_data_array])
def test_tables_are_aligned(backend, add_labels):
    for call, other in [
        (lambda x, where: backend.softmax(x, where=where), WHERE),
        (lambda x, where: backend.jacobian(x, where=where), WHERE),
        (lambda x, b: backend.logsumexp(x, b=b), abs(G)),
        (backend.softmax_vjp, G),
        (backend.log_softmax_vjp, G),
        (backend.cross_entropy, abs(G)),
    ]:
        assert_close(call(add_labels(X), permute_table(add_labels(other))), call(X, other), 1e-12)


def test_a_series_mask_is_aligned_with_the_columns(backend):
    where = pd.Series({"c": False, "a": True, "b": True})
    for x in (to_data_frame(X), to_data_frame(X).loc["p"]):
        assert (backend.softmax(x, where=where) == 0).reshape(-1, 3)[0].tolist() == [0, 0, 1]


def test_a_data_array_masks_along_its_own_dim(backend):
    x = xr.DataArray(X, dims=["row", "class"])
    y = backend.softmax(x, where=xr.DataArray([True, True, False], dims="row"))
    assert_close(y, [*backend.softmax(X[:2]), [0, 0, 0]])


@pytest.mark.parametrize("axis", [0, 1])
def test_target_is_aligned_with_rows_and_weight_with_classes(backend, axis):
    expected = backend.cross_entropy(X, LABELS, weight=WEIGHT, reduction="none")
    labels, weight = pd.Series(LABELS, ROWS)[::-1], pd.Series(WEIGHT, CLASSES)[::-1]
    xarray_arguments = (
        labels.rename_axis("row").to_xarray(),
        weight.rename_axis("class").to_xarray(),
    )
    for x, (target, class_weight) in [
        (to_data_frame(X), (labels, weight)),
        (to_data_array(X), xarray_arguments),
    ]:
        actual = backend.cross_entropy(
            x if axis else x.T, target, axis, weight=class_weight, reduction="none"
        )
        assert_close(actual, expected, 1e-12)


@pytest.mark.parametrize(
    ("x", "where", "message"),
    [
        (to_data_frame(X), pd.Series(True, ["a", "b", "z"]), "where has the labels .*'z'"),
        (to_data_frame(X), pd.Series(True, ["a", "a", "b"]), "do not match"),
        (to_data_frame(X), pd.Series({"a": True}), "do not match"),
        (to_data_frame(X), pd.Series(True, ROWS), "to_numpy"),
        (to_data_array(X), xr.DataArray([True] * 3, {"row": CLASSES}), "do not match"),
        (to_data_array(X), xr.DataArray([True] * 3, dims="other"), "where has the dims"),
        (to_data_array(X), to_data_frame(WHERE), "cannot be matched"),
    ],
)
def test_mismatched_labels_are_rejected(backend, x, where, message):
    with pytest.raises((ValueError, TypeError), match=message):
        backend.softmax(x, where=where)


def test_alignment_is_positional_if_only_one_argument_has_labels(backend):
    expected = backend.softmax(X, where=WHERE)
    assert_close(backend.softmax(to_data_frame(X), where=WHERE), expected, 1e-12)
    assert_close(backend.softmax(X, where=to_data_frame(WHERE)), expected, 1e-12)
