"""The ways in which a check can fail."""

from typing import Literal, NamedTuple

import numpy as np


class Failure(NamedTuple):
    """What was wrong with one call."""

    kind: Literal["mismatch", "structure", "mutation", "rejection", "exception", "crash", "timeout"]
    message: str = ""
    expected: np.ndarray | None = None
    actual: np.ndarray | None = None
    location: str = ""
    """The part of the result that `expected` and `actual` hold, if it is not all of it."""

    @property
    def is_fatal(self) -> bool:
        return self.kind in ("crash", "timeout")


class CallError(Exception):
    """A call of the function under test returned no result."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure)
        self.failure = failure


class NotCallableError(TypeError):
    """The function under test accepts no input, so nothing is known about its results."""


def summarize_error(error: BaseException) -> str:
    """Return the exception's type and the first line of its message."""
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
