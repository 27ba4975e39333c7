"""Find where an implementation overflows.

A probe is one row [v, v, v - 1], from a sweep of v up to the dtype's maximum, in both signs.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ...testing import CASES, OpInput, UnsupportedError, get_case, make_op_input
from ...testing.accuracy import get_dtype, get_finfo, get_ulp_threshold
from ...testing.checks.calling import flatten_outputs
from ...testing.checks.comparison import find_failure, find_wrong_rows
from ...testing.checks.errors import Failure, summarize_error
from ...testing.checks.examples import Example, get_function_name
from ...testing.checks.execution import Response
from ...testing.checks.reporting import format_array
from ...testing.checks.shrinking import shrink_example
from ...testing.logits import iter_magnitude_sweeps, make_overflow_rows
from ..harness.implementation import Implementation
from ..harness.results import OverflowResult
from .accuracy import measure_row_errors

OP_GROUPS = {
    group: [name for name, case in CASES.items() if case.overflow_test_group == group]
    for group in ("forward", "gradient", "summary")
}
"""asv tracks one count of failed probes for each group, under the parameter "direction"."""
SPECIAL_ROWS = {
    "[1, inf]": ([1, np.inf], "0 1"),
    "[-inf, -inf]": ([-np.inf, -np.inf], "0 0"),
    "[1, nan]": ([1, np.nan], "nan nan"),
}
"""For each label, the logits and their formatted softmax."""
CONFIDENT_ROW = "log_softmax([0, -40])[0]"


def _find_wrong_rows(implementation: Implementation, case: OpInput) -> np.ndarray:
    if implementation.adapt_case:
        try:
            outputs = flatten_outputs(implementation.evaluate(case))
            return find_wrong_rows(implementation.adapt_case(case), outputs)
        except UnsupportedError:
            raise
        except Exception, SystemExit:
            return np.ones(case.x.size // case.row_length, bool)
    return measure_row_errors(implementation, case) >= get_ulp_threshold(case.x.dtype)


def _get_precision(implementation: Implementation, op: str, dtype: str) -> np.dtype:
    with suppress(Exception):  # the probes report it
        dtype = implementation.get_precision(get_function_name(op), dtype)
    return get_dtype(dtype)


def _run_sweeps(
    implementation: Implementation, dtype: str, ops: Sequence[str]
) -> list[tuple[OpInput, np.ndarray]]:
    """Return each supported sweep, with a mask of its wrong rows."""
    sweeps = []
    for op in ops:
        for x, axis in iter_magnitude_sweeps(_get_precision(implementation, op, dtype)):
            with suppress(UnsupportedError):
                case = make_op_input(op, x, axis)
                sweeps.append((case, _find_wrong_rows(implementation, case)))
    if not sweeps:
        raise UnsupportedError(f"has none of {', '.join(ops)} for {dtype}")
    return sweeps


def count_failed_probes(implementation: Implementation, dtype: str, ops: Sequence[str]) -> int:
    """Count by the error in ULP alone, so that a value means the same for every implementation."""
    plain = replace(implementation, adapt_case=None, get_precision=lambda name, dtype: dtype)
    return sum(int(is_wrong.sum()) for _, is_wrong in _run_sweeps(plain, dtype, ops))


def _bisect_limit(
    implementation: Implementation, op: str, dtype: np.dtype, sign: int
) -> float | None:
    """Return the v of that sign furthest from 0 whose probe passes, or None if v = 0 fails."""
    bits_dtype = np.dtype(f"u{dtype.itemsize}")

    def to_logit(bits: int) -> np.ndarray:  # positive floats are ordered like their bit patterns
        magnitude = np.array([bits], bits_dtype).view(dtype)
        return magnitude if sign > 0 else -magnitude

    def is_correct(bits: int) -> bool:
        case = make_op_input(op, make_overflow_rows(to_logit(bits)))
        return not _find_wrong_rows(implementation, case).any()

    low, high = 0, int(np.array(get_finfo(dtype).max, dtype).view(bits_dtype))
    if not is_correct(low):
        return None
    if is_correct(high):
        low = high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if is_correct(middle) else (low, middle)
    return float(to_logit(low)[0])


def _find_common_limit(
    implementation: Implementation, ops: Sequence[str], dtype: str, sign: int
) -> float | None:
    """Return the limit of `ops` that is closest to 0, or None if one of them has none."""
    op_limits = [
        _bisect_limit(implementation, op, _get_precision(implementation, op, dtype), sign)
        for op in ops
    ]
    return None if None in op_limits else min((limit or 0.0 for limit in op_limits), key=abs)


def _format_outputs(
    implementation: Implementation, op: str, row: list[float], dtype: str
) -> list[str]:
    try:
        result = implementation.evaluate(make_op_input(op, np.array([row], get_dtype(dtype))))
        return [f"{float(value):.3g}" for value in result[0]]
    except UnsupportedError:
        return ["-"]
    except (Exception, SystemExit) as error:
        return [type(error).__name__]


def _check_probe(implementation: Implementation, example: Example) -> Failure | None:
    case = example.case
    if not _find_wrong_rows(implementation, case).any():
        return None
    try:
        outputs = flatten_outputs(implementation.evaluate(case.copy()))
    except (Exception, SystemExit) as error:
        return Failure("exception", f"It raises {summarize_error(error)}")
    if implementation.adapt_case:
        case, example = implementation.adapt_case(case), replace(example, tests_conventions=False)
    else:
        example = replace(example, tests_bounds=True)
    return find_failure(example, case, Response(outputs, [], {}, []), case.x.dtype, False)


def _describe_failing_call(implementation: Implementation, case: OpInput) -> str | None:
    example = Example(case.op, case.x, case.axis or 0, tests_conventions=True)
    check = partial(_check_probe, implementation)
    if not (failure := check(example)):
        return None
    example, failure = shrink_example(check, example, failure)
    axis = "" if example.axis == -1 else f", axis={example.axis}"
    call = f"{example.op}({format_array(example.x)}{axis})"
    if failure.actual is None or failure.expected is None:
        return f"{call}. {failure.message}"
    return f"{call} gives {format_array(failure.actual)}, not {format_array(failure.expected)}."


def measure_overflow(implementation: Implementation, dtype: str) -> OverflowResult:
    """Probe the implementation's own ops, or else the forward ops. `naive_softmax` is excluded."""
    ops = [op for op in implementation.ops or OP_GROUPS["forward"] if not get_case(op).can_overflow]
    sweeps = _run_sweeps(implementation, dtype, ops)
    special = {
        label: " ".join(_format_outputs(implementation, "softmax", row, dtype))
        for label, (row, _) in SPECIAL_ROWS.items()
    }
    special[CONFIDENT_ROW] = _format_outputs(implementation, "log_softmax", [0, -40], dtype)[0]
    failed_cases = [case for case, is_wrong in sweeps if is_wrong.any()]
    limiting_ops = list(dict.fromkeys(case.op for case in failed_cases or [sweeps[0][0]]))
    highest, lowest = (
        _find_common_limit(implementation, limiting_ops, dtype, sign) for sign in (1, -1)
    )
    is_wrong = np.concatenate([is_wrong for _, is_wrong in sweeps])
    result = OverflowResult(
        implementation.name, dtype, int(is_wrong.sum()), highest, lowest, special
    )
    if failed_cases:
        result.probes = len(is_wrong)
        result.example = _describe_failing_call(implementation, failed_cases[0])
    return result


def is_special_output_correct(label: str, output: str, dtype: str) -> bool:
    """Check one item of `OverflowResult.special`."""
    if label in SPECIAL_ROWS:
        return output == SPECIAL_ROWS[label][1]
    # The exact value is -exp(-40), which rounds to 0 in float16.
    if dtype == "float16":
        return output in ("0", "-0")
    return bool(re.fullmatch(r"-4\.2.e-18", output))
