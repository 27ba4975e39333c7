"""The arguments that the kernels for sorted and for unsorted ids share.

Each is `kernel(arguments, parallel_for, unused) -> Status`, and needs no Python. In its
`KernelArguments`, the operands are the ids and then those of the signature, and `SegmentParameters`
replace the dimensions.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import NamedTuple

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.control_flow import emit_loop, emit_return_if
from impls.backends.numba.codegen.heap import allocate_bytes, free_bytes
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.values import Scope, Value, ValueLike, make_float
from impls.backends.numba.gemm.vectors import iterate_vectors
from impls.backends.numba.kernels.arguments import KernelArguments, Status
from impls.backends.numba.kernels.signature import KernelSignature

MAX_FLOAT32_COUNT = 2**24
"""Adding 1 no longer changes a float32 from here on."""


class SegmentVariant(NamedTuple):
    """What the code of a kernel depends on."""

    signature: KernelSignature
    """Of the dense definition."""
    id_storage: StorageType
    """Always unsigned, so that a negative id is read as one that is out of range."""
    inner_lanes: int
    """A vector holds this many indices of the inner axis, or if this is 0, consecutive elements."""
    has_exact_counts: bool
    """Whether the axis is short enough for the working dtype to count its elements exactly."""

    @property
    def is_reduction(self) -> bool:
        return any(operand.scope is Scope.ROW for operand in self.signature.operands)


class SegmentParameters[Word](NamedTuple):
    """The inputs are C-ordered and not empty, and have the shape of the first three fields."""

    outer_size: Word
    length: Word
    inner_size: Word
    output_length: Word
    max_id: Word
    drops_invalid_ids: Word
    """If this is 0, an id below 0 or above `max_id` gives `Status.FALLBACK`."""


class IntegerArray(NamedTuple):
    """A contiguous array in generated code, whose values are read and written as int64."""

    address: Value
    storage: StorageType = StorageType("int64", 64)

    def load(self, index: ValueLike, lanes: int = 0, mask: Value | None = None) -> Value:
        return self.storage.decode(
            self._locate(index).load(False, self.storage.bits, lanes, mask), 64
        )

    def store(self, index: ValueLike, value: Value) -> None:
        self._locate(index).store(self.storage.encode(value))

    def slice_from(self, index: Value) -> IntegerArray:
        return self._replace(address=self.address + index * self.storage.itemsize)

    def _locate(self, index: ValueLike) -> Pointer:
        return Pointer.from_address(self.address + index * self.storage.itemsize)


class SegmentCall:
    """A kernel's arguments, in generated code."""

    def __init__(self, variant: SegmentVariant, address: Value) -> None:
        arguments = KernelArguments.from_address(address)
        self.variant, self.address = variant, address
        self.parameters: SegmentParameters[Value] = (
            arguments.start + KernelArguments.DIMENSIONS
        ).load_record(SegmentParameters)
        self.task_count = arguments.load_launch_config().task_count
        """For work whose result does not depend on how it is divided."""
        self.ids = IntegerArray(arguments.operands.load_word(), variant.id_storage)
        self.operands = arguments.operands + 8
        """Each one's address or bits, in the order of the signature."""
        self.shared_state = arguments.start + KernelArguments.AXES
        """Unused by the caller. A kernel passes values to its tasks here."""

    @property
    def element_count(self) -> Value:
        return self.parameters.outer_size * self.parameters.length * self.parameters.inner_size

    def is_valid_id(self, segment_id: Value) -> Value:
        return (segment_id >= 0) & (segment_id <= self.parameters.max_id)

    def fill_output(self, first: Value, last: Value) -> None:
        """Store the result of a masked element or an empty segment, in a range along the axis."""
        signature, parameters = self.variant.signature, self.parameters
        [(index, output)] = [pair for pair in enumerate(signature.operands) if pair[1].is_output]
        number = -inf if signature.name in ("log_softmax", "logsumexp") else 0
        vector = output.storage.encode(make_float(number, 32, cpu.get_lane_count(32)))
        start, itemsize = self.operands.load_word(index), output.storage.itemsize
        for outer in emit_loop(0, parameters.outer_size):
            offset = (outer * parameters.output_length + first) * parameters.inner_size
            for i, mask in iterate_vectors(0, (last - first) * parameters.inner_size, 32):
                Pointer.from_address(start + (offset + i) * itemsize).store(vector, mask)


@contextmanager
def allocate_workspace(size: Value) -> Iterator[Value]:
    """Yield the address of `size` bytes, or return from the function. The body must not return."""
    address = allocate_bytes(size)
    emit_return_if(address == 0, Status.OUT_OF_MEMORY)
    yield address
    free_bytes(address)
