"""Tensor input returns tensors that work with autograd and `torch.func`."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn import functional
from torch.testing import assert_close as assert_tensors_close

import impls
from tests.differentiable import EDGE_CASE_GRADIENTS, LABELS
from tests.kinds.torch.tensors import CALLS, compute_gradient, make_leaf
from tests.support import assert_close, run_python


@pytest.mark.parametrize("name", CALLS)
def test_first_and_second_derivatives_match_finite_differences(name):
    assert gradcheck(CALLS[name], make_leaf(), check_forward_ad=True)
    assert gradgradcheck(CALLS[name], make_leaf(), check_fwd_over_rev=True, fast_mode=True)


@pytest.mark.parametrize("name", CALLS)
def test_vmap_and_grad_match_a_loop(name):
    call, batch = CALLS[name], make_leaf((2, 3, 4)).detach()
    assert_close(torch.func.vmap(call)(batch), [call(x) for x in batch.numpy()], 1e-10)

    def compute_objective(x):
        return call(x).sin().sum()

    gradients = [
        compute_gradient(compute_objective(x), x)
        for x in map(torch.Tensor.requires_grad_, batch.clone())
    ]
    assert_tensors_close(
        torch.func.vmap(torch.func.grad(compute_objective))(batch), torch.stack(gradients)
    )
    assert_tensors_close(
        torch.func.grad(lambda inputs: torch.vmap(compute_objective)(inputs).sum())(batch),
        torch.stack(gradients),
    )


@pytest.mark.parametrize("name", ["softmax", "cross_entropy", "logsumexp with b"])
def test_vectorized_autograd_jacobian(name):
    x, compute_jacobian = make_leaf(), torch.autograd.functional.jacobian
    assert_tensors_close(
        compute_jacobian(CALLS[name], x, vectorize=True), compute_jacobian(CALLS[name], x)
    )
    forward = compute_jacobian(CALLS[name], x, vectorize=True, strategy="forward-mode")
    assert_tensors_close(forward, compute_jacobian(CALLS[name], x))


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_transforms_nest(outer, inner):
    x = make_leaf(4).detach()
    assert_tensors_close(outer(inner(impls.softmax))(x), outer(inner(lambda x: x.softmax(0)))(x))
    assert_tensors_close(outer(inner(impls.logsumexp))(x), impls.jacobian(x))


@pytest.mark.parametrize(("function", "x", "expected"), EDGE_CASE_GRADIENTS)
def test_gradients_keep_the_contract(function, x, expected):
    x = torch.tensor(x, dtype=torch.float32, requires_grad=True)
    assert_close(compute_gradient(function(x), x), expected)
    assert_close(torch.func.grad(function)(x).detach(), expected)


def test_the_hessian_is_accurate_for_a_probability_near_one():
    x = torch.tensor([0.0, -40.0])
    assert_close(torch.func.hessian(impls.cross_entropy)(x, 0), impls.jacobian(x))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_result_and_gradient_dtypes_on_every_backend(backend, dtype):
    x, labels = make_leaf(dtype=dtype), torch.tensor(LABELS)
    float64_x = x.detach().double().requires_grad_()
    loss = backend.cross_entropy(x, labels)
    expected_loss = functional.cross_entropy(float64_x, labels)
    assert_tensors_close(loss, expected_loss.to(torch.promote_types(dtype, torch.float32)))
    assert_tensors_close(
        compute_gradient(loss, x), compute_gradient(expected_loss, float64_x).to(dtype)
    )
    assert_tensors_close(backend.softmax(x.T, 0), float64_x.T.softmax(0).to(dtype))


@pytest.mark.parametrize("name", ["softmax", "cross_entropy", "cross_entropy per row"])
def test_backward_can_repeat_with_retain_graph(name):
    x = make_leaf()
    result = (3 * CALLS[name](x) ** 2).sum()
    first = compute_gradient(result, x, retain_graph=True)
    expected = first.clone()
    first += 1
    assert_tensors_close(compute_gradient(result, x, retain_graph=True), expected)
    assert_tensors_close(compute_gradient(result, x), expected)
    with pytest.raises(RuntimeError, match="second time"):
        compute_gradient(result, x)


def test_backward_does_not_modify_a_returned_gradient():
    loss, grad = impls.cross_entropy_and_grad(make_leaf(), LABELS)
    before = grad.clone()
    (2 * loss).backward()
    assert_tensors_close(grad, before)


def test_a_loss_may_be_changed_in_place():
    x = make_leaf()
    loss = impls.cross_entropy(x, LABELS)
    loss /= 4
    assert_tensors_close(compute_gradient(loss, x), impls.cross_entropy_and_grad(x, LABELS)[1] / 4)


def test_loss_scaling_prevents_float16_gradient_underflow():
    x, labels = make_leaf((4096, 50), torch.float16), torch.zeros(4096, dtype=torch.int64)
    expected = compute_gradient(functional.cross_entropy(x.float(), labels) * 4096, x)
    actual = compute_gradient(impls.cross_entropy(x, labels) * 4096, x)
    assert_tensors_close(actual, expected, rtol=2**-10, atol=0)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ignore_index": 2},
        {"softcap": 3.0, "temperature": 0.5},
        {"where": torch.arange(4)[:, None] != 3},
        {"label_smoothing": 0.1},
    ],
    ids=lambda options: " ".join(options),
)
def test_float16_loss_gradient_is_the_float32_one_rounded_once(reduction, options):
    x, labels = make_leaf((5, 4, 3), torch.float16), torch.arange(15).reshape(5, 3) % 3
    scale = torch.linspace(100, 900, 15).reshape(5, 3) if reduction == "none" else 300

    def compute_loss_gradient(logits):
        losses = impls.cross_entropy(logits, labels, 1, reduction=reduction, **options)
        return compute_gradient((losses * scale).sum(), x)

    actual, expected = compute_loss_gradient(x), compute_loss_gradient(x.float())
    assert_tensors_close(actual, expected, rtol=2**-10, atol=0)


def test_float16_loss_gradient_needs_no_float32_array():
    x, labels = make_leaf((64, 4096), torch.float16), torch.zeros(64, dtype=torch.int64)
    compute_gradient(impls.cross_entropy(x, labels), x)
    impls.release_memory()
    tracemalloc.start()
    try:
        compute_gradient(impls.cross_entropy(x, labels), x)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert x.nbytes <= peak_bytes < 2 * x.nbytes


def test_without_autograd():
    x = make_leaf()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            y, loss = impls.softmax(x * 1), impls.cross_entropy(x, LABELS)
            assert impls.softmax(y, out=y) is y
        assert not y.requires_grad and not loss.requires_grad
        assert_tensors_close(y, x.softmax(-1).softmax(-1))


def test_out_is_tracked_by_autograd():
    x = make_leaf()
    scores = x * 2
    assert impls.softmax(scores, out=scores) is scores
    assert_tensors_close(
        compute_gradient(scores[0, 0], x), compute_gradient((x * 2).softmax(-1)[0, 0], x)
    )
    with pytest.raises(RuntimeError, match="leaf"):
        impls.softmax(x, out=x)


def test_overwriting_a_saved_tensor_through_out_raises_in_backward():
    factor = torch.ones(3, 4)
    product = (make_leaf() * factor).sum()
    impls.softmax(factor, out=factor)
    with pytest.raises(RuntimeError, match="inplace"):
        product.backward()


def test_a_gradient_is_never_dropped_silently():
    with pytest.raises(TypeError, match="grad"):
        impls.softmax_vjp(np.ones((3, 4)), make_leaf())
    with pytest.raises(TypeError, match="out must be a tensor"):
        impls.softmax(make_leaf(), out=np.empty((3, 4)))
    with pytest.raises(TypeError, match="label_smoothing"):
        impls.cross_entropy(make_leaf(), LABELS, label_smoothing=make_leaf(()).sigmoid())


def test_errors_name_an_unsupported_device_or_layout():
    meta_tensor = torch.zeros(3, device="meta")
    with pytest.raises(TypeError, match="x is on the device meta"):
        impls.softmax(meta_tensor)
    with pytest.raises(TypeError, match="where is on the device meta"):
        impls.softmax(make_leaf(3), where=meta_tensor > 0)
    with pytest.raises(TypeError, match=r"x cannot be read.*Sparse"):
        impls.softmax(torch.eye(2).to_sparse())


def test_scalars_integers_and_empty_tensors():
    assert_tensors_close(impls.softmax(torch.tensor([1, 1])), torch.tensor([0.5, 0.5]).double())
    for x in (make_leaf(()), make_leaf((0, 3))):
        labels = torch.zeros(x.shape[:1], dtype=torch.int64)
        for result in (impls.softmax(x), impls.cross_entropy(x, labels)):
            assert_tensors_close(compute_gradient(result.sum(), x), torch.zeros_like(x))


def test_results_support_deepcopy_pickle_and_views():
    y = impls.softmax(make_leaf((300, 400)).detach())
    for other in (copy.deepcopy(y), pickle.loads(pickle.dumps(y)), y.view(-1).view_as(y)):
        assert_tensors_close(other, y)
    assert y.untyped_storage().nbytes() == y.nbytes


def test_fastest_accepts_a_tensor():
    assert impls.fastest(torch.zeros(2, 3)).name in impls.available_backends()


def test_a_subclass_and_a_checkpoint():
    class Subclass(torch.Tensor):
        pass

    x = make_leaf()
    expected = compute_gradient(functional.cross_entropy(x, torch.tensor(LABELS)), x)
    assert_tensors_close(
        compute_gradient(impls.cross_entropy(x.as_subclass(Subclass), LABELS), x), expected
    )
    checkpoint = torch.utils.checkpoint.checkpoint
    assert_tensors_close(
        compute_gradient(checkpoint(impls.cross_entropy, x, LABELS, use_reentrant=False), x),
        expected,
    )


def test_results_are_bit_identical_for_any_thread_count_and_after_fork():
    program = """
        import torch, impls
        x = torch.randn(300, 2000)
        expected = impls.softmax(x)
        for threads in (1, 3):
            torch.set_num_threads(threads)
            print(torch.equal(impls.softmax(x), expected), torch.get_num_threads())
        loader = torch.utils.data.DataLoader(
            [x], None, num_workers=1, collate_fn=impls.softmax, multiprocessing_context="fork"
        )
        print(torch.equal(next(iter(loader)), expected))
    """
    assert run_python(program).split() == ["True", "1", "True", "3", "True"]
