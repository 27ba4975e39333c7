"""The decompositions of the segment ops, from scatters and gathers. They read no value."""

from collections.abc import Sequence
from math import inf, nan
from typing import NamedTuple

from impls.core.namespace import ArrayNamespace
from impls.core.types import Array, DType
from impls.ops.common import TemperatureArgument
from impls.ops.targets import align_with_axis


class _Segments:
    """Reduces arrays along axis 0. An element whose id is out of range joins one extra segment."""

    def __init__(
        self, xp: ArrayNamespace, ids: Array, num_segments: int | None, axis: int, keeps_ids: bool
    ) -> None:
        self.xp, self._axis, self._indices = xp, axis, xp.make_indices(ids.shape[0], ids)
        # Without x64, JAX's indices are int32, in which a large uint32 would be negative.
        is_wider = ids.dtype == xp.uint32 and self._indices.dtype == xp.int32
        ids = ids if is_wider else xp.astype(ids, self._indices.dtype)
        element_count = ids.shape[0]
        self._is_valid = ids >= 0
        is_unbounded = type(num_segments) is int and num_segments > xp.iinfo(ids.dtype).max
        if num_segments is not None and not is_unbounded:
            self._is_valid = self._is_valid & (
                ids < (xp.uint32(num_segments) if is_wider else num_segments)
            )
        if num_segments is None or not (keeps_ids or num_segments <= element_count):
            # Empty segments would take most of the memory.
            ids, num_segments = xp.searchsorted(ids[xp.argsort(ids)], ids), element_count
        self.ids, self._count = xp.where(self._is_valid, ids, num_segments), num_segments + 1

    def load(self, array: Array, dtype: DType, dropped_value: float) -> Array:
        array = self.xp.moveaxis(self.xp.astype(array, dtype), self._axis, 0)
        return self.xp.where(align_with_axis(self._is_valid, 0, array.ndim), array, dropped_value)

    def store(self, array: Array, dtype: DType) -> Sequence[Array]:
        return [self.xp.astype(self.xp.moveaxis(array, 0, self._axis), dtype)]

    def load_temperature(self, temperature: TemperatureArgument, like: Array) -> Array | float:
        """One that could not be validated becomes NaN if it is invalid."""
        xp = self.xp
        if not hasattr(temperature, "ndim"):
            return temperature
        array: Array = temperature
        array = xp.moveaxis(array[*[None] * (like.ndim - array.ndim), ...], self._axis, 0)
        is_valid, array = (array > 0) & (array < inf), xp.astype(array, like.dtype)
        limits = xp.finfo(like.dtype)
        return xp.where(is_valid, xp.clip(array, limits.tiny, limits.max), nan)

    def find_max(self, values: Array, lowest: float) -> Array:
        return self.xp.max_segments(values, self.ids, self._count, lowest)

    def find_first(self, is_set: Array) -> Array:
        """Clear all but the first True in each segment."""
        ranks = align_with_axis(-self._indices, 0, is_set.ndim)
        lowest = self.xp.iinfo(ranks.dtype).min
        return ranks == self.find_max(self.xp.where(is_set, ranks, lowest), lowest)[self.ids]

    def sum(self, terms: Array) -> Array:
        """The error does not grow with a segment's size."""
        xp, arguments = self.xp, (self.ids, self._count)
        if terms.dtype != xp.float64:
            return xp.sum_segments(terms, *arguments)
        # Adding `offset` rounds the terms to a grid on which their sum is exact.
        offset = 4 * xp.sum_segments(abs(terms), *arguments)[self.ids]
        offset = xp.where(offset < inf, offset, 0)
        high = (terms + offset) - offset
        low = xp.where(offset == 0, 0, terms - high)
        return xp.sum_segments(high, *arguments) + xp.sum_segments(low, *arguments)


class _Shifted(NamedTuple):
    z: Array
    """(x - max) / temperature."""
    max: Array
    excess: Array
    """Each segment's sum of exp(z), without the 1 of its first maximum."""


