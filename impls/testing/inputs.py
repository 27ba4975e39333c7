"""Deterministic factories of arguments. Each takes the logits and the axis, and returns kwargs."""

from collections.abc import Callable

import numpy as np

from . import reference
from .accuracy import Expected, HighPrecisionArray, get_working_finfo, to_float64, to_high_precision

type Arguments = dict[str, object]
type ArgumentFactory = Callable[[np.ndarray, int], Arguments]

IGNORE_INDEX = -100
_SAMPLE_COUNT = 8


def _make_rng() -> np.random.Generator:
    return np.random.default_rng(1)


def _make_noise_like(x: np.ndarray) -> np.ndarray:
    return _make_rng().standard_normal(x.shape, np.float32).astype(x.dtype)


def _add_noise(x: np.ndarray, stddev: float) -> np.ndarray:
    return (x.astype(float) + stddev * _make_noise_like(x).astype(float)).astype(x.dtype)


@np.errstate(all="ignore")
def _apply_reference(
    function: Callable[[HighPrecisionArray], Expected], x: np.ndarray, axis: int
) -> np.ndarray:
    """Return the reference `function` of `x` along `axis`, in the dtype of `x`."""
    result = np.empty_like(x)
    rows = to_high_precision(np.moveaxis(x, axis, -1))
    np.moveaxis(result, axis, -1)[...] = to_float64(function(rows).value)
    return result


def _draw_labels(x: np.ndarray, axis: int) -> np.ndarray:
    return _make_rng().integers(x.shape[axis], size=np.moveaxis(x, axis, -1).shape[:-1])


def _draw_one_hot_labels(x: np.ndarray, axis: int) -> np.ndarray:
    """Return a boolean array of the shape of `x` that is True at the labels of `_draw_labels`."""
    return np.moveaxis(_draw_labels(x, axis)[..., None] == np.arange(x.shape[axis]), -1, axis)


def make_logits_operand(x: np.ndarray, axis: int) -> Arguments:
    return {"x": x}


def make_loss_operands(x: np.ndarray, axis: int) -> Arguments:
    return {"x": x, "target": _draw_labels(x, axis)}


def make_top_k_operands(x: np.ndarray, axis: int) -> Arguments:
    return {"x": x, "k": min(5, (x.shape[axis] + 1) // 2)}


def make_half_row_k(x: np.ndarray, axis: int) -> Arguments:
    return {"k": (x.shape[axis] + 1) // 2}


def make_sample_operands(x: np.ndarray, axis: int) -> Arguments:
    """Rows that `sample` rejects, which hold a NaN or only -inf, are replaced with zeros."""
    if not (is_valid := x.astype(float).max(axis, keepdims=True) > -np.inf).all():
        x = np.where(is_valid, x, np.zeros_like(x))
    return {"x": x, "rng": _make_rng().random(np.moveaxis(x, axis, -1).shape[:-1])}


def make_several_draws(x: np.ndarray, axis: int) -> Arguments:
    shape = (*np.moveaxis(x, axis, -1).shape[:-1], _SAMPLE_COUNT)
    return {"rng": _make_rng().random(shape), "num_samples": _SAMPLE_COUNT}


def make_per_row_filters(x: np.ndarray, axis: int) -> Arguments:
    """Draw `top_k`, `top_p`, `min_p` and `temperature` for each row."""
    rng, per_row_shape = np.random.default_rng(2), np.take(x, [0], axis).shape
    return {
        "top_k": rng.choice([0, 1, 3, 40], per_row_shape),
        "top_p": rng.choice([0.3, 0.9, 1], per_row_shape),
        "min_p": rng.choice([0, 0.05], per_row_shape),
        **make_per_row_temperatures(x, axis),
    }


def make_divergence_operands(x: np.ndarray, axis: int) -> Arguments:
    return {"x": x, "other": _add_noise(x, 1)}


def make_close_other_logits(x: np.ndarray, axis: int) -> Arguments:
    return {"other": _add_noise(x, 1e-2)}


def make_vjp_factory(
    output_name: str, forward: Callable[[HighPrecisionArray], Expected]
) -> ArgumentFactory:
    """Return a factory of a VJP's operands: the output of `forward`, and a random cotangent."""
    return lambda x, axis: {
        output_name: _apply_reference(forward, x, axis),
        "g": _make_noise_like(x),
    }


def make_constant_factory(**options: object) -> ArgumentFactory:
    return lambda x, axis: options


def make_causal_mask(x: np.ndarray, axis: int) -> Arguments:
    """A lower-triangular mask, stretched to the last two axes and broadcast over the others."""
    height, width = x.shape[-2] if x.ndim > 1 else 1, x.shape[-1]
    causal = np.arange(width) * height < np.arange(1, height + 1)[:, None] * width
    return {"where": causal.reshape(x.shape[-2:])}


def make_mask_keeping_labels(x: np.ndarray, axis: int) -> Arguments:
    """Mask a random fifth of the elements, but no row's label."""
    return {"where": _draw_one_hot_labels(x, axis) | (_make_rng().random(x.shape) < 0.8)}


def make_mask_keeping_maxima(x: np.ndarray, axis: int) -> Arguments:
    """Mask a random fifth of the elements, but no row's maximum."""
    is_below_max = x.astype(float) < x.astype(float).max(axis, keepdims=True)
    return {"where": ~is_below_max | (_make_rng().random(x.shape) < 0.8)}


def make_per_row_temperatures(x: np.ndarray, axis: int) -> Arguments:
    per_row_shape = np.take(x, [0], axis).shape
    return {"temperature": _make_rng().uniform(0.5, 2, per_row_shape).astype(np.float32)}


def make_working_dtype_option(x: np.ndarray, axis: int) -> Arguments:
    return {"dtype": get_working_finfo(x.dtype).dtype.name}


def make_output_buffer(x: np.ndarray, axis: int) -> Arguments:
    return {"out": np.zeros_like(x)}


def make_logsumexp_factors(x: np.ndarray, axis: int) -> Arguments:
    return {"b": _make_rng().uniform(0.5, 2, x.shape).astype(x.dtype)}


def make_class_weights(x: np.ndarray, axis: int) -> Arguments:
    return {"weight": _make_rng().uniform(0.5, 2, [x.shape[axis]]).astype(x.dtype)}


def make_partly_ignored_labels(x: np.ndarray, axis: int) -> Arguments:
    labels = _draw_labels(x, axis)
    labels.flat[4::5] = IGNORE_INDEX
    return {"target": labels, "ignore_index": IGNORE_INDEX}


def make_int32_labels(x: np.ndarray, axis: int) -> Arguments:
    return {"target": _draw_labels(x, axis).astype(np.int32)}


def make_soft_targets(x: np.ndarray, axis: int) -> Arguments:
    return {"target": _apply_reference(reference.softmax, _make_noise_like(x), axis)}


def make_one_hot_targets(x: np.ndarray, axis: int) -> Arguments:
    return {"target": _draw_one_hot_labels(x, axis).astype(x.dtype)}
