"""The parameters that hold one number for all rows, or an array with a number for each row."""

from math import inf
from typing import Any

import numpy as np

from impls.core.dtypes import FLOAT64, is_float
from impls.core.libraries import is_tracer
from impls.core.parameters.arrays import ArrayParameter
from impls.core.parameters.options import convert_to_int, is_real_scalar
from impls.core.schema import OpSpecBuilder
from impls.core.spec import CallShapes, Operand, OperandLayout
from impls.core.types import Array, Shape


class PerRowParameter(ArrayParameter):
    broadcasts = True
    scalar_types: tuple[type, ...] = (float, int)
    neutral_value: float
    """The value that has no effect, for which there is no operand."""
    requirement: str
    """Completes the error message "must be ..."."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "*batch 1")

    def is_valid(self, value: float) -> bool:
        raise NotImplementedError

    def get_bounds(self, working_dtype: np.dtype) -> tuple[float, float]:
        """Return the range to which valid values are clamped."""
        raise NotImplementedError

    def is_canonical(self, value_type: type, is_array: bool) -> bool:
        return value_type in self.scalar_types or super().is_canonical(value_type, is_array)

    def convert(self, value: Any) -> Array | float:
        if is_real_scalar(value) and not is_tracer(type(value)):
            return float(value) if float in self.scalar_types else convert_to_int(self.name, value)
        array = super().convert(value)
        self._check_dtype(array.dtype, value)
        return array

    def _check_dtype(self, dtype: np.dtype, value: object) -> None:
        if dtype.kind not in "iu" and not is_float(dtype):
            raise TypeError(f"{self.name} must hold real numbers, not {value!r}")

    def add_to_spec(self, builder: OpSpecBuilder, value: Array | float | None) -> None:
        is_scalar = isinstance(value, self.scalar_types)
        if value is None or (is_scalar and value == self.neutral_value):
            return
        array: Array = value
        if not is_scalar:
            self._check_dtype(array.dtype, array.dtype)
        bounds = self.get_bounds(builder.working_dtype)
        if is_scalar or not array.ndim:
            builder.add_input(self, OperandLayout.SCALAR, FLOAT64, bounds=bounds)
        else:
            dtype, is_integral = self.require_float(builder, array), float not in self.scalar_types
            builder.add_array(self, dtype, broadcasts=True, bounds=bounds, is_integral=is_integral)

    def check_shape(self, shape: Shape, operand: Operand, shapes: CallShapes) -> None:
        expected = shapes.get_shape(operand)
        sizes = zip(reversed(shape), reversed(expected), strict=False)
        if len(shape) > len(expected) or any(size != full and size != 1 for size, full in sizes):
            raise ValueError(
                f"{self.name} of shape {(*shape,)} does not broadcast to shape {expected}: it must "
                f"be a scalar, or have length 1 along the axis, as in {self.name}[:, None]"
            )

    def check_values(self, value: Array | float, operand: Operand, shapes: CallShapes) -> Any:
        lowest, highest = operand.bounds
        if not operand.is_array:
            number = value if type(value) in self.scalar_types else float(value)
            return float(min(max(self._require_valid(number), lowest), highest))
        array = np.asarray(value)
        indices = (array.argmin(), array.argmax()) if array.size else ()
        extremes = [self._require_valid(array.item(index)) for index in indices]
        if operand.is_integral:
            for fraction in array[array % 1 != 0][:1]:
                self._require_valid(float(fraction))
        if all(lowest <= extreme <= highest for extreme in extremes):
            return value
        return array.astype(float).clip(lowest, highest).astype(array.dtype)

    def _require_valid(self, value: float) -> float:
        if not self.is_valid(value):
            raise ValueError(f"{self.name} must be {self.requirement}, not {value!r}")
        return value


class Temperature(PerRowParameter):
    neutral_value, requirement = 1, "finite and above 0"

    def is_valid(self, value: float) -> bool:
        return 0 < value < inf

    def get_bounds(self, working_dtype: np.dtype) -> tuple[float, float]:
        limits = np.finfo(working_dtype)
        return float(limits.tiny), float(limits.max)


class SamplingTemperature(Temperature):
    """It may also be 0, which selects the first maximum."""

    requirement = "finite and at least 0"

    def is_valid(self, value: float) -> bool:
        return 0 <= value < inf

    def get_bounds(self, working_dtype: np.dtype) -> tuple[float, float]:
        return 0.0, super().get_bounds(working_dtype)[1]

    def check_values(self, value: Array | float, operand: Operand, shapes: CallShapes) -> Any:
        """A tiny temperature must not round to 0, which breaks ties differently."""
        checked = super().check_values(value, operand, shapes)
        tiny = super().get_bounds(shapes.spec.working_dtype)[0]
        if type(checked) is float:
            return checked and max(checked, tiny)
        if type(checked) is np.ndarray and checked.dtype == FLOAT64:
            return np.where(checked == 0, 0, np.maximum(checked, tiny))
        return checked


class ProbabilityThreshold(PerRowParameter):
    """`top_p` or `min_p`."""

    is_optional, requirement = True, "between 0 and 1"

    def __init__(self, name: str, neutral_value: float) -> None:
        super().__init__(name)
        self.neutral_value = neutral_value

    def is_valid(self, value: float) -> bool:
        return 0 <= value <= 1

    def get_bounds(self, working_dtype: np.dtype) -> tuple[float, float]:
        return 0.0, 1.0


class TopKParameter(PerRowParameter):
    """`top_k`. Kernels receive it as floats."""

    scalar_types = (int,)
    is_optional, neutral_value, requirement = True, 0, "a whole number of at least 0"

    def is_valid(self, value: float) -> bool:
        return value >= 0 and value % 1 == 0

    def get_bounds(self, working_dtype: np.dtype) -> tuple[float, float]:
        return 0.0, 2.0**62