def _shift_logits(segments: _Segments, x: Array, temperature: TemperatureArgument) -> _Shifted:
    """The shift is differentiated too, and the first maximum's z is a constant. Autodiff then keeps
    the gradient of a confident element, which would otherwise cancel."""
    xp, ids, temperature = segments.xp, segments.ids, segments.load_temperature(temperature, x)
    maxima = segments.find_max(x, -inf)
    is_masked = (x == -inf) | ((maxima[ids] == inf) & (x < inf))
    is_first_max = segments.find_first(x == maxima[ids])
    finite_x = xp.where(is_masked, 0, xp.subtract_infinities(x))
    offsets = segments.sum(xp.where(is_first_max, finite_x, 0))
    offset = xp.where(is_masked, 0, offsets[ids])
    # A difference can overflow although its quotient by a temperature above 1 does not.
    prescale = 1 - 0.75 * (temperature > 1)
    prescale = xp.astype(prescale, x.dtype) if hasattr(prescale, "dtype") else prescale
    z = (finite_x * prescale - offset * prescale) / (temperature * prescale)
    z = xp.where(is_masked, -inf, xp.where(is_first_max, 0, z))
    excess = segments.sum(xp.where(is_first_max, 0, xp.exp(z))) + 0 * temperature
    return _Shifted(z, xp.where(xp.isinf(maxima), maxima, 0) + offsets, excess)


def decompose_normalizer(
    is_log: bool,
    xp: ArrayNamespace,
    x: Array,
    segment_ids: Array,
    num_segments: int | None,
    axis: int,
    temperature: TemperatureArgument,
    dtype: object,
) -> Sequence[Array]:
    dtype = x.dtype if dtype is None else xp.parse_dtype(dtype)
    segments = _Segments(xp, segment_ids, num_segments, axis, keeps_ids=False)
    x = segments.load(x, xp.get_working_dtype(x.dtype, dtype), -inf)
    z, _, excess = _shift_logits(segments, x, temperature)
    if not is_log:
        return segments.store(xp.exp(z) / (1 + excess)[segments.ids], dtype)
    log_total = xp.log1p(excess)[segments.ids]
    is_masked = (z == -inf) & ~xp.isnan(log_total)  # so that autodiff ignores its gradient
    return segments.store(xp.where(is_masked, -inf, z - log_total), dtype)


def decompose_logsumexp(
    xp: ArrayNamespace, x: Array, segment_ids: Array, num_segments: int, axis: int, dtype: object
) -> Sequence[Array]:
    dtype = x.dtype if dtype is None else xp.parse_dtype(dtype)
    segments = _Segments(xp, segment_ids, num_segments, axis, keeps_ids=True)
    x = segments.load(x, xp.get_working_dtype(x.dtype, dtype), -inf)
    _, maxima, excess = _shift_logits(segments, x, 1.0)
    return segments.store((maxima + xp.log1p(excess))[:-1], dtype)


def decompose_vjp(
    is_log: bool,
    xp: ArrayNamespace,
    output: Array,
    g: Array,
    segment_ids: Array,
    num_segments: int | None,
    axis: int,
    temperature: TemperatureArgument,
) -> Sequence[Array]:
    """As in `softmax_vjp`, a second iteration subtracts the rounding error of the first."""
    dtype = xp.get_working_dtype(output.dtype, g.dtype)
    result_dtype, masked_value = (
        dtype if g.dtype != output.dtype else g.dtype,
        -inf if is_log else 0,
    )
    segments = _Segments(xp, segment_ids, num_segments, axis, keeps_ids=False)
    g = segments.load(xp.broadcast_to(g, output.shape), dtype, 0)
    output = segments.load(output, dtype, masked_value)
    y, is_masked = xp.exp(output) if is_log else output, output == masked_value
    for _ in range(2):
        g = xp.where(is_masked, 0, g)
        g = (
            g - y * segments.sum(g)[segments.ids]
            if is_log
            else g - segments.sum(y * g)[segments.ids]
        )
    g = xp.where(is_masked, 0, g) / segments.load_temperature(temperature, g)
    return segments.store(g if is_log else y * g, result_dtype)
