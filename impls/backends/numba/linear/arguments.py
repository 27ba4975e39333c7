"""What the linear loss's kernel is compiled for, and what it reads from its `KernelArguments`."""

from enum import Enum
from typing import NamedTuple

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.storage import StorageType
from impls.backends.numba.codegen.values import Value
from impls.backends.numba.kernels.signature import KernelSignature


class Order(Enum):
    """The memory order of a block of `x`, which has shape `(rows, features)`."""

    ROW_MAJOR = "C"
    COLUMN_MAJOR = "F"


class LinearSignature(NamedTuple):
    """The compile-time options of the kernel."""

    loss: KernelSignature
    x_storage: StorageType
    x_order: Order
    is_x_strided: bool
    """Whether `x` is non-contiguous even along its minor axis."""
    reads_x_in_place: bool
    """Whether the products read `x` itself instead of a packed copy in the same order."""
    forward_order: Order
    """The order in which the product for the logits reads the block."""
    dw_order: Order | None
    """The same for the product for `dw`, or None if that is not requested."""
    needs_dx: bool
    needs_dbias: bool
    has_bias: bool
    has_center: bool
    has_base_class: bool
    is_summed: bool
    is_class_parallel: bool
    """Whether all threads work on one block. Otherwise each task has its own rows and sums."""

    @property
    def bits(self) -> int:
        return self.loss.bits

    @property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def lanes(self) -> int:
        return cpu.get_lane_count(self.bits)

    @property
    def transposes_x(self) -> bool:
        return not {self.forward_order, self.dw_order} <= {self.x_order, None}

    @property
    def uses_dot_products(self) -> bool:
        """Whether either product needs the GEMM variant for a transposed `b`."""
        return self.forward_order is Order.ROW_MAJOR or self.dw_order is Order.COLUMN_MAJOR


class LinearArrays(NamedTuple):
    """The addresses in `KernelArguments.operands`. That of an unused array is arbitrary."""

    x: Value
    w: Value
    labels: Value
    bias: Value
    weight: Value
    center: Value
    scale: Value
    losses: Value
    dx: Value
    dw: Value
    dbias: Value
    workspace: Value


class LinearParameters[Word](NamedTuple):
    """Stored at `KernelArguments.DIMENSIONS`. Strides, pitches and offsets are in bytes."""

    feature_count: Word
    class_count: Word
    """The number of rows of `w`, which excludes a base class."""
    x_row_stride: Word
    x_feature_stride: Word
    w_class_stride: Word
    w_feature_stride: Word
    label_smoothing: Word
    ignore_index: Word
    reduction_workers: Word
    """How many workers add up the tasks' partial sums."""
    row_pitch: Word
    """The major stride of a row-major copy."""
    column_pitch: Word
    """The major stride of a column-major copy, and of the logits."""
    partial_sums_offset: Word
    """Into the workspace, after any copy of `w` for dot products. Task 0 has no partial sums."""
    partial_sums_bytes: Word
    blocks_offset: Word
    """Into the workspace, of one block per worker, or of just one if `is_class_parallel`."""
    # These are offsets into a block.
    row_major_offset: Word
    column_major_offset: Word
    dx_offset: Word
    logits_offset: Word
