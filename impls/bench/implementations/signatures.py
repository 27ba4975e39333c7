"""Match a case's op and options against the signatures of functions."""

from collections.abc import Callable, Mapping
from typing import Any

from ...testing import OpInput, UnsupportedError
from ...testing.checks.calling import get_parameters


def get_options_without_out(case: OpInput) -> dict[str, Any]:
    """Return the options for a library that always allocates its result."""
    return {name: value for name, value in case.options.items() if name != "out"}


def require_options[T](function: Callable[..., T] | None, case: OpInput) -> Callable[..., T]:
    """Return `function`, or raise `UnsupportedError` if it is None or lacks an option of `case`."""
    if function and get_options_without_out(case).keys() <= get_parameters(function).keys():
        return function
    raise UnsupportedError(f"has no {case.op}")


def select_function[T](
    functions: Mapping[str, Callable[..., T]], case: OpInput
) -> Callable[..., T]:
    """Return the function for `case`, or raise `UnsupportedError` if it or an option is missing."""
    return require_options(functions.get(case.function), case)
