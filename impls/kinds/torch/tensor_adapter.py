"""`TensorAdapter`: canonicalizes a call so that all its arrays are tensors on the device of `x`."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from impls.core.libraries import has_masked_elements
from impls.core.parameters import PerRowParameter, RealOption
from impls.core.schema import Parameter
from impls.core.spec import OpSpec
from impls.core.tensors import describe_tensor, get_torch_dtype, view_as_tensor
from impls.core.types import (
    Arguments,
    Array,
    Handler,
    Results,
    Shape,
    pack_results,
    unpack_results,
)
from impls.dispatch.adapter import Adapter, ArgumentTypes, CompiledCall, get_row_generators
from impls.dispatch.table import call_op

type HandlerCompiler = Callable[[str, OpSpec, ArgumentTypes], Handler]

_SYMBOLIC_EXAMPLES = {torch.SymInt: 2, torch.SymFloat: 0.5, torch.SymBool: True}
"""For each type that `torch.compile` gives a changing number, a value that is not neutral."""


@lru_cache(maxsize=1024)
def find_tensors(types: ArgumentTypes) -> tuple[int, ...]:
    return tuple(i for i, value_type in enumerate(types) if issubclass(value_type, torch.Tensor))


def describe_argument(value: object) -> object:
    return _SYMBOLIC_EXAMPLES.get(type(value)) or describe_tensor(value)


class TensorAdapter(Adapter):
    framework = "torch"
    out_requirement = "must be a tensor for autograd to follow"

    def __init__(self, compile_handler: HandlerCompiler) -> None:
        self._compile_handler = compile_handler

    def compile(self, backend_name: str, spec: OpSpec, types: ArgumentTypes) -> CompiledCall:
        return CompiledCall(self._compile_handler(backend_name, spec, types))

    def is_canonical_array(self, value_type: type) -> bool:
        return issubclass(value_type, torch.Tensor)

    is_canonical_out = is_canonical_array

    def is_canonical(self, parameter: Parameter, value_type: type) -> bool:
        """A symbolic number stays symbolic where it can, since each conversion recompiles."""
        if value_type not in _SYMBOLIC_EXAMPLES:
            return super().is_canonical(parameter, value_type)
        if isinstance(parameter, PerRowParameter):
            return type(_SYMBOLIC_EXAMPLES[value_type]) in parameter.scalar_types
        if parameter.is_size:
            return value_type is torch.SymInt
        return isinstance(parameter, RealOption) and value_type is torch.SymFloat

    def convert(self, parameter: Parameter, value: Any, x: torch.Tensor) -> Any:
        if type(value) in _SYMBOLIC_EXAMPLES:
            return type(_SYMBOLIC_EXAMPLES[type(value)])(value)
        if has_masked_elements(value):
            raise TypeError(
                f"{parameter.name} has masked elements, which autograd does not support"
            )
        converted = super().convert(parameter, value, x)
        if not isinstance(converted, np.ndarray):
            return converted
        # A copy, which cannot change before the backward pass.
        tensor = view_as_tensor(converted.astype(converted.dtype.type, order="C"))
        return tensor.to(x.device, non_blocking=True)

    def get_signature_reader(self, value_type: type) -> Callable[[Any], Hashable] | None:
        if issubclass(value_type, torch.Tensor):
            return attrgetter("dtype", "ndim", "device")
        return (
            None if value_type in _SYMBOLIC_EXAMPLES else super().get_signature_reader(value_type)
        )

    def describe(self, value: object) -> object:
        return describe_argument(value)

    def get_device(self, x: torch.Tensor) -> str:
        return x.device.type

    def cast(self, value: Array | float, dtype: np.dtype | type) -> Array:
        if isinstance(value, torch.Tensor):
            return value.to(get_torch_dtype(dtype))
        return super().cast(value, dtype)

    def permute_axes(self, array: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
        return array.permute(order)

    def draw_uniform(
        self, rng: object, batch_shape: Shape, row_shape: Shape, x: torch.Tensor
    ) -> Array:
        draw, shape = (
            partial(torch.rand, dtype=torch.float64, device=x.device),
            batch_shape + row_shape,
        )
        if generators := get_row_generators(rng, torch.Generator, batch_shape):
            return torch.stack([draw(row_shape, generator=item) for item in generators]).view(shape)
        if rng is None:
            return draw(shape)  # a trace rejects the keyword `generator`
        if isinstance(rng, torch.Generator):
            return draw(shape, generator=rng)
        return super().draw_uniform(rng, batch_shape, row_shape, x)


def copy_into_out(compile_handler: HandlerCompiler) -> HandlerCompiler:
    """Handle `out` with a call that lacks it and then `copy_`, which PyTorch can follow."""

    def compile_with_out(backend_name: str, spec: OpSpec, types: ArgumentTypes) -> Handler:
        provided = [(i, out) for i, out in enumerate(spec.outputs) if out.position is not None]
        if not provided:
            return compile_handler(backend_name, spec, types)
        [(index, operand)] = provided

        def call_and_copy(arguments: Arguments) -> Results:
            out = operand.get_value(arguments)
            inputs = [
                None if position == operand.position else value.clone() if value is out else value
                for position, value in enumerate(arguments)
            ]
            outputs = list(unpack_results(call_op(backend_name, spec.op_name, inputs)))
            if out.shape != (expected := tuple(outputs[index].shape)):
                raise ValueError(f"{operand.name} must have shape {expected}, not {(*out.shape,)}")
            outputs[index] = out.copy_(outputs[index])
            return pack_results(outputs)

        return call_and_copy

    return compile_with_out
