"""Aligns pandas and xarray arguments with a labeled `x` by their labels, not by position."""

import reprlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from impls.core.conversion import convert_to_numpy
from impls.core.libraries import is_data_array, is_pandas
from impls.core.parameters import ArrayParameter, normalize_axes
from impls.core.schema import OpSchema
from impls.core.spec import PER_CLASS, PER_ELEMENT, ROW_PARAMETER, ROW_VECTOR, SHARED
from impls.core.types import Arguments, Array, Axes

type Labeled = Any
"""A pandas Series or DataFrame, or an xarray DataArray. Neither library is a dependency."""
type Index = Any
"""A pandas Index."""
type _BoundDims = dict[str, tuple[Hashable, Index | None]]
"""For a named dimension of an op: the xarray dim and the labels that it first had."""

_BY_POSITION = "To apply it by position, pass its .to_numpy()"


def has_labels(value_type: type) -> bool:
    return is_pandas(value_type) or is_data_array(value_type)


def get_reduced_axes(schema: OpSchema, arguments: Arguments) -> Axes:
    """Return the reduced axes of `x`: the last, if the op has no `axis`."""
    ndim, position = arguments[0].ndim, schema.positions.get("axis")
    if position is None:
        return normalize_axes(-1, ndim)
    axis = arguments[position]
    return normalize_axes(
        axis if type(axis) is int else schema.parameters[position].convert(axis), ndim
    )


def align_arguments(schema: OpSchema, positions: Sequence[int], arguments: Arguments) -> list[Any]:
    """Replace the labeled arguments at `positions` with unlabeled arrays in the order of `x`."""
    aligned, x, axes = list(arguments), arguments[0], get_reduced_axes(schema, arguments)
    batch_axes = tuple(axis for axis in range(x.ndim) if axis not in axes)
    parameters = schema.find_parameters(ArrayParameter)
    bound_dims: _BoundDims = {}
    for position in positions:
        parameter, value = parameters[position], arguments[position]
        if is_data_array(type(value)) != is_data_array(type(x)):
            raise TypeError(
                f"{parameter.name} is a {type(value).__name__}, whose labels cannot be matched "
                f"with those of a {type(x).__name__}. {_BY_POSITION}"
            )
        layout = schema.get_layout(parameter.get_dims(value.ndim, x.ndim))
        if layout is SHARED:
            bound_dims.setdefault(parameters[0].dims[-1], _get_axis_labels(x, -1))
            aligned[position] = _align_shared(parameter, value, bound_dims)
            continue
        if layout is ROW_VECTOR:
            aligned[position] = _align_row_vectors(parameter, value, x, bound_dims)
            continue
        x_axes = {PER_ELEMENT: tuple(range(x.ndim)), PER_CLASS: axes}.get(layout, batch_axes)
        align = _align_by_dims if is_data_array(type(x)) else _align_by_axes
        array = align(parameter.name, value, x, x_axes)
        if layout is ROW_PARAMETER:
            array = array[*(None if axis in axes else slice(None) for axis in range(x.ndim)), ...]
        aligned[position] = array
    return aligned


def _get_axis_labels(value: Labeled, axis: int) -> tuple[Hashable, Index | None]:
    if not is_data_array(type(value)):
        return None, value.axes[axis]
    dim = value.dims[axis]
    return dim, value.coords[dim].to_index() if dim in value.coords else None


def _align_shared(parameter: ArrayParameter, value: Labeled, bound_dims: _BoundDims) -> Array:
    """Labels must match in order too, since a gradient has the order of its argument."""
    name, is_xarray = parameter.name, is_data_array(type(value))
    if is_xarray and (last := bound_dims.get(parameter.dims[-1])) and last[0] in value.dims:
        value = value.transpose(..., last[0])
    for axis, dim in enumerate(parameter.dims[: value.ndim]):
        xarray_dim, index = _get_axis_labels(value, axis)
        expected_dim, expected_index = bound_dims.setdefault(dim, (xarray_dim, index))
        if xarray_dim != expected_dim:
            raise ValueError(f"{name} has the dims {value.dims}, which lack {expected_dim!r}")
        if index is not None and expected_index is not None and not index.equals(expected_index):
            raise ValueError(
                f"{name} has the {dim} {reprlib.repr(index.tolist())}, which must be "
                f"{reprlib.repr(expected_index.tolist())}, in that order. {_BY_POSITION}"
            )
    return value.data if is_xarray else convert_to_numpy(name, value)


