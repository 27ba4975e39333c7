"""Correct implementations from other libraries, and others that differ from impls in method."""

import jax
import numpy as np
import optax
import scipy.special
import torch
from sklearn.utils import extmath
from torch.nn import functional

_rng = np.random.default_rng(0)


def sample_multinomial(x):
    return torch.multinomial(torch.softmax(x.float(), -1), 1)


def sample_by_gumbel_max(x, temperature=1.0):
    return (x.astype(float) / temperature + _rng.gumbel(size=x.shape)).argmax(-1)


def sample_sorted(x, generator, temperature=1.0, top_k=0, top_p=1.0):
    """It drops ties at a filter's threshold, unlike impls."""
    logits, order = torch.sort(x.double() / temperature, descending=True)
    if top_k:
        logits[..., top_k:] = -torch.inf
    y = torch.softmax(logits, -1)
    y = y * (y.cumsum(-1) - y < top_p)
    return order.gather(-1, torch.multinomial(y, 1, generator=generator))[..., 0]


def sample_in_descending_order(x, draws):
    """Its draws map to other indices than those of impls, with the same distribution."""
    order = np.argsort(-x, -1)
    cdf = scipy.special.softmax(np.take_along_axis(x, order, -1).astype(float), -1).cumsum(-1)
    rank = (cdf <= draws[..., None] * cdf[..., -1:]).sum(-1, keepdims=True)
    return np.take_along_axis(order, rank, -1)[..., 0]


def sample_with_float32_cdf(x, u):
    x = x.astype(np.float32)
    cdf = np.exp(x - x.max(-1, keepdims=True)).cumsum(-1)
    total = cdf[..., -1:]
    return (cdf <= np.minimum(u[..., None].astype(np.float32) * total, np.nextafter(total, 0))).sum(
        -1
    )


def softmax_in_float32(x):
    return scipy.special.softmax(x.astype(np.float32), -1)


def log_softmax_from_logsumexp(x):
    return x - torch.logsumexp(x, -1, keepdim=True)


def entropy(x):
    log_y = torch.log_softmax(x, -1)
    return -(log_y.exp() * log_y.masked_fill(log_y.isinf(), 0)).sum(-1)


def kl_divergence(x, other):
    log_p, log_q = (scipy.special.log_softmax(z.astype(float), -1) for z in (x, other))
    return np.where(log_p > -np.inf, np.exp(log_p) * (log_p - log_q), 0).sum(-1).astype(x.dtype)


def top_log_probs(x, k):
    return torch.topk(torch.log_softmax(x, -1), k)


def linear_cross_entropy(x, w, target, bias=None, ignore_index=-100, reduction="mean"):
    logits = functional.linear(x, w, bias)
    return functional.cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)


IMPLEMENTATIONS = {
    "scipy softmax": ("softmax", scipy.special.softmax),
    "scipy log_softmax": ("log_softmax", scipy.special.log_softmax),
    "scipy logsumexp": ("logsumexp", scipy.special.logsumexp),
    "sklearn softmax": ("softmax", extmath.softmax),
    "torch softmax": ("softmax", torch.softmax),
    "torch log_softmax": ("log_softmax", functional.log_softmax),
    "torch logsumexp": ("logsumexp", torch.logsumexp),
    "torch cross_entropy": ("cross_entropy", functional.cross_entropy),
    "torch multinomial": ("sample", sample_multinomial),
    "torch entropy": ("entropy", entropy),
    "torch topk": ("top_log_probs", top_log_probs),
    "torch linear loss": ("linear_cross_entropy", linear_cross_entropy),
    "jax softmax": ("softmax", jax.nn.softmax),
    "jax log_softmax": ("log_softmax", jax.nn.log_softmax),
    "jax logsumexp": ("logsumexp", jax.nn.logsumexp),
    "jax categorical": ("sample", jax.random.categorical),
    "optax labels": ("cross_entropy", optax.softmax_cross_entropy_with_integer_labels),
    "optax probabilities": ("cross_entropy", optax.losses.safe_softmax_cross_entropy),
    "gumbel max": ("sample", sample_by_gumbel_max),
    "sorting sampler": ("sample", sample_sorted),
    "descending sampler": ("sample", sample_in_descending_order),
    "float32 sampler": ("sample", sample_with_float32_cdf),
    "float32 result": ("softmax", softmax_in_float32),
    "logsumexp formula": ("log_softmax", log_softmax_from_logsumexp),
    "textbook divergence": ("kl_divergence", kl_divergence),
}
