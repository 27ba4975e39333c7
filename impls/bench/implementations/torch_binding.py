"""Bind a case to a function on PyTorch tensors."""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING

import numpy as np

from ...testing import OpInput, get_case
from ...testing.checks.arrays import to_numpy as to_numpy
from ..cases.forward_backward import DifferentiatedCase
from ..harness.packages import import_or_skip
from ..harness.timing import Call
from .signatures import get_options_without_out

if TYPE_CHECKING:
    from torch import Tensor

type TensorCall = Callable[[], Tensor]


def bind_on_tensors(
    bind_forward: Callable[..., TensorCall], case: OpInput, compiled: bool = False
) -> Call:
    """Bind the forward call, and add the backward pass if `case` needs a gradient.

    `bind_forward` receives the arguments and options of `case`, with arrays converted to tensors.
    """
    torch = import_or_skip("torch")
    # Copying a view would drop its strides, and the views of a shape sequence must share memory.
    x = torch.from_numpy(case.x) if case.is_view else to_tensor(case.x)
    options = {name: to_tensor(value) for name, value in get_options_without_out(case).items()}
    operands = [x, *map(to_tensor, case.arguments[1:])]
    call = bind_forward(*operands, **options)
    if compiled:
        call = compile_static(call)
    if isinstance(case, DifferentiatedCase):
        leaves = [operands[position].requires_grad_() for position in case.wrt_positions]
        cotangents = [*map(to_tensor, case.cotangents)] or None
        call = partial(_run_with_vjp, torch.autograd.grad, call, leaves, cotangents)
    elif get_case(case.function).gradient_of:
        call = partial(_run_with_gradient, torch.autograd.grad, call, x.requires_grad_())
    return call


def compile_static(call: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Apply `torch.compile` with static shapes, and a graph cache that no other call shares."""

    def forward(*operands: Tensor) -> Tensor:
        return call(*operands)

    # Dynamo keeps only a few graphs per code object, and evaluates their guards in order.
    clone = FunctionType(forward.__code__.replace(), globals(), closure=forward.__closure__)
    # A compile pool would leave a thread alive, which makes numba's workqueue layer run serially.
    options = {"compile_threads": 1}
    return import_or_skip("torch").compile(clone, fullgraph=True, dynamic=False, options=options)


def to_tensor(value: object, device: str = "cpu") -> Tensor:
    """Copy a NumPy array into a tensor. Return any other value unchanged."""
    if not isinstance(value, np.ndarray):
        return value
    torch = import_or_skip("torch")
    if value.dtype.name == "bfloat16":
        return torch.tensor(value.astype(np.float32), dtype=torch.bfloat16, device=device)
    return torch.tensor(value, device=device)


def _run_with_vjp(
    grad: Callable[..., tuple[Tensor, ...]],
    forward: Callable[[], Tensor | tuple[Tensor, ...]],
    leaves: list[Tensor],
    cotangents: list[Tensor] | None,
) -> tuple[Tensor, ...]:
    result = forward()
    outputs = result if isinstance(result, tuple) else (result,)
    return outputs + grad(outputs, leaves, cotangents) if leaves else outputs


def _run_with_gradient(
    grad: Callable[..., tuple[Tensor]], forward: TensorCall, x: Tensor
) -> tuple[Tensor, Tensor]:
    loss = forward()
    return loss, grad(loss.sum() if loss.ndim else loss, x)[0]