def _align_row_vectors(
    parameter: ArrayParameter, value: Labeled, x: Labeled, bound_dims: _BoundDims
) -> Array:
    """Align the rows of `value` with those of `x`. Its remaining axis is its own."""
    name, batch_axes = parameter.name, tuple(range(x.ndim - 1))
    if is_data_array(type(x)):
        batch_dims = x.dims[:-1]
        if value.ndim != x.ndim or not set(batch_dims) < set(value.dims):
            raise ValueError(f"{name} has the dims {value.dims}, not {batch_dims} and one more")
        value = value.transpose(*batch_dims, ...)
        rows = x.drop_vars([key for key, coord in x.coords.items() if x.dims[-1] in coord.dims])
        array = _reorder_like(name, value, rows).data
    else:
        array = convert_to_numpy(name, value)
        for axis in batch_axes[: value.ndim - 1]:
            array = array[_get_indexer(name, value.axes[axis], x.axes[axis])]
    bound_dims[parameter.dims[-1]] = _get_axis_labels(value, -1)
    return array


def find_differing_index(value: Labeled, x: Labeled) -> Hashable | None:
    """Return the name of a coordinate that indexes both DataArrays and differs between them."""
    for key, coordinate, expected in _get_shared_coordinates(value, x):
        if not coordinate.equals(expected) and not coordinate.broadcast_equals(expected):
            return key
    return None


def _get_shared_coordinates(value: Labeled, x: Labeled) -> list[tuple[Hashable, Any, Any]]:
    """Any coordinate may have an index, not only one that is named after its dim."""
    variables, x_variables = value.coords.variables, x.coords.variables
    return [(key, variables[key], x_variables[key]) for key in value.xindexes if key in x.xindexes]


def _align_by_dims(name: str, value: Labeled, x: Labeled, x_axes: Axes) -> Array:
    """Return the data of a DataArray with one axis for each of `x_axes`. Lazy data stays lazy."""
    dims = [x.dims[axis] for axis in x_axes]
    if not set(value.dims) <= set(dims):
        raise ValueError(f"{name} has the dims {value.dims}, which must be among {tuple(dims)}")
    if find_differing_index(value, x) is not None:
        value = _reorder_like(name, value, x)
    array = value.data.transpose([value.dims.index(dim) for dim in dims if dim in value.dims])
    return array[*(slice(None) if dim in value.dims else None for dim in dims), ...]


def _reorder_like(name: str, value: Labeled, x: Labeled) -> Labeled:
    coordinates = _get_shared_coordinates(value, x)
    for dim in value.dims:
        along_dim = {
            key: (coordinate, expected)
            for key, coordinate, expected in coordinates
            if coordinate.dims == expected.dims == (dim,)
        }
        if along_dim:
            coordinate, expected = along_dim.get(dim) or next(iter(along_dim.values()))
            value = value.isel(
                {dim: _get_indexer(name, coordinate.to_index(), expected.to_index())}
            )
    if (key := find_differing_index(value, x)) is not None:
        raise ValueError(f"{name} has other labels for {key!r}. {_BY_POSITION}")
    return value


def _align_by_axes(name: str, value: Labeled, x: Labeled, x_axes: Axes) -> Array:
    """pandas does not name its axes, so they are paired from the last, as in broadcasting."""
    array = convert_to_numpy(name, value)
    for axis in range(-min(value.ndim, len(x_axes)), 0):
        indexer = _get_indexer(name, value.axes[axis], x.axes[x_axes[axis]])
        array = array[..., indexer, *[slice(None)] * ~axis]
    return array


def _get_indexer(name: str, index: Index, expected: Index) -> np.ndarray | slice:
    """Return the indexer that reorders the labels `index` into `expected`."""
    if index.equals(expected):
        return slice(None)
    if len(index) == len(expected) and index.is_unique and expected.is_unique:
        indexer = index.get_indexer(expected)
        if (indexer >= 0).all():
            return indexer
    raise ValueError(
        f"{name} has the labels {reprlib.repr(index.tolist())}, which do not match "
        f"{reprlib.repr(expected.tolist())} one to one. {_BY_POSITION}"
    )
