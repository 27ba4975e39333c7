"""`top_log_probs`, `sample` and `sampling_mask`, which select elements of each row."""

from math import nan

import numpy as np

from impls.core.dtypes import INT64, has_float_dtype
from impls.core.namespace import ArrayNamespace
from impls.core.parameters import (
    Count,
    ProbabilityThreshold,
    SampleCount,
    SamplingTemperature,
    SelectionLogits,
    TopKParameter,
    UniformSamples,
    WideFlag,
)
from impls.core.schema import Gradients, OpSchema, Output
from impls.core.spec import INVALID_INDEX
from impls.core.types import Arguments, Array
from impls.ops.common import DTYPE, SINGLE_AXIS, TEMPERATURE, WHERE, TemperatureArgument
from impls.ops.softmax import differentiate_log_softmax


def _differentiate_top_log_probs(
    xp: ArrayNamespace,
    grad_log_probs: Array,
    x: Array,
    axis: int,
    temperature: TemperatureArgument,
    where: Array | None,
    indices: Array,
) -> Gradients:
    log_y = xp.ops.log_softmax(xp.widen(x), axis, temperature=temperature, where=where)
    grad_log_y = xp.scatter(xp.widen(grad_log_probs), indices, axis, x.shape)
    yield from differentiate_log_softmax(xp, grad_log_y, None, log_y, None, axis, temperature)


def _differentiate_sample(
    xp: ArrayNamespace,
    grad_log_probs: Array,
    x: Array,
    rng: Array,
    axis: int,
    temperature: TemperatureArgument,
    where: Array | None,
    top_k: Array | None,
    top_p: Array | None,
    min_p: Array | None,
    num_samples: int | None,
    indices: Array,
) -> Gradients:
    """The draws and the set of elements that the filters keep are constants."""
    is_kept = xp.call_op("sampling_mask", (x, axis, temperature, where, top_k, top_p, min_p))
    temperature = temperature + (temperature == 0)  # one element is kept then, whatever the divisor
    if num_samples is None:
        per_row_shape = [1 if i == axis % x.ndim else size for i, size in enumerate(x.shape)]
        grad_log_probs, indices = (
            item.reshape(per_row_shape) for item in (grad_log_probs, indices)
        )
    indices = xp.where(indices == INVALID_INDEX, 0, indices)
    yield from _differentiate_top_log_probs(
        xp, grad_log_probs, x, axis, temperature, is_kept, indices
    )
    for name, value in {"rng": rng, "top_k": top_k, "top_p": top_p, "min_p": min_p}.items():
        yield name, xp.zeros_like(value) if hasattr(value, "dtype") else None


def _check_indices(indices: np.ndarray, arguments: Arguments) -> None:
    if not indices.size or indices.item(first := indices.argmin()) != INVALID_INDEX:
        return
    has_sample_axis = arguments[_SAMPLE.positions["num_samples"]] is not None
    row = ", ".join(
        map(str, np.unravel_index(first, indices.shape)[: indices.ndim - has_sample_axis])
    )
    raise ValueError(
        f"nothing can be drawn from {f'row {row} of x' if row else 'x'}: it holds a NaN, or no "
        "unmasked element above -inf"
        + (", or its draw in rng is not from 0 up to 1" if has_float_dtype(arguments[1]) else "")
    )


_X = SelectionLogits("x", "*batch classes")

_SAMPLING_OPTIONS = (
    SINGLE_AXIS,
    SamplingTemperature("temperature"),
    WHERE,
    TopKParameter("top_k"),
    ProbabilityThreshold("top_p", neutral_value=1),
    ProbabilityThreshold("min_p", neutral_value=0),
)
_SAMPLE = OpSchema(
    "sample",
    (
        _X,
        UniformSamples("rng", "*batch"),
        *_SAMPLING_OPTIONS,
        SampleCount("num_samples"),
        WideFlag("return_log_prob"),
    ),
    [
        Output("log_probs", "*batch", empty_value=nan, only_if="return_log_prob"),
        Output("indices", "*batch", empty_value=INVALID_INDEX, dtype=INT64),
    ],
    _differentiate_sample,
    check_results=_check_indices,
)

SCHEMAS = (
    OpSchema(
        "top_log_probs",
        (_X, Count("k"), SINGLE_AXIS, TEMPERATURE, WHERE, DTYPE),
        [Output("log_probs", "*batch k"), Output("indices", "*batch k", dtype=INT64)],
        _differentiate_top_log_probs,
    ),
    _SAMPLE,
    OpSchema(
        "sampling_mask",
        (_X, *_SAMPLING_OPTIONS),
        [Output("mask", "*batch classes", dtype=np.dtype(bool))],
    ),
)
