"""The interface through which the harness calls every implementation."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...testing import OpInput, make_op_input
from ...testing.accuracy import MAX_ULPS, get_dtype
from ...testing.checks.calling import flatten_outputs, is_array_list
from ...testing.checks.comparison import find_wrong_rows
from ...testing.checks.errors import summarize_error as summarize_error
from ...testing.logits import make_random_logits
from .results import Category
from .timing import Call

type Outputs = np.ndarray | tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Implementation:
    name: str
    category: Category
    bind: Callable[[OpInput], Call]
    """Return the call to time, with its arguments converted, or raise `UnsupportedError`."""
    convert_output: Callable[[Any], np.ndarray] = np.asarray
    release_resources: Callable[[], None] = lambda: None
    """Called after each check and round, to stop threads that would slow other implementations."""
    ops: Sequence[str] = ()
    """If it wraps a single function, the ops that the function implements."""
    adapt_case: Callable[[OpInput], OpInput] | None = None
    """Add the options that a candidate implies. If set, it is judged at `check`'s tolerance."""
    get_precision: Callable[[str, str], str] = lambda function_name, dtype: dtype
    """Return the dtype at whose precision a function's results for `dtype` are judged."""

    def check(self, case: OpInput, outputs: Outputs) -> tuple[float, bool]:
        """Return the maximum error in ULP, and whether `outputs` are correct."""
        if not self.adapt_case:
            return case.check(outputs)
        case, arrays = self.adapt_case(case), flatten_outputs(outputs)
        is_correct = not find_wrong_rows(case, arrays).any()
        if case.function == "sample":
            return 0 if is_correct else MAX_ULPS, is_correct
        x = case.x.astype(
            get_dtype(self.get_precision(case.function, case.x.dtype.name)), copy=False
        )
        return replace(case, arguments=(x, *case.arguments[1:])).check(tuple(arrays))[0], is_correct

    def to_numpy(self, result: object) -> Outputs:
        if isinstance(result, tuple) or is_array_list(result):
            return tuple(map(self.convert_output, result))
        return self.convert_output(result)

    def bind_isolated(self, case: OpInput) -> Call:
        """Bind a candidate to a copy of `case`, because it may write to its arguments."""
        return self.bind(case.copy() if self.category == "candidate" else case)

    def evaluate(self, case: OpInput) -> Outputs:
        with np.errstate(all="ignore"):
            return self.to_numpy(self.bind_isolated(case)())

    def find_stale_result(self, case: OpInput) -> tuple[OpInput, Outputs] | None:
        """Detect caching: call, overwrite the arrays of `case` in place, and call again.

        Return the new inputs and the second result if that wrongly repeats the first result.
        """
        refilled = make_op_input(
            case.op, make_random_logits(case.x.shape, case.x.dtype, 1, seed=1), case.axis
        )
        with np.errstate(all="ignore"):
            original, call = case.copy(), self.bind(case)
            first = deepcopy(self.to_numpy(call()))
            for argument, new_values in zip(case.arguments, refilled.arguments, strict=True):
                if isinstance(argument, np.ndarray):
                    argument[...] = new_values
            refilled.options = case.options
            second = self.to_numpy(call())
        is_repeated = _to_bytes(first) == _to_bytes(second)
        is_stale = (
            is_repeated and self.check(original, first)[1] and not self.check(refilled, second)[1]
        )
        return (refilled, second) if is_stale else None


def _to_bytes(outputs: Outputs) -> list[bytes]:
    return [array.tobytes() for array in (outputs if isinstance(outputs, tuple) else [outputs])]
