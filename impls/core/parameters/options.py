"""The parameters that hold a number, an axis or a choice."""

import operator
from collections.abc import Iterable
from contextlib import suppress
from numbers import Real
from types import NoneType
from typing import Any

import numpy as np

from impls.core.dtypes import FLOAT64, INT64, get_working_dtype, is_float, parse_float_dtype
from impls.core.libraries import is_tracer
from impls.core.schema import OpSpecBuilder, Parameter
from impls.core.spec import MAX_INDEXED_ROW_LENGTH, CallShapes, Operand, OperandLayout
from impls.core.types import Axes

_REDUCTIONS = ("mean", "sum", "none")


def convert_to_int(name: str, value: Any) -> int:
    if not isinstance(value, bool | np.bool_):
        with suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} must be an integer, not {value!r}")


def is_real_scalar(value: Any) -> bool:
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype):
        return value.shape == () and (dtype.kind in "iuf" or is_float(dtype))
    return isinstance(value, Real) and not isinstance(value, bool)


def normalize_axes(axis: int | Axes | None, ndim: int) -> Axes:
    """Return the axes that the argument `axis` names, non-negative and in ascending order."""
    if axis is None:
        return tuple(range(ndim))
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    rank, axes = max(ndim, 1), set()  # a scalar is a row of one element
    for item in axis if isinstance(axis, tuple) else [axis]:
        index = item if type(item) is int else convert_to_int("axis", item)
        if not -rank <= index < rank:
            raise ValueError(f"axis {index} is out of range for an array of {ndim} dimensions")
        if index % rank in axes:
            raise ValueError(f"axis {axis} names an axis twice")
        axes.add(index % rank)
    return tuple(sorted(axes)) if ndim else ()


class Option(Parameter):
    canonical_types: tuple[type, ...]

    def is_canonical(self, value_type: type, is_array: bool) -> bool:
        return value_type in self.canonical_types


class Integer(Option):
    canonical_types: tuple[type, ...] = (int, NoneType)

    def convert(self, value: object) -> Any:
        return convert_to_int(self.name, value)


class Axis(Integer):
    def __init__(self, name: str, is_single: bool = False) -> None:
        super().__init__(name)
        self.is_single = is_single
        self.canonical_types = (int,) if is_single else (int, tuple, NoneType)

    def convert(self, value: object) -> int | Axes | None:
        if self.is_single or not isinstance(value, tuple | None):
            return super().convert(value)
        return value if value is None else tuple(value)

    def add_to_spec(self, builder: OpSpecBuilder, value: int | Axes | None) -> None:
        builder.axes, builder.needs_axis = normalize_axes(value, builder.ndim), self.is_single


class IgnoreIndex(Integer):
    """It has no operand if no label can equal it."""

    def add_to_spec(self, builder: OpSpecBuilder, value: int | None) -> None:
        if value is None:
            return
        if builder.label_dtype is None:
            raise ValueError(f"{self.name}={value} needs labels, not probabilities")
        if builder.casts or (limits := np.iinfo(builder.label_dtype)).min <= value <= limits.max:
            builder.add_input(
                self, OperandLayout.IGNORE_INDEX, INT64, position=None, constant=value
            )


class Count(Integer):
    """The `k` of a top-k op."""

    canonical_types = (int,)

    def add_to_spec(self, builder: OpSpecBuilder, value: int) -> None:
        if not 1 <= value <= MAX_INDEXED_ROW_LENGTH:
            raise ValueError(f"{self.name} must be from 1 to the row length, not {value}")
        builder.k = value
        builder.add_input(self, OperandLayout.COUNT, INT64, position=None, constant=value)


class SampleCount(Integer):
    """How many draws each row gets. Unless it is None, they have a new last axis."""

    promotes = True  # the draws depend on it

    def validate(self, value: object) -> int:
        if (count := self.convert(value)) < 1:
            raise ValueError(f"{self.name} must be None or at least 1, not {count}")
        return count

    def add_to_spec(self, builder: OpSpecBuilder, value: int | None) -> None:
        if value is None:
            return
        builder.k, builder.needs_last_axis = self.validate(value), True
        builder.outputs = [output._replace(dims=f"{output.dims} k") for output in builder.outputs]
        builder.add_input(self, OperandLayout.COUNT, INT64, position=None, constant=value)


