"""Diagnose common bugs. Each cause needs a modified input on which only that bug disappears."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..accuracy import get_finfo, to_float64
from ..op_input import UnsupportedError
from .errors import CallError, Failure
from .examples import Example
from .patterns import get_overflow_gap, make_small_logits
from .session import Session

LAYOUT = "It depends on the memory layout: it is correct on contiguous, aligned arrays."
IGNORED_AXIS = "It ignores `axis`: this is the result for axis={}."
MASK = "It mishandles -inf: it is correct if a very negative finite logit replaces it."
_IF_SHIFTED = "once each row's maximum is subtracted"
NO_SHIFT = f"No shift: it fails at large offsets of either sign, and is correct {_IF_SHIFTED}."
NEGATIVE_ROWS = f"It fails only far below 0: it is correct far above 0, and {_IF_SHIFTED}."
GLOBAL_MAXIMUM = f"Rows share a maximum: it is correct on each row alone, and {_IF_SHIFTED}."
SHARED_ROWS = "Rows affect each other: it is correct on each row alone."
UNDERFLOW = "A probability underflows to 0: it is correct once the smallest logits are raised."
SCENARIO_CAUSES = {
    "reused input": "It keeps state from an earlier call: a first call on new arrays is correct.",
    "later call": "A later call overwrites its result or state: it is correct without one.",
    "filled memory": "It leaves memory unwritten: it is correct unless `empty` returns NaN.",
    "late input": "It does not wait for the current stream: it is correct if its input is ready.",
    "busy streams": "It leaves work on another stream: it is correct on an idle device.",
}

_MAX_ROWS_CHECKED_SEPARATELY = 4


def diagnose_failure(session: Session, example: Example, failure: Failure) -> str:
    """Return the cause, or "" if no experiment confirms one."""
    with suppress(UnsupportedError, CallError), np.errstate(all="ignore"):
        # A failure that does not repeat would seem to disappear in any experiment.
        if failure.kind in ("mismatch", "structure") and session.check(example):
            return _diagnose_call(session, example) or _diagnose_values(session, example, failure)
    return ""


def _diagnose_call(session: Session, example: Example) -> str:
    if example.scenario != "single":
        is_cached = example.scenario == "reused input"
        plain = example.make_first_call() if is_cached else replace(example, scenario="single")
        if not session.check(plain):
            return SCENARIO_CAUSES[example.scenario]
    contiguous = replace(example, layouts=("contiguous", "contiguous"))
    if example.layouts != contiguous.layouts and not session.check(contiguous):
        return LAYOUT
    rank = example.x.ndim
    cube = replace(example, x=make_small_logits((3,) * rank).astype(example.x.dtype))
    if (
        rank > 1
        and not example.class_count
        and example.function != "sample"
        and session.check(cube)
    ):
        for axis in set(range(rank)) - {example.axis % rank}:
            if session.matches_axis(cube, axis):
                return IGNORED_AXIS.format(axis)
    return ""


def _diagnose_values(session: Session, example: Example, failure: Failure) -> str:
    def is_correct_on(logits: np.ndarray) -> bool:
        return not session.check(replace(example, x=logits.astype(example.x.dtype)))

    if failure.expected is None or failure.actual is None or example.class_count:
        return ""
    x, axis, gap = to_float64(example.x), example.axis, get_overflow_gap(example.x.dtype)
    row_max = x.max(axis, keepdims=True)
    if np.isneginf(x).any():
        return MASK if is_correct_on(np.where(np.isneginf(x), row_max - 2 * gap, x)) else ""
    shifted = x - row_max
    is_correct_if_shifted = np.isfinite(shifted).all() and is_correct_on(shifted)
    has_row_operands = len(example.case.argument_names) > 1 or bool(example.case.options)
    if 1 < example.row_count <= _MAX_ROWS_CHECKED_SEPARATELY and not has_row_operands:
        shape = np.where(np.arange(x.ndim) == axis % x.ndim, x.shape, 1)
        rows = np.moveaxis(x, axis, -1).reshape(-1, example.row_length)
        if all(is_correct_on(row.reshape(shape)) for row in rows):
            if is_correct_if_shifted and not is_correct_on(x - x.max()):
                return GLOBAL_MAXIMUM
            return SHARED_ROWS if _is_affected_by_other_rows(session, example) else ""
    if is_correct_if_shifted:
        match is_correct_on(shifted + 2 * gap), is_correct_on(shifted - 2 * gap):
            case False, False:
                return NO_SHIFT
            case True, False if (row_max < 0).any():
                return NEGATIVE_ROWS
        return ""
    depth = np.log(float(get_finfo(example.x.dtype).tiny))
    is_lost = ~np.isfinite(to_float64(failure.actual)) & np.isfinite(to_float64(failure.expected))
    is_deep = is_lost.any() and (shifted < depth).any() and not example.function.endswith("softmax")
    is_deep |= example.function == "log_softmax" and np.isneginf(to_float64(failure.actual)).any()
    # A maximum that misses an element is also correct on a narrow row, but overflows instead.
    if (
        is_deep
        and is_correct_on(np.maximum(shifted, depth / 2))
        and _is_wrong_in_any_order(session, example)
    ):
        return UNDERFLOW
    return ""


def _is_wrong_in_any_order(session: Session, example: Example) -> bool:
    """Return True if a short row with one deep logit fails, whichever end its maximum is at."""
    gap = get_overflow_gap(example.x.dtype)
    x = np.array([[0, -gap]] * 4, example.x.dtype)
    return all(session.check(replace(example, x=rows, axis=-1)) for rows in (x, x[:, ::-1]))


def _is_affected_by_other_rows(session: Session, example: Example) -> bool:
    """Return True if the first row's result changes with the values of the other rows."""
    x = make_small_logits(example.x.shape).astype(example.x.dtype)
    changed = x.copy()
    rows = np.moveaxis(changed, example.axis, -1)
    rows += (np.arange(example.row_count) > 0).reshape(*rows.shape[:-1], 1).astype(x.dtype)
    first, second = (
        session.execute(replace(example, x=logits)).outputs[0] for logits in (x, changed)
    )
    return first.shape != () and first.flat[0] != second.flat[0]
