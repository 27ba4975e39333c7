"""DataArrays: a call runs on their data, and its results get the dims and coordinates of `x`."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from impls.core.libraries import is_data_array
from impls.core.parameters import ArrayParameter, BroadcastOperand, Out, SampleCount
from impls.core.schema import OpSchema, Output
from impls.core.spec import OperandLayout
from impls.core.types import Arguments, Array, Axes, Handler, Results, pack_results, unpack_results
from impls.dispatch.adapter import Adapter, ArgumentTypes, OpDispatcher
from impls.dispatch.alignment import (
    align_arguments,
    find_differing_index,
    get_reduced_axes,
    has_labels,
)
from impls.dispatch.selection import AUTO
from impls.kinds import select_adapter

_DRAW_DIM = "draw"
_JACOBIAN_SUFFIX = "_wrt"
"""Ends the name of a Jacobian's last dim, and of the coordinates along it."""


class _XarrayAdapter(Adapter):
    def make_handler(self, dispatcher: OpDispatcher, types: ArgumentTypes) -> Handler:
        schema = dispatcher.schema
        labeled = [i for i in schema.find_parameters(ArrayParameter) if i and has_labels(types[i])]
        outs = {i: out for i, out in schema.find_parameters(Out).items() if is_data_array(types[i])}
        expanding = schema.find_parameters(BroadcastOperand)

        def unwrap_and_call(arguments: Arguments) -> Results:
            x, unwrapped = arguments[0], list(arguments)
            if (position := schema.positions.get("axis")) is not None:
                unwrapped[position] = _resolve_dim_names(arguments[position], x.dims)
            axes = get_reduced_axes(schema, unwrapped)
            unwrapped = align_arguments(schema, labeled, unwrapped)
            for position, parameter in expanding.items():
                if np.ndim(unwrapped[position]) > x.ndim:
                    raise ValueError(f"{parameter.name} has more axes than the dims {x.dims}")
            for position, out in outs.items():
                unwrapped[position] = _view_out(out.name, arguments[position], x)
            unwrapped[0] = x.data
            results = unpack_results(dispatcher.redispatch(unwrapped))
            pairs = zip(schema.get_outputs(arguments), results, strict=True)
            return pack_results([_wrap_output(schema, arguments, axes, *pair) for pair in pairs])

        return unwrap_and_call

    def read_values(self, array: xr.DataArray) -> np.ndarray | None:
        data_type: type = type(array.data)
        return select_adapter(AUTO, (data_type,)).read_values(array.data)


ADAPTER = _XarrayAdapter()


def _resolve_dim_names(axis: Any, dims: tuple[Hashable, ...]) -> Any:
    """Replace dim names with positions. An integer is a position, even if it names a dim."""
    if isinstance(axis, tuple):
        return tuple(_resolve_dim_names(item, dims) for item in axis)
    if isinstance(axis, str) and axis not in dims:
        raise ValueError(f"axis {axis!r} is not among the dims {dims}")
    is_name = isinstance(axis, Hashable) and not hasattr(axis, "__index__") and axis in dims
    return dims.index(axis) if is_name else axis


def _view_out(name: str, out: xr.DataArray, x: xr.DataArray) -> Array:
    """Return a view of the data of `out`, with its dims in the order of those of `x`."""
    if set(out.dims) != set(x.dims):
        raise ValueError(f"{name} must have the dims {x.dims}, not {out.dims}")
    if (key := find_differing_index(out, x)) is not None:
        raise ValueError(f"{name} must have the same labels for {key!r}, in the same order")
    if out.chunks is None:
        out.load()  # otherwise data from a file would be written to a copy
    return out.data.transpose(out.get_axis_num(x.dims))


