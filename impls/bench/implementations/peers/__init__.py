"""Other libraries, each called in the fastest way that it offers, on its own array type.

Each module maps the names and options of impls to its library's functions. A peer is skipped for
any other function or option.
"""

from functools import partial

from ...harness.implementation import Implementation
from .. import frameworks
from ..torch_binding import to_numpy
from . import jax, onnxruntime, scipy, segments, torch

FRAMEWORK_PACKAGES = {"torch": ("torch",), "jax": ("jax", "optax")}
PACKAGES = ("scipy", "torch", "jax", "optax")
"""ONNX Runtime is optional, and skipped with a note, because it lags new Python releases."""

_SCIPY = Implementation("scipy", "peer", scipy.bind_case)
_TORCH = Implementation("torch", "peer", torch.bind_case, to_numpy)
_JAX = Implementation("jax.nn", "peer", jax.bind_case)


def make_cpu_peers() -> list[Implementation]:
    """Return the peers that prepare a new shape quickly enough for the overflow probes."""
    return [_SCIPY, _TORCH, _JAX, Implementation("onnxruntime", "peer", onnxruntime.bind_case)]


def make_segment_peers() -> list[Implementation]:
    """Return the peers that have only the segment functions."""
    return [
        Implementation("numpy (reduceat)", "peer", segments.bind_reduceat),
        Implementation("numpy (ufunc.at)", "peer", segments.bind_ufunc_at),
    ]


def make_dynamic_shape_peers() -> list[Implementation]:
    """Return the peers that do not compile for each shape."""
    bind_onnxruntime = partial(onnxruntime.bind_case, session_cache={})
    return [_SCIPY, _TORCH, Implementation("onnxruntime", "peer", bind_onnxruntime)]


def make_framework_implementations(framework: str) -> list[Implementation]:
    """Return impls and its peers on the arrays of `framework`, "torch" or "jax"."""
    if framework == "jax":
        custom_jvp = Implementation("jax.nn (custom JVP)", "peer", jax.bind_custom_jvp)
        return [frameworks.wrap_under_jit(), _JAX, custom_jvp]
    return [
        frameworks.wrap_on_tensors(),
        frameworks.wrap_on_tensors(compiled=True),
        _TORCH,
        Implementation("torch.compile", "peer", partial(torch.bind_case, compiled=True), to_numpy),
        Implementation("oneDNN", "peer", torch.bind_onednn, to_numpy),
    ]
