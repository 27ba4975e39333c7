"""Calls on tensors of the backend's device: a GPU, or else the CPU in Triton's interpreter."""

from functools import partial

import numpy as np
import torch

import impls
from impls.backends.triton import BACKEND
from impls.core.tensors import view_as_array, view_as_tensor

DEVICE = BACKEND.get_default_device()
FUNCTIONS = impls if DEVICE == "cuda" else impls.backend("triton")


def to_device(value):
    return view_as_tensor(np.array(value)).to(DEVICE) if isinstance(value, np.ndarray) else value


def to_numpy(result):
    if isinstance(result, tuple):
        return tuple(map(to_numpy, result))
    assert result.device.type == DEVICE
    return view_as_array(result.detach().cpu(), "the result")


def make_logits(*shape, dtype=torch.float32, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)) * 3
    return values.to(DEVICE, dtype)


def make_labels(x):
    return torch.arange(x.shape[:-1].numel(), device=DEVICE).view(x.shape[:-1]) * 37 % x.shape[-1]


class OnDevice:
    """A backend that takes and returns NumPy arrays, and calls `FUNCTIONS` on tensors."""

    def __getattr__(self, name):
        return partial(self.call, getattr(FUNCTIONS, name))

    def call(self, function, *arguments, **options):
        options = {name: to_device(value) for name, value in options.items()}
        return to_numpy(function(*map(to_device, arguments), **options))