def _wrap_output(
    schema: OpSchema, arguments: Arguments, axes: Axes, output: Output, data: Array
) -> Array:
    if output.name in schema.positions and arguments[schema.positions[output.name]] is not None:
        return arguments[schema.positions[output.name]]
    x, dims = arguments[0], output.dims.split()
    layout = schema.get_layout(dims)
    if layout is OperandLayout.SHARED:
        assert output.gradient_of
        return _wrap_gradient(data, arguments[schema.positions[output.gradient_of]], dims, x)
    reduced_dims = [x.dims[axis] for axis in axes]
    batch_dims = [dim for dim in x.dims if dim not in reduced_dims]
    if layout is OperandLayout.PAIRWISE:
        result = _wrap_jacobian(data, x, batch_dims, reduced_dims)
    elif layout is OperandLayout.PER_ROW and _has_sample_axis(schema, arguments):
        coords = _wrap_like(data[..., 0], x, batch_dims, False).coords
        result = xr.DataArray(data, coords, (*batch_dims, _make_unique_name(_DRAW_DIM, x)))
    else:
        result = _wrap_like(data, x, batch_dims, layout is OperandLayout.PER_ELEMENT)
    result.name = x.name  # even None, which xarray would replace with a Dask array's key
    return result


def _has_sample_axis(schema: OpSchema, arguments: Arguments) -> bool:
    return any(arguments[position] is not None for position in schema.find_parameters(SampleCount))


def _make_unique_name(name: str, x: xr.DataArray) -> str:
    return _make_unique_name(f"{name}_", x) if name in (*x.dims, *x.coords) else name


def _wrap_like(
    data: Array, x: xr.DataArray, batch_dims: list[Hashable], is_per_element: bool
) -> xr.DataArray:
    dims = x.dims if data.ndim == x.ndim else batch_dims if data.ndim else ()
    labeled_dims = set(dims if is_per_element else batch_dims)
    # Broadcasting may have expanded a dim, whose single label then no longer fits.
    sizes = zip(dims, data.shape, strict=True)
    labeled_dims &= {dim for dim, size in sizes if size == 1 or x.sizes[dim] != 1}
    coords: xr.Coordinates = x.coords
    if len(labeled_dims) < x.ndim:
        coords = coords.to_dataset().drop_dims(set(x.dims) - labeled_dims, errors="ignore").coords
    return xr.DataArray(data, coords, dims)


def _wrap_gradient(data: Array, argument: object, dims: list[str], x: xr.DataArray) -> xr.DataArray:
    """Label the gradient of a shared `argument` like it, or else with the op's own `dims`."""
    feature_dim = x.dims[-1]
    if isinstance(argument, xr.DataArray):
        ordered = argument.transpose(..., feature_dim, missing_dims="ignore")
        result = xr.DataArray(data, ordered.coords, ordered.dims).transpose(*argument.dims)
    else:
        result = xr.DataArray(
            data, dims=[feature_dim if dim == "features" else dim for dim in dims]
        )
        if feature_dim in result.dims and feature_dim in x.coords:
            result = result.assign_coords({feature_dim: x.coords[feature_dim].variable})
    result.name = getattr(argument, "name", None) if isinstance(argument, xr.DataArray) else None
    return result


def _wrap_jacobian(
    data: Array, x: xr.DataArray, batch_dims: list[Hashable], reduced_dims: list[Hashable]
) -> xr.DataArray:
    [dim] = reduced_dims or ["dim_0"]  # a scalar is a row of one element
    coords_along_dim = [name for name, coord in x.coords.items() if coord.dims == (dim,)]
    names, suffix = {dim, *coords_along_dim}, _JACOBIAN_SUFFIX
    while any(f"{name}{suffix}" in (*x.dims, *x.coords) for name in names):
        suffix += _JACOBIAN_SUFFIX
    result = xr.DataArray(data, x.coords, (*batch_dims, dim, f"{dim}{suffix}"))
    if not coords_along_dim:
        return result
    coords = x.coords.to_dataset()
    labels = coords.drop_vars(set(coords.coords) - names)
    return result.assign_coords(labels.rename({name: f"{name}{suffix}" for name in names}).coords)
