"""The parameters that hold arrays."""

from types import NoneType

import numpy as np

from impls.core.conversion import convert_to_numpy
from impls.core.dtypes import FLOAT64, get_working_dtype, is_float
from impls.core.schema import OpSpecBuilder, Output, Parameter
from impls.core.spec import BATCH, MAX_INDEXED_ROW_LENGTH, CallShapes, Operand
from impls.core.types import Array, Shape, broadcast_shapes


class ArrayParameter(Parameter):
    is_optional = False
    broadcasts = False
    """Whether it may broadcast to the shape of its named dimensions."""
    accepts_masked = False
    """Whether an element that `numpy.ma` masks in it can count as a masked logit."""

    def is_canonical(self, value_type: type, is_array: bool) -> bool:
        return is_array or (value_type is NoneType and self.is_optional)

    def convert(self, value: object) -> Array:
        if value is None:
            raise TypeError(f"{self.name} must be an array, not None")
        return convert_to_numpy(self.name, value)

    def get_dims(self, ndim: int, x_ndim: int) -> tuple[str, ...]:
        """Return the named dimensions of an argument of rank `ndim`."""
        return self.dims

    def check_shape(self, shape: Shape, operand: Operand, shapes: CallShapes) -> None:
        expected = shapes.get_shape(operand)
        if shape == expected:
            return
        shape, expected = tuple(shape), tuple(expected)
        if not self.broadcasts:
            raise ValueError(f"{self.name} must have shape {expected}, not {shape}")
        if broadcast_shapes(self.name, shape, expected) != expected:
            raise ValueError(f"{self.name} of shape {shape} does not broadcast to shape {expected}")

    def require_float(
        self, builder: OpSpecBuilder, array: Array, default_dtype: np.dtype | type = float
    ) -> np.dtype:
        """Return the float dtype that `array` must have. Integers and bools get `default_dtype`."""
        dtype = array.dtype
        if is_float(dtype):
            return self.require_native(builder, dtype)
        if dtype.kind not in "iub":
            raise TypeError(
                f"{self.name} must hold float16, bfloat16, float32, float64, integers or bools, "
                f"not {dtype}"
            )
        builder.add_cast(self, default_dtype)
        return np.dtype(default_dtype)

    def require_integers(self, builder: OpSpecBuilder, array: Array, description: str) -> None:
        if array.dtype.kind in "iu":
            self.require_native(builder, array.dtype)
        elif array.size:
            raise TypeError(f"{self.name} must hold {description}, not {array.dtype}")
        else:  # an empty list is converted to floats
            builder.add_cast(self, int)
            builder.depends_on_sizes = True

    def require_native(self, builder: OpSpecBuilder, dtype: np.dtype) -> np.dtype:
        """Return `dtype` in native byte order, and request that cast if it differs."""
        if not dtype.isnative:
            builder.add_cast(self, dtype := dtype.newbyteorder("="))
        return dtype

    def promote(self, builder: OpSpecBuilder, array: Array) -> np.dtype:
        """Widen the result's dtype to hold that of `array`, and return the latter."""
        dtype = self.require_float(builder, array)
        if dtype != builder.dtype:  # float16 with bfloat16 needs float32 too
            builder.dtype = builder.working_dtype = get_working_dtype(dtype, builder.dtype)
        return dtype


class Logits(ArrayParameter):
    """The first parameter, whose rows are reduced. For a VJP op it is the forward op's result."""

    promotes = accepts_masked = True

    def add_to_spec(self, builder: OpSpecBuilder, value: Array) -> None:
        builder.ndim, builder.dtype = value.ndim, self.require_float(builder, value)
        builder.working_dtype = get_working_dtype(builder.dtype)
        builder.add_array(self, builder.dtype)

    def check_shape(self, shape: Shape, operand: Operand, shapes: CallShapes) -> None:
        """Any shape is valid: it defines the shapes of the other operands."""


class SelectionLogits(Logits):
    """Logits from which an op selects indices."""

    def check_shape(self, shape: Shape, operand: Operand, shapes: CallShapes) -> None:
        row_length, output = shape[shapes.spec.axes[0]], shapes.spec.outputs[0]
        if shapes.spec.selects_distinct and output.length > row_length:
            raise ValueError(f"k must be at most the row length, {row_length}, not {output.length}")
        if isinstance(row_length, int) and row_length > MAX_INDEXED_ROW_LENGTH:
            raise ValueError(
                f"{self.name} has rows of {row_length} elements, above {MAX_INDEXED_ROW_LENGTH}"
            )


class Features(Logits):
    """The input of a linear layer, whose last axis is contracted."""

    accepts_masked = False

    def add_to_spec(self, builder: OpSpecBuilder, value: Array) -> None:
        if not value.ndim:
            raise ValueError(f"{self.name} must have shape (..., {self.dims[-1]}), not ()")
        super().add_to_spec(builder, value)
        builder.axes = (value.ndim - 1,)


class OtherFeatures(ArrayParameter):
    """The input of a second linear layer, with the same rows. It promotes with the features."""

    promotes = True

    def add_to_spec(self, builder: OpSpecBuilder, value: Array) -> None:
        builder.add_array(self, self.promote(builder, value))


