"""The compile-time options that the planner chooses for a kernel, and the limits they assume."""

from enum import Enum, IntEnum
from typing import NamedTuple

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.values import Value
from impls.backends.numba.kernels.signature import MAX_ARRAYS

MAX_SHORT_ROW_LENGTH = 32
"""The longest row that the transposed and unrolled schedules handle."""
# These three limit the size of a tile, whose per-row values are stored on the stack.
MAX_INNER_TILE_ROWS = 32
MAX_TRANSPOSED_TILE_ROWS = 64
MAX_OUTER_TILE_BYTES = 4096
SELECTION_BUFFER_COUNT = 5
"""A selection kernel's workspace, in rows. It seldom touches more than the start of each."""


class Schedule(IntEnum):
    """How SIMD lanes map to elements. Each has a module in `schedules`."""

    INNER = 0
    OUTER = 1
    TRANSPOSED = 2
    UNROLLED_INNER = 3
    UNROLLED_OUTER = 4


class IntermediateStorage(IntEnum):
    """Where the value given to `cache_intermediate` is stored between passes."""

    NONE = 0
    OUTPUT = 1
    SCRATCH = 2


class Access(Enum):
    """How the lanes of one vector are laid out in an array."""

    CONTIGUOUS = "contiguous"
    BROADCAST = "broadcast"
    STRIDED = "strided"
    SUMMED = "summed"
    """An output that holds one sum per task."""


class KernelConfig[Word](NamedTuple):
    """With a `KernelSignature`, this determines a kernel's code."""

    schedule: Word
    is_split: Word
    """Whether each row is divided into splits, which are separate tasks."""
    overlaps_tail: Word
    """Whether a row's tail can be accessed by a full vector that ends at the row's end."""
    uses_nontemporal_stores: Word
    """Whether the output bypasses the cache, which could not hold it anyway."""
    has_single_row_tiles: Word
    """Whether each tile is one row, whose per-row values can then stay in registers."""
    prefetches_columns: Word
    """Whether an outer tile's columns are too short and far apart for the hardware prefetcher."""
    intermediate_storage: Word
    row_length: Word
    """Set only for the unrolled schedules, which are compiled for one length."""
    contiguous_arrays: Word
    """A bit mask, by array index."""
    broadcast_arrays: Word
    """A bit mask, by array index."""


def get_access(config: KernelConfig[int], array_index: int) -> Access:
    if config.contiguous_arrays >> array_index & 1:
        return Access.CONTIGUOUS
    return Access.BROADCAST if config.broadcast_arrays >> array_index & 1 else Access.STRIDED


_FIELD_BITS = KernelConfig(
    3, 1, 1, 1, 1, 1, 2, MAX_SHORT_ROW_LENGTH.bit_length(), MAX_ARRAYS, MAX_ARRAYS
)


def encode_config[Word: (int, Value)](config: KernelConfig[Word]) -> Word:
    """Pack all fields into one word."""
    key = config[0]
    for value, width in zip(config[1:], _FIELD_BITS[1:], strict=True):
        key = key << width | value
    return key


def decode_config(key: int) -> KernelConfig[int]:
    values = []
    for width in reversed(_FIELD_BITS):
        key, value = divmod(key, 2**width)
        values.append(value)
    return KernelConfig(*reversed(values))


DEFAULT_CONFIG = decode_config(0)


def should_store_nontemporal(size: Value, address: Value) -> Value:
    """Test whether a run of `size` bytes is long or aligned: partial cache lines store slowly."""
    return (size >= 3000) | ((size | address) % cpu.CACHE_LINE == 0)
