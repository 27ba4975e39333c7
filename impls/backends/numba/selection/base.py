"""The base class of the selection kernels, and their buffers."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import Value, ValueLike, make_prefix_mask, to_index
from impls.backends.numba.schedules.cursor import Cursor
from impls.backends.numba.schedules.task import Task

type WeightFunction = Callable[[Value], Value]
"""Maps a vector of logits to their weights."""


class SelectionEmitter(ABC):
    def __init__(self, bits: int, task: Task) -> None:
        self.bits, self.task = bits, task
        self.lanes = cpu.get_lane_count(bits)

    @abstractmethod
    def emit(self) -> None:
        """Emit the code for the task's rows."""

    def load_parameter(self, name: str, cursor: Cursor) -> Value | None:
        """Return a scalar or per-row operand as float64, or None if the call omits it."""
        if name in self.task.arrays:
            return cursor.load(self.task.arrays[name], 64)
        return self.task.scalars.get(name)

    def has_operand(self, name: str) -> bool:
        return name in self.task.arrays or name in self.task.scalars

    def make_mask(self, count: Value) -> Value:
        return make_prefix_mask(count, self.lanes, self.bits)


class Buffer:
    """A contiguous array of floats or integers."""

    def __init__(self, start: Pointer, bits: int, is_float: bool = True) -> None:
        self.start, self.bits, self.is_float = start, bits, is_float

    @classmethod
    def allocate(cls, length: int, bits: int, is_float: bool = True) -> Buffer:
        """Allocate `length` elements on the stack."""
        return cls(Pointer.allocate(length * bits // 8), bits, is_float)

    def replace_address(self, address: Value) -> Buffer:
        return Buffer(Pointer.from_address(address), self.bits, self.is_float)

    def load(self, index: ValueLike, lanes: int = 0) -> Value:
        return self._locate(index).load(self.is_float, self.bits, lanes)

    def store(self, index: ValueLike, values: Value) -> None:
        self._locate(index).store(values)

    def _locate(self, index: ValueLike) -> Pointer:
        return self.start + to_index(index) * (self.bits // 8)
