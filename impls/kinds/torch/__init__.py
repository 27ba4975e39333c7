"""PyTorch tensors, which give tensors in the autograd graph. Importing this defines the operators.

A call takes one of four routes, from the cheapest up: plain `execution`; the same inside an
`autograd` node; a registered operator, while PyTorch traces (`operators`); or `transforms`, under
`torch.func` and in forward mode. For CPU tensors, a backend's fast path selects the first two.
"""

from types import NoneType

import numpy as np
import torch
from torch.overrides import has_torch_function

from impls.backends import registry, rows
from impls.core import loading, memory
from impls.core.parameters import UniformSamples
from impls.core.spec import OpSpec
from impls.core.tensors import NoMemoryViewError, view_as_array, view_as_tensor
from impls.core.types import Arguments, Handler, OpFunction, Results, unpack_results
from impls.dispatch.adapter import Adapter, ArgumentTypes, OpDispatcher
from impls.dispatch.validation import validate_before
from impls.kinds.torch import autograd, operators, transforms
from impls.kinds.torch.autocast import apply_autocast
from impls.kinds.torch.execution import get_executor, make_execute_handler
from impls.kinds.torch.modes import (
    MODE_QUERIES,
    count_dispatch_modes,
    has_tangent,
    is_forward_mode_active,
    is_transforming,
)
from impls.kinds.torch.tensor_adapter import TensorAdapter, copy_into_out, find_tensors
from impls.ops import OP_SCHEMAS


@copy_into_out
def _compile_recorded(backend_name: str, spec: OpSpec, types: ArgumentTypes) -> Handler:
    schema, tensors = OP_SCHEMAS[spec.op_name], find_tensors(types)
    return autograd.make_recorder(schema, backend_name, tensors, make_execute_handler)


@copy_into_out
def _compile_traced(backend_name: str, spec: OpSpec, types: ArgumentTypes) -> Handler:
    return operators.make_operator_call(OP_SCHEMAS[spec.op_name], backend_name)


@copy_into_out
def _compile_transformed(backend_name: str, spec: OpSpec, types: ArgumentTypes) -> Handler:
    call = transforms.make_transformed_call(
        OP_SCHEMAS[spec.op_name], backend_name, find_tensors(types)
    )
    validate = validate_before(lambda *arguments: None, spec, types)

    def validate_and_call(arguments: Arguments) -> Results:
        validate(arguments)  # a decomposition under `vmap` reaches no kernel that would
        return call(arguments)

    return validate_and_call


_TRACKING_ADAPTERS = [
    *map(TensorAdapter, (_compile_recorded, _compile_traced, _compile_transformed))
]


class _TorchAdapter(Adapter):
    def make_handler(self, dispatcher: OpDispatcher, types: ArgumentTypes) -> Handler:
        schema, tensors = dispatcher.schema, find_tensors(types)
        has_subclass = any(types[i] not in (torch.Tensor, torch.nn.Parameter) for i in tensors)
        record, trace, transform = (
            dispatcher.make_handler(adapter, types) for adapter in _TRACKING_ADAPTERS
        )
        generator_types = [types[position] for position in schema.find_parameters(UniformSamples)]
        if any(item in (NoneType, torch.Generator, list, tuple) for item in generator_types):
            return record  # which draws from PyTorch's generator and redispatches
        executor = get_executor(schema, dispatcher.backend_name, tensors)
        needs_fast_path = not executor.has_tensor_out

        def make_fast_path(fallback: OpFunction) -> OpFunction:
            """It does what `dispatch_by_mode` does for CPU tensors, while no mode is active."""
            return executor.compile_call(
                fallback,
                types=tuple(types),
                mode_queries=MODE_QUERIES,
                record=lambda *arguments: record(arguments),
            )

        def dispatch_by_mode(arguments: Arguments) -> Results:
            nonlocal needs_fast_path
            if has_subclass and arguments[0].layout is torch.jagged:
                return loading.import_module(f"{__name__}.jagged").call_on_jagged(
                    dispatcher, arguments
                )
            is_autocast = arguments[0].is_cuda and torch.is_autocast_enabled("cuda")
            if is_autocast and (cast_arguments := apply_autocast(schema, arguments)):
                return dispatcher.redispatch(cast_arguments)
            if is_transforming() or (
                is_forward_mode_active() and any(has_tangent(arguments[i]) for i in tensors)
            ):
                return transform(arguments)
            # Pre-dispatch tracing shows only as a torch function mode.
            if has_subclass or count_dispatch_modes() or has_torch_function(arguments[:1]):
                return trace(arguments)
            if needs_fast_path and arguments[0].is_cpu:
                dispatcher.add_fast_path(make_fast_path)
                needs_fast_path = False
            try:
                for position in tensors:
                    if arguments[position].requires_grad and torch.is_grad_enabled():
                        return record(arguments)
                return executor.execute(arguments)
            except NoMemoryViewError:  # too rare to check first
                pass
            return trace(arguments)

        return dispatch_by_mode

    def compile_for_numpy(self, backend_name: str, spec: OpSpec) -> OpFunction:
        backend = registry.load_backend(backend_name)
        run, device = backend.compile(spec), backend.get_default_device()

        def copy_to_device(value: object) -> object:
            is_array = isinstance(value, np.ndarray)
            return view_as_tensor(np.array(value)).to(device) if is_array else value

        def run_on_numpy(*arguments: object) -> Results:
            results = unpack_results(run(*map(copy_to_device, arguments)))
            outputs = rows.allocate_outputs(spec, arguments)
            for output, result in zip(outputs, results, strict=True):
                output[...] = view_as_array(result.cpu(), "the result")
            return rows.pack_outputs(spec, outputs)

        return memory.guard_output_memory(run_on_numpy, spec, copy_count=2)

    def read_values(self, array: torch.Tensor) -> np.ndarray | None:
        if type(array) is not torch.Tensor or not array.is_cpu:
            return None
        try:
            return view_as_array(array, "the result")
        except NoMemoryViewError:  # wrapped by a transform
            return None


ADAPTER = _TorchAdapter()
