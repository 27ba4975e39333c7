"""Merges the partial results of the splits of a row."""

from collections.abc import Callable

from impls.backends.numba.codegen.control_flow import Variable, emit_if, emit_loop
from impls.backends.numba.codegen.memory import Pointer
from impls.backends.numba.codegen.values import Value, to_index
from impls.backends.numba.ir.reductions import Reduction, State

_MAX_LEVELS = 20
"""Enough for a million splits."""


def merge_splits(
    reduction: Reduction,
    split_count: Value,
    load_split: Callable[[Value], State],
    bits: int,
    lanes: int,
) -> State:
    """Merge `load_split(i)` for all splits as a balanced tree, which keeps rounding error small.

    This works like a binary counter: level k holds the result of 2^k splits until a second arrives.
    """
    level_stride = lanes * bits // 8
    buffers = [Pointer.allocate(_MAX_LEVELS * level_stride) for _ in range(reduction.result_count)]
    result = [*map(Variable, reduction.finalize(reduction.create_state(bits, lanes)))]

    def set_result(values: State) -> None:
        for variable, value in zip(result, values, strict=True):
            variable.set(value)

    def merge_level(level: Value) -> None:
        stored = tuple(
            (buffer + level * level_stride).load(True, bits, lanes) for buffer in buffers
        )
        set_result(reduction.merge(stored, tuple(variable.get() for variable in result)))

    for index in emit_loop(0, split_count):
        set_result(load_split(index))
        carries, free_level = index & ~(index + 1), Variable(to_index(0))
        for level in emit_loop(0, _MAX_LEVELS):
            is_occupied = index >> level & 1 == 1
            # The last split merges with every occupied level.
            with emit_if(is_occupied & ((carries >> level != 0) | (index == split_count - 1))):
                merge_level(level)
                free_level.set(level + 1)
        for buffer, variable in zip(buffers, result, strict=True):
            (buffer + free_level.get() * level_stride).store(variable.get())
    return tuple(variable.get() for variable in result)
