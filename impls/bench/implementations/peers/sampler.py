"""An optimized NumPy sampler, which sorts only the elements that a filter needs sorted."""

import math
from functools import partial

import numpy as np

from ....testing import UnsupportedError
from ...harness.timing import Call

_MIN_ROW_BY_ROW_LENGTH = 256
"""Shorter rows are sampled together, because a Python loop over them would dominate."""


def bind_sample(
    axis: int,
    x: np.ndarray,
    uniforms: np.ndarray,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    num_samples: int | None = None,
    return_log_prob: bool = False,
) -> Call:
    if np.ndim(temperature):
        raise UnsupportedError("has no per-row parameters")
    rows = np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis])
    is_plain = (top_k, top_p, min_p, num_samples, return_log_prob) == (0, 1, 0, None, False)
    if rows.shape[1] < _MIN_ROW_BY_ROW_LENGTH and is_plain:
        return lambda: _sample_rows(rows, uniforms.ravel(), temperature).reshape(uniforms.shape)
    if rows.shape[1] < _MIN_ROW_BY_ROW_LENGTH < len(rows):
        raise UnsupportedError("has no options for many short rows")
    sample_row = partial(_sample_row, temperature, top_k, top_p, min_p, return_log_prob)
    draws = uniforms.reshape(len(rows), -1) if num_samples else uniforms.ravel()

    def sample() -> np.ndarray | tuple[np.ndarray, ...]:
        results = zip(*map(sample_row, rows, draws, strict=True), strict=True)
        outputs = tuple(np.reshape(values, uniforms.shape) for values in results)
        return outputs if return_log_prob else outputs[0]

    return sample


def _compute_weights(x: np.ndarray, temperature: float) -> np.ndarray:
    """Return unnormalized probabilities whose maximum is 1."""
    z = np.subtract(x, x.max(-1, keepdims=True), dtype=np.promote_types(x.dtype, np.float32))
    if temperature != 1:
        z *= 1 / temperature
    return np.exp(z, out=z)


def _sample_rows(rows: np.ndarray, uniforms: np.ndarray, temperature: float) -> np.ndarray:
    cumulative = _compute_weights(rows, temperature).cumsum(-1)
    return (cumulative <= uniforms[:, None] * cumulative[:, -1:]).sum(-1)


def _sample_row(
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    return_log_prob: bool,
    x: np.ndarray,
    uniforms: np.ndarray,
) -> tuple[np.ndarray, ...]:
    kept = None
    if 0 < top_k < len(x):
        kept = np.flatnonzero(x >= np.partition(x, -top_k)[-top_k])
    elif min_p and top_p == 1:
        kept = np.flatnonzero(x >= float(x.max()) + temperature * math.log(min_p))
    weights = _compute_weights(x if kept is None else x[kept], temperature)
    if top_p < 1:
        total = float(weights.sum())
        # Smaller weights sum to less than 1 - top_p, so they cannot be in the nucleus.
        nucleus = np.flatnonzero(weights >= (1 - top_p) * total / len(weights))
        descending = np.sort(weights[nucleus])[::-1]
        last_rank = descending[:-1].cumsum(dtype=float).searchsorted(top_p * total)
        nucleus = nucleus[weights[nucleus] >= descending[last_rank]]
        kept, weights = nucleus if kept is None else kept[nucleus], weights[nucleus]
    cumulative = (weights * (weights >= min_p) if min_p else weights).cumsum(dtype=float)
    selected = cumulative.searchsorted(uniforms * cumulative[-1], "right")
    indices = selected if kept is None else kept[selected]
    return (indices, np.log(weights[selected] / cumulative[-1])) if return_log_prob else (indices,)
