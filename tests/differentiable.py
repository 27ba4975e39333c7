"""Smooth functions of a 3 x 4 array, which together cover every differentiable argument."""

from functools import partial
from operator import mul

import numpy as np
from numpy import inf, nan

import impls
from tests.support import make_random_logits

LABELS = np.array([0, 3, 1])
G = make_random_logits((3, 4), np.float64, 1, seed=1)
TARGET = impls.backend("numpy").softmax(G)
WEIGHT = np.array([1.0, 2.0, 0.5, 3.0])
WHERE = np.array([True, True, False, True])
UNIFORMS = np.array([[0.1, 0.9], [0.5, 0.5], [0.3, 0.7]])


def make_differentiable_calls(convert):
    """`convert(array, like)` returns a NumPy `array` as the same array type as `like`."""

    def compute_soft_loss(x, **options):
        return impls.cross_entropy_and_grad(x, x**2, weight=x[0] ** 2, **options)

    def combine_outputs(loss, gradient):
        return loss.sum() * gradient

    return {
        "softmax": impls.softmax,
        "softmax, where and temperature": partial(impls.softmax, where=WHERE, temperature=0.7),
        "softmax, axis=None": partial(impls.softmax, axis=None),
        "log_softmax": impls.log_softmax,
        "naive_softmax": impls.naive_softmax,
        "logsumexp": impls.logsumexp,
        "logsumexp of columns": partial(impls.logsumexp, axis=0, keepdims=True, where=WHERE | True),
        "logsumexp with b": lambda x: impls.logsumexp(x, b=x**2),
        "logsumexp with signs": lambda x: impls.logsumexp(x[0], b=x, return_sign=True)[0],
        "jacobian": impls.jacobian,
        "jacobian wrt temperature": lambda x: impls.jacobian(x, 0, temperature=1 + x[0, 0] ** 2),
        "softmax_vjp": lambda x: impls.softmax_vjp(impls.softmax(x), x),
        "softmax_vjp, broadcast": lambda x: impls.softmax_vjp(
            impls.softmax(x), x[1], temperature=1 + x[0, 0] ** 2
        ),
        "log_softmax_vjp": lambda x: impls.log_softmax_vjp(impls.log_softmax(x), x),
        "log_softmax_vjp, broadcast": lambda x: impls.log_softmax_vjp(
            impls.log_softmax(x), x[1], temperature=1 + x[0, 0] ** 2
        ),
        "cross_entropy": partial(
            impls.cross_entropy, target=LABELS, weight=WEIGHT, label_smoothing=0.1
        ),
        "cross_entropy of labels": lambda x: impls.cross_entropy(x, LABELS, ignore_index=3),
        "cross_entropy per row": lambda x: impls.cross_entropy(x.T, LABELS, 0, reduction="none"),
        "cross_entropy_and_grad of labels": lambda x: impls.cross_entropy_and_grad(x, LABELS)[1],
        "cross_entropy wrt target": lambda x: impls.cross_entropy(convert(G, x), impls.softmax(x)),
        "cross_entropy wrt weight": lambda x: impls.cross_entropy(
            convert(G, x), LABELS, weight=x[0] ** 2
        ),
        "cross_entropy_and_grad": lambda x: impls.cross_entropy_and_grad(x, TARGET)[1],
        "loss and gradient wrt x, target and weight": lambda x: combine_outputs(
            *compute_soft_loss(x, label_smoothing=0.2)
        ),
        "softmax wrt temperature": lambda x: impls.softmax(
            convert(G, x), temperature=1 + x[0, 0] ** 2
        ),
        "log_softmax wrt temperature": lambda x: impls.log_softmax(x, temperature=1 + x[0, 0] ** 2),
        "cross_entropy, softcap and z_loss": partial(
            impls.cross_entropy, target=LABELS, weight=WEIGHT, softcap=1.5, z_loss=0.1
        ),
        "log_probs of columns": lambda x: impls.log_probs(x.T, LABELS, 0, temperature=0.7),
        "log_probs with entropy": lambda x: mul(
            *impls.log_probs(
                x, LABELS, softcap=1.5, where=WHERE, ignore_index=3, return_entropy=True
            )
        ),
        "entropy, axis=None": partial(impls.entropy, axis=None, temperature=0.7),
        "kl_divergence of columns": lambda x: impls.kl_divergence(x, x**2, 0, temperature=0.7),
        "sample's log-probability": lambda x: impls.sample(
            x, convert(UNIFORMS, x), top_k=3, temperature=0.7, num_samples=2, return_log_prob=True
        )[1],
    }


