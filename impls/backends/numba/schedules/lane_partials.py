"""Horizontal reductions for the inner schedule, in which each lane reduces part of a row."""

from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import Value, shuffle_lanes
from impls.backends.numba.ir.reductions import Reduction, State


class LanePartials:
    """One reduction's per-lane results for each row of a tile, stored on the stack."""

    def __init__(self, reduction: Reduction, bits: int, lanes: int, row_count: int) -> None:
        self.reduction = reduction
        self._bits, self._lanes = bits, lanes
        self._row_stride = lanes * bits // 8
        size = row_count * self._row_stride
        self._buffers = [Pointer.allocate(size, zeroed=True) for _ in range(reduction.result_count)]

    def store(self, row: Value, results: State) -> None:
        for buffer, result in zip(self._buffers, results, strict=True):
            (buffer + row * self._row_stride).store(result)

    def _load(self, row: Value) -> State:
        pointers = [buffer + row * self._row_stride for buffer in self._buffers]
        return tuple(pointer.load(True, self._bits, self._lanes) for pointer in pointers)

    def merge_lanes(self, first_row: Value, row_count: int) -> State:
        """Return the results of `row_count` rows, a power of two, with one row per lane.

        Each step halves the lanes that a row occupies, so two vectors of rows merge into one.
        """
        lanes = self._lanes
        rows = [self._load(first_row + i) for i in range(row_count)]
        for step in range(1, lanes.bit_length()):
            distance, middle = lanes >> step, len(rows) // 2
            own = [lane + lanes * bool(lane & distance) for lane in range(lanes)]
            opposite = [lane ^ distance for lane in own]
            rows = [
                self.reduction.merge(_shuffle_states(a, b, own), _shuffle_states(a, b, opposite))
                for a, b in zip(rows[:middle] or rows, rows[middle:], strict=True)
            ]
        return _shuffle_states(rows[0], rows[0], list(range(0, lanes, lanes // row_count)))


def _shuffle_states(first: State, second: State, indices: list[int]) -> State:
    return tuple(shuffle_lanes(a, b, indices) for a, b in zip(first, second, strict=True))
