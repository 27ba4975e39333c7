"""Runs a call under the transforms of `torch.func`, or in forward mode."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from impls.core.schema import OpSchema
from impls.core.types import Arguments, Handler, Results, pack_results, unpack_results
from impls.kinds.torch.autograd import Context, make_recorder
from impls.kinds.torch.batching import VmapInfo, call_mapped
from impls.kinds.torch.operators import make_operator_call


def make_transformed_call(schema: OpSchema, backend_name: str, tensors: tuple[int, ...]) -> Handler:
    record = make_recorder(schema, backend_name, tensors, _make_forward, _TransformedOp.apply)
    call_operator = make_operator_call(schema, backend_name)

    def call_transformed(arguments: Arguments) -> Results:
        try:
            return record(arguments)
        except RuntimeError as error:
            if "Functionalize rule" not in str(error):  # PyTorch has none for an autograd.Function
                raise
        return call_operator(arguments)

    return call_transformed


def _make_forward(schema: OpSchema, backend_name: str, tensors: tuple[int, ...]) -> Handler:
    """PyTorch removes every transform before `forward`, but a tracer may still be active."""
    return make_operator_call(schema, backend_name)


def _map_saved(ctx: Context, function: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
    """Return the saved values, with `function` applied to the tensors."""
    saved = ctx.node_type.load_saved(ctx)
    return [function(value) if torch.is_tensor(value) else value for value in saved]


class _TransformedOp(torch.autograd.Function):
    """Takes an op's arguments, and then its `NodeType`."""

    @staticmethod
    def forward(*inputs: Any) -> Results:
        return inputs[-1].forward(inputs[:-1])

    @staticmethod
    def setup_context(ctx: Context, inputs: Sequence[Any], output: Results) -> None:
        node_type, outputs = inputs[-1], unpack_results(output)
        node_type.save(ctx, inputs[:-1], outputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_forward(*ctx.to_save)
        ctx.result_types = [(tensor.shape, tensor.dtype) for tensor in outputs]

    @staticmethod
    def backward(ctx: Context, *grad_outputs: torch.Tensor) -> tuple[Any, ...]:
        node_type, needs_grad = ctx.node_type, ctx.needs_input_grad
        # A view drops the wrapper of a finished transform. PyTorch fails an assertion if a rule's
        # own `torch.func.vjp` captures a tensor that has two of them.
        saved = _map_saved(ctx, lambda tensor: tensor.view_as(tensor))
        return (*node_type.derivative.compute_vjp(node_type.xp, grad_outputs, saved, needs_grad),)

    @staticmethod
    def jvp(ctx: Context, *tangents: torch.Tensor | None) -> Results:
        node_type, derivative = ctx.node_type, ctx.node_type.derivative
        active = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        saved = _map_saved(ctx, lambda tensor: unpack_dual(tensor).primal)
        result_types = ctx.result_types[: derivative.output_count]
        # Leaving inference mode enables forward mode. Otherwise an outer `jvp` sees a constant.
        is_grad_enabled = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            outputs = derivative.compute_jvp(node_type.xp, active, saved, result_types)
        return pack_results([*outputs, *[None] * (len(ctx.result_types) - len(outputs))])

    @staticmethod
    def vmap(info: VmapInfo, in_dims: Sequence[object], *inputs: Any) -> tuple[Results, int]:
        schema, backend_name = inputs[-1].schema, inputs[-1].backend_name
        return pack_results(call_mapped(schema, backend_name, info, in_dims, inputs[:-1])), 0
