"""DTensors: each rank runs a call on its shards, and the results are DTensors on the same mesh.

`sharding` decides what each mesh dimension divides. A rank then holds `whole_rows`, or `split_rows`
if the classes are sharded. Arguments are validated globally, so that all ranks raise together.
"""

from functools import partial

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Partial

from impls.core.libraries import is_dtensor
from impls.core.parameters import Out, UniformSamples
from impls.core.spec import PER_ROW, ROW_PARAMETER, CallShapes, OpSpec
from impls.core.types import Arguments, Handler, Results, Shape, pack_results
from impls.dispatch.adapter import ArgumentTypes, OpDispatcher
from impls.dispatch.validation import validate_before
from impls.kinds import torch as plain_tensors
from impls.kinds.dtensor import split_rows, whole_rows
from impls.kinds.dtensor.sharding import ShardedCall, combine_shards
from impls.kinds.torch.autocast import apply_autocast
from impls.kinds.torch.tensor_adapter import TensorAdapter, copy_into_out
from impls.ops import OP_SCHEMAS


def _read_values(tensor: torch.Tensor) -> np.ndarray | None:
    """Return the global values on every rank, or None if they are traced or on a device."""
    if isinstance(tensor, DTensor):
        if plain_tensors.ADAPTER.read_values(tensor.detach().to_local()) is None:
            return None
        tensor = tensor.detach().full_tensor()
    return plain_tensors.ADAPTER.read_values(tensor)


def _check_row_values(spec: OpSpec, arguments: Arguments) -> None:
    """If only the rank with an invalid label raised, the others would block in a collective."""
    parameters, shapes = OP_SCHEMAS[spec.op_name].parameters, CallShapes(spec, arguments)
    for operand in spec.inputs:
        if operand.position is not None and operand.layout in (PER_ROW, ROW_PARAMETER):
            parameter = parameters[operand.position]
            is_checked = not isinstance(parameter, UniformSamples)
            if is_checked and (values := _read_values(arguments[operand.position])) is not None:
                parameter.check_values(values, operand, shapes)


@copy_into_out
def _compile_sharded(backend_name: str, spec: OpSpec, types: ArgumentTypes) -> Handler:
    can_split_rows = split_rows.supports(spec)
    validate = validate_before(lambda *arguments: None, spec, types)

    def run_on_shards(arguments: Arguments) -> Results:
        validate(arguments)
        _check_row_values(spec, arguments)
        call = ShardedCall(backend_name, spec, arguments, can_split_rows)
        strategy = split_rows if call.class_mesh_dims else whole_rows
        outputs = strategy.compute_outputs(call, call.localize_arguments())
        return pack_results([*map(call.wrap_output, spec.outputs, outputs, strict=True)])

    return run_on_shards


def _check_types(dispatcher: OpDispatcher, types: ArgumentTypes) -> None:
    schema = dispatcher.schema
    names = list(schema.positions)
    if not is_dtensor(types[0]):
        name = names[[*map(is_dtensor, types)].index(True)]
        raise TypeError(
            f"{name} is a DTensor, but {names[0]} is not, so its placement is unknown. With FSDP2, "
            f"call {schema.name} inside the forward method of the module that owns {name}. "
            f"Otherwise pass DTensor.from_local({names[0]}, mesh, placements)"
        )
    for position, out in schema.find_parameters(Out).items():
        if types[position] is not type(None) and not is_dtensor(types[position]):
            raise TypeError(f"{out.name} must be a DTensor, not {types[position].__name__}")


class _DTensorAdapter(TensorAdapter):
    def make_handler(self, dispatcher: OpDispatcher, types: ArgumentTypes) -> Handler:
        _check_types(dispatcher, types)
        return partial(_call_with_autocast, dispatcher, super().make_handler(dispatcher, types))

    def draw_uniform(
        self, rng: object, batch_shape: Shape, row_shape: Shape, x: DTensor
    ) -> DTensor:
        """Every rank advances its generator for all rows, and uses the draws of the first rank."""
        draws = torch.as_tensor(
            super().draw_uniform(rng, batch_shape, row_shape, x), device=x.device
        )
        mesh = x.device_mesh
        draws = draws * (not any(mesh.get_coordinate()))
        return combine_shards(draws, mesh, [Partial()] * mesh.ndim, draws.shape)

    def read_values(self, array: DTensor) -> np.ndarray | None:
        return _read_values(array)


def _call_with_autocast(
    dispatcher: OpDispatcher, handler: Handler, arguments: Arguments
) -> Results:
    """Autocast must precede the spec, which determines the results' dtypes."""
    is_autocast = arguments[0].is_cuda and torch.is_autocast_enabled("cuda")
    if is_autocast and (cast_arguments := apply_autocast(dispatcher.schema, arguments)):
        return dispatcher.redispatch(cast_arguments)
    return handler(arguments)


ADAPTER = _DTensorAdapter(_compile_sharded)
