"""Runs an op on tensors, without autograd: on NumPy views of them, or on a backend for tensors."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import torch

from impls.backends import registry
from impls.core import loading
from impls.core.backend import TensorCall
from impls.core.parameters import Out, PerRowParameter
from impls.core.schema import OpSchema
from impls.core.spec import PER_ELEMENT, OpSpec
from impls.core.tensors import locate_memory, view_as_array, view_as_tensor
from impls.core.types import (
    Arguments,
    Array,
    Handler,
    OpFunction,
    Results,
    pack_results,
    unpack_results,
)
from impls.dispatch.adapter import ArgumentTypes
from impls.dispatch.selection import AUTO, get_array_library, select_backend
from impls.dispatch.validation import validate_before
from impls.kinds import get_private_dispatcher
from impls.kinds.numpy import NumpyAdapter
from impls.kinds.torch.namespace import get_namespace
from impls.kinds.torch.tensor_adapter import TensorAdapter, find_tensors
from impls.ops import OP_SCHEMAS


def _compile_for_tensors(backend_name: str, spec: OpSpec, types: ArgumentTypes) -> Handler:
    """Only shapes are validated, since reading values would synchronize with the device."""
    schema, tensors = OP_SCHEMAS[spec.op_name], find_tensors(types)
    backend, xp = select_backend(backend_name, spec), get_namespace(backend_name)
    kernel, names = backend and backend.compile(spec), list(schema.positions)
    out_position = next((item.position for item in spec.outputs if item.position is not None), None)
    per_element = {item.position for item in spec.inputs if item.layout is PER_ELEMENT}

    def run_on_device(*arguments: torch.Tensor) -> Results:
        device = arguments[0].device
        for position in tensors:
            if arguments[position].device != device:
                raise TypeError(
                    f"{names[position]} is on the device {arguments[position].device}, but "
                    f"{spec.logits.name} is on {device}"
                )
        spans = {i: locate_memory(arguments[i], names[i])[1:3] for i in tensors}
        if not kernel:
            assert schema.decomposition
            return pack_results(schema.decomposition(xp, *arguments))
        if out_position is None:
            return kernel(*arguments)
        out, (out_start, out_extent) = arguments[out_position], spans.pop(out_position)
        _check_writable(out)
        copied = list(arguments)
        for position, (start, extent) in spans.items():
            overlaps = start < out_start + out_extent and out_start < start + extent
            if overlaps and not (position in per_element and _is_same_view(copied[position], out)):
                copied[position] = copied[position].clone()
        torch.autograd.graph.increment_version(out)
        return kernel(*copied)

    return validate_before(run_on_device, spec, types)


def _is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    layouts = {(item.data_ptr(), item.shape, item.stride(), item.dtype) for item in (a, b)}
    return len(layouts) == 1


def _check_writable(out: torch.Tensor) -> None:
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("out is an inference tensor, which only inference mode may write to")
    if out.is_contiguous():  # as is any empty tensor
        return
    axes = zip(out.shape, out.stride(), strict=True)
    if any(size > 1 and not stride for size, stride in axes):
        raise ValueError(f"out must not repeat its elements, but has strides {out.stride()}")


_VIEW_ADAPTER = NumpyAdapter(framework="torch")
_DEVICE_ADAPTER = TensorAdapter(_compile_for_tensors)


class Executor:
    """Runs the calls of an op whose arguments at the positions `tensors` are tensors."""

    def __init__(self, schema: OpSchema, backend_name: str, tensors: tuple[int, ...]) -> None:
        self._backend_name, self._tensors, self._names = backend_name, tensors, [*schema.positions]
        self._view_dispatcher = get_private_dispatcher(_VIEW_ADAPTER, backend_name, schema.name)
        self._device_dispatcher = get_private_dispatcher(_DEVICE_ADAPTER, backend_name, schema.name)
        self._takes_tensors = get_array_library(backend_name) == "torch"
        self._scalars = [i for i in schema.find_parameters(PerRowParameter) if i in tensors]
        self._out_position = next(iter(schema.find_parameters(Out)), None)
        self.has_tensor_out = self._out_position in tensors

    def execute(self, arguments: Arguments) -> Results:
        if self._takes_tensors or not arguments[0].is_cpu:
            if self._scalars:
                arguments = _read_host_scalars(arguments, self._scalars)
            return self._device_dispatcher.entry(*arguments)
        if not self.has_tensor_out:
            return self._run_on_cpu(*arguments)
        assert self._out_position is not None
        _check_writable(out := arguments[self._out_position])
        results = self._run_on_cpu(*arguments)
        torch.autograd.graph.increment_version(out)
        return results

    @loading.guard_compile
    def compile_call(self, fallback: OpFunction, **guards: Any) -> OpFunction:
        """Let the backend compile a `TensorCall` with the optional fields `guards`."""
        name = self._backend_name
        name = next(registry.iter_preferred_names("torch", "cpu")) if name == AUTO else name
        call = TensorCall(
            self._view_dispatcher, self._tensors, self._out_position, fallback, **guards
        )
        return registry.load_backend(name).compile_tensor_call(call)

    @cached_property
    def _run_on_cpu(self) -> OpFunction:
        return self.compile_call(self._run_on_views)

    def _run_on_views(self, *arguments: Any) -> Results:
        views, out_position = list(arguments), self._out_position
        for position in self._tensors:
            views[position] = view_as_array(views[position], self._names[position])

        def convert_result(result: Array) -> Array:
            if out_position is not None and result is views[out_position]:
                return arguments[out_position]
            return view_as_tensor(result)

        results = unpack_results(self._view_dispatcher.entry(*views))
        return pack_results([*map(convert_result, results)])


get_executor = cache(Executor)


def make_execute_handler(schema: OpSchema, backend_name: str, tensors: tuple[int, ...]) -> Handler:
    return get_executor(schema, backend_name, tensors).execute


def _read_host_scalars(arguments: Arguments, positions: Sequence[int]) -> Arguments:
    """As in PyTorch, a 0-d CPU tensor may accompany tensors on a device."""
    replaced = list(arguments)
    for position in positions:
        if (value := arguments[position]).is_cpu and not value.ndim and not arguments[0].is_cpu:
            replaced[position] = value.item()
    return replaced
