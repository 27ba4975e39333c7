"""The memory block through which the caller and the planner describe one call to a kernel."""

from enum import IntEnum
from typing import NamedTuple

from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import Value, ValueLike, broadcast_lanes, select, to_index
from impls.backends.numba.kernels.layout import (
    LAUNCH_CONFIG_WORDS,
    MAX_ARRAYS,
    MAX_OPERANDS,
    LaunchConfig,
)

MAX_AXES = 64
"""NumPy's limit."""


class Status(IntEnum):
    OK = 0
    FALLBACK = 1
    """An input may be invalid, or an array needs copying. No output has been written."""
    OUT_OF_MEMORY = 2
    PYTHON_ERROR = 3
    """A Python exception is set."""


class Dimension(NamedTuple):
    size: Value
    strides: Value
    """In bytes, with one lane per array."""

    @classmethod
    def make_unit(cls) -> Dimension:
        return cls(to_index(1), broadcast_lanes(to_index(0), MAX_ARRAYS))


def select_dimension(condition: Value, if_true: Dimension, if_false: Dimension) -> Dimension:
    return Dimension(*(select(condition, *pair) for pair in zip(if_true, if_false, strict=True)))


class DimensionArray:
    """An array of `Dimension`s in memory."""

    ITEMSIZE = 8 * (1 + MAX_ARRAYS)

    def __init__(self, start: Pointer) -> None:
        self._start = start

    def __getitem__(self, index: ValueLike) -> Dimension:
        item = self._start + index * self.ITEMSIZE
        return Dimension(item.load_word(), (item + 8).load(False, 64, MAX_ARRAYS))

    def __setitem__(self, index: ValueLike, dimension: Dimension) -> None:
        (self._start + index * self.ITEMSIZE).store_words(dimension)

    def slice_from(self, index: ValueLike) -> DimensionArray:
        return DimensionArray(self._start + index * self.ITEMSIZE)

    def locate_stride(self, index: ValueLike, array_index: ValueLike) -> Pointer:
        return self._start + index * self.ITEMSIZE + 8 + 8 * array_index


class KernelArguments:
    """The block starts with a `LaunchConfig`. The constants are byte offsets into it."""

    _WORKSPACE = 8 * LAUNCH_CONFIG_WORDS
    OPERANDS = _WORKSPACE + 16
    AXES = OPERANDS + 8 * MAX_OPERANDS
    DIMENSIONS = AXES + MAX_AXES * DimensionArray.ITEMSIZE
    SIZE = DIMENSIONS + (MAX_AXES + 2) * DimensionArray.ITEMSIZE

    def __init__(self, start: Pointer) -> None:
        self.start = start
        self.operands = start + self.OPERANDS
        """Set by the caller: each array's address, followed by each scalar's bits."""
        self.axes = DimensionArray(start + self.AXES)
        """Set by the caller: the axes of the logits. The stride of a broadcast array is 0."""
        self.dimensions = DimensionArray(start + self.DIMENSIONS)
        """Set by the planner: the row, the inner batch axis, and then the outer batch axes."""
        self.workspace, self.task_totals = start + self._WORKSPACE, start + self._WORKSPACE + 8
        """Set by the kernel: the addresses of its workspace and of one float64 per task."""

    @classmethod
    def from_address(cls, address: Value) -> KernelArguments:
        return cls(Pointer.from_address(address))

    def load_launch_config(self) -> LaunchConfig[Value]:
        return self.start.load_record(LaunchConfig)

    def load_array_addresses(self) -> Value:
        return self.operands.load(False, 64, MAX_ARRAYS)
