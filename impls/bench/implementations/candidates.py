"""Wrap a user's NumPy, PyTorch or JAX function, so that it is called and judged as by `check`."""

from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType

from ...testing import OpInput, UnsupportedError
from ...testing.accuracy import get_dtype
from ...testing.checks.arrays import to_numpy
from ...testing.checks.calling import Convention, Function, detect_convention
from ...testing.checks.errors import summarize_error
from ...testing.checks.examples import get_function_name as get_function_name
from ...testing.checks.plan import Plan
from ...testing.checks.runner import DEFAULT_DTYPES, make_probes
from ...testing.checks.session import find_precision
from ..harness.implementation import Implementation
from ..harness.timing import Call
from .references import import_user_module, split_reference


def _make_probe_cases(function_name: str, dtypes: Sequence[str]) -> list[OpInput]:
    plans = (Plan(function_name, get_dtype(dtype)) for dtype in dtypes)
    return [probe.case for plan in plans for probe in make_probes(plan)]


def _make_candidate(
    name: str, find_function: Callable[[str], Function], ops: Sequence[str] = ()
) -> Implementation:
    """`find_function` maps an impls function name to the user's, or raises `UnsupportedError`."""

    @cache
    def get_convention(function_name: str) -> Convention:
        probes = _make_probe_cases(function_name, DEFAULT_DTYPES)
        return detect_convention(find_function(function_name), probes, "cpu")

    @cache
    def get_precision(function_name: str, dtype: str) -> str:
        function, convention = find_function(function_name), get_convention(function_name)
        precision = find_precision(function, convention, _make_probe_cases(function_name, [dtype]))
        if precision is None:
            raise UnsupportedError(f"does not support {dtype}")
        return precision.name

    def bind_case(case: OpInput) -> Call:
        get_precision(case.function, case.x.dtype.name)  # raises for an unsupported dtype
        return get_convention(case.function).bind_views(find_function(case.function), case)

    def adapt_case(case: OpInput) -> OpInput:
        return get_convention(case.function).add_default_reduction(case)

    return Implementation(
        name,
        "candidate",
        bind_case,
        to_numpy,
        ops=ops,
        adapt_case=adapt_case,
        get_precision=get_precision,
    )


def wrap_function(reference: str, ops: Sequence[str]) -> Implementation:
    """Wrap `MODULE:FUNCTION` as an implementation of `ops`, which are variants of one function."""

    def find_function(function_name: str) -> Function:
        if function_name != get_function_name(ops[0]):
            raise UnsupportedError(f"implements only {', '.join(ops)}")
        return get_function(reference, function_name)

    return _make_candidate(reference, find_function, ops)


def wrap_module(name: str, import_module: Callable[[], ModuleType]) -> Implementation:
    """Wrap a module whose functions implement the impls functions of the same names."""

    def find_function(function_name: str) -> Function:
        function = getattr(import_module(), function_name, None)
        if function is None:
            raise UnsupportedError(f"has no {function_name}")
        return function

    return _make_candidate(name, find_function)


def import_candidate(reference: str) -> ModuleType:
    """Import the module of `MODULE[:FUNCTION]`."""
    location, _ = split_reference(reference)
    try:
        return import_user_module(location)
    except (Exception, SystemExit) as error:
        raise ImportError(f"{location} cannot be imported: {summarize_error(error)}") from error


def get_function(reference: str, function_name: str) -> Function:
    """Return the function that `reference` names, or else `function_name` of its module."""
    location, attribute = split_reference(reference)
    function = getattr(import_candidate(reference), attribute or function_name, None)
    if callable(function):
        return function
    if attribute:
        raise ValueError(f"{location} has no function called {attribute}")
    raise ValueError(f"{location} has no {function_name}: name a function, as {location}:FUNCTION")


def list_ops(reference: str, ops: Sequence[str], function_names: Sequence[str]) -> Sequence[str]:
    """Validate `ops`. By default, they are the `function_names` that `reference` has."""
    module, (_, attribute) = import_candidate(reference), split_reference(reference)
    names = [name for name in function_names if attribute in ("", name) and hasattr(module, name)]
    ops = ops or names or ["softmax"]
    for op in ops:
        get_function(reference, get_function_name(op))
    if attribute and len(set(map(get_function_name, ops))) > 1:
        raise ValueError(f"{attribute} is one function, and cannot implement {' and '.join(ops)}")
    return ops
