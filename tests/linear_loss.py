"""Small inputs of `linear_cross_entropy`, with its fused and unfused forms."""

import numpy as np

import impls
from impls.testing import linear

OPTIONS = {"label_smoothing": 0.1, "ignore_index": 2}
X, W, TARGET = linear.make_inputs(7, 3, 4, np.float64)
ARRAYS = (X, W, np.linspace(-1, 1, 4), np.linspace(0.5, 2, 4))


def compute_fused_loss(x, w, bias, weight, reduction="mean"):
    options = {"bias": bias, "weight": weight, "reduction": reduction}
    return impls.linear_cross_entropy(x, w, TARGET, **options, **OPTIONS)


def compute_unfused_loss(x, w, bias, weight, reduction="mean"):
    return impls.cross_entropy(
        x @ w.T + bias, TARGET, weight=weight, reduction=reduction, **OPTIONS
    )
