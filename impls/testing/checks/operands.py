"""The operands and options of a call, made from its logits.

Unlike `inputs`, these avoid every value on which libraries follow different conventions.
"""

from itertools import combinations

import numpy as np

from .. import inputs, reference, segments
from ..accuracy import get_finfo, to_float64
from ..inputs import ArgumentFactory, Arguments, make_constant_factory
from .patterns import make_block_masks, make_noise

LARGEST_FLOAT32_DRAW = 1 - 2.0**-24


def _get_batch_shape(x: np.ndarray, axis: int) -> tuple[int, ...]:
    return np.moveaxis(x, axis, -1).shape[:-1]


def make_cotangent(output: np.ndarray, seed: int = 0, axis: int = -1) -> np.ndarray:
    """Return random values. They are 0 where `output` is infinite: libraries disagree there."""
    g = np.array(make_noise(output.shape, seed + 1) + 0.25)
    if output.ndim == 0:
        g[...] = -1.75
    elif output.ndim == 1:  # a row's cotangent times a large finite mask must not overflow
        g = np.tanh(g)
    elif output.itemsize > 2:  # a long sum that misses an end must differ by more than its rounding
        np.moveaxis(g, axis, -1)[..., [0, -1]] *= max(1, output.shape[axis] / 64)
    return np.where(np.isinf(to_float64(output)), 0, g).astype(output.dtype)


def make_labels(x: np.ndarray, axis: int) -> Arguments:
    """Return random labels, mixed with the last class, the first class and the largest logit's."""
    length, batch_shape = x.shape[axis], _get_batch_shape(x, axis)
    labels = np.random.default_rng(1).integers(length, size=batch_shape).reshape(-1)
    labels[0::5], labels[3::5] = length - 1, 0
    labels[1::5] = np.reshape(x.argmax(axis), -1)[1::5]
    return {"target": labels.reshape(batch_shape)}


def make_draws(x: np.ndarray, axis: int, seed: int, num_samples: int | None = None) -> Arguments:
    """Return uniform numbers that are exact in float32, so that a conversion cannot give 1."""
    shape = _get_batch_shape(x, axis) + ((num_samples,) if num_samples else ())
    draws = np.random.default_rng([seed, x.size]).random(shape, np.float32)
    return {"rng": np.array(draws, np.float64)}


def make_constant_draws(value: float) -> ArgumentFactory:
    return lambda x, axis: {"rng": np.full(_get_batch_shape(x, axis), value)}


@np.errstate(all="ignore")
def make_operands(function: str, x: np.ndarray, axis: int, seed: int) -> Arguments:
    if function.endswith("_vjp"):
        is_log = function.startswith("log")
        rows = np.moveaxis(to_float64(x), axis, -1)
        output = (reference.log_softmax if is_log else reference.softmax)(rows).value
        y = np.moveaxis(to_float64(output), -1, axis).astype(x.dtype)
        return {"log_y" if is_log else "y": y, "g": make_cotangent(y, seed, axis)}
    if function.startswith(("cross_entropy", "log_probs")):
        return {"x": x, **make_labels(x, axis)}
    if function in segments.FUNCTIONS:
        return segments.make_operands(x, axis)
    if function == "sample":
        return {"x": x, **make_draws(x, axis, seed)}
    if function == "kl_divergence":
        return inputs.make_divergence_operands(x, axis)
    return inputs.make_top_k_operands(x, axis) if function == "top_log_probs" else {"x": x}


def _make_layer_weights(class_count: int, feature_count: int, dtype: np.dtype) -> np.ndarray:
    """Return random weights. With 8 features or more, the first four shape a row's logits.

    They add an offset, a ramp, and a spike at the last and at the first class.
    """
    w = make_noise((class_count, feature_count), 2) / np.sqrt(feature_count)
    if feature_count >= 8:
        index = np.arange(class_count)
        columns = [index >= 0, index / class_count, index == class_count - 1, index == 0]
        w[:, :4] = np.transpose(columns)
    return w.astype(dtype)


