"""A call of each public function, with every array argument made on the device of `x`."""

import torch

import impls
from impls.core.types import unpack_results


def make_labels(x, class_count=None):
    return torch.arange(len(x), device=x.device) % (class_count or x.shape[-1])


def make_loss_options(x):
    weight = x.detach()[0].abs()
    return {"weight": weight, "ignore_index": 1, "temperature": x.detach()[:, :1].abs() + 1}


PROGRAMS = {
    "softmax": lambda x: impls.softmax(x, temperature=0.5, where=x > -4, return_logsumexp=True),
    "log_softmax": lambda x: impls.log_softmax(x, 0),
    "logsumexp": lambda x: (impls.logsumexp(x), impls.logsumexp(x, b=2)),
    "naive_softmax": impls.naive_softmax,
    "jacobian": lambda x: impls.jacobian(x, temperature=2),
    "softmax_vjp": lambda x: impls.softmax_vjp(x.softmax(-1), x),
    "log_softmax_vjp": lambda x: impls.log_softmax_vjp(x.log_softmax(-1), x),
    "cross_entropy": lambda x: impls.cross_entropy(x, make_labels(x), **make_loss_options(x)),
    "cross_entropy_and_grad": lambda x: impls.cross_entropy_and_grad(
        x, x.softmax(0), label_smoothing=0.1
    ),
    "linear_cross_entropy": lambda x: impls.linear_cross_entropy(
        x, x[:4] / 999, make_labels(x, 4), bias=x[0, :4], ignore_index=1, softcap=9, z_loss=0.1
    ),
    "linear_cross_entropy_and_grad": lambda x: impls.linear_cross_entropy_and_grad(
        x, x[:4] / 999, make_labels(x, 4), reduction="none"
    )[1][:2],
    "entropy": impls.entropy,
    "kl_divergence": lambda x: impls.kl_divergence(x, x[:1] / 2),
    "segment_softmax": lambda x: impls.segment_softmax(x, make_labels(x, 4), temperature=0.5),
    "segment_log_softmax": lambda x: impls.segment_log_softmax(x, make_labels(x, 4), 4),
    "segment_logsumexp": lambda x: impls.segment_logsumexp(x, make_labels(x, 4), 4),
    "top_log_probs": lambda x: impls.top_log_probs(x, 3),
    "sample": lambda x: impls.sample(
        x, x.detach()[:, :2].sigmoid() / 2, num_samples=2, top_k=50, top_p=0.9, return_log_prob=True
    ),
    "sampling_mask": lambda x: impls.sampling_mask(x, temperature=0.5, top_p=0.9),
    "log_probs": lambda x: impls.log_probs(
        x, make_labels(x), softcap=9, ignore_index=1, return_entropy=True
    ),
    "linear_log_probs": lambda x: impls.linear_log_probs(
        x, x[:4] / 999, make_labels(x, 4), ignore_index=1, return_entropy=True
    ),
    "linear_kl_divergence": lambda x: impls.linear_kl_divergence(
        x, x[:4] / 999, x[:, :5], x[:4, :5], softcap=9
    ),
}


def run_with_backward(name, x):
    """Return the outputs of a program, and the gradient of each differentiable one."""
    x = x.detach().requires_grad_()
    outputs = unpack_results(PROGRAMS[name](x))
    differentiable = [output for output in outputs if output.requires_grad]
    cotangents = [output.detach().cos() for output in differentiable]
    gradients = torch.autograd.grad(differentiable, x, cotangents) if differentiable else ()
    return [output.detach() for output in (*outputs, *gradients)]
