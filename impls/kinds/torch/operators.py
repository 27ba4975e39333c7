"""Defines each op as an operator, `torch.ops.impls.<name>`, for traced programs to hold.

An operator takes the op's arguments except `out`, and then the backend's name. Its main overload
adds autograd around the overload `bare`, which is all that a compiled program has to call.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from impls.backends import registry
from impls.core import parameters
from impls.core.parameters import PerRowParameter
from impls.core.schema import OpSchema, Parameter
from impls.core.spec import PER_ELEMENT, CallShapes
from impls.core.tensors import get_torch_dtype
from impls.core.types import Arguments, Handler, OpFunction, Results, pack_results, unpack_results
from impls.dispatch.selection import select_backend
from impls.kinds.torch import modes, stored_programs
from impls.kinds.torch.autograd import make_recorder
from impls.kinds.torch.batching import VmapInfo, call_mapped
from impls.kinds.torch.execution import get_executor
from impls.kinds.torch.namespace import get_namespace
from impls.kinds.torch.tensor_adapter import describe_argument, find_tensors
from impls.ops import OP_SCHEMAS

type _Kernel = Callable[[OpSchema, str, Arguments], Sequence[torch.Tensor]]
"""Takes a schema, a backend's name and the op's arguments."""

_library = torch.library.Library("impls", "DEF")
_OPTION_TYPES = {
    parameters.ResultDtype: "ScalarType?",
    parameters.Softcap: "float?",
    parameters.RealOption: "float",
    parameters.Count: "int",
    parameters.SegmentCount: "SymInt?",
    parameters.Integer: "int?",
    parameters.Flag: "bool",
    parameters.Reduction: "str",
    parameters.GradientNames: "str",
}


def make_operator_call(schema: OpSchema, backend_name: str, is_bare: bool = False) -> Handler:
    """Return a handler that calls an overload, by default the one with autograd."""
    overloads = getattr(torch.ops.impls, stored_programs.get_operator_name(schema.name))
    operator, inputs = overloads.bare if is_bare else overloads.default, _get_inputs(schema)

    def call_operator(arguments: Arguments) -> Results:
        tensors = filter(torch.is_tensor, arguments)
        if schema.is_linear and schema.decomposition and not all(map(modes.has_storage, tensors)):
            # `is_grads_batched` cannot map an operator that returns a list.
            return pack_results(schema.decomposition(get_namespace(backend_name), *arguments))
        arguments = stored_programs.make_dtype_explicit(schema, arguments)
        encode = partial(_encode_argument, arguments[0].device)
        results = operator(*map(encode, inputs, arguments, strict=False), backend_name)
        return pack_results(results) if isinstance(results, list) else results

    return call_operator


def _get_inputs(schema: OpSchema) -> list[Parameter]:
    return [item for item in schema.parameters if not isinstance(item, parameters.Out)]


def _get_schema_type(parameter: Parameter) -> str:
    if isinstance(parameter, PerRowParameter):
        return "Tensor?"  # as a number, each new value would recompile
    if isinstance(parameter, parameters.ArrayParameter):
        return "Tensor?" if parameter.is_optional else "Tensor"
    if isinstance(parameter, parameters.Axis):
        return "int" if parameter.is_single else "int[]?"
    return next(name for option, name in _OPTION_TYPES.items() if isinstance(parameter, option))


def _encode_argument(device: torch.device, parameter: Parameter, value: Any) -> object:
    if isinstance(parameter, parameters.Axis) and not parameter.is_single and type(value) is int:
        return [value]
    if isinstance(parameter, PerRowParameter) and not isinstance(value, torch.Tensor):
        is_plain = type(value) in parameter.scalar_types
        if value is None or (is_plain and value == parameter.neutral_value):
            return None
        return torch.ones((), dtype=torch.float64, device=device) * value
    if isinstance(parameter, parameters.ResultDtype) and value is not None:
        return get_torch_dtype(parameter.convert(value))
    return " ".join(value) if isinstance(parameter, parameters.GradientNames) else value


def _make_decoder(schema: OpSchema) -> Callable[[Sequence[Any]], Arguments]:
    """Return the inverse of `_encode_argument`, for all of an operator's values.

    A compiled program runs it in every call, so it visits only the arguments that it may change.
    """
    count = len(_get_inputs(schema))
    padding = [None] * (len(schema.parameters) - count)
    per_row = schema.find_parameters(PerRowParameter).items()
    axes = schema.find_parameters(parameters.Axis)
    names = schema.find_parameters(parameters.GradientNames)

    def decode_arguments(values: Sequence[Any]) -> Arguments:
        arguments: list[Any] = [*values[:count], *padding]
        for position, parameter in per_row:
            if arguments[position] is None:
                arguments[position] = parameter.neutral_value
        for position in axes:
            if type(arguments[position]) is list:
                arguments[position] = tuple(arguments[position])
        for position in names:
            arguments[position] = tuple(arguments[position].split())
        return stored_programs.make_dtype_explicit(schema, arguments, keeps_16_bits=True)

    return decode_arguments


def _make_bare_call(schema: OpSchema, backend_name: str, tensors: tuple[int, ...] = ()) -> Handler:
    return make_operator_call(schema, backend_name, is_bare=True)


def _run_with_autograd(schema: OpSchema, backend_name: str, arguments: Arguments) -> Sequence[Any]:
    tensors = find_tensors((*map(type, arguments),))
    leaves = [arguments[position] for position in tensors if arguments[position].requires_grad]
    needs_grad = bool(leaves) and torch.is_grad_enabled()
    if modes.is_transforming() or modes.is_forward_mode_active():
        has_tangent = any(modes.has_tangent(arguments[position]) for position in tensors)
        if has_tangent or (needs_grad and not all(map(modes.has_storage, leaves))):
            raise NotImplementedError(
                f"torch.ops.impls.{schema.name} has no derivative under torch.func or in forward "
                f"mode. Call impls.{schema.name}, outside torch.func.functionalize"
            )
    if needs_grad:
        return unpack_results(
            make_recorder(schema, backend_name, tensors, _make_bare_call)(arguments)
        )
    return _run_bare(schema, backend_name, arguments)


def _run_bare(schema: OpSchema, backend_name: str, arguments: Arguments) -> Sequence[Any]:
    return unpack_results(_make_bare_call(schema, backend_name)(arguments))


def _run_kernel(schema: OpSchema, backend_name: str, arguments: Arguments) -> Sequence[Any]:
    executor = get_executor(schema, backend_name, find_tensors((*map(type, arguments),)))
    outputs = unpack_results(executor.execute(arguments))
    if arguments[0].is_contiguous() and all(map(torch.Tensor.is_contiguous, outputs)):
        return outputs
    # A compiled program relies on the strides that the fake kernel reported.
    pairs = zip(outputs, _allocate_outputs(schema, backend_name, arguments), strict=True)
    return [out if out.stride() == buffer.stride() else buffer.copy_(out) for out, buffer in pairs]


def _allocate_outputs(schema: OpSchema, backend_name: str, arguments: Arguments) -> Sequence[Any]:
    """The fake kernel."""
    x, spec = arguments[0], schema.infer_spec([*map(describe_argument, arguments)])
    if not registry.has_preferred_backend(
        "torch", x.device.type
    ):  # raises if no backend runs there
        select_backend(backend_name, spec._replace(framework="torch", device=x.device.type))
    shapes = CallShapes(spec, arguments, lambda name, *pair: torch.broadcast_shapes(*pair))
    return [
        torch.empty_like(x, dtype=get_torch_dtype(output.dtype))
        if output.layout is PER_ELEMENT and shapes.get_shape(output) == x.shape  # `x` may broadcast
        else x.new_empty(shapes.get_shape(output), dtype=get_torch_dtype(output.dtype))
        for output in spec.outputs
    ]


def _define_operator(schema: OpSchema) -> None:
    main = stored_programs.get_operator_name(schema.name)
    bare = f"{main}.bare"
    inputs = [f"{_get_schema_type(item)} {item.name}" for item in _get_inputs(schema)]
    stored_programs.define_released_operator(_library, schema, inputs)
    returns_list = any(output.only_if for output in schema.outputs)
    returns = "Tensor[]" if returns_list else f"({', '.join(['Tensor'] * len(schema.outputs))})"
    pack: Callable[[Sequence[torch.Tensor]], Results] = list if returns_list else pack_results
    decode_arguments = _make_decoder(schema)

    def wrap_kernel(kernel: _Kernel) -> OpFunction:
        return lambda *values: pack(kernel(schema, values[-1], decode_arguments(values)))

    def run_mapped(info: VmapInfo, in_dims: Sequence[object], *values: Any) -> tuple[Results, int]:
        arguments = decode_arguments(values)
        return pack(call_mapped(schema, values[-1], info, in_dims, arguments)), 0

    for overload in (main, bare):
        _library.define(f"{overload}({', '.join(inputs)}, str backend) -> {returns}")
    _library.impl(main, wrap_kernel(_run_with_autograd), "Autograd")
    _library.impl(main, wrap_kernel(_run_bare), "CompositeExplicitAutograd")
    _library.impl(bare, wrap_kernel(_run_kernel), "CompositeExplicitAutograd")
    torch.library.register_vmap(f"impls::{main}", run_mapped, lib=_library)
    torch.library.register_fake(f"impls::{bare}", wrap_kernel(_allocate_outputs), lib=_library)


for _schema in OP_SCHEMAS.values():
    _define_operator(_schema)