class RealOption(Option):
    """One number for all rows, which has no gradient. It has no operand if it is neutral."""

    canonical_types: tuple[type, ...] = (float, int)
    neutral_value: float | None = 0
    bounds: tuple[float, float]

    def convert(self, value: Any) -> float:
        if not is_real_scalar(value) or is_tracer(type(value)):
            raise TypeError(f"{self.name} must be a real number, not {value!r}")
        return float(value)

    def add_to_spec(self, builder: OpSpecBuilder, value: float | None) -> None:
        if value != self.neutral_value:
            builder.add_input(self, OperandLayout.SCALAR, FLOAT64, bounds=self.bounds)

    def check_values(self, value: float, operand: Operand, shapes: CallShapes) -> float:
        lowest, highest = self.bounds
        if not lowest <= value <= highest:
            alternative = "None or " if self.neutral_value is None else ""
            raise ValueError(
                f"{self.name} must be {alternative}between {lowest:g} and {highest:g}, not {value}"
            )
        return float(value)


class LabelSmoothing(RealOption):
    bounds = (0.0, 1.0)


class Softcap(RealOption):
    """Within its bounds, both it and its reciprocal are normal float32 numbers."""

    canonical_types = (float, int, NoneType)
    neutral_value, bounds = None, (1e-30, 1e30)


class ZLoss(RealOption):
    bounds = (0.0, 1e30)


class ResultDtype(Option):
    """The working dtype is the wider of it and the logits' dtype."""

    def is_canonical(self, value_type: type, is_array: bool) -> bool:
        return value_type in (NoneType, type, str) or issubclass(value_type, np.dtype)

    def convert(self, value: object) -> np.dtype:
        return parse_float_dtype(self.name, value)

    def add_to_spec(self, builder: OpSpecBuilder, value: object) -> None:
        if value is not None:
            builder.dtype = self.convert(value)
            builder.working_dtype = get_working_dtype(builder.working_dtype, builder.dtype)


class WideResultDtype(ResultDtype):
    """Defaults to at least float32: in 16 bits a sum overflows, and small differences vanish."""

    def add_to_spec(self, builder: OpSpecBuilder, value: object) -> None:
        super().add_to_spec(builder, get_working_dtype(builder.dtype) if value is None else value)


class Flag(Option):
    """Requests the outputs that name it in `only_if`."""

    canonical_types = (bool,)

    def convert(self, value: object) -> bool:
        return bool(value)

    def add_to_spec(self, builder: OpSpecBuilder, value: bool) -> None:
        """It has no operand."""


class WideFlag(Flag):
    """Requests an output that is at least float32."""

    def add_to_spec(self, builder: OpSpecBuilder, value: bool) -> None:
        builder.dtype = builder.working_dtype if value else builder.dtype


class KeepDims(Flag):
    def add_to_spec(self, builder: OpSpecBuilder, value: bool) -> None:
        builder.keepdims = value


class GradientNames(Option):
    """Requests the outputs that are gradients with respect to the parameters that it names."""

    canonical_types = (tuple,)

    def convert(self, value: object) -> tuple[Any, ...]:
        is_collection = isinstance(value, Iterable) and not isinstance(value, str)
        return tuple(value) if is_collection else (value,)  # type: ignore[arg-type]

    def add_to_spec(self, builder: OpSpecBuilder, value: tuple[object, ...]) -> None:
        names = tuple(output.gradient_of for output in builder.schema.outputs if output.gradient_of)
        if not all(isinstance(name, str) and name in names for name in value):
            raise ValueError(f"{self.name} must hold names out of {names}, not {value!r}")


class Reduction(Option):
    """Sums per-row outputs. Kernels multiply those, and any gradient, by the operand `scale`."""

    canonical_types = (str,)

    def convert(self, value: object) -> str:
        if not isinstance(value, str) or value not in _REDUCTIONS:
            raise ValueError(f"{self.name} must be one of {_REDUCTIONS}, not {value!r}")
        return _REDUCTIONS[_REDUCTIONS.index(value)]

    def add_to_spec(self, builder: OpSpecBuilder, value: str) -> None:
        is_mean = self.convert(value) == "mean"
        builder.sums_rows = value != "none"
        builder.needs_prepass |= is_mean
        layout = OperandLayout.MEAN_SCALE if is_mean else OperandLayout.SCALAR
        builder.add_input(self, layout, FLOAT64, name="scale", position=None, constant=1.0)
