"""The verdicts of `check` on the candidates of `compare`, which times only those that pass."""

from collections.abc import Iterable
from dataclasses import replace

from ...testing import OpInput, UnsupportedError
from ...testing.checks.runner import CheckReport, Settings, ShowProgress
from ..harness.implementation import Implementation
from ..harness.names import is_contrib
from ..harness.results import Measurement
from .checks import Subject, iter_reports

SETTINGS = Settings(stops_at_failure=True)

type _Key = tuple[str, str, str]
"""A candidate's name, the op and the dtype."""

_passed_contrib_keys: set[_Key] = set()
"""These modules belong to the package, so they do not change while it is loaded."""


class Verdicts:
    def __init__(self, show_progress: ShowProgress) -> None:
        self._show_progress = show_progress
        self._rejections: dict[_Key, Measurement | None] = dict.fromkeys(_passed_contrib_keys)
        self._unsafe_names: set[str] = set()

    def is_safe_to_call(self, implementation: Implementation) -> bool:
        """Return False for a candidate that crashed, timed out or could not be called."""
        return implementation.name not in self._unsafe_names

    def find_rejections(
        self, implementations: Iterable[Implementation], case: OpInput
    ) -> dict[str, Measurement]:
        """Return the entry of each candidate that fails `check` for the op and dtype of `case`."""
        rejections = {}
        for candidate in implementations:
            if candidate.adapt_case and case.op in (candidate.ops or [case.op]):
                key = candidate.name, case.op, case.x.dtype.name
                if key not in self._rejections:
                    self._rejections[key] = self._check_candidate(*key)
                if rejection := self._rejections[key]:
                    rejections[candidate.name] = replace(rejection)
        return rejections

    def _check_candidate(self, name: str, op: str, dtype: str) -> Measurement | None:
        subject = Subject.from_bundled_name(name) if is_contrib(name) else Subject(name)
        settings = replace(SETTINGS, dtypes=[dtype])
        report: CheckReport | Exception
        try:
            [(_, report)] = iter_reports(subject, [op], settings, self._show_progress)
        except (ImportError, ValueError) as error:
            report = error
        if isinstance(report, UnsupportedError):
            return Measurement(name, "candidate", "skipped", str(report))
        if isinstance(report, Exception):
            self._unsafe_names.add(name)
            return Measurement(name, "candidate", "failed", str(report))
        if report.status != "FAIL":
            if is_contrib(name):
                _passed_contrib_keys.add((name, op, dtype))
            return None
        if report.has_fatal_failure:
            self._unsafe_names.add(name)
        command = f"check {subject.name} --op {op} --dtype {dtype}"
        note = f"fails `{command}` ({report.findings[-1].check_name}), and is not ranked"
        return Measurement(name, "candidate", "wrong", note)
