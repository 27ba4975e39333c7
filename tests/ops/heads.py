"""A call of each linear op with the options of a language model, and its plain PyTorch form.

Both take `(x, w, bias, other_x, other_w, other_bias, target)`, and return one array.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

import impls
from impls.testing import linear

IGNORE_INDEX = -100
OPTIONS = {"temperature": 0.8, "softcap": 3.0}


def make_head_inputs(row_count=7, feature_count=3, class_count=4):
    """Return the float64 layer arguments, and labels of which every third is ignored."""
    x, w, target = linear.make_inputs(row_count, feature_count, class_count, np.float64)
    other_x, other_w, _ = linear.make_inputs(row_count, feature_count + 2, class_count, np.float64)
    target[1::3] = IGNORE_INDEX
    bias = np.linspace(-1, 1, class_count)
    return (x, w, bias, other_x, other_w, bias**2), target


def _compute_scaled_logits(x, w, bias):
    softcap = OPTIONS["softcap"]
    return (functional.linear(x, w, bias) / softcap).tanh() * softcap / OPTIONS["temperature"]


def _call_loss(x, w, bias, other_x, other_w, other_bias, target, functions=impls):
    options = {"ignore_index": IGNORE_INDEX, "z_loss": 0.1, **OPTIONS}
    return functions.linear_cross_entropy(x, w, target, bias=bias, **options)


def _compute_loss(x, w, bias, other_x, other_w, other_bias, target):
    logits, is_kept = _compute_scaled_logits(x, w, bias), target != IGNORE_INDEX
    losses = functional.cross_entropy(logits, target, reduction="none")
    return ((losses + 0.1 * logits.logsumexp(-1) ** 2) * is_kept).sum() / is_kept.sum().clamp(1)


def _call_log_probs(x, w, bias, other_x, other_w, other_bias, target, functions=impls):
    options = {"ignore_index": IGNORE_INDEX, "return_entropy": True, **OPTIONS}
    log_probs, entropy = functions.linear_log_probs(x, w, target, bias=bias, **options)
    return log_probs - entropy / 2


def _compute_log_probs(x, w, bias, other_x, other_w, other_bias, target):
    log_p = _compute_scaled_logits(x, w, bias).log_softmax(-1)
    entropy = -(log_p.exp() * log_p).sum(-1) * (target != IGNORE_INDEX)
    return -functional.nll_loss(log_p, target, reduction="none") - entropy / 2


def _make_divergence_call(reduction):
    def call_divergence(x, w, bias, other_x, other_w, other_bias, target, functions=impls):
        options = {"bias": bias, "other_bias": other_bias, "reduction": reduction, **OPTIONS}
        return functions.linear_kl_divergence(x, w, other_x, other_w, **options)

    return call_divergence


def _compute_divergences(*arguments):
    log_p, log_q = (_compute_scaled_logits(*arguments[i : i + 3]).log_softmax(-1) for i in (0, 3))
    return (log_p.exp() * (log_p - log_q)).sum(-1)


class Head(NamedTuple):
    call: Callable
    reference: Callable


HEADS = {
    "loss": Head(_call_loss, _compute_loss),
    "log_probs": Head(_call_log_probs, _compute_log_probs),
    "divergences": Head(_make_divergence_call("none"), _compute_divergences),
    "mean divergence": Head(
        _make_divergence_call("mean"), lambda *arguments: _compute_divergences(*arguments).mean()
    ),
}


def make_head_tensors(arrays, wrt=range(6), dtype=torch.float64):
    """`wrt` has the indices of the tensors that require a gradient."""
    return [torch.tensor(a, dtype=dtype, requires_grad=i in wrt) for i, a in enumerate(arrays)]


def differentiate_head(function, tensors, target):
    """Return the result, and its gradients for a cotangent that differs between rows."""
    result = function(*tensors, torch.as_tensor(target))
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    cotangent = torch.arange(result.numel()).view_as(result) % 4 - 1.5
    return [result, *torch.autograd.grad(result, leaves, cotangent, materialize_grads=True)]
