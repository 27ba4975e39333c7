"""`OpSpec`: a call's dtypes, ranks, options and device, which a backend compiles for."""

from collections.abc import Callable, Mapping
from enum import Enum
from math import inf
from typing import Any, NamedTuple

import numpy as np

from impls.core.dtypes import FLOAT64, get_working_dtype
from impls.core.types import Arguments, Axes, Shape, broadcast_shapes

BATCH = "*batch"
"""The named dimension that stands for all the axes of the first operand that are not reduced."""
SEGMENTS = "segments"
"""The named dimension whose size is the argument `num_segments`."""
MAX_INDEXED_ROW_LENGTH = 2**31 - 1
"""For ops that return indices, which JAX needs to fit in 32 bits."""
INVALID_INDEX = -1
"""What `sample` gives for a row that has nothing to draw, where it cannot raise."""


class OperandLayout(Enum):
    """How an operand relates to the rows of the first operand."""

    PER_ELEMENT = "the shape of the first operand"
    PER_ROW = "that shape without the reduced axes"
    ROW_PARAMETER = "that shape with length 1 along the reduced axes, such as a temperature"
    PER_CLASS = "the shape of one row"
    TOP_K = "that shape with `Operand.length` or `num_segments` elements along the reduced axis"
    ROW_VECTOR = "the batch axes, then the last of `Operand.dims`, such as other features"
    PAIRWISE = "the batch axes, then the row's axis twice"
    SHARED = "the sizes of `Operand.dims`, the same array for all rows, such as a weight matrix"
    TOTAL = "a 0-d output that is the sum over rows"
    SCALAR = "a float"
    COUNT = "the k of top-k, a constant"
    SIZE = "the number of segments"
    IGNORE_INDEX = "the label of rows to skip, a constant"
    MEAN_SCALE = "1 over the prepass's total, or 0 if that is 0"


# Aliases for code that runs on every call, since looking up an enum member is slow.
PER_ELEMENT, PER_ROW = OperandLayout.PER_ELEMENT, OperandLayout.PER_ROW
ROW_PARAMETER, PER_CLASS = OperandLayout.ROW_PARAMETER, OperandLayout.PER_CLASS
TOP_K, SHARED, TOTAL = OperandLayout.TOP_K, OperandLayout.SHARED, OperandLayout.TOTAL
ROW_VECTOR, _SIZE = OperandLayout.ROW_VECTOR, OperandLayout.SIZE
_SCALAR_LAYOUTS = (
    OperandLayout.SCALAR,
    OperandLayout.COUNT,
    OperandLayout.SIZE,
    OperandLayout.IGNORE_INDEX,
    OperandLayout.MEAN_SCALE,
)


class Operand(NamedTuple):
    """An input or an output of a kernel, which takes it by name."""

    name: str
    layout: OperandLayout
    dtype: np.dtype
    position: int | None = None
    """The index of the argument that holds it. If None, an input is `constant` and an output is
    allocated."""
    constant: float = 0
    """For an output, its value for an empty row."""
    is_output: bool = False
    broadcasts: bool = False
    """Whether it may broadcast to the shape of its layout."""
    expands_logits: bool = False
    """Whether the logits also broadcast to it."""
    bounds: tuple[float, float] = (-inf, inf)
    """For a scalar or a row parameter: the values that need neither an error nor clamping."""
    is_integral: bool = False
    """Whether a row parameter, which is stored as floats, must hold integers."""
    length: int = 1
    """Its size along the reduced axes, if it keeps them and is not per element."""
    dims: tuple[str, ...] = ()
    """Its named dimensions, as its schema declares them."""

    @property
    def is_array(self) -> bool:
        return self.layout not in _SCALAR_LAYOUTS

    @property
    def has_own_dims(self) -> bool:
        """Whether its shape depends on a size that the logits lack."""
        return self.layout in (SHARED, ROW_VECTOR) or SEGMENTS in self.dims

    def get_value(self, arguments: Arguments) -> Any:
        return self.constant if self.position is None else arguments[self.position]


PREPASS_OUTPUT = Operand("total", TOTAL, FLOAT64, is_output=True)


