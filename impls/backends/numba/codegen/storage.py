"""How each dtype is stored in memory, and its conversion to and from the working dtype."""

from typing import NamedTuple

import numpy as np

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.values import (
    Value,
    cast_width,
    from_float16,
    minimum,
    reinterpret_bits,
    select,
    to_float16,
)


class StorageType(NamedTuple):
    """A dtype, by its NumPy name."""

    name: str
    bits: int

    @classmethod
    def from_dtype(cls, dtype: np.dtype) -> StorageType:
        return cls(dtype.name, 8 * dtype.itemsize)

    @classmethod
    def from_float_bits(cls, bits: int) -> StorageType:
        return cls(f"float{bits}", bits)

    @classmethod
    def from_value(cls, value: Value) -> StorageType:
        """Return a type in which the intermediate `value` can be spilled without loss."""
        if value.is_float:
            return cls.from_float_bits(value.bits)
        return cls("bool", 8) if value.bits == 1 else cls("int64", 64)

    @property
    def itemsize(self) -> int:
        return self.bits // 8

    @property
    def is_float(self) -> bool:
        """Whether LLVM loads and stores it as a float. 16-bit floats are moved as integers."""
        return self.name in ("float32", "float64")

    def decode(self, raw: Value, working_bits: int) -> Value:
        """Convert loaded values to int64, to a mask, or to floats of `working_bits` bits."""
        if "int" in self.name:
            return cast_width(raw, 64, not self.name.startswith("u"))
        if self.name == "bool":
            return cast_width(raw, working_bits, False) != 0
        if self.name == "bfloat16":
            raw = reinterpret_bits(cast_width(raw, 32, False) << 16)
        elif self.name == "float16":
            raw = from_float16(raw) if cpu.HAS_FLOAT16_CONVERSION else _decode_float16(raw)
        return cast_width(raw, working_bits)

    def encode(self, value: Value) -> Value:
        """Convert `value` for storing: the inverse of `decode`."""
        if self.name == "bool":
            return cast_width(value, 8, False)
        if "int" in self.name:
            return cast_width(value, self.bits)
        value = cast_width(value, max(self.bits, 32))
        if self.name == "bfloat16":
            rounded = _shift_right_rounding(reinterpret_bits(value), 16)
            return cast_width(select(value == value, rounded, 0x7FC0), 16)
        if self.name == "float16":
            return to_float16(value) if cpu.HAS_FLOAT16_CONVERSION else _encode_float16(value)
        return value


def _shift_right_rounding(bits: Value, count: int) -> Value:
    """Drop the lowest `count` bits, rounding to nearest with ties to even."""
    return (bits + (2 ** (count - 1) - 1) + ((bits >> count) & 1)) >> count


# Without F16C, LLVM would convert float16 by calling a runtime library that numba does not link.
_REBIAS = (127 - 15) << 23


def _decode_float16(raw: Value) -> Value:
    bits = cast_width(raw, 32, False)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + select(magnitude >= 0x7C00, magnitude * 0 + 2 * _REBIAS, _REBIAS)
    # The ULP of 0.5 is 2^-24, the smallest float16 subnormal.
    subnormal = reinterpret_bits(reinterpret_bits(magnitude + (126 << 23)) - 0.5)
    return reinterpret_bits(select(magnitude < 0x0400, subnormal, normal) | ((bits & 0x8000) << 16))


def _encode_float16(value: Value) -> Value:
    magnitude = abs(value)
    normal = minimum(0x7C00, _shift_right_rounding(reinterpret_bits(magnitude) - _REBIAS, 13))
    subnormal = reinterpret_bits(magnitude + 0.5) - (126 << 23)
    bits = select(value == value, select(magnitude < 2.0**-14, subnormal, normal), 0x7E00)
    return cast_width(bits | ((reinterpret_bits(value) >> 16) & 0x8000), 16)
