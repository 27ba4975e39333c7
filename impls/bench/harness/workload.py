"""The shape, dtype and axis of an array of logits."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from ...testing.accuracy import get_dtype

DTYPES = ("float16", "bfloat16", "float32", "float64")

type Shape = tuple[int, ...]


def format_shape(shape: Iterable[int]) -> str:
    return " x ".join(map(str, shape))


class Workload(NamedTuple):
    shape: Shape
    dtype: str = "float32"
    axis: int | None = -1

    @property
    def itemsize(self) -> int:
        """Derived from the dtype's name, so that reading results does not need ml_dtypes."""
        return int(self.dtype[-2:]) // 8

    def make_logits(self, stddev: float = 3.0) -> np.ndarray:
        """Return normally distributed logits from a fixed seed."""
        x = np.random.default_rng(0).standard_normal(self.shape)
        return np.multiply(x, stddev, out=x).astype(get_dtype(self.dtype))

    def __str__(self) -> str:
        axis = "" if self.axis in (-1, len(self.shape) - 1) else f", axis {self.axis}"
        return f"{format_shape(self.shape)} {self.dtype}{axis}"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Invert `str`. asv stores workloads in that form."""
        if match := re.fullmatch(r"(\d+(?: x \d+)*) (b?float\d\d)(?:, axis (-?\d+))?", text):
            shape, axis = tuple(map(int, match[1].split(" x "))), int(match[3] or -1)
            if -len(shape) <= axis < len(shape):
                return cls(shape, match[2], axis)
        raise ValueError(f"{text!r} is not a workload such as '64 x 1000 float32'")