def make_linear_operands(function: str, x: np.ndarray, logits: np.ndarray) -> Arguments:
    """Only the shape and dtype of `logits` are used. A second layer has one more feature."""
    class_count, feature_count = logits.shape[-1], x.shape[-1]
    layer = {"x": x, "w": _make_layer_weights(class_count, feature_count, x.dtype)}
    if function != "linear_kl_divergence":
        return layer | make_labels(logits, -1)
    other_x = np.pad(to_float64(x), [(0, 0), (0, 1)])
    return layer | {
        "other_x": (other_x + make_noise(other_x.shape, 5) / 2).astype(x.dtype),
        "other_w": _make_layer_weights(class_count, feature_count + 1, x.dtype),
    }


@np.errstate(over="ignore")
def move_masked_labels(arguments: Arguments, x: np.ndarray, axis: int) -> Arguments:
    """Unmask the maximum of a fully masked row, and move each masked label to a maximum."""
    logits = to_float64(x)
    changes: Arguments = {}
    if isinstance(where := arguments.get("where"), np.ndarray):
        is_empty = ~(where & (logits > -np.inf)).any(axis, keepdims=True)
        if is_empty.any():
            where = changes["where"] = where | is_empty & (
                logits == logits.max(axis, keepdims=True)
            )
        logits = np.where(where, logits, -np.inf)
    target = arguments.get("target")
    if isinstance(target, np.ndarray) and target.ndim < x.ndim:
        is_ignored = target == arguments.get("ignore_index")
        indices = np.expand_dims(np.where(is_ignored, 0, target), axis)
        depth = logits.max(axis, keepdims=True) - np.take_along_axis(logits, indices, axis)
        is_masked = (depth.squeeze(axis) > float(get_finfo(x.dtype).max) / 4) & ~is_ignored
        changes["target"] = np.where(is_masked, logits.argmax(axis), target).astype(target.dtype)
    return changes


def unmask_segments(x: np.ndarray, ids: np.ndarray, axis: int) -> Arguments:
    """Set the first element of each fully masked segment to its row's maximum."""
    x = x.copy()
    rows, order = np.moveaxis(x, axis, -1), np.argsort(ids, kind="stable")
    starts = np.unique(ids[order], return_index=True)[1]
    maxima = np.maximum.reduceat(to_float64(rows)[..., order], starts, -1)
    row_max, first = maxima.max(-1, keepdims=True), order[starts]
    is_masked = row_max / 4 - maxima / 4 > float(get_finfo(x.dtype).max) / 16
    rows[..., first] = np.where(is_masked, row_max.astype(x.dtype), rows[..., first])
    return {"x": x}