class OpSpec(NamedTuple):
    """A validated call without its sizes and values. It is hashable, and keys the kernel caches."""

    kernel_name: str
    ndim: int
    axes: Axes
    """The reduced axes, along which rows run, in ascending order."""
    dtype: np.dtype
    """The result's dtype."""
    working_dtype: np.dtype
    inputs: tuple[Operand, ...]
    """The logits first. Omitted and neutral arguments have no operand."""
    outputs: tuple[Operand, ...]
    keepdims: bool = False
    prepass: str | None = None
    """A kernel that runs first and gives the denominator of a mean, or NaN for a bad label."""
    op_name: str = ""
    framework: str = "numpy"
    """Where the call comes from: "numpy", "torch", "jax" or "njit". It selects the thread pool."""
    device: str = "cpu"
    """The device type, as the framework names it."""

    @property
    def logits(self) -> Operand:
        """The first input, whose rows the op reduces. For a linear op it holds the features."""
        return self.inputs[0]

    @property
    def promoted_dtype(self) -> np.dtype:
        """The narrowest working dtype for the result and the inputs that promote to it."""
        others = [operand.dtype for operand in self.inputs if operand.expands_logits]
        return get_working_dtype(self.dtype, self.logits.dtype, *others)

    @property
    def has_segments(self) -> bool:
        """Whether its rows are segments of the reduced axis."""
        return any(operand.name == "segment_ids" for operand in self.inputs)

    @property
    def selects_distinct(self) -> bool:
        """Whether it selects k distinct elements of each row, so that k is at most its length."""
        return any(operand.name == "k" for operand in self.inputs)

    def get_prepass_spec(self) -> OpSpec:
        assert self.prepass
        inputs = tuple(
            operand for operand in self.inputs if operand.layout is not OperandLayout.MEAN_SCALE
        )
        return self._replace(
            kernel_name=self.prepass, inputs=inputs, outputs=(PREPASS_OUTPUT,), prepass=None
        )

    def reset_positions(self) -> OpSpec:
        """Return the spec for arguments that are exactly the inputs and then the outputs."""
        operands = [
            operand._replace(position=position)
            for position, operand in enumerate(self.inputs + self.outputs)
        ]
        input_count = len(self.inputs)
        return self._replace(
            inputs=tuple(operands[:input_count]), outputs=tuple(operands[input_count:])
        )

    def get_shape(
        self, operand: Operand, shape: Shape, sizes: Mapping[str, int] | None = None
    ) -> Shape:
        """Return the shape of `operand` for logits of `shape`. Its own dimensions need `sizes`."""
        layout, axes = operand.layout, self.axes
        if layout is PER_ELEMENT:
            return shape
        if layout is TOTAL:
            return ()
        if layout is SHARED:
            assert sizes is not None
            return tuple([sizes[dim] for dim in operand.dims])
        if layout in (ROW_PARAMETER, TOP_K) or (self.keepdims and operand.is_output):
            length = sizes[SEGMENTS] if sizes and SEGMENTS in operand.dims else operand.length
            return tuple(length if axis in axes else n for axis, n in enumerate(shape))
        batch_shape = tuple([n for axis, n in enumerate(shape) if axis not in axes])
        if layout is PER_ROW:
            return batch_shape
        if layout is ROW_VECTOR:
            assert sizes is not None
            return (*batch_shape, sizes[operand.dims[-1]])
        row_shape = tuple(shape[axis] for axis in axes)
        return row_shape if layout is PER_CLASS else batch_shape + row_shape + row_shape


class CallShapes:
    """The sizes of one call's named dimensions, from which every operand's shape follows."""

    __slots__ = ("_arguments", "shape", "spec")

    def __init__(
        self,
        spec: OpSpec,
        arguments: Arguments,
        broadcast: Callable[[str, Shape, Shape], Shape] = broadcast_shapes,
    ) -> None:
        """Symbolic sizes need the framework's own `broadcast`."""
        shape = arguments[0].shape
        for operand in spec.inputs:
            if operand.expands_logits:
                shape = broadcast(operand.name, operand.get_value(arguments).shape, shape)
        self.spec, self._arguments = spec, arguments
        self.shape: Shape = shape
        """The logits' shape after broadcasting."""

    @property
    def sizes(self) -> dict[str, int]:
        """Each named dimension but the batch has the size of the first input that declares it."""
        spec = self.spec
        sizes = {spec.logits.dims[-1]: self.shape[spec.axes[0]]}
        for operand in spec.inputs:
            if operand.layout is SHARED:
                shape = operand.get_value(self._arguments).shape
                sizes = dict(zip(operand.dims, shape, strict=True)) | sizes
            elif operand.layout is _SIZE:
                sizes[SEGMENTS] = operand.get_value(self._arguments)
        return sizes

    def get_shape(self, operand: Operand) -> Shape:
        sizes = self.sizes if operand.has_own_dims else None
        return self.spec.get_shape(operand, self.shape, sizes)
