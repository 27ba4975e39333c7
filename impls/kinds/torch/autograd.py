"""Records a call as a node of the autograd graph. For small tensors, each line of Python counts."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from impls.core.autodiff import Derivative, collect_values, get_derivative, make_tuple_getter
from impls.core.schema import OpSchema
from impls.core.types import Arguments, Handler, OpFunction, Results, unpack_results
from impls.kinds.torch import modes
from impls.kinds.torch.namespace import get_namespace
from impls.ops import OP_SCHEMAS

type ForwardFactory = Callable[[OpSchema, str, tuple[int, ...]], Handler]
"""Takes a schema, a backend's name and the positions of the tensors among the arguments."""
type Context = Any
"""The `ctx` of an `autograd.Function`."""


class NodeType:
    """What all nodes of one op share, given its outputs and which arguments are tensors."""

    def __init__(
        self,
        schema: OpSchema,
        backend_name: str,
        tensors: tuple[int, ...],
        derivative: Derivative,
        make_forward: ForwardFactory,
        owns_gradients: bool,
    ) -> None:
        """With `owns_gradients`, the outputs after the first are hidden, and only get scaled."""
        self.schema, self.backend_name, self.derivative = schema, backend_name, derivative
        self.forward = make_forward(schema, backend_name, tensors)
        self.xp = get_namespace(backend_name)
        self._in_place_xp = get_namespace(backend_name, True) if owns_gradients else None
        indices, argument_count = derivative.saved_indices, len(schema.parameters)
        tensor_indices = [index for index in indices if index in tensors or index >= argument_count]
        option_indices = [index for index in indices if index not in tensor_indices]
        self._get_tensors = make_tuple_getter(tensor_indices)
        self._get_options = make_tuple_getter(option_indices)
        self._restore_order = make_tuple_getter(
            [*map((tensor_indices + option_indices).index, indices)]
        )

    def save(self, ctx: Context, arguments: Arguments, outputs: Sequence[torch.Tensor]) -> None:
        values = collect_values(arguments, outputs)
        ctx.node_type, ctx.options = self, self._get_options(values)
        ctx.save_for_backward(*self._get_tensors(values))
        if len(outputs) > 1:
            ctx.set_materialize_grads(False)
            ctx.mark_non_differentiable(*outputs[self.derivative.output_count :])

    def load_saved(self, ctx: Context) -> tuple[Any, ...]:
        return self._restore_order(ctx.saved_tensors + ctx.options)

    def backward(self, ctx: Context, grad_outputs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        """Return a gradient or None for each argument. The engine sums and casts them to fit."""
        xp = self.xp
        if self._in_place_xp and _can_overwrite_saved_gradient(grad_outputs[0]):
            xp = self._in_place_xp
        saved = self.load_saved(ctx)
        return tuple(self.derivative.compute_vjp(xp, grad_outputs, saved, ctx.needs_input_grad))


_get_node_type = cache(NodeType)


def _can_overwrite_saved_gradient(grad_output: torch.Tensor) -> bool:
    """Return True if no later backward pass or trace can read what the forward pass saved."""
    if modes.keeps_graph() or torch.is_grad_enabled() or type(grad_output) is not torch.Tensor:
        return False
    is_traced = modes.is_transforming() or modes.count_dispatch_modes()
    return not is_traced and modes.has_storage(grad_output)


class SoftmaxOp(torch.autograd.Function):
    """Takes an op's arguments, and then its `NodeType`."""

    @staticmethod
    def forward(ctx: Context, *inputs: Any) -> Results:
        arguments, node_type = inputs[:-1], inputs[-1]
        results = node_type.forward(arguments)
        node_type.save(ctx, arguments, unpack_results(results))
        return results

    @staticmethod
    def backward(ctx: Context, *grad_outputs: torch.Tensor) -> tuple[Any, ...]:
        return ctx.node_type.backward(ctx, grad_outputs)


# `Function.apply` first checks for `torch.func`, which takes as long as a small kernel.
_apply_directly: Any = getattr(super(torch.autograd.Function, SoftmaxOp), "apply", SoftmaxOp.apply)


def make_recorder(
    schema: OpSchema,
    backend_name: str,
    tensors: tuple[int, ...],
    make_forward: ForwardFactory,
    apply: OpFunction = _apply_directly,
) -> Handler:
    """Return the handler that calls an `autograd.Function`'s `apply`, for one call signature.

    A loss whose gradient is needed is replaced with its fused op, if the schema has one.
    """
    plans: dict[tuple[bool, ...], tuple[Arguments, bool]] = {}

    def plan_call(arguments: Arguments) -> tuple[Arguments, bool]:
        """Return what follows `arguments` in the call of `apply`, and whether it is fused."""
        op, extra, owns_gradients = schema, None, False
        needs_grad = [schema.parameters[i].name for i in tensors if arguments[i].requires_grad]
        if schema.fusion and needs_grad:
            xp = get_namespace(backend_name)
            extra = schema.fusion.get_extra_arguments(xp, arguments, needs_grad)
            if extra is not None:
                op = OP_SCHEMAS[schema.fusion.op_name]
                owns_gradients = set(needs_grad) <= {output.gradient_of for output in op.outputs}
        derivative = get_derivative(op, (*arguments, *(extra or ())))
        node_type = _get_node_type(
            op, backend_name, tensors, derivative, make_forward, owns_gradients
        )
        return (*(extra or ()), node_type), op is not schema

    def record_call(arguments: Arguments) -> Results:
        key = (*[arguments[position].requires_grad for position in tensors],)
        trailing, is_fused = plans.get(key) or plans.setdefault(key, plan_call(arguments))
        results = apply(*arguments, *trailing)
        return results[0] if is_fused else results

    return record_call