def make_where(x: np.ndarray, axis: int) -> Arguments:
    rows = np.moveaxis(x, axis, -1)
    masks = make_block_masks((rows.size // x.shape[axis], x.shape[axis]))
    return {"where": np.moveaxis(masks.reshape(rows.shape), -1, axis)}


def make_unrelated_other(x: np.ndarray, axis: int) -> Arguments:
    """Return logits with another maximum at another index, and no mask."""
    other = np.roll(np.nan_to_num(to_float64(x), neginf=0), 1, axis)
    return {"other": (other + make_noise(x.shape, 3) + 150).astype(x.dtype)}


def make_unnormalized_targets(x: np.ndarray, axis: int) -> Arguments:
    """The loss is summed, because libraries divide the mean by different numbers here."""
    target = np.random.default_rng(1).random(x.shape) / x.shape[axis]
    return {"target": target.astype(x.dtype), "reduction": "sum"}


def _make_ignore_index_factory(ignore_index: int, period: int) -> ArgumentFactory:
    def make_arguments(x: np.ndarray, axis: int) -> Arguments:
        labels = np.array(make_labels(x, axis)["target"])
        labels.flat[period - 1 :: period] = ignore_index
        return {"target": labels, "ignore_index": ignore_index}

    return make_arguments


def _make_bias(x: np.ndarray, axis: int) -> Arguments:
    return {"bias": make_noise((x.shape[axis],), 4).astype(x.dtype)}


def _make_other_bias(x: np.ndarray, axis: int) -> Arguments:
    return {"other_bias": make_noise((x.shape[axis],), 6).astype(x.dtype)}


def _select_top(count: int) -> ArgumentFactory:
    return lambda x, axis: {"k": min(count, x.shape[axis])}


def _filter_top_k(count: int) -> ArgumentFactory:
    return lambda x, axis: {"top_k": min(count, x.shape[axis])}


_TEMPERATURE = make_constant_factory(temperature=0.7)
_SMOOTHING = make_constant_factory(label_smoothing=0.1)
_SUM, _NONE = (make_constant_factory(reduction=name) for name in ("sum", "none"))
_IGNORE_INDEX = _make_ignore_index_factory(-100, 3)
_OTHER_IGNORE_INDICES = [(_make_ignore_index_factory(0, 4),), (_make_ignore_index_factory(-1, 2),)]
_LOSS_OPTIONS = [_IGNORE_INDEX, inputs.make_class_weights, _SMOOTHING, _NONE, _SUM]
_SOFTCAP = make_constant_factory(softcap=2.5)
_Z_LOSS = make_constant_factory(z_loss=0.05)
_ENTROPY = make_constant_factory(return_entropy=True)
_TOP_P = make_constant_factory(top_p=0.7)
_LOG_PROB = make_constant_factory(return_log_prob=True)
_NUM_SAMPLES = make_constant_factory(num_samples=3)
_INCOMPATIBLE_PAIRS = [{_SUM, _NONE}, {_SMOOTHING, make_where}]


def list_option_sets(function: str) -> list[tuple[ArgumentFactory, ...]]:
    """Return each option alone, each pair of options, and boundary values."""
    if function in ("naive_softmax", "segment_logsumexp"):
        return []
    if function == "logsumexp":
        keepdims = make_constant_factory(keepdims=True)
        return _add_pairs([make_where, inputs.make_logsumexp_factors, keepdims])
    options = [_TEMPERATURE]
    others: list[tuple[ArgumentFactory, ...]] = [
        (make_constant_factory(temperature=0.05),),
        (make_constant_factory(temperature=20.0),),
        (inputs.make_per_row_temperatures,),
    ]
    if not (function.endswith("_vjp") or function in segments.FUNCTIONS):
        options.append(_make_bias if function.startswith("linear") else make_where)
    if "cross_entropy" in function:
        options += [*_LOSS_OPTIONS, _SOFTCAP, _Z_LOSS]
        others += [*_OTHER_IGNORE_INDICES, (_make_ignore_index_factory(-100, 1), _SUM)]
    elif function in ("log_probs", "linear_log_probs"):
        options += [_IGNORE_INDEX, _SOFTCAP, _ENTROPY]
        others += [*_OTHER_IGNORE_INDICES, tuple(options)]
    elif function == "linear_kl_divergence":
        options += [_make_other_bias, _SOFTCAP, _NONE, _SUM]
    elif function in ("softmax", "log_softmax"):
        options.append(make_constant_factory(return_logsumexp=True))
    elif function == "top_log_probs":
        others += [(_select_top(count),) for count in (1, 33, 200)]
    elif function in ("sample", "sampling_mask"):
        options += [_filter_top_k(4), _TOP_P, make_constant_factory(min_p=0.2)]
        others += [(_filter_top_k(count),) for count in (0, 1, 200)]
        others += [(make_constant_factory(top_p=value),) for value in (0.0, 1e-6, 0.99, 1.0)]
    if function == "sample":
        others += [(_NUM_SAMPLES,), (_LOG_PROB,), (_LOG_PROB, _TOP_P), (_LOG_PROB, _TEMPERATURE)]
        others += [(_NUM_SAMPLES, _LOG_PROB, *options)]
    return _add_pairs(options) + others


def _add_pairs(options: list[ArgumentFactory]) -> list[tuple[ArgumentFactory, ...]]:
    pairs = [pair for pair in combinations(options, 2) if set(pair) not in _INCOMPATIBLE_PAIRS]
    return [*((option,) for option in options), *pairs]
