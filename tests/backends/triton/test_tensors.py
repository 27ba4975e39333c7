"""What is particular to tensors on a device: views, unreadable values and autograd."""

import pytest
import torch
import torch.nn.functional as F
from numpy import inf, nan
from torch.testing import assert_close

from tests.backends.triton.tensors import DEVICE, FUNCTIONS, make_labels, make_logits

VIEWS = {
    "shifted sequence": lambda x: x[:, :, :-1],
    "unaligned columns": lambda x: x[..., 1:],
    "every other column": lambda x: x[..., ::2],
    "permuted": lambda x: x.permute(2, 0, 3, 1),
    "broadcast": lambda x: x[:, :1].expand(x.shape),
}


@pytest.mark.parametrize("length", [24, 1100])
@pytest.mark.parametrize("view", VIEWS)
def test_views_with_a_broadcast_mask(view, length):
    x = VIEWS[view](make_logits(2, 2, 3, length))
    where = make_logits(x.shape[0], 1, *x.shape[2:], seed=1) > -3
    where[..., 0] = True
    assert_close(FUNCTIONS.softmax(x, where=where), x.masked_fill(~where, -inf).softmax(-1))


@pytest.mark.parametrize("axis", [0, 1, (0, 2), (1, 2), None])
def test_out_on_any_axes_may_overlap_x(axis):
    buffer = make_logits(4, 5, 7)
    x, out = buffer[1:], buffer[:-1]
    expected = (x - x.logsumexp(axis if axis is not None else (0, 1, 2), True)).exp()
    assert FUNCTIONS.softmax(x, axis, out=out) is out
    assert_close(out, expected)


def test_an_invalid_value_in_a_tensor_affects_only_its_row():
    x = make_logits(4, 5)
    labels = torch.tensor([0, 5, -1, 2], device=DEVICE)
    losses, gradient = FUNCTIONS.cross_entropy_and_grad(x, labels, reduction="none")
    assert losses.isnan().tolist() == gradient.isnan().all(1).tolist() == [False, True, True, False]
    temperature = torch.tensor([[1], [-1], [nan], [inf]], device=DEVICE)
    y = FUNCTIONS.softmax(x, temperature=temperature)
    assert y.isnan().all(1).tolist() == [False, True, True, True]
    jacobian = FUNCTIONS.jacobian(x, temperature=temperature)
    assert jacobian.isnan().flatten(1).all(1).tolist() == [False, True, True, True]


def test_invalid_arguments_that_need_no_synchronization_raise():
    x = make_logits(4, 5)
    with pytest.raises(ValueError, match="temperature"):
        FUNCTIONS.softmax(x, temperature=0.0)
    with pytest.raises(ValueError, match="out must not repeat"):
        FUNCTIONS.softmax(x, out=x[:1].clone().expand(4, 5))
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or resized"):
        FUNCTIONS.softmax(x)


def compute_plain_divergence(x, other):
    return (x.softmax(-1) * (x.log_softmax(-1) - other.log_softmax(-1))).sum(-1)


PAIRS = {
    "softmax": (lambda x, _: FUNCTIONS.softmax(x, temperature=2), lambda x, _: (x / 2).softmax(-1)),
    "log_softmax": (lambda x, _: FUNCTIONS.log_softmax(x), lambda x, _: x.log_softmax(-1)),
    "logsumexp": (lambda x, _: FUNCTIONS.logsumexp(x), lambda x, _: x.logsumexp(-1)),
    "kl_divergence": (FUNCTIONS.kl_divergence, compute_plain_divergence),
    "top_log_probs": (
        lambda x, _: FUNCTIONS.top_log_probs(x, 3)[0],
        lambda x, _: x.log_softmax(-1).topk(3).values,
    ),
    "cross_entropy": (
        lambda x, _: FUNCTIONS.cross_entropy(x, make_labels(x), ignore_index=0),
        lambda x, _: F.cross_entropy(x, make_labels(x), ignore_index=0),
    ),
    "linear_cross_entropy": (
        lambda x, w: FUNCTIONS.linear_cross_entropy(x, w, make_labels(x) % len(w)),
        lambda x, w: F.cross_entropy(x @ w.T, make_labels(x) % len(w)),
    ),
}


@pytest.mark.parametrize("factor", [1, 3])
@pytest.mark.parametrize("name", PAIRS)
def test_gradients_match_pytorch(name, factor):
    inputs = [make_logits(6, 11, dtype=torch.float64, seed=i).requires_grad_() for i in range(2)]
    results = []
    for function in PAIRS[name]:
        output = function(*inputs)
        cotangent = factor * (make_logits(*output.shape, seed=2) if output.ndim else 1.0)
        cotangent = cotangent * torch.ones_like(output)
        results.append((output, torch.autograd.grad(output, inputs, cotangent, allow_unused=True)))
    assert_close(*results)


@pytest.mark.parametrize("factor", [1.0, -2.5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_scale_in_place(dtype, factor):
    from impls.backends.triton import BACKEND

    values = make_logits(3, 700_001, dtype=dtype)
    expected = values * factor
    assert BACKEND.scale_in_place(values, torch.tensor(factor, device=DEVICE)) is values
    assert_close(values, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_16_bit_linear_loss_in_several_blocks_keeps_float32_logits_and_sums(monkeypatch, dtype):
    monkeypatch.setattr("impls.ops.linear_blocks.MAX_LOGIT_BYTES", 1)
    x, w = make_logits(2100, 16, dtype=dtype), make_logits(300, 16, seed=1).div(9).to(dtype)
    labels = torch.arange(len(x), device=DEVICE) * 7 % len(w)
    wide = [x.double().requires_grad_(), w.double().requires_grad_()]
    expected_loss = F.cross_entropy(wide[0] @ wide[1].T, labels)
    loss, gradients = FUNCTIONS.linear_cross_entropy_and_grad(x, w, labels)
    assert_close(loss, expected_loss.float(), rtol=1e-6, atol=0)
    for actual, expected in zip(gradients, torch.autograd.grad(expected_loss, wide), strict=False):
        assert (actual - expected).abs().max() <= torch.finfo(dtype).eps * expected.abs().max()
