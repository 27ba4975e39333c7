"""Array code for a loss's targets: ignored rows, one-hot encoding and the denominator of a mean."""

from math import inf, prod

from impls.core.namespace import ArrayNamespace
from impls.core.spec import OperandLayout, OpSpec
from impls.core.types import Array, DType


def get_ignore_index(spec: OpSpec) -> int | None:
    """Return the call's `ignore_index`, or None if no label can equal it."""
    operands = (item for item in spec.inputs if item.layout is OperandLayout.IGNORE_INDEX)
    return next((int(operand.constant) for operand in operands), None)


def wrap_to_int64(ignore_index: int | None) -> int | None:
    """Return what a uint64 label that equals `ignore_index` becomes when it is cast to int64."""
    return ignore_index - 2**64 if ignore_index and ignore_index >= 2**63 else ignore_index


def find_kept_rows(xp: ArrayNamespace, labels: Array, ignore_index: int | None) -> Array | None:
    """Return `labels != ignore_index`, or None if no label can equal it."""
    if ignore_index is None:
        return None
    limits = xp.iinfo(labels.dtype)
    if not limits.min <= ignore_index <= limits.max:
        return None
    return labels != xp.full_like(labels, ignore_index)  # a bare int may not fit the default dtype


def align_with_axis(vector: Array, axis: int, ndim: int) -> Array:
    """Reshape `vector` to broadcast along the non-negative `axis` of an array of rank `ndim`."""
    return vector.reshape([-1 if index == axis else 1 for index in range(ndim)])


def encode_one_hot(
    xp: ArrayNamespace, labels: Array, is_kept: Array | None, x: Array, axis: int
) -> Array:
    """Return probabilities that broadcast to `x` and have its dtype. An ignored row is all 0."""
    classes = align_with_axis(xp.make_indices(x.shape[axis], x), axis, x.ndim)
    is_label = xp.expand_rows(xp.astype(labels, classes.dtype), (axis,)) == classes
    if is_kept is not None:
        is_label = is_label & xp.expand_rows(is_kept, (axis,))
    return xp.astype(is_label, x.dtype)


def compute_row_weights(
    xp: ArrayNamespace,
    target: Array,
    class_axis: int | None,
    weight: Array | None,
    ignore_index: int | None,
    dtype: DType,
) -> Array | int:
    """Return each row's sum of `weight * target`, or 1 if all rows have that.

    `class_axis` is the non-negative axis of probabilities, or None if `target` holds labels.
    """
    weight = None if weight is None else xp.astype(weight, dtype)
    if class_axis is not None:
        terms = xp.astype(target, dtype)
        terms = terms if weight is None else terms * align_with_axis(weight, class_axis, terms.ndim)
        return terms.sum(class_axis)
    is_kept = find_kept_rows(xp, target, ignore_index)
    if weight is not None and weight.shape[0]:
        # An invalid label that could not raise makes its loss NaN, whichever weight it gets.
        indices = xp.clip(xp.astype(target, xp.int32), 0, weight.shape[0] - 1)
        return weight[indices] if is_kept is None else xp.where(is_kept, weight[indices], 0)
    return 1 if is_kept is None else xp.astype(is_kept, dtype)


def compute_mean_denominator(
    xp: ArrayNamespace,
    target: Array,
    class_axis: int | None,
    weight: Array | None,
    ignore_index: int | None,
    dtype: DType,
    outer_ndim: int = 0,
) -> Array | int:
    """Return the sum of `compute_row_weights`, over all but the first `outer_ndim` axes."""
    terms = compute_row_weights(xp, target, class_axis, weight, ignore_index, dtype)
    if isinstance(terms, int):
        return prod(target.shape[outer_ndim:])
    axes = tuple(range(outer_ndim, terms.ndim))
    return terms.sum(axes) if axes else terms


def invert_denominator(xp: ArrayNamespace, denominator: Array | int) -> Array | float:
    """Return the factor of a mean, which is 0 for a mean over nothing."""
    if type(denominator) is int:
        return 1 / denominator if denominator else 0.0
    if not hasattr(denominator, "dtype"):  # a symbolic size
        return 1.0 / xp.asarray(denominator)
    return 1 / xp.where(denominator == 0, inf, denominator)
