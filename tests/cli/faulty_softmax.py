"""A correct softmax, and one with each common bug."""

import numpy as np


def _exp_shifted(x, axis):
    return np.exp(x - x.max(axis, keepdims=True))


def softmax_correct(x, axis=-1):
    terms = _exp_shifted(x, axis)
    return terms / terms.sum(axis, keepdims=True)


def softmax_without_shift(x, axis=-1):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def softmax_with_global_max(x, axis=-1):
    terms = np.exp(x - x.max())
    return terms / terms.sum(axis, keepdims=True)


def softmax_over_all_axes(x):
    return _exp_shifted(x, None) / _exp_shifted(x, None).sum()


def softmax_with_float16_sum(x, axis=-1):
    terms = _exp_shifted(x, axis)
    return terms / terms.sum(axis, np.float16, keepdims=True)


def softmax_with_sequential_sum(x, axis=-1):
    terms = _exp_shifted(x, axis)
    return terms / terms.cumsum(axis).take([-1], axis)


def softmax_in_place(x, axis=-1):
    x -= x.max(axis, keepdims=True)
    return softmax_correct(x, axis)


_cache = {}


def softmax_cached_by_id(x, axis=-1):
    return _cache.setdefault((id(x), axis), softmax_correct(x, axis))


def softmax_cached_by_shape(x, axis=-1):
    return _cache.setdefault((x.shape, x.dtype, axis), softmax_correct(x, axis))


def softmax_ignoring_axis(x, axis=-1):
    return softmax_correct(x)


def softmax_assuming_c_order(x):
    return softmax_correct(x.ravel("K").reshape(x.shape))


def softmax_in_base_two(x, axis=-1):
    return softmax_correct(x * x.dtype.type(np.log(2)), axis)


def log_of_softmax(x, axis=-1):
    return np.log(softmax_correct(x, axis))


def softmax_on_last_axis_only(x, reduction_axis):
    if reduction_axis not in (-1, x.ndim - 1):
        raise NotImplementedError("only the last axis")
    return softmax_correct(x)


def softmax_ignoring_temperature(x, temperature=1):
    return softmax_correct(x)