class ClassWeights(ArrayParameter):
    """An array that all rows share, and that does not affect the result's dtype."""

    is_optional = True

    def add_to_spec(self, builder: OpSpecBuilder, value: Array | None) -> None:
        if value is None:
            return
        if value.ndim != len(self.dims):
            raise ValueError(
                f"{self.name} must have shape ({', '.join(self.dims)}), not {tuple(value.shape)}"
            )
        get_dtype = self.promote if self.promotes else self.require_float
        builder.add_array(self, get_dtype(builder, value))


class LayerWeights(ClassWeights):
    """The weight matrix or the bias of a linear layer. It promotes with the features."""

    promotes = True

    def __init__(self, name: str, dims: str, is_optional: bool = False) -> None:
        super().__init__(name, dims)
        self.is_optional = is_optional


class OutputGradient(ArrayParameter):
    """Floats that broadcast to the logits and promote with them."""

    promotes = broadcasts = True

    def add_to_spec(self, builder: OpSpecBuilder, value: Array) -> None:
        builder.add_array(self, self.promote(builder, value), broadcasts=True)


class BroadcastOperand(ArrayParameter):
    """Floats that promote with the logits, where each of the two broadcasts to the other."""

    promotes = broadcasts = accepts_masked = True

    def add_to_spec(self, builder: OpSpecBuilder, value: Array) -> None:
        builder.add_array(self, self.promote(builder, value), broadcasts=True, expands_logits=True)
        builder.ndim = max(builder.ndim, value.ndim)


class Factors(BroadcastOperand):
    """The `b` of `logsumexp`, which multiplies the exponentials."""

    is_optional = True

    def is_canonical(self, value_type: type, is_array: bool) -> bool:
        return value_type in (int, float) or super().is_canonical(value_type, is_array)

    def add_to_spec(self, builder: OpSpecBuilder, value: Array | float | None) -> None:
        if type(value) in (int, float):  # as in NumPy, a Python number does not widen an array
            builder.add_cast(self, builder.dtype)
        elif value is not None:
            super().add_to_spec(builder, value)
            builder.working_dtype = (
                FLOAT64  # a term that underflows float32 may have a large factor
            )


class Mask(ArrayParameter):
    """`where`. An op that has one also accepts `numpy.ma` arrays, whose masks join it."""

    is_optional = broadcasts = accepts_masked = True

    def add_to_spec(self, builder: OpSpecBuilder, value: Array | None) -> None:
        if value is not None:
            self.check_dtype(value)
            builder.add_array(self, value.dtype, broadcasts=True)

    def check_dtype(self, value: Array) -> None:
        if value.dtype != bool:
            raise TypeError(f"{self.name} must be boolean, not {value.dtype}")


class LossScale(ArrayParameter):
    """A factor for each row's loss, or one for all: the gradient that a backward pass receives."""

    is_optional = is_internal = broadcasts = True

    def add_to_spec(self, builder: OpSpecBuilder, value: Array | None) -> None:
        if value is not None:
            builder.add_array(self, self.require_float(builder, value), broadcasts=True)


class RowGradient(ArrayParameter):
    """The gradient of a per-row output, or None for zeros."""

    is_optional = True

    def __init__(self, name: str) -> None:
        super().__init__(name, BATCH)

    def add_to_spec(self, builder: OpSpecBuilder, value: Array | None) -> None:
        if value is not None:
            builder.add_array(self, self.require_float(builder, value))


class UniformSamples(ArrayParameter):
    """A float64 in [0, 1) for each draw. Dispatch draws them from a generator, seed or key."""

    def add_to_spec(self, builder: OpSpecBuilder, value: Array) -> None:
        if not is_float(value.dtype):
            builder.generator_position = builder.schema.positions[self.name]
        elif value.dtype != FLOAT64:
            builder.add_cast(self, FLOAT64)
        dims = builder.outputs[0].dims.split()
        builder.add_array(self, FLOAT64, dims, name="draws", length=builder.k)


class Out(Parameter):
    """The array that receives an output. Each adapter decides which types it accepts."""

    def __init__(self, output: Output) -> None:
        super().__init__(output.name, output.dims)
        self._output = output

    def add_to_spec(self, builder: OpSpecBuilder, value: Array | None) -> None:
        if value is not None:
            if value.dtype != (dtype := builder.get_output_dtype(self._output)):
                raise TypeError(f"{self.name} must have dtype {dtype}, not {value.dtype}")
            builder.output_positions[self.name] = builder.schema.positions[self.name]

    def check_shape(self, shape: Shape, operand: Operand, shapes: CallShapes) -> None:
        if shape != shapes.shape:
            raise ValueError(f"{self.name} must have shape {(*shapes.shape,)}, not {(*shape,)}")

    def check_values(self, value: np.ndarray, operand: Operand, shapes: CallShapes) -> np.ndarray:
        if not value.flags.writeable:
            raise ValueError(f"{self.name} must be writable, not read-only")
        axes = zip(value.shape, value.strides, strict=True)
        if value.size and any(size > 1 and not stride for size, stride in axes):
            raise ValueError(
                f"{self.name} must not repeat its elements, but has strides {value.strides}"
            )
        return value
