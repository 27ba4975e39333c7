"""The checks as one call, for other projects' test suites."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from .isolation import ChildProcess, CurrentProcess
from .reporting import describe_failures, format_verdict, is_passing
from .runner import (
    CHECKED_OPS,
    DEFAULT_DTYPES,
    CheckReport,
    Settings,
    run_checks,
)

_loaded_functions: dict[None, Callable[..., object]] = {}
"""In a child process, the function under test. Sending it with each call would reset its state."""


def _store_function(function: Callable[..., object]) -> None:
    _loaded_functions[None] = function


def _get_stored_function() -> Callable[..., object]:
    return _loaded_functions[None]


def _get_dtype_name(dtype: DTypeLike) -> str:
    is_named = isinstance(dtype, str) or type(dtype).__module__ == "torch"
    return str(dtype).removeprefix("torch.") if is_named else np.dtype(dtype).name


def assert_conforms(
    function: Callable[..., object],
    op: str | None = None,
    *,
    dtypes: Sequence[DTypeLike] = DEFAULT_DTYPES,
    shapes: Sequence[Sequence[int]] = (),
    device: str = "cpu",
    quick: bool = False,
    strict: bool = False,
    timeout: float | None = None,
) -> CheckReport:
    """Run the checks of `softmax-impls check`, and raise AssertionError at the first failure.

    `op` defaults to the function's name if that is an op, and otherwise to "softmax". With a
    `timeout` in seconds for each call, `function` runs in a child process and must be picklable.
    A function that cannot be called raises TypeError, and one that lacks `op` raises ValueError.
    """
    __tracebackhide__ = True
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")
    if isinstance(dtypes, str) or not isinstance(dtypes, Sequence):
        raise TypeError(f"dtypes must be a sequence of dtypes, got {dtypes!r}")
    if not all(isinstance(shape, Sequence) for shape in shapes):
        raise TypeError(
            f"shapes must be a sequence of shapes, such as [(64, 1000)], got {shapes!r}"
        )
    name = getattr(function, "__name__", repr(function))
    op = op or (name if name in CHECKED_OPS else "softmax")
    dtype_names, shape_tuples = list(map(_get_dtype_name, dtypes)), list(map(tuple, shapes))
    settings = Settings(dtype_names, quick, shape_tuples, device, stops_at_failure=True)
    if timeout is None:
        report = run_checks(CurrentProcess(), lambda: function, op, settings)
    else:
        with ChildProcess(partial(_store_function, function), timeout) as process:
            report = run_checks(process, _get_stored_function, op, settings)
    if not is_passing(report, strict):
        paragraphs = [format_verdict(name, report, strict), *describe_failures(report)]
        raise AssertionError("\n\n".join(paragraphs))
    return report
