"""A whole program as a benchmark case."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...testing import OpInput


@dataclass(kw_only=True)
class ProgramCase(OpInput):
    """The arguments are the program's data. The result is a loss, reported as the error."""

    compute_reference: Callable[[OpInput], object]
    """Compute the expected loss without impls."""
    relative_tolerance: float

    @property
    def bytes_moved(self) -> int:
        return 0

    @cached_property
    def _expected_loss(self) -> float:
        return float(np.asarray(self.compute_reference(self)))

    def check(self, result: object) -> tuple[float, bool]:
        loss = float(np.asarray(result))
        if not math.isfinite(loss):
            raise ValueError(f"the loss is {loss}")
        return loss, math.isclose(loss, self._expected_loss, rel_tol=self.relative_tolerance)
