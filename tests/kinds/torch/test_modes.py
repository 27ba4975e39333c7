"""Autocast, tracers, default devices and missing private names do not change a result."""

from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.testing import assert_close

import impls
from tests.support import run_python

LABELS = torch.tensor([0, 2, 1])
CALLS = {
    "softmax": partial(impls.softmax, temperature=0.5),
    "logsumexp": impls.logsumexp,
    "cross_entropy": lambda x: impls.cross_entropy(x, LABELS, label_smoothing=0.1),
    "top_log_probs": lambda x: impls.top_log_probs(x, 2)[0],
    "sample": lambda x: impls.sample(x, x.new_full((3,), 0.5), top_k=2),
    "linear": lambda x: impls.linear_cross_entropy(x, x * 2, LABELS),
    "log_probs": lambda x: sum(impls.log_probs(x, LABELS, softcap=2, return_entropy=True)),
    "sampling_mask": lambda x: x * impls.sampling_mask(x, top_k=2),
    "linear_log_probs": lambda x: impls.linear_log_probs(x, x * 2, LABELS),
    "linear_kl_divergence": lambda x: impls.linear_kl_divergence(x, x, x, x * 2),
}
TRACERS = {
    "make_fx": lambda function, x: make_fx(function)(x),
    "pre-dispatch": lambda function, x: make_fx(function, pre_dispatch=True)(x),
    "functionalize": lambda function, x: torch.func.functionalize(function),
}


def make_logits(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", CALLS)
def test_trace_records_the_call(name, tracer):
    x = make_logits(3, 4)
    traced = TRACERS[tracer](lambda x: CALLS[name](x), torch.zeros(3, 4))
    assert_close(traced(x), CALLS[name](x))


@pytest.mark.parametrize("name", ["softmax", "cross_entropy"])
def test_functionalize_composes_with_vmap_and_backward(name):
    call, batch = CALLS[name], make_logits(2, 3, 4).requires_grad_()
    expected = torch.vmap(call)(batch)
    assert_close(torch.func.functionalize(torch.vmap(call))(batch), expected)
    actual = torch.func.functionalize(call)(batch[0])
    assert_close(*(torch.autograd.grad(y.square().sum(), batch) for y in (actual, expected[0])))


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_functionalize_with_func_derivative_names_the_cause(transform):
    with pytest.raises(NotImplementedError, match=r"outside torch\.func\.functionalize"):
        torch.func.functionalize(transform(impls.softmax))(torch.zeros(3))


@pytest.mark.parametrize("name", [name for name in CALLS if name != "sample"])
def test_default_device_is_not_used(name):
    class Subclass(torch.Tensor):
        pass

    def compute_derivatives(x):
        result = CALLS[name](x)
        [gradient] = torch.autograd.grad(result.square().sum(), x, create_graph=True)
        tangent = torch.func.jvp(CALLS[name], (x.detach(),), (x.detach(),))[1]
        return result, gradient, torch.autograd.grad(gradient.square().sum(), x)[0], tangent

    x = make_logits(3, 4).requires_grad_()
    expected = compute_derivatives(x)
    with torch.device("meta"):
        results = (
            compute_derivatives(x),
            CALLS[name](x.as_subclass(Subclass)).as_subclass(torch.Tensor),
        )
    assert_close(results, (expected, expected[0]))


def test_float16_loss_under_autocast_is_finite_and_scales():
    x, labels = make_logits(8192, 1000).mul(3).half().requires_grad_(), torch.zeros(8192).long()
    results = []
    for compute_loss in (impls.cross_entropy, functional.cross_entropy):
        with torch.autocast("cpu", torch.float16):
            total, mean = compute_loss(x, labels, reduction="sum"), compute_loss(x, labels)
        results.append((total, *torch.autograd.grad(mean * 65536, x)))
    assert_close(*results)


def test_scaled_loss_of_cross_entropy_and_grad_keeps_small_float16_gradients():
    x, labels = make_logits(4096, 50).half().requires_grad_(), torch.zeros(4096).long()
    losses = impls.cross_entropy_and_grad(x, labels)[0], functional.cross_entropy(x.float(), labels)
    assert_close(*(torch.autograd.grad(loss * 4096, x) for loss in losses), rtol=2**-10, atol=0)


@pytest.mark.parametrize("function", [impls.softmax, impls.log_softmax, impls.logsumexp])
def test_normalizers_have_pytorchs_dtype_under_autocast(function):
    x = torch.zeros(2, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        assert function(x).dtype == getattr(torch, function.__name__)(x, -1).dtype


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear_loss_under_autocast_has_one_value(dtype):
    compute_loss = partial(impls.linear_cross_entropy, target=torch.arange(64) % 50)
    x, w = make_logits(64, 32).to(dtype), make_logits(50, 32).flip(0).to(dtype)
    loss, (_, dw, _) = impls.linear_cross_entropy_and_grad(x, w, torch.arange(64) % 50)
    assert loss.dtype == torch.float32
    with torch.autocast("cpu"):
        assert_close(compute_loss(x, w), loss)
        assert_close(torch.func.grad_and_value(compute_loss, 1)(x, w), (dw, loss))


@pytest.mark.parametrize(
    "call",
    [
        lambda x, value: impls.sample(x, torch.full((3,), 0.9), top_k=value),
        lambda x, value: impls.softmax(x, temperature=value),
        lambda x, value: impls.top_log_probs(x, value),
        lambda x, value: impls.softmax(x[None, None], value - 1),
        lambda x, value: impls.cross_entropy(x, LABELS, ignore_index=value),
        lambda x, value: impls.cross_entropy(x, LABELS, label_smoothing=value % 2),
        lambda x, value: impls.logsumexp(x, b=value, keepdims=value > 2),
        lambda x, value: impls.linear_cross_entropy(x, x, LABELS, ignore_index=value),
        lambda x, value: impls.log_probs(x, LABELS, softcap=value),
        lambda x, value: impls.sample(x, temperature=0, num_samples=value),
    ],
    ids=[
        "top_k",
        "temperature",
        "k",
        "axis",
        "ignore_index",
        "smoothing",
        "b",
        "linear",
        "softcap",
        "num_samples",
    ],
)
def test_compiled_integer_option_may_change(call):
    torch.compiler.reset()
    compiled, x = torch.compile(call, fullgraph=True, backend="aot_eager"), make_logits(3, 6)
    for value in (2, 3, 4):
        assert_close(compiled(x, value), call(x, value))


def test_missing_private_names_give_one_warning_and_the_same_results():
    program = """
        import warnings, torch, impls
        names = [
            (torch._C, "_are_functorch_transforms_active"),
            (torch._C, "_len_torch_dispatch_stack"),
            (torch._C._autograd, "_get_current_graph_task_keep_graph"),
            (torch._C._functorch, "is_legacy_batchedtensor"),
            (torch.autograd.forward_ad, "_set_fwd_grad_enabled"),
        ]
        saved = [getattr(*name) for name in names]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for name in names:
                delattr(*name)
            import impls.kinds.torch
            for name, value in zip(names, saved):  # PyTorch itself needs them
                setattr(*name, value)
            x, labels = torch.randn(3, 4, requires_grad=True), torch.arange(3)
            results = [
                (loss(x, labels), *torch.autograd.grad(loss(x, labels), x),
                 torch.func.grad(loss)(x, labels))
                for loss in (impls.cross_entropy, torch.nn.functional.cross_entropy)
            ]
        torch.testing.assert_close(*results)
        print(sum("slower path" in str(warning.message) for warning in caught))
    """
    assert run_python(program) == "1\n"
