"""Search for the smallest call that fails in the same way."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from time import monotonic

import numpy as np

from ..op_input import UnsupportedError
from .comparison import MAX_PRINTED_ELEMENTS
from .errors import Failure
from .examples import Example

_MAX_ATTEMPTS = 150
"""Each new shape may make the function under test compile."""
_TIMEOUT = 4.0


def shrink_example(
    check: Callable[[Example], Failure | None], example: Example, failure: Failure
) -> tuple[Example, Failure]:
    """Greedily replace the logits with simpler ones that give the same kind of failure."""
    simpler_examples, deadline = _iter_simpler_examples(example), monotonic() + _TIMEOUT
    for _ in range(_MAX_ATTEMPTS):
        if monotonic() > deadline or (simpler := next(simpler_examples, None)) is None:
            break
        with suppress(UnsupportedError):
            if (new_failure := check(simpler)) and new_failure.kind == failure.kind:
                example, failure = simpler, new_failure
                simpler_examples = _iter_simpler_examples(example)
    return example, failure


def _iter_simpler_examples(example: Example) -> Iterator[Example]:
    if example.class_count > 1:
        yield replace(example, class_count=(example.class_count + 1) // 2)
    for x in _iter_simpler_inputs(example.x):
        # A fully masked row has no agreed result, so it would fail for another reason.
        if example.tests_conventions or (x.astype(float).max(example.axis) > -np.inf).all():
            yield replace(example, x=x)


def _iter_simpler_inputs(x: np.ndarray) -> Iterator[np.ndarray]:
    """Yield arrays with fewer elements, then arrays with one element rounded to fewer digits."""
    for axis, length in enumerate(x.shape):
        indices = np.arange(length)
        if length > 1:
            yield from (x.take(half, axis) for half in np.array_split(indices, 2))
        if length > 2:
            yield from (x.take(indices[start::2], axis) for start in (0, 1))
            chunks = np.array_split(indices, min(length, 4))
            yield from (np.delete(x, chunk, axis) for chunk in chunks)
    if x.size > MAX_PRINTED_ELEMENTS:
        return
    for index in np.ndindex(x.shape):
        if not np.isfinite(value := float(x[index])):
            continue
        for replacement in (0.0, *(float(f"{value:.{digits}g}") for digits in (1, 2, 3))):
            if _count_digits(replacement) < _count_digits(value):
                simpler = x.copy()
                with np.errstate(over="ignore"):
                    simpler[index] = replacement
                if np.isfinite(simpler[index]) and simpler[index] != x[index]:
                    yield simpler


def _count_digits(value: float) -> int:
    """Return the number of significant decimal digits, capped at 4."""
    return len(f"{abs(value):.3e}".partition("e")[0].replace(".", "").rstrip("0"))
