"""The ops' derivative rules in PyTorch and JAX, against finite differences and known values."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.test_util import check_grads

import impls
from tests.support import assert_close, make_random_logits

X, OTHER = make_random_logits((3, 4), np.float64, 1), make_random_logits(4, np.float64, 1, seed=1)
TEMPERATURES = np.array([[0.5], [1.0], [3.0]])
LABELS, WHERE = np.array([0, 3, 1]), np.array([True, True, False, True])

CALLS = {
    "softmax": lambda functions, x, y, t: functions.softmax(
        x, temperature=t, where=WHERE, return_logsumexp=True
    ),
    "log_softmax": lambda functions, x, y, t: functions.log_softmax(
        x, temperature=t, return_logsumexp=True
    ),
    "cross_entropy": lambda functions, x, y, t: functions.cross_entropy(
        x, LABELS, temperature=t, where=WHERE
    ),
    "cross_entropy_and_grad": lambda functions, x, y, t: functions.cross_entropy_and_grad(
        x, x**2, weight=y**2, label_smoothing=0.1, temperature=t
    ),
    "entropy": lambda functions, x, y, t: functions.entropy(x, temperature=t, where=WHERE),
    "kl_divergence": lambda functions, x, y, t: functions.kl_divergence(
        x, y, temperature=t, where=WHERE
    ),
    "top_log_probs": lambda functions, x, y, t: functions.top_log_probs(
        x, 2, temperature=t, where=WHERE
    )[0],
    "cross_entropy, softcap and z_loss": lambda functions, x, y, t: functions.cross_entropy(
        x, LABELS, temperature=t, softcap=1.5, z_loss=0.1, where=WHERE, ignore_index=3
    ),
    "cross_entropy_and_grad, softcap and z_loss": lambda functions, x, y, t: (
        functions.cross_entropy_and_grad(
            x, x**2, weight=y**2, label_smoothing=0.1, temperature=t, softcap=1.5, z_loss=0.1
        )
    ),
    "log_probs": lambda functions, x, y, t: functions.log_probs(
        x, LABELS, temperature=t, softcap=1.5, where=WHERE, ignore_index=3, return_entropy=True
    ),
    "sample": lambda functions, x, y, t: functions.sample(
        x, np.array([0.1, 0.5, 0.9]), temperature=t, top_k=3, return_log_prob=True
    )[1],
}


@pytest.mark.parametrize("name", CALLS)
def test_tensors(name):
    call = partial(CALLS[name], impls)
    inputs = [torch.tensor(array, requires_grad=True) for array in (X, OTHER, TEMPERATURES)]
    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)
    batch = [torch.stack([array, 2 * array]).detach() for array in inputs]
    second_result = jax.tree.map(lambda array: array[1], torch.vmap(call)(*batch))
    torch.testing.assert_close(second_result, call(*[2 * array for array in inputs]))


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("functions", [impls, impls.backend("jax")], ids=["kernels", "jax"])
def test_jax_arrays(name, functions):
    with jax.enable_x64(True):
        inputs = tuple(map(jnp.asarray, (X, OTHER, TEMPERATURES)))
        call = jax.jit(lambda *arrays: CALLS[name](functions, *arrays))
        check_grads(call, inputs, order=1)
        check_grads(call, inputs, order=2, modes=["rev"])


def differentiate_in_torch(get_function, *arrays):
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    return torch.autograd.grad(get_function(impls)(*tensors).sum(), tensors)


def make_jax_differentiator(functions):
    def differentiate(get_function, *arrays):
        function = get_function(functions)
        return jax.grad(lambda inputs: function(*inputs).sum())([*map(jnp.asarray, arrays)])

    return differentiate


@pytest.mark.parametrize(
    "differentiate",
    [
        differentiate_in_torch,
        make_jax_differentiator(impls),
        make_jax_differentiator(impls.backend("jax")),
    ],
    ids=["torch", "kernels", "jax"],
)
def test_special_value_rows_have_finite_gradients(differentiate):
    x = np.float32([[0, -40], [-np.inf, -np.inf], [0, -np.inf], [0, 0]])
    [dx] = differentiate(lambda functions: functions.entropy, x)
    assert_close(dx, [[-1.699342e-16, 1.699342e-16], [0, 0], [0, 0], [0, 0]])
    other = np.float32([[0, -40], [0, 0], [0, 0], [0, -np.inf]])
    dx, d_other = differentiate(lambda functions: functions.kl_divergence, x, other)
    assert_close(dx, np.zeros((4, 2)))
    assert_close(d_other, [[0, 0], [0, 0], [-0.5, 0.5], [0, 0]])


@pytest.mark.parametrize("dtype_name", ["float16", "bfloat16"])
def test_a_gradient_keeps_the_dtype_of_its_logits(dtype_name):
    x = torch.tensor([0, 1, 2], dtype=getattr(torch, dtype_name), requires_grad=True)

    def compute_loss(x, label):
        return impls.cross_entropy(x, label, dtype=torch.float32)

    for call in (compute_loss, torch.compile(compute_loss, backend="aot_eager", fullgraph=True)):
        loss = call(x, torch.tensor(0))
        assert_close(loss.item(), 2.407606, 1e-6)
        assert torch.autograd.grad(loss, x)[0].dtype == x.dtype
    value_and_grad = jax.value_and_grad(
        lambda x: impls.cross_entropy(x[None], [0], dtype=jnp.float32)
    )
    losses, grad = jax.vmap(value_and_grad)(jnp.array([[0, 1, 2]], dtype_name))
    assert_close(losses, [2.407606], 1e-6)
    assert grad.dtype == dtype_name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fused_backward_passes_round_a_16_bit_gradient_once(dtype):
    def differentiate(x, other):
        leaves = x.requires_grad_(), other.requires_grad_()
        results = (
            impls.entropy(x),
            impls.kl_divergence(x, other),
            impls.kl_divergence(x, other[0]),
            sum(impls.log_probs(x, LABELS, softcap=1.5, return_entropy=True)),
            impls.sample(x, 0, top_k=3, num_samples=4, return_log_prob=True)[1],
        )
        return [torch.autograd.grad(y.sum(), leaves, materialize_grads=True) for y in results]

    x, other = torch.tensor(X).to(dtype), torch.tensor(X**2).to(dtype)
    expected = jax.tree.map(lambda grad: grad.to(dtype), differentiate(x.double(), other.double()))
    torch.testing.assert_close(differentiate(x, other), expected, rtol=0, atol=0)


@pytest.mark.parametrize("axis", [0, 1])
def test_sample_has_the_gradient_of_the_masked_log_softmax(axis):
    x = torch.tensor(make_random_logits((5, 6, 2), np.float64, 1), requires_grad=True)
    options = {"temperature": 0.8, "top_k": 4, "top_p": 0.9, "min_p": 0.1}
    indices, actual = impls.sample(x, 0, axis, **options, num_samples=9, return_log_prob=True)
    is_kept = impls.sampling_mask(x, axis, **options)
    assert not is_kept.requires_grad and not is_kept.all()
    log_y = (x / 0.8).masked_fill(~is_kept, -torch.inf).log_softmax(axis)
    expected = log_y.movedim(axis, -1).gather(-1, indices)
    torch.testing.assert_close(
        *[(y, torch.autograd.grad(y.sin().sum(), x)) for y in (actual, expected)]
    )
