"""Runs kernels on arrays that border an inaccessible page, so an out-of-bounds access crashes."""

import ctypes
import itertools
import mmap
from collections import defaultdict
from unittest.mock import patch

import numpy as np

import impls
from impls.backends.numba.codegen import cpu
from impls.backends.numba.launch.planner import MIN_UNROLLED_ROWS, UNROLLED_ROWS_PER_SQUARED_LENGTH
from tests.backends.numba.kernel_calls import KernelCall
from tests.support import make_labels, make_random_logits

BUFFER_BYTES = 2**22


class GuardedBuffer:
    """Memory between two guard pages."""

    def __init__(self):
        self.bytes = np.frombuffer(mmap.mmap(-1, BUFFER_BYTES + 2 * mmap.PAGESIZE), np.uint8)
        for offset in (0, BUFFER_BYTES + mmap.PAGESIZE):
            address = ctypes.c_void_p(self.bytes.ctypes.data + offset)
            assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0

    def copy(self, array, at_end):
        """Return a copy of `array` that borders the last guard page if `at_end`, else the first."""
        offset = mmap.PAGESIZE + at_end * (BUFFER_BYTES - array.nbytes)
        copy = np.ndarray(array.shape, array.dtype, self.bytes, offset)
        copy[...] = array
        return copy


def make_guarded_runner(at_end):
    """Return a function that checks that an op gives the same bytes on guarded operands."""
    buffers, runners = defaultdict(GuardedBuffer), {}

    def run_op(op_name, *arguments, **options):
        call = KernelCall(op_name, *arguments, **options)
        key, operands = (call.spec, cpu.L3_BYTES), [*call.inputs, *call.outputs]
        runner = runners[key] = runners.get(key) or call.create_runner()
        copies = [
            buffers[index].copy(operand, at_end) if isinstance(operand, np.ndarray) else operand
            for index, operand in enumerate(operands)
        ]
        runner(*copies)
        runner(*operands)
        for copy, operand in zip(copies, operands, strict=True):
            assert np.asarray(copy).tobytes() == np.asarray(operand).tobytes()
        return call.outputs[0]

    return run_op


def generate_layouts(unrolled_lengths):
    """Yield a shape and an axis for every tail length on every schedule."""
    for tail in range(1, 131):
        yield (3, tail), 1
        yield (5, tail), 0
    for length, tail in itertools.product(unrolled_lengths, range(64)):
        row_count = MIN_UNROLLED_ROWS + UNROLLED_ROWS_PER_SQUARED_LENGTH * length**2 + tail
        yield (row_count, length), 1
        yield (length, row_count), 0
    for length, row_count in itertools.product(range(1, 33), (16, 17, 31, 67)):
        yield (row_count, length), 1
    for tail in range(64):
        yield (33 + tail, 41), 1  # the pipelined pass reads a shorter tile, and then none
        yield (1, 2**17 + tail), 1
        yield (2**15 + tail, 5), 0
    with patch.object(cpu, "L3_BYTES", 0):  # forces non-temporal stores
        for tail in range(64):
            yield (3, 1500 + tail), 1
            yield (15, 800 + tail), 0


def check_all_layouts(dtype, unrolled_lengths):
    values = make_random_logits(2**18, dtype)
    for at_end in (False, True):
        run = make_guarded_runner(at_end)
        for shape, axis in generate_layouts(unrolled_lengths):
            x = values[: np.prod(shape)].reshape(shape)
            y = run("softmax", x, axis, where=x > -3)
            run("softmax_vjp", y, x, axis)
            run("logsumexp", x, axis)
            run("cross_entropy_and_grad", x, make_labels(x, axis), axis, reduction="none")
            uniform = np.linspace(0, 0.999, x.shape[1 - axis])
            run("sample", x, uniform, axis, where=x > -3, top_k=20, top_p=0.9)
            run("top_log_probs", x, min(20, x.shape[axis]), axis)
            if len(unrolled_lengths) > 1:
                run("log_softmax_vjp", run("log_softmax", x, axis), x, axis)
                run("cross_entropy_and_grad", x, y, axis, label_smoothing=0.1)


def check_segments():
    """Guard the arguments and every array that a segment op allocates. Return how many it did."""
    numba, buffers, counter = impls.backend("numba"), defaultdict(GuardedBuffer), itertools.count()
    allocation_count = 0

    def guard(array):
        return buffers[next(counter)].copy(array, at_end)

    def allocate_guarded(shape, dtype=float, order="C"):
        nonlocal allocation_count
        allocation_count += 1
        return guard(np.zeros(shape, dtype, order))

    sizes = itertools.product((False, True), [(), (3,)], range(1, 70), (1, 5, 70))
    for at_end, head_shape, size, segment_size in sizes:  # noqa: B007
        x, sorted_ids = make_random_logits((size, *head_shape)), np.arange(size) // segment_size
        for ids in (sorted_ids, sorted_ids[::-1].astype(np.int8), sorted_ids * 997 % 1009):
            for function in (numba.segment_softmax, numba.segment_logsumexp):
                expected, counter = function(x, ids), itertools.count()
                with patch.object(np, "empty", allocate_guarded):
                    assert function(guard(x), guard(ids)).tobytes() == expected.tobytes()
    return allocation_count
