"""The linear ops under autograd, `torch.func` and `torch.compile`."""

from functools import partial

import pytest
import torch
from torch.nn import functional

import impls
from tests.kinds.torch.tensors import make_linear_tensors
from tests.linear_loss import TARGET, compute_fused_loss, compute_unfused_loss
from tests.ops.heads import HEADS, differentiate_head, make_head_inputs, make_head_tensors

HEAD_ARRAYS, HEAD_TARGET = make_head_inputs()


@pytest.mark.parametrize("grad_count", [3, 4], ids=["layer", "class weights too"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_reverse_mode_to_second_order_and_forward_mode(reduction, grad_count):
    loss = partial(compute_fused_loss, reduction=reduction)
    assert torch.autograd.gradcheck(
        loss,
        make_linear_tensors(grad_count),
        check_forward_ad=True,
        check_batched_grad=grad_count == 3,
        fast_mode=True,
    )
    assert torch.autograd.gradgradcheck(loss, make_linear_tensors(grad_count), fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_per_row_cotangents_in_float32_and_bfloat16(dtype):
    inputs, cotangent = make_linear_tensors(dtype=dtype), torch.arange(-3.0, 4)
    float64_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    actual = torch.autograd.grad(
        compute_fused_loss(*inputs, "none"), inputs[:3], cotangent.to(dtype)
    )
    expected = torch.autograd.grad(
        compute_unfused_loss(*float64_inputs, "none"), float64_inputs[:3], cotangent.double()
    )
    torch.testing.assert_close(actual, [gradient.to(dtype) for gradient in expected])


def test_the_returned_gradients_are_differentiable():
    def compute_outputs(x, w, bias):
        loss, gradients = impls.linear_cross_entropy_and_grad(x, w, TARGET, bias=bias)
        return loss, *gradients

    assert torch.autograd.gradcheck(compute_outputs, make_linear_tensors()[:3], fast_mode=True)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autograd_saves_no_logits(reduction):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: shapes.append(tensor.shape) or tensor, lambda tensor: tensor
    ):
        compute_fused_loss(*make_linear_tensors(), reduction).sum().backward()
    assert shapes and (7, 4) not in shapes


def test_loss_scaling_prevents_float16_gradient_underflow():
    x, w = torch.full((4096, 1), 1e-3).half(), torch.zeros(2, 1).half()
    w[0] = 1e-4
    loss = impls.linear_cross_entropy(x.requires_grad_(), w, torch.zeros(4096, dtype=int))
    (loss * 4096).backward()
    torch.testing.assert_close(x.grad, torch.full_like(x, -5e-5), rtol=1e-2, atol=0)


def test_torch_func():
    x, *others = make_linear_tensors(0)
    actual, expected = (
        torch.func.vmap(torch.func.grad(compute_loss, 1), (0, None, None, None))(
            torch.stack([x, 2 * x]), *others
        )
        for compute_loss in (compute_fused_loss, compute_unfused_loss)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_torch_compile(reduction):
    def compute_objective(compute_loss, x, w):
        return compute_loss(x * 2, w, target, reduction=reduction).square().sum()

    def compute_torch_loss(x, w, target, reduction):
        return functional.cross_entropy(x @ w.T, target, reduction=reduction)

    target, parameters = torch.tensor(TARGET), make_linear_tensors()[:2]
    compiled = torch.compile(compute_objective, fullgraph=True, backend="aot_eager", dynamic=True)
    actual = torch.autograd.grad(compiled(impls.linear_cross_entropy, *parameters), parameters)
    torch.testing.assert_close(
        actual, torch.autograd.grad(compute_objective(compute_torch_loss, *parameters), parameters)
    )


@pytest.mark.parametrize("name", HEADS)
def test_head_derivatives_match_finite_differences(name):
    call, tensors = partial(HEADS[name].call, target=HEAD_TARGET), make_head_tensors(HEAD_ARRAYS)
    assert torch.autograd.gradcheck(
        call, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(call, tensors, check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("index", [0, 1, 4], ids=["x", "w", "other_w"])
def test_head_vmap_of_grad(name, index):
    def map_gradient(function):
        def compute_objective(*tensors):
            return function(*tensors, torch.tensor(HEAD_TARGET)).sin().sum()

        in_dims = tuple(0 if position == index else None for position in range(6))
        return torch.vmap(torch.func.grad_and_value(compute_objective, (0, 1, 5)), in_dims)(
            *tensors
        )

    tensors = make_head_tensors(HEAD_ARRAYS, ())
    tensors[index] = torch.stack([tensors[index], 2 * tensors[index]])
    torch.testing.assert_close(*map(map_gradient, HEADS[name]))


@pytest.mark.parametrize("name", HEADS)
def test_compiled_and_exported_heads(name):
    class Model(torch.nn.Module):
        def forward(self, x, w, bias, other_x, other_w, other_bias, target):
            return HEADS[name].call(x, w, bias, other_x, other_w, other_bias, target)

    torch.compiler.reset()
    tensors = make_head_tensors(HEAD_ARRAYS)
    expected = differentiate_head(HEADS[name].reference, tensors, HEAD_TARGET)
    for function in (
        torch.compile(Model(), fullgraph=True, backend="aot_eager", dynamic=True),
        torch.export.export(Model(), (*tensors, torch.tensor(HEAD_TARGET))).module(),
    ):
        torch.testing.assert_close(differentiate_head(function, tensors, HEAD_TARGET), expected)


@pytest.mark.parametrize("name", HEADS)
def test_head_saves_no_logits_and_allows_a_second_backward_pass(name):
    shapes, tensors = [], make_head_tensors(HEAD_ARRAYS)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: shapes.append(tensor.shape) or tensor, lambda tensor: tensor
    ):
        total = 3 * HEADS[name].call(*tensors, HEAD_TARGET).sum()
    assert shapes and (7, 4) not in shapes
    first = [item.clone() for item in torch.autograd.grad(total, tensors[:3], retain_graph=True)]
    torch.testing.assert_close(torch.autograd.grad(total, tensors[:3]), first)
