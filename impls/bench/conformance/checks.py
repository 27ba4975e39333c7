"""Run the checks of `impls.testing` on a named function or backend, in a child process."""

from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from typing import NamedTuple

from ...testing import FUNCTIONS, UnsupportedError, linear, segments
from ...testing.checks.calling import Function
from ...testing.checks.errors import NotCallableError
from ...testing.checks.examples import get_function_name
from ...testing.checks.isolation import ChildProcess, get_default_timeout
from ...testing.checks.runner import CheckReport, Settings, ShowProgress, run_checks
from ..harness.names import is_contrib
from ..harness.packages import find_missing
from ..implementations import backends, candidates, registry

_FUNCTION_NAMES = (*FUNCTIONS, *segments.FUNCTIONS, *linear.FUNCTIONS)


class Subject(NamedTuple):
    """What to check. Its methods run in the child process: the parent imports none of its code."""

    name: str
    """`MODULE[:FUNCTION]`, or the name of a backend."""
    is_backend: bool = False

    @classmethod
    def from_bundled_name(cls, name: str) -> Subject:
        """Accept the name of a backend or of a contrib module."""
        if not is_contrib(name):
            return cls(name, is_backend=True)
        registry.require_implementation(name)
        return cls(f"impls.{name}")

    def load(self, device: str) -> None:
        if self.is_backend:
            registry.require_implementation(self.name)
        else:
            candidates.import_candidate(self.name)
        # A function is called on tensors only if PyTorch is imported, and impls does not import it.
        if (self.is_backend or device != "cpu") and not find_missing(["torch"]):
            import_module("torch")

    def list_ops(self, ops: Sequence[str]) -> Sequence[str]:
        if self.is_backend:
            return ops or _FUNCTION_NAMES
        return candidates.list_ops(self.name, ops, _FUNCTION_NAMES)

    def get_function(self, op: str) -> Function:
        if self.is_backend:
            return getattr(backends.load_backend(self.name), get_function_name(op))
        return candidates.get_function(self.name, get_function_name(op))


def iter_reports(
    subject: Subject,
    ops: Sequence[str],
    settings: Settings,
    show_progress: ShowProgress,
    timeout: float | None = None,
) -> Iterator[tuple[str, CheckReport | NotCallableError | UnsupportedError]]:
    """Yield each op with its report, or with the reason why it has none."""
    timeout = get_default_timeout() if timeout is None else timeout
    with ChildProcess(partial(subject.load, settings.device), timeout) as process:
        for op in dict.fromkeys(process.run(partial(subject.list_ops, ops))):
            load_function = partial(subject.get_function, op)
            try:
                yield op, run_checks(process, load_function, op, settings, show_progress)
            except (NotCallableError, UnsupportedError) as error:
                yield op, error
