"""Converts what callers pass to the few types that specs are built from, one step at a time."""

from collections.abc import Callable, Sequence
from functools import partial
from math import isnan

import numpy as np

from impls.core.dtypes import has_float_dtype
from impls.core.libraries import is_data_array, is_jax_array, is_masked_array
from impls.core.parameters import ArrayParameter, Mask, SampleCount, UniformSamples
from impls.core.schema import OpSchema
from impls.core.spec import PER_ELEMENT, ROW_PARAMETER, OpSpec
from impls.core.types import Arguments, broadcast_shapes
from impls.dispatch.adapter import Adapter, ArgumentTypes, OpDispatcher
from impls.dispatch.alignment import align_arguments, get_reduced_axes, has_labels

type Converter = Callable[[Arguments], Arguments]


def make_converter(
    dispatcher: OpDispatcher, adapter: Adapter, types: ArgumentTypes
) -> Converter | None:
    """Return the next conversion step for arguments of `types`, or None if they are canonical."""
    schema = dispatcher.schema
    arrays = schema.find_parameters(ArrayParameter)
    labeled = [position for position in arrays if has_labels(types[position])]
    if len(labeled) > 1 and labeled[0] == 0:
        return partial(align_arguments, schema, labeled[1:])
    if data_arrays := [position for position in labeled if is_data_array(types[position])]:
        return partial(_unwrap_data_arrays, data_arrays)
    masked = [position for position in arrays if is_masked_array(types[position])]
    masked = masked if adapter.is_canonical_array(np.ndarray) else []
    rejected = [
        position
        for position, parameter in enumerate(schema.parameters)
        if position not in masked and not adapter.is_canonical(parameter, types[position])
    ]
    if rejected:
        generators = schema.find_parameters(UniformSamples).keys()
        steps = [(position, position in generators) for position in rejected]
        return partial(_convert_arguments, dispatcher, adapter, steps)
    return partial(_merge_masks, schema, masked) if masked else None


def _unwrap_data_arrays(positions: Sequence[int], arguments: Arguments) -> Arguments:
    return [value.data if i in positions else value for i, value in enumerate(arguments)]


def _convert_arguments(
    dispatcher: OpDispatcher,
    adapter: Adapter,
    steps: Sequence[tuple[int, bool]],
    arguments: Arguments,
) -> Arguments:
    """Each step is a position, and whether its argument may be a random generator."""
    converted = list(arguments)
    for position, may_be_generator in steps:
        value = converted[position]
        if may_be_generator and not has_float_dtype(value):
            converted = draw_samples(dispatcher, adapter, position, converted)
        else:
            parameter = dispatcher.schema.parameters[position]
            converted[position] = adapter.convert(parameter, value, converted[0])
    return converted


def draw_samples(
    dispatcher: OpDispatcher, adapter: Adapter, position: int, arguments: Arguments
) -> list[object]:
    """Replace the generator, seed or key at `position` with a uniform sample for each draw."""
    replaced, x, rng = list(arguments), arguments[0], arguments[position]
    axes = get_reduced_axes(dispatcher.schema, arguments)
    shape = tuple([size for axis, size in enumerate(x.shape) if axis not in axes])
    first = rng[0] if isinstance(rng, list | tuple) and rng else rng
    if hasattr(first, "dtype") and is_jax_array(type(first)):  # a key, which only JAX can draw from
        adapter = dispatcher.select_adapter("auto", (type(first),))
    count = arguments[dispatcher.schema.positions["num_samples"]]
    row_shape = () if count is None else (SampleCount("num_samples").validate(count),)
    replaced[position] = adapter.draw_uniform(rng, shape, row_shape, x)
    return replaced


def count_segments(dispatcher: OpDispatcher, arguments: Arguments) -> Arguments:
    """Replace `num_segments=None` with the largest id plus 1."""
    schema, replaced = dispatcher.schema, list(arguments)
    ids = arguments[schema.positions["segment_ids"]]
    values = dispatcher.select_adapter("auto", (type(ids),)).read_values(ids)
    if values is None:
        raise TypeError(
            f"{schema.name} needs num_segments, since segment_ids is traced, lazy or on a device"
        )
    replaced[schema.positions["num_segments"]] = int(values.max(initial=0)) + bool(values.size)
    return replaced


def move_axis_last(
    schema: OpSchema, adapter: Adapter, spec: OpSpec, arguments: Arguments
) -> Arguments:
    """Return the same call along `axis=-1`."""
    moved, order = (
        list(arguments),
        [*(i for i in range(spec.ndim) if i not in spec.axes), *spec.axes],
    )
    for operand in spec.inputs:
        if operand.layout in (PER_ELEMENT, ROW_PARAMETER) and operand.position is not None:
            array = arguments[operand.position]
            if array.ndim <= spec.ndim:  # otherwise, validation rejects it
                padded = array[*[None] * (spec.ndim - array.ndim), ...]
                moved[operand.position] = adapter.permute_axes(padded, order)
    moved[schema.positions["axis"]] = -1
    return moved


def _merge_masks(schema: OpSchema, positions: Sequence[int], arguments: Arguments) -> Arguments:
    """Move the masks of the `numpy.ma` arrays at `positions` into the op's `where`."""
    merged = list(arguments)
    for position in positions:
        merged[position] = np.asarray(arguments[position].data)
    arrays, masks = schema.find_parameters(ArrayParameter), schema.find_parameters(Mask)
    for position in positions:
        if not np.ma.is_masked(arguments[position]):
            continue
        if not masks or not arrays[position].accepts_masked:
            raise TypeError(
                f"{arrays[position].name} has masked elements, which {schema.name} does not support"
            )
        [(mask_position, mask)] = masks.items()
        is_unmasked = ~np.ma.getmaskarray(arguments[position])
        if (where := merged[mask_position]) is not None:
            mask.check_dtype(where)
            shape = tuple(1 if isnan(size) else size for size in where.shape)  # NaN in Dask
            broadcast_shapes(mask.name, shape, is_unmasked.shape)
            is_unmasked = where & is_unmasked
        merged[mask_position] = is_unmasked
    return merged
