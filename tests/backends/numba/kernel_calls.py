"""Runs the numba backend's kernels on output arrays that the test provides."""

import ctypes
import inspect
from functools import cache

import numpy as np

import impls
from impls.backends import rows
from impls.backends.numba.launch.explain import plan_call
from impls.backends.numba.launch.runner import KernelRunner
from impls.ops import OP_SCHEMAS

get_signature = cache(inspect.signature)


class KernelCall:
    """A public call as an op spec whose arguments are its inputs followed by all its outputs."""

    def __init__(self, op_name, *arguments, **options):
        bound = get_signature(getattr(impls, op_name)).bind(*arguments, **options)
        bound.apply_defaults()
        schema, self.inputs = OP_SCHEMAS[op_name], list(bound.arguments.values())
        spec = schema.infer_spec(self.inputs)
        self.outputs = rows.allocate_outputs(spec, self.inputs)
        outputs = enumerate(spec.outputs, len(self.inputs))
        self.spec = spec._replace(outputs=tuple(out._replace(position=i) for i, out in outputs))

    def plan(self, outputs=None):
        return plan_call(self.spec, *self.inputs, *(outputs or self.outputs))

    def create_runner(self):
        """Bypass the runner cache, so that the runner sees the cache sizes that a test has set."""
        return KernelRunner(self.spec)


def allocate_aligned_like(array, offset=0):
    """Return zeros like `array` that start `offset` bytes after a cache line boundary."""
    buffer = np.zeros(array.nbytes + 128, np.uint8)
    return np.ndarray(array.shape, array.dtype, buffer, -buffer.ctypes.data % 64 + offset)


def make_c_function_type(arity):
    """Return the ctypes type of a function that takes `arity` words and returns a word."""
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (1 + arity))
