"""The sizes at which one op is checked, and the examples of a given size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from .. import linear
from ..cases import get_case
from .examples import Example, get_function_name
from .gradients import DIFFERENTIABLE_FUNCTIONS
from .patterns import PATTERN_COUNT, make_noise, make_small_logits

type Shape = tuple[int, ...]
type Pattern = Callable[[Shape, np.dtype, int], np.ndarray]
"""Takes a matrix shape, the dtype and a phase, and returns float64 logits."""

_MAX_JACOBIAN_SIZE = 2**21
_FEATURE_COUNT = 11


def make_ordinary_rows(shape: Shape, dtype: np.dtype, phase: int = 0) -> np.ndarray:
    return make_small_logits(shape, phase)


def _make_features(row_count: int, feature_count: int, is_plain: bool) -> np.ndarray:
    """The weights in `operands` map the first features to an offset, a ramp or a spike."""
    x = make_noise((row_count, feature_count))
    if feature_count >= 8 and not is_plain:
        controls = [
            [-30, 0, 9, 9],
            [-100, 0, 100, 0],
            [0, 12, 0, 0],
            [0, 0, 0, 100],
            [100, -9, 0, 0],
        ]
        x[:, :4] = np.resize(controls, (row_count, 4))
    return x


@dataclass(frozen=True)
class Plan:
    op: str
    dtype: np.dtype
    is_quick: bool = False
    shapes: Sequence[Shape] = ()
    """If not empty, these replace every built-in shape."""
    device: str = "cpu"

    @property
    def function(self) -> str:
        return get_function_name(self.op)

    @property
    def is_linear(self) -> bool:
        return self.function in linear.FUNCTIONS

    @property
    def is_differentiable(self) -> bool:
        return self.function in DIFFERENTIABLE_FUNCTIONS

    @property
    def can_overflow(self) -> bool:
        return not self.is_linear and get_case(self.op).can_overflow

    def select_shapes(self, quick: Sequence[Shape], full: Sequence[Shape] = ()) -> list[Shape]:
        """For a linear function, a shape is (rows, features, classes), or (rows, classes)."""
        shapes = list(self.shapes or dict.fromkeys([*quick, *(() if self.is_quick else full)]))
        if self.shapes or self.function != "jacobian":
            return shapes
        return [shape for shape in shapes if prod(shape) * max(shape[-1], 9) <= _MAX_JACOBIAN_SIZE]

    def make_example(
        self, shape: Shape, pattern: Pattern = make_ordinary_rows, phase: int = 0
    ) -> Example:
        if self.is_linear:
            feature_count = shape[1] if len(shape) == 3 else _FEATURE_COUNT
            x = _make_features(shape[0], feature_count, pattern is make_ordinary_rows)
            return Example(self.op, x.astype(self.dtype), class_count=shape[-1])
        pattern = make_ordinary_rows if self.can_overflow else pattern
        with np.errstate(over="ignore"):
            x = pattern((prod(shape[:-1]), shape[-1]), self.dtype, phase).astype(self.dtype)
        return Example(self.op, x.reshape(shape))

    def iter_examples(
        self, pattern: Pattern, quick: Sequence[Shape], full: Sequence[Shape] = ()
    ) -> Iterator[Example]:
        """Yield several examples for a shape that has too few rows for every pattern."""
        for shape in self.select_shapes(quick, full):
            is_single = self.is_linear or self.can_overflow or pattern is make_ordinary_rows
            for phase in range(0, 1 if is_single else PATTERN_COUNT, prod(shape[:-1])):
                yield self.make_example(shape, pattern, phase)
