"""Inputs and helpers for the PyTorch tests."""

import numpy as np
import torch

from tests.differentiable import make_differentiable_calls
from tests.linear_loss import ARRAYS
from tests.support import make_random_logits


def make_linear_tensors(grad_count=3, dtype=torch.float64):
    """Return `[x, w, bias, weight]`, of which the first `grad_count` require a gradient."""
    return [
        torch.tensor(array, dtype=dtype, requires_grad=i < grad_count)
        for i, array in enumerate(ARRAYS)
    ]


CALLS = make_differentiable_calls(
    lambda array, like: torch.tensor(array) if torch.is_tensor(like) else array
)


def make_leaf(shape=(3, 4), dtype=torch.float64):
    return torch.tensor(make_random_logits(shape, np.float64, 1), dtype=dtype, requires_grad=True)


def compute_gradient(result, x, **options):
    return torch.autograd.grad(result, x, **options)[0]
