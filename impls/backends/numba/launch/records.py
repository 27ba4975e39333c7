"""The records that Python fills for the fast path, the planner and the launcher.

They are apart from the code that reads them, so that a cache hit does not import its emitters.
"""

from enum import IntEnum
from typing import NamedTuple


class FastPathState[Word](NamedTuple):
    """The state of one fast path: integers, and the addresses of tables and of Python objects."""

    guards: Word
    guard_count: Word
    is_validated: Word
    """Whether the arguments have already passed the checks in Python."""
    fallback: Word
    target: Word
    """A Python function that takes the matching calls, or 0 to run the kernel of `tables`."""
    tables: Word
    ndarray_type: Word
    min_pooled_bytes: Word
    thread_pool_state: Word
    empty_like: Word
    compile_kernel: Word
    get_parallel_for: Word


class GuardKind(IntEnum):
    """What an argument must have in common with the example, besides its type."""

    VALUE = 0
    DTYPE_AND_NDIM = 1
    IS_0_OR_1 = 2
    TUPLE_ITEMS = 3
    NOTHING = 4


class Guard[Word](NamedTuple):
    """The test that one argument must pass for a call to have the fast path's signature."""

    type: Word
    kind: Word
    example: Word
    """The example argument, or its dtype if it is an array."""
    ndim: Word


class BindingTables[Word](NamedTuple):
    planner_input: Word
    bindings: Word
    """The address of one `OperandBinding` per operand: input arrays, outputs, then scalars."""
    input_count: Word
    array_count: Word
    operand_count: Word


class OperandBinding[Word](NamedTuple):
    position: Word
    """The argument's position, or -1 for a constant or for an output to allocate."""
    constant: Word
    min_value: Word
    """The bits of a float64, like `max_value`."""
    max_value: Word
    dtype: Word
    itemsize: Word
    axes: Word
    """A bit mask of the logits' axes that the array has."""
    reduced_axes: Word
    """A bit mask of those axes whose size is `reduced_length` instead of that of the logits."""
    reduced_length: Word
    min_row_length: Word
    can_broadcast: Word
    is_per_row_parameter: Word
    """Whether it is an array whose values must lie in `[min_value, max_value]`."""
    must_be_integral: Word


class PlannerInput[Word](NamedTuple):
    """What the planner knows of an op spec and the machine. Each array's item size follows it."""

    kernels: Word
    """The address of the first `KernelEntry`, or 0."""
    ndim: Word
    reduction_axes: Word
    """A bit mask."""
    per_element_arrays: Word
    """A bit mask of the arrays that vary along a row."""
    output_index: Word
    """The index of the per-element output array, or -1."""
    working_itemsize: Word
    result_count: Word
    """The number of per-row results that splits must share."""
    intermediate_storage: Word
    """The best `IntermediateStorage` that the graph allows."""
    is_memory_bound: Word
    is_selection: Word
    """A selection kernel needs whole rows: long ones singly, and short ones transposed."""
    max_threads: Word
    l1_bytes: Word
    l2_bytes: Word
    l3_bytes: Word


class KernelEntry[Word](NamedTuple):
    """A node in a linked list of compiled kernels."""

    key: Word
    address: Word
    serial_ns_per_16_elements: Word
    """The best time measured on one thread, or 0 if there is none yet."""
    next: Word


def format_kernel_key(signature_repr: str, config_key: int) -> str:
    """Return a row kernel's key in the disk cache."""
    return f"{signature_repr} {config_key}"
