"""Functions as a user might write them, correct and incorrect."""

import sys

import numpy as np

import impls


def shifted_softmax(x, temperature=1):
    terms = np.exp((x - x.max(-1, keepdims=True)) / temperature)
    return terms / terms.sum(-1, keepdims=True)


def naive_softmax(x, temperature=1):
    return np.exp(x / temperature) / np.exp(x / temperature).sum(-1, keepdims=True)


def naive_log_softmax(x):
    return np.log(naive_softmax(x))


def naive_logsumexp(x):
    return np.log(np.exp(x).sum(-1))


def naive_jacobian(x):
    return naive_softmax(x)[..., None] * (np.eye(x.shape[-1]) - naive_softmax(x)[:, None])


def naive_cross_entropy(x, labels):
    return -naive_log_softmax(x)[np.arange(len(x)), labels].mean()


def naive_cross_entropy_and_grad(x, labels):
    return naive_cross_entropy(x, labels), impls.backend("numpy").cross_entropy_and_grad(x, labels)[
        1
    ]


def compute_row_losses(x, labels):
    return impls.backend("numpy").logsumexp(x) - x[np.arange(len(x)), labels]


def softmax_in_float32(x):
    return shifted_softmax(x.astype(np.float32))


def sample_by_gumbel_max(x):
    return (x + np.random.gumbel(size=x.shape)).argmax(-1)


def return_uniform(x):
    return np.full_like(x, 1 / x.shape[-1])


def overwrite_input(x):
    x[...] = np.nan
    return x


def return_wrong_shape(x):
    return naive_softmax(x)[0]


def raise_error(x):
    raise RuntimeError("[red]broken")


def exit_process(x):
    sys.exit(3)
