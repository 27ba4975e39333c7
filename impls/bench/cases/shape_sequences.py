"""Softmax on a new shape in every call, as in decoding or with ragged batches.

Each timed shape occurs once, so a cache keyed by shape gives no advantage. Checks and warmup use
other shapes that need the same machine code.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from ...testing import OpInput, make_op_input
from ..harness.benchmark import SequenceBenchmark
from ..harness.implementation import Implementation
from ..harness.workload import Shape, Workload


class ShapeSequence(NamedTuple):
    size_name: str
    """The column of the `--calls` table: a key of `calls.SHAPES`."""
    timed_shapes: list[Shape]
    warmup_shapes: list[Shape]

    def make_benchmark(
        self, implementations: Sequence[Implementation], name: str = ""
    ) -> SequenceBenchmark:
        timed_cases = _make_cases(self.timed_shapes)
        return SequenceBenchmark(
            max(timed_cases, key=lambda case: case.x.size),
            implementations,
            f"{name}: {self.size_name}",
            timed_cases=timed_cases,
            warmup_cases=_make_cases(self.warmup_shapes),
        )


def _make_cases(shapes: list[Shape]) -> list[OpInput]:
    """Return views of one array, which stays as cache-resident as freshly computed logits."""
    logits = Workload((max(map(math.prod, shapes)),)).make_logits()
    views = (logits[: math.prod(shape)].reshape(shape) for shape in shapes)
    return [replace(make_op_input("softmax", view), is_view=True) for view in views]


def _make_growing_rows(size_name: str, batch_shape: Shape, max_length: int) -> ShapeSequence:
    lengths = range(1, max_length + 1)
    # Each short length may have its own kernel, and so may multiples of the cache line size.
    warmup_lengths = [n for n in lengths if n <= 64 or n % 37 == 0 or n % 128 == 0]
    # Warmup uses another rank, so that none of its shapes is also timed.
    warmup_batch_shape = () if len(batch_shape) == 1 else (math.prod(batch_shape),)
    return ShapeSequence(
        size_name,
        [(*batch_shape, n) for n in lengths],
        [(*warmup_batch_shape, n) for n in warmup_lengths],
    )


def _make_random_batches(max_length: int) -> ShapeSequence:
    """Batches have at least two rows, because a growing-row sequence times the single rows."""
    shapes = list(product(range(2, max_length + 1), range(1, max_length + 1)))
    shuffled: list[Shape] = [shapes[i] for i in np.random.default_rng(0).permutation(len(shapes))]
    return ShapeSequence("small", shuffled[::2], shuffled[1::2])


SEQUENCES: dict[str, Callable[[], ShapeSequence]] = {
    "softmax, a row growing to 5000": lambda: _make_growing_rows("small", (1,), 5000),
    "softmax, random batches up to 100 x 100": lambda: _make_random_batches(100),
    "softmax, decoding 8 x 32 x 1 x n to 2048": lambda: _make_growing_rows(
        "middling", (8, 32, 1), 2048
    ),
}
