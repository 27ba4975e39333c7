"""The derivative rules of the linear ops, in both frameworks."""

from functools import partial

import jax
import numpy as np
import pytest
import torch

import impls
from tests.linear_loss import TARGET, W, X
from tests.ops.heads import HEADS, differentiate_head, make_head_inputs, make_head_tensors

CALLS = {
    "mean loss": partial(impls.linear_cross_entropy, target=TARGET),
    "losses": partial(impls.linear_cross_entropy, target=TARGET, reduction="none"),
    "capped loss": partial(impls.linear_cross_entropy, target=TARGET, softcap=2, z_loss=0.1),
    "log_probs": partial(impls.linear_log_probs, target=TARGET, softcap=2, ignore_index=2),
    "divergence": partial(impls.linear_kl_divergence, other_x=X**2, other_w=W, softcap=2),
}


@pytest.mark.parametrize("name", CALLS)
def test_temperature_is_differentiable(name):
    def compute_loss(x, w, temperature):
        return CALLS[name](x, w, temperature=temperature)

    arrays = X, W, np.linspace(0.5, 2, 7)[:, None]
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    assert torch.autograd.gradcheck(compute_loss, leaves, fast_mode=True)
    expected = torch.autograd.grad(compute_loss(*leaves).sum(), leaves)
    with jax.enable_x64(True):
        actual = jax.grad(lambda *arrays: compute_loss(*arrays).sum(), (0, 1, 2))(*arrays)
    for gradient, tensor in zip(actual, expected, strict=True):
        np.testing.assert_allclose(gradient, tensor, 1e-10, 1e-14)


@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("wrt", [range(6), (0,), (1, 2), (0, 4), (2, 3, 5)], ids=str)
def test_each_set_of_gradients_over_several_blocks(name, wrt, monkeypatch):
    monkeypatch.setattr("impls.ops.linear_blocks.get_block_rows", lambda *_, **__: 2)
    arrays, target = make_head_inputs()
    tensors = make_head_tensors(arrays, wrt)
    torch.testing.assert_close(*[differentiate_head(f, tensors, target) for f in HEADS[name]])


@pytest.mark.parametrize("return_entropy", [False, True])
def test_an_ignored_row_of_nan_adds_nothing_to_the_gradients(return_entropy):
    def compute_total(x, w):
        results = impls.linear_log_probs(
            x, w, TARGET, ignore_index=int(TARGET[0]), return_entropy=return_entropy
        )
        return sum(results).sum()

    x = np.where((TARGET[0] == TARGET)[:, None], np.nan, X)
    expected = torch.func.grad(compute_total, (0, 1))(torch.tensor(X), torch.tensor(W))
    leaves = make_head_tensors([x, W])
    torch.testing.assert_close(torch.autograd.grad(compute_total(*leaves), leaves), expected)
    with jax.enable_x64(True):
        for gradient, tensor in zip(jax.grad(compute_total, (0, 1))(x, W), expected, strict=True):
            np.testing.assert_allclose(gradient, tensor, 1e-10, 1e-14)
