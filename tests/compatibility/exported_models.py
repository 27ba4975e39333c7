"""The models behind the stored `torch.export` programs, and their plain PyTorch references.

Each model takes a dict of tensors and returns a dict of outputs. Its reference returns the same
keys, and is evaluated in float64.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

import impls

IGNORE_INDEX = -100
LOSS_OPTIONS = {"label_smoothing": 0.125, "ignore_index": IGNORE_INDEX}
BACKEND_NAMES = ("python", "numpy", "numba", "jax")


def make_inputs(dtype, requires_grad):
    """Return a batch of 4 rows, with 5 classes and 3 features."""
    generator = torch.Generator().manual_seed(0)

    def draw_normal(*shape):
        return torch.randn(shape, generator=generator).to(dtype)

    differentiable = {
        "x": draw_normal(4, 5),
        "other": draw_normal(4, 5),
        "features": draw_normal(4, 3),
        "w": draw_normal(5, 3),
        "bias": draw_normal(5),
    }
    return {name: value.requires_grad_(requires_grad) for name, value in differentiable.items()} | {
        "y": draw_normal(4, 5).softmax(-1),
        "log_y": draw_normal(4, 5).log_softmax(-1),
        "g": draw_normal(4, 5),
        "weight": draw_normal(5).exp(),
        "temperatures": torch.tensor([[0.5], [1], [2], [4]], dtype=dtype),
        "row_weights": torch.tensor([1, 0.5, 2, 3], dtype=dtype),
        "labels": torch.tensor([4, 0, 2, 1]),
        "padded_labels": torch.tensor([4, IGNORE_INDEX, 2, 1]),
        "mask": torch.ones(4, 5, dtype=torch.bool).tril(1),
        "uniforms": torch.tensor([0.1, 0.45, 0.7, 0.95], dtype=torch.float64),
    }


def call_row_ops(x, other, y, log_y, g, weight, temperatures, labels, padded_labels, mask, **rest):
    return {
        "softmax": impls.softmax(x),
        "softmax_axis": impls.softmax(x, 0, temperature=2.0),
        "softmax_logsumexp": impls.softmax(x, where=mask, return_logsumexp=True),
        "log_softmax": impls.log_softmax(x, temperature=temperatures),
        "naive_softmax": impls.naive_softmax(x),
        "logsumexp": impls.logsumexp(x, None),
        "logsumexp_sign": impls.logsumexp(x, b=g, keepdims=True, return_sign=True),
        "jacobian": impls.jacobian(x),
        "softmax_vjp": impls.softmax_vjp(y, g),
        "log_softmax_vjp": impls.log_softmax_vjp(log_y, g),
        "cross_entropy": impls.cross_entropy(x, labels),
        "cross_entropy_options": impls.cross_entropy(
            x, padded_labels, weight=weight, reduction="none", **LOSS_OPTIONS
        ),
        "cross_entropy_soft": impls.cross_entropy(x, y, reduction="sum"),
        "cross_entropy_float32": impls.cross_entropy(x, labels, dtype=torch.float32),
        "cross_entropy_and_grad": impls.cross_entropy_and_grad(x, labels),
        "entropy": impls.entropy(x),
        "kl_divergence": impls.kl_divergence(x, other),
        "top_log_probs": impls.top_log_probs(x, 2),
        "sample": impls.sample(x, rest["uniforms"]),
        "sample_filtered": impls.sample(x, rest["uniforms"], top_k=3, top_p=0.8, min_p=0.25),
    } | {f"softmax_{name}": impls.backend(name).softmax(x) for name in BACKEND_NAMES}


def compute_row_ops(
    x, other, y, log_y, g, weight, temperatures, labels, padded_labels, mask, **rest
):
    p, log_p, masked = x.softmax(-1), x.log_softmax(-1), x.masked_fill(~mask, -torch.inf)
    loss, signed_sum = functional.cross_entropy(x, labels), (g * x.exp()).sum(-1, keepdim=True)
    return {
        "softmax": p,
        "softmax_axis": (x / 2).softmax(0),
        "softmax_logsumexp": (masked.softmax(-1), masked.logsumexp(-1)),
        "log_softmax": (x / temperatures).log_softmax(-1),
        "naive_softmax": p,
        "logsumexp": x.logsumexp((0, 1)),
        "logsumexp_sign": (signed_sum.abs().log(), signed_sum.sign()),
        "jacobian": p.diag_embed() - p[:, :, None] * p[:, None, :],
        "softmax_vjp": y * (g - (y * g).sum(-1, keepdim=True)),
        "log_softmax_vjp": g - log_y.exp() * g.sum(-1, keepdim=True),
        "cross_entropy": loss,
        "cross_entropy_options": functional.cross_entropy(
            x, padded_labels, weight, reduction="none", **LOSS_OPTIONS
        ),
        "cross_entropy_soft": -(y * log_p).sum(),
        "cross_entropy_float32": loss,
        "cross_entropy_and_grad": (loss, (p - functional.one_hot(labels, 5)) / len(x)),
        "entropy": -(p * log_p).sum(-1),
        "kl_divergence": (p * (log_p - other.log_softmax(-1))).sum(-1),
        "top_log_probs": tuple(log_p.topk(2)),
        "sample": _invert_cdf(p, rest["uniforms"]),
        "sample_filtered": _invert_cdf(_filter_probabilities(p, 3, 0.8, 0.25), rest["uniforms"]),
    } | {f"softmax_{name}": p for name in BACKEND_NAMES}


def _invert_cdf(weights, uniforms):
    return (weights.cumsum(-1) <= uniforms[:, None] * weights.sum(-1, keepdim=True)).sum(-1)


def _filter_probabilities(p, top_k, top_p, min_p):
    p = p * (p >= p.topk(top_k).values[:, -1:])
    mass_above = ((p[:, None, :] > p[:, :, None]) * p[:, None, :]).sum(-1)
    is_in_nucleus = mass_above < top_p * p.sum(-1, keepdim=True)
    return p * is_in_nucleus * (p >= min_p * p.amax(-1, keepdim=True))


def differentiate_row_ops(compute_outputs, inputs):
    """Return some outputs of `row_ops`, each with the gradient of its squared norm by `x`."""
    x = inputs["x"].detach().requires_grad_()
    outputs = compute_outputs(inputs | {"x": x})
    names = ["softmax", "log_softmax", "logsumexp", "cross_entropy", "entropy", "kl_divergence"]
    norms = {name: outputs[name].square().sum() for name in names}
    return {
        name: (outputs[name], *torch.autograd.grad(norm, x, retain_graph=True))
        for name, norm in norms.items()
    }


def call_linear_loss(features, w, bias, weight, labels, padded_labels, **rest):
    options = {"bias": bias, "weight": weight, **LOSS_OPTIONS}
    loss, gradients = impls.linear_cross_entropy_and_grad(features, w, padded_labels, **options)
    total, (_, dw, _) = impls.linear_cross_entropy_and_grad(
        features, w, labels, reduction="sum", wrt=["w"]
    )
    return {
        "mean": impls.linear_cross_entropy(features, w, labels),
        "none": impls.linear_cross_entropy(features, w, padded_labels, reduction="none", **options),
        "all_gradients": (loss, *gradients),
        "w_gradient": (total, dw),
    }


def compute_linear_loss(features, w, bias, weight, labels, padded_labels, **rest):
    operands = [operand.detach().requires_grad_() for operand in (features, w, bias)]
    logits, options = functional.linear(*operands), {"weight": weight, **LOSS_OPTIONS}
    loss = functional.cross_entropy(logits, padded_labels, **options)
    total = functional.cross_entropy(functional.linear(*operands[:2]), labels, reduction="sum")
    return {
        "mean": total / len(labels),
        "none": functional.cross_entropy(logits, padded_labels, reduction="none", **options),
        "all_gradients": (loss, *torch.autograd.grad(loss, operands)),
        "w_gradient": (total, *torch.autograd.grad(total, operands[1])),
    }


def call_linear_training_step(**inputs):
    def compute_loss(features, w, bias, reduction):
        labels = inputs["labels"]
        return impls.linear_cross_entropy(features, w, labels, bias=bias, reduction=reduction)

    return _differentiate_linear_loss(compute_loss, **inputs)


def compute_linear_training_step(**inputs):
    def compute_loss(features, w, bias, reduction):
        logits = functional.linear(features, w, bias)
        return functional.cross_entropy(logits, inputs["labels"], reduction=reduction)

    return _differentiate_linear_loss(compute_loss, **inputs)


def _differentiate_linear_loss(compute_loss, features, w, bias, row_weights, **rest):
    """With `reduction="none"`, the backward pass gives the operator its `cotangent` argument."""
    operands = (features, w, bias)
    mean, losses = compute_loss(*operands, "mean"), compute_loss(*operands, "none")
    return {
        "mean": (mean, *torch.autograd.grad(mean, operands)),
        "none": (losses, *torch.autograd.grad(losses, operands, row_weights)),
    }


class Model(NamedTuple):
    call: Callable
    reference: Callable
    requires_grad: bool = False
    """Whether the floating-point example inputs require gradients."""


MODELS = {
    "row_ops": Model(call_row_ops, compute_row_ops),
    "linear_loss": Model(call_linear_loss, compute_linear_loss),
    "linear_training_step": Model(
        call_linear_training_step, compute_linear_training_step, requires_grad=True
    ),
}


class Program(NamedTuple):
    model_name: str
    dtype_name: str
    stage: str
    """Either "exported", or "decomposed" for after `run_decompositions`."""

    @property
    def file_name(self):
        return "-".join(self) + ".pt2"


PROGRAMS = [
    Program(*fields)
    for fields in itertools.product(MODELS, ["float32", "bfloat16"], ["exported", "decomposed"])
]
