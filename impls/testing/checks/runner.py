"""Run the checks of one op in each dtype, and collect the findings."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Literal

from .. import linear
from ..accuracy import get_dtype
from ..cases import OPS, SEGMENT_OPS
from ..op_input import UnsupportedError
from . import catalog
from .catalog import CHECKS, Check
from .causes import diagnose_failure
from .errors import CallError, Failure
from .examples import Example, get_function_name
from .float16_sums import is_float16_sum_overflow
from .isolation import Executor
from .plan import Plan, Shape
from .sampling import FALSE_ALARM_RATE
from .session import FunctionLoader, Session
from .shrinking import shrink_example

type Status = Literal["PASS", "FAIL", "WARN", "UNSUPPORTED"]
type ShowProgress = Callable[[str, int], AbstractContextManager[Callable[[], None]]]
"""Takes a description and a step count, and provides a function to call after each step."""

CHECKED_OPS = (*OPS, *SEGMENT_OPS, *linear.FUNCTIONS)
DEFAULT_DTYPES = ("float32", "float64", "float16")
DEVICES = ("cpu", "cuda")
_DTYPES = (*DEFAULT_DTYPES, "bfloat16")
_UNREPEATABLE_SCENARIOS = ("reused input", "late input", "busy streams")
"""Their results depend on earlier calls or on timing, so they are not shrunk."""
_PROBE_SHAPES = [(2, 3), (32, 128)]


@dataclass(frozen=True)
class Settings:
    dtypes: Sequence[str] = DEFAULT_DTYPES
    is_quick: bool = False
    shapes: Sequence[Shape] = ()
    device: str = "cpu"
    stops_at_failure: bool = False


@dataclass
class Finding:
    """The outcome of one check in one dtype."""

    check_name: str
    dtype: str
    status: Status = "UNSUPPORTED"
    example: Example | None = None
    failure: Failure | None = None
    cause: str = ""


@dataclass
class CheckReport:
    """The findings for one op, and what they cover."""

    op: str
    settings: Settings
    findings: list[Finding] = field(default_factory=list)
    case_count: int = 0
    max_row_length: int = 0
    max_row_count: int = 0
    has_tested_gradients: bool = False
    notes: list[str] = field(default_factory=list)
    """How the function was called and judged, where that is not the default."""

    @property
    def status(self) -> Status:
        statuses = {finding.status for finding in self.findings}
        return next((s for s in _STATUS_ORDER if s in statuses), "UNSUPPORTED")

    @property
    def has_fatal_failure(self) -> bool:
        return any(finding.failure and finding.failure.is_fatal for finding in self.findings)

    def add_note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)


_STATUS_ORDER: tuple[Status, ...] = ("FAIL", "WARN", "PASS")


def validate_settings(op: str, settings: Settings) -> None:
    for name, values, choices in (
        ("op", [op], CHECKED_OPS),
        ("dtype", settings.dtypes or [""], _DTYPES),
        ("device", [settings.device], DEVICES),
    ):
        for value in values:
            if value not in choices:
                raise ValueError(f"unknown {name} {value!r}: choose from {', '.join(choices)}")
    for shape in settings.shapes:
        if not shape or min(shape) < 1:
            raise ValueError(f"a shape needs one or more positive lengths, got {shape}")
        if op in linear.FUNCTIONS and len(shape) != 3:
            raise ValueError(f"the shape of {op} is rows x features x classes, got {shape}")


def make_probes(plan: Plan) -> list[Example]:
    """Return ordinary calls, from which to detect how a function must be called."""
    return [plan.make_example(shape) for shape in plan.select_shapes(_PROBE_SHAPES)]


def _is_supported(check: Check, session: Session, plan: Plan) -> bool:
    convention = session.convention
    if check is catalog.AXIS_CHECK:  # without an axis parameter, only a matrix is unambiguous
        return convention.axis_parameter is not None
    if check is catalog.DRAW_CHECK:
        return convention.random_source == "draws"
    if check is catalog.RARE_DRAW_CHECK:
        return convention.random_source != "draws"
    if check is catalog.STREAM_CHECK:
        return convention.library == "torch"
    return check is not catalog.GRADIENT_CHECK or session.is_differentiable


def _get_status(check: Check, example: Example, failure: Failure) -> Status:
    if failure.is_fatal:
        return "FAIL"
    may_raise = example.may_raise or example.axis != -1
    is_rejected = failure.kind == "rejection" or (failure.kind == "exception" and may_raise)
    is_warning = is_rejected or check.is_strict
    return "WARN" if is_warning or is_float16_sum_overflow(example, failure) else "FAIL"


def _is_left_to_value_check(
    session: Session, check: Check, example: Example, failure: Failure
) -> bool:
    """The two checks before "values" report only the bugs that they are named for."""
    if failure.is_fatal or failure.kind == "mutation":
        return False
    if check is catalog.CACHING_CHECK:
        return session.check(example.make_first_call()) is not None
    return check is catalog.MUTATION_CHECK


def _run_check(
    session: Session, check: Check, plan: Plan, dtype: str, report: CheckReport
) -> Finding:
    finding = Finding(check.name, dtype)
    if check is catalog.GRADIENT_CHECK:
        probe = replace(make_probes(plan)[-1], has_backward=True, may_raise=True)
        try:
            session.detect_backward(probe)
        except CallError as error:
            return Finding(
                check.name, dtype, _get_status(check, probe, error.failure), probe, error.failure
            )
    if not _is_supported(check, session, plan):
        return finding
    for example in check.iter_examples(plan):
        try:
            failure = session.check(example)
        except UnsupportedError:
            continue
        if failure and _is_left_to_value_check(session, check, example, failure):
            continue
        status = _get_status(check, example, failure) if failure else "PASS"
        if not failure or failure.kind not in ("rejection", "exception"):
            report.case_count += 1
            report.max_row_length = max(report.max_row_length, example.row_length)
            report.max_row_count = max(report.max_row_count, example.row_count)
            report.has_tested_gradients |= example.has_backward or plan.function.endswith(
                "_and_grad"
            )
        if status == "FAIL" or not finding.failure:
            finding = Finding(check.name, dtype, status, example if failure else None, failure)
        if status == "FAIL" or (failure and check.is_strict):
            break
    return finding


def _explain_finding(session: Session, finding: Finding, settings: Settings) -> None:
    example, failure = finding.example, finding.failure
    assert example and failure
    # A function may work only at the shapes requested, and a distribution needs all of its rows.
    is_fixed = (
        settings.shapes or example.call_count > 1 or example.scenario in _UNREPEATABLE_SCENARIOS
    )
    if not is_fixed and failure.kind not in ("timeout", "rejection"):
        finding.example, finding.failure = shrink_example(session.check, example, failure)
    if finding.status == "FAIL" and not settings.shapes:
        assert finding.example and finding.failure
        finding.cause = diagnose_failure(session, finding.example, finding.failure)


def _run_dtype(
    session: Session, plan: Plan, report: CheckReport, on_step: Callable[[], None]
) -> bool:
    """Add the findings for one dtype. Return False if no later check should run."""
    dtype, settings = plan.dtype.name, report.settings
    precision = session.select_dtype(make_probes(plan))
    if precision is not None and precision != plan.dtype:
        report.add_note(
            f"It returns {precision} for {dtype} input, and is judged at that precision."
        )
        plan = replace(plan, dtype=precision)
    session.allows_mutation = False
    for check in CHECKS:
        if check.applies_to(plan):
            finding = Finding(check.name, dtype)
            if precision is not None:
                finding = _run_check(session, check, plan, dtype, report)
            is_repeated = any(
                (earlier.check_name, earlier.status) == (finding.check_name, finding.status)
                for earlier in report.findings
            )
            report.findings.append(finding)
            if failure := finding.failure:
                if is_repeated and not failure.is_fatal:  # one example for each check is enough
                    finding.example = finding.failure = None
                else:
                    _explain_finding(session, finding, settings)
                session.allows_mutation |= failure.kind == "mutation"
                if finding.status == "FAIL" and (failure.is_fatal or settings.stops_at_failure):
                    return False
        on_step()
    return True


def run_checks(
    executor: Executor,
    load_function: FunctionLoader,
    op: str,
    settings: Settings,
    show_progress: ShowProgress = lambda description, step_count: nullcontext(lambda: None),
) -> CheckReport:
    """Raise `NotCallableError` if it accepts no input, and `UnsupportedError` if it lacks `op`."""
    validate_settings(op, settings)
    report = CheckReport(op, settings)
    plans = {
        dtype: Plan(op, get_dtype(dtype), settings.is_quick, settings.shapes, settings.device)
        for dtype in (*settings.dtypes, *DEFAULT_DTYPES)
    }
    dtype = settings.dtypes[0]
    try:
        probes = [probe for plan in plans.values() for probe in make_probes(plan)]
        session = Session(executor, load_function, probes, settings.device)
        _add_convention_notes(report, session)
        for dtype in dict.fromkeys(settings.dtypes):
            with show_progress(f"Checking {op} in {dtype}", len(CHECKS)) as on_step:
                if not _run_dtype(session, plans[dtype], report, on_step):
                    break
    except CallError as error:  # a probe crashed or timed out
        report.findings.append(
            Finding("first call", dtype, "FAIL", make_probes(plans[dtype])[0], error.failure)
        )
    if report.status == "UNSUPPORTED":
        raise UnsupportedError(f"raises for {' and '.join(settings.dtypes)} input")
    if report.has_fatal_failure:
        report.add_note("The checks stopped at that call.")
    return report


def _add_convention_notes(report: CheckReport, session: Session) -> None:
    convention = session.convention
    if convention.reduction != "mean":
        report.add_note(f'Its default result is judged as reduction="{convention.reduction}".')
    if convention.needs_one_hot:
        report.add_note("It receives one-hot targets in place of labels.")
    if get_function_name(report.op) == "sample":
        rate = f"{FALSE_ALARM_RATE:g}".replace("e-0", "e-")
        report.add_note(
            f"A correct sampler fails the distribution tests with a probability below {rate}."
        )
