"""Allocates results. Page faults can cost as much as a kernel, so large buffers are reused."""

import itertools
import math
import sys
import threading
from operator import attrgetter

import numpy as np

from impls.core import loading
from impls.core.spec import SEGMENTS, CallShapes, OperandLayout, OpSpec
from impls.core.types import Array, OpFunction, Results, Shape

MIN_POOLED_BYTES = 2**17
_MAX_BUFFERS = 32
_MAX_POOLED_BYTES = 512_000_000
_GROWTH_FACTOR = 1.25
_PAGE_BYTES = 4096
"""Results are page-aligned. Otherwise one tends to start just after its input modulo 4096, where
the processor mistakes the kernel's loads for reads of its recent stores (4K aliasing)."""
_MIN_CHECKED_BYTES = 2**26

type _ArrayType = tuple[Shape, np.dtype]


class _Buffer:
    """Every result in `memory`, and every view of one, holds a reference to it."""

    def __init__(self, size: int, capacity: int, array_type: _ArrayType) -> None:
        self.memory = np.empty(capacity + _PAGE_BYTES, np.uint8)
        self.suitable_sizes = range(math.ceil(size / _GROWTH_FACTOR), capacity + 1)
        self.last_use = next(_use_counter)
        self._offset = -self.memory.ctypes.data % _PAGE_BYTES
        self._lock = threading.Lock()
        self._set_array_type(array_type)
        self._idle_refcount = sys.getrefcount(self.memory)

    def _set_array_type(self, array_type: _ArrayType) -> None:
        """Results are views of `array`, which are several times faster to create than it is."""
        self._array_type = array_type
        self.array = np.ndarray(*array_type, self.memory, self._offset)

    def claim_array(self, array_type: _ArrayType) -> np.ndarray | None:
        """Return a new result in this buffer, or None if it is in use."""
        if not self._lock.acquire(False):  # a forked child must not wait for an inherited lock
            return None
        try:
            if sys.getrefcount(self.memory) != self._idle_refcount:
                return None
            if self._array_type != array_type:
                self._set_array_type(array_type)
            self.last_use = next(_use_counter)
            return self.array.view()
        finally:
            self._lock.release()


_pool: tuple[_Buffer, ...] = ()
"""The most recently used buffers, idle or not. Counting those in use bounds the idle memory with
no finalizer, in which Python would discard a `KeyboardInterrupt`. If two threads replace the tuple
at once, a buffer only leaves the pool early."""
_use_counter = itertools.count()
_last_allocated_size = 0


def _allocate_buffer(array_type: _ArrayType, size: int) -> np.ndarray:
    global _last_allocated_size, _pool
    # Results that keep growing, as in decoding, get spare capacity for the next ones.
    is_growing = _last_allocated_size < size < _last_allocated_size * _GROWTH_FACTOR * 1.1
    _last_allocated_size = size
    grown_size = min(int(size * _GROWTH_FACTOR), _MAX_POOLED_BYTES - _PAGE_BYTES)
    buffer = _Buffer(size, grown_size if is_growing else size, array_type)
    result = buffer.array.view()
    kept = [buffer, *sorted(_pool, key=attrgetter("last_use"), reverse=True)][:_MAX_BUFFERS]
    while sum(item.memory.size for item in kept) > _MAX_POOLED_BYTES:
        kept.pop()
    _pool = tuple(kept)
    return result


def allocate(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Return an uninitialized C-ordered array."""
    size = math.prod(shape) * dtype.itemsize
    if not MIN_POOLED_BYTES <= size <= _MAX_POOLED_BYTES - _PAGE_BYTES:
        return np.empty(shape, dtype)
    array_type = (shape, dtype)
    for buffer in _pool:
        if size in buffer.suitable_sizes and (result := buffer.claim_array(array_type)) is not None:
            return result
    return _allocate_buffer(array_type, size)


def allocate_like(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return an uninitialized array whose axes have the same memory order as those of `x`."""
    if x.flags.c_contiguous:
        return allocate(x.shape, dtype)
    if x.nbytes < MIN_POOLED_BYTES and 0 not in x.strides:
        return np.empty_like(x, dtype)
    order = sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis]) or -math.inf)
    inverse_order = sorted(range(x.ndim), key=order.__getitem__)
    return allocate(tuple(x.shape[axis] for axis in order), dtype).transpose(inverse_order)


def guard_output_memory(run: OpFunction, spec: OpSpec, copy_count: int = 1) -> OpFunction:
    """Wrap `run` to raise `MemoryError` if `copy_count` results exceed free memory, for an op whose
    result can be far larger than its input."""
    output = spec.outputs[0]
    is_pairwise = output.layout is OperandLayout.PAIRWISE
    if not is_pairwise and SEGMENTS not in output.dims:
        return run

    def check_and_run(*arguments: Array) -> Results:
        shapes = CallShapes(spec, arguments)
        size = copy_count * output.dtype.itemsize * math.prod(shapes.get_shape(output))
        if isinstance(size, int) and size >= _MIN_CHECKED_BYTES:  # a symbolic size is unknown
            free = loading.import_module("psutil").virtual_memory().available
            if size > free:
                amounts = f"takes {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free"
                raise MemoryError(
                    f"the Jacobian of x of shape {shapes.shape} {amounts}: softmax_vjp applies it "
                    "without building it"
                    if is_pairwise
                    else f"the result for num_segments={shapes.sizes[SEGMENTS]:,} {amounts}: "
                    "check segment_ids for a stray large id, or renumber them from 0"
                )
        return run(*arguments)

    return check_and_run


def release_memory() -> None:
    """Free the result buffers that are kept for reuse: at most 32, and 512 MB in total."""
    global _pool
    _pool = ()