EDGE_CASE_GRADIENTS = [
    (lambda x: impls.softmax(x)[0], [0, -40], [4.248354e-18, -4.248354e-18]),
    (lambda x: impls.log_softmax(x)[0], [0, -40], [4.248354e-18, -4.248354e-18]),
    (lambda x: impls.cross_entropy(x, 0), [0, -40], [-4.248354e-18, 4.248354e-18]),
    (lambda x: impls.softmax(x)[0, 0], [[0, 1], [-inf, -inf]], [[0.196612, -0.196612], [0, 0]]),
    (lambda x: impls.log_softmax(x)[1], [0, -200], [-1, 1]),
    (lambda x: impls.cross_entropy(x, 1), [0, -200], [1, -1]),
    (impls.logsumexp, [3e8, 3e8], [0.5, 0.5]),
    (impls.logsumexp, [inf, 0, inf], [0.5, 0, 0.5]),
    (partial(impls.logsumexp, where=[True, False]), [1, nan], [1, 0]),
    (lambda x: impls.cross_entropy(x, [0, 9], ignore_index=9), [[0], [nan]], [[0], [0]]),
    (lambda x: impls.log_probs(x, 0), [0, -40], [4.248354e-18, -4.248354e-18]),
    (lambda x: impls.log_probs(x, 1), [0, -200], [-1, 1]),
    (lambda x: impls.log_probs(x, 0, softcap=30), [0, 0, -inf], [0.5, -0.5, 0]),
    (lambda x: impls.log_probs(x, 1, softcap=1), [20, 0], [-1.242318e-17, 0.7310586]),
    (lambda x: impls.log_probs(x, 1, softcap=1), [inf, 0], [0, 0.7310586]),
    (
        lambda x: impls.log_probs(x, 1, return_entropy=True)[1],
        [0, -40, -inf],
        [-1.699342e-16, 1.699342e-16, 0],
    ),
    (
        lambda x: sum(impls.log_probs(x, 9, softcap=2, ignore_index=9, return_entropy=True)),
        [1, nan],
        [0, 0],
    ),
    (impls.entropy, [inf, 0, inf], [0, 0, 0]),
    (partial(impls.entropy, where=[True, False, True]), [0, nan, 1], [0.196612, 0, -0.196612]),
    (
        lambda x: impls.kl_divergence(x[0], x[1]),
        [[0, -40], [0, 0]],
        [[1.699342e-16, -1.699342e-16], [-0.5, 0.5]],
    ),
    (
        lambda x: impls.kl_divergence(x[0], x[1]),
        [[0, -50], [0, -40]],
        [[1.92875e-21, -1.92875e-21], [-4.248161e-18, 4.248161e-18]],
    ),
    (lambda x: impls.cross_entropy(x, 0, z_loss=0.5), [0, 0, -inf], [-0.1534264, 0.8465736, 0]),
    (lambda x: impls.cross_entropy(x, 0, z_loss=0.5), [inf, inf, 0], [-0.5, 0.5, 0]),
    (
        lambda x: impls.cross_entropy(x, [0, 9], ignore_index=9, softcap=2, z_loss=0.5),
        [[0], [nan]],
        [[0], [0]],
    ),
    (
        lambda x: impls.sample(x, np.array(0.1), top_k=2, return_log_prob=True)[1],
        [0, 0, -1, -inf],
        [0.5, -0.5, 0, 0],
    ),
    (
        lambda x: impls.sample(x, np.array(0.9), temperature=0, return_log_prob=True)[1],
        [0, 1, 1],
        [0, 0, 0],
    ),
]
"""Each is `(scalar_function, x, expected_gradient)`."""
