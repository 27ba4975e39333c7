"""Selects Triton's interpreter where there is no GPU. Call this before Triton is imported."""

import os
from importlib.util import find_spec

from impls.backends.triton import has_gpu


def enable_interpreter():
    if has_gpu() or find_spec("triton") is None:
        return
    os.environ["TRITON_INTERPRET"] = "1"
