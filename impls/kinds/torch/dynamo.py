"""What `torch.compile` traces in place of dispatch, which it cannot follow."""

import os

import torch
from torch._inductor import config

from impls.backends import fingerprint
from impls.core.parameters import UniformSamples
from impls.core.types import Results
from impls.dispatch.table import call_op
from impls.ops import OP_SCHEMAS

_GENERATOR_POSITIONS = {
    name: tuple(schema.find_parameters(UniformSamples)) for name, schema in OP_SCHEMAS.items()
}


@torch.compiler.allow_in_graph
def _call_in_graph(backend_name: str, op_name: str, *arguments: object) -> Results:
    return call_op(backend_name, op_name, arguments)


_call_outside_graph = torch.compiler.disable(call_op)


@torch.compiler.assume_constant_result
def _mark_cacheable() -> None:
    """Let AOTAutograd store graphs that hold `_call_in_graph`, under a key for this source code.

    Dynamo runs this while it traces, in the context whose configuration the compiler then reads.
    """
    marked = getattr(config, "unsafe_marked_cacheable_functions", None)
    if marked is not None:  # otherwise, AOTAutograd bypasses its cache
        # A module that is imported after an edit may not match the hash.
        key = fingerprint.get_source_hash() if fingerprint.is_source_unchanged() else os.urandom(16)
        entry = {f"{__name__}.{_call_in_graph.__name__}": key.hex()}
        config.unsafe_marked_cacheable_functions = marked | entry


def trace_call(backend_name: str, op_name: str, *arguments: object) -> Results:
    """A graph holds calls on tensors, and no random generator but PyTorch's global one."""
    fits_graph = isinstance(arguments[0], torch.Tensor)
    for position in _GENERATOR_POSITIONS[op_name]:
        rng = arguments[position]
        fits_graph = fits_graph and (rng is None or isinstance(rng, torch.Tensor))
    if fits_graph:
        _mark_cacheable()
        return _call_in_graph(backend_name, op_name, *arguments)
    return _call_outside_graph(backend_name, op_name, arguments)
