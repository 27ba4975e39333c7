"""`segment_softmax`, `segment_log_softmax` and `segment_logsumexp`, whose rows differ in size."""

from functools import partial
from math import inf

from impls.core.autodiff import differentiate_decomposition
from impls.core.namespace import ArrayNamespace
from impls.core.parameters import Logits, OutputGradient, SegmentCount, SegmentIds
from impls.core.schema import Gradients, OpSchema, Output
from impls.core.types import Array
from impls.ops.common import DTYPE, SINGLE_AXIS, TEMPERATURE, TemperatureArgument
from impls.ops.segment_formulas import decompose_logsumexp, decompose_normalizer, decompose_vjp


def _differentiate_softmax(
    xp: ArrayNamespace,
    grad_out: Array,
    out: Array,
    segment_ids: Array,
    num_segments: int | None,
    axis: int,
    temperature: TemperatureArgument,
) -> Gradients:
    arguments = (out, grad_out, segment_ids, num_segments, axis, temperature)
    yield "x", (dx := xp.call_op("segment_softmax_vjp", arguments))
    yield "temperature", -xp.widen(dx) * xp.log(xp.where(out == 0, 1, xp.widen(out)))


def _differentiate_log_softmax(
    xp: ArrayNamespace,
    grad_out: Array,
    out: Array,
    segment_ids: Array,
    num_segments: int | None,
    axis: int,
    temperature: TemperatureArgument,
) -> Gradients:
    arguments = (out, grad_out, segment_ids, num_segments, axis, temperature)
    yield "x", (dx := xp.call_op("segment_log_softmax_vjp", arguments))
    yield "temperature", -xp.widen(dx) * xp.replace_inf_with_zero(out)


def _differentiate_logsumexp(
    xp: ArrayNamespace,
    grad_result: Array,
    x: Array,
    segment_ids: Array,
    num_segments: int,
    axis: int,
) -> Gradients:
    y = xp.ops.segment_softmax(x, segment_ids, num_segments, axis)
    if num_segments == 0:
        yield "x", y
        return
    # An id that could not raise has the probability 0, whichever gradient it gets.
    ids = xp.astype(segment_ids, xp.make_indices(0, x).dtype)
    g = xp.take_slices(xp.widen(grad_result), xp.clip(ids, 0, num_segments - 1), axis)
    yield "x", y * xp.where(y == 0, 0, g)


_DIMS = "*batch elements"
_X, _OUTPUTS = Logits("x", _DIMS), [Output("out", _DIMS)]
_SEGMENTS = (SegmentIds("segment_ids", "elements"), SegmentCount("num_segments"), SINGLE_AXIS)


def _make_vjp_schema(name: str, output_name: str, is_log: bool) -> OpSchema:
    return OpSchema(
        name,
        (Logits(output_name, _DIMS), OutputGradient("g", _DIMS), *_SEGMENTS, TEMPERATURE),
        _OUTPUTS,
        differentiate_decomposition,
        decomposition=partial(decompose_vjp, is_log),
        is_internal=True,
    )


SCHEMAS = (
    OpSchema(
        "segment_softmax",
        (_X, *_SEGMENTS, TEMPERATURE, DTYPE),
        _OUTPUTS,
        _differentiate_softmax,
        decomposition=partial(decompose_normalizer, False),
    ),
    OpSchema(
        "segment_log_softmax",
        (_X, *_SEGMENTS, TEMPERATURE, DTYPE),
        _OUTPUTS,
        _differentiate_log_softmax,
        decomposition=partial(decompose_normalizer, True),
    ),
    OpSchema(
        "segment_logsumexp",
        (_X, *_SEGMENTS, DTYPE),
        [Output("result", "*batch segments", empty_value=-inf)],
        _differentiate_logsumexp,
        decomposition=decompose_logsumexp,
    ),
    _make_vjp_schema("segment_softmax_vjp", "y", is_log=False),
    _make_vjp_schema("segment_log_softmax_vjp", "log_y", is_log=True),
)
