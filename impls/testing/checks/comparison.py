"""Find what is wrong with the result of one call."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from .. import linear
from ..op_input import OpInput
from . import sampling
from .errors import Failure
from .examples import Example
from .execution import Response
from .gradients import make_backward_input
from .linear_results import iter_linear_blocks
from .row_results import iter_row_blocks
from .tolerance import Block, get_precision

MAX_PRINTED_ELEMENTS = 12


def find_wrong_rows(case: OpInput, outputs: Sequence[np.ndarray]) -> np.ndarray:
    """Return a mask of the rows. A wrong sum over the rows counts in all of them.

    For `sample`, this tests only the support and the log-probabilities.
    """
    case = replace(case, uses_double_double=False)
    is_wrong = np.zeros(case.x.size // case.row_length, bool)
    if case.function == "sample":
        errors = sampling.iter_sample_errors(case, outputs, False)
        is_wrong[[row for row, _ in errors]] = True
        return is_wrong
    for block in iter_row_blocks(case, outputs, get_precision(case.x.dtype, outputs[0].dtype)):
        is_wrong[block.rows] |= (block.error_ratios > 1).reshape(len(block.actual), -1).any(-1)
    return is_wrong


def _iter_blocks(example: Example, case: OpInput, response: Response) -> Iterator[Block]:
    outputs, gradients, dtype = response.outputs, response.gradients, case.x.dtype
    if case.function in linear.FUNCTIONS:
        yield from iter_linear_blocks(case, response)
        return
    yield from iter_row_blocks(
        case, outputs, dtype, (), example.tests_conventions, example.tests_bounds
    )
    if gradients:
        backward = make_backward_input(case, outputs, response.cotangents, gradients)
        yield from iter_row_blocks(backward, list(gradients.values()), dtype, list(gradients))


def _describe_mismatch(block: Block, row_count: int) -> Failure:
    """Keep a small block whole, and otherwise its worst row or element."""
    ratios, actual = block.error_ratios, block.actual
    with np.errstate(all="ignore"):
        expected = block.expected.astype(actual.dtype)
    if actual.dtype.kind in "iub" and (expected != block.expected).any():
        expected = block.expected
    is_whole = len(actual) == row_count or block.rows.start is None
    if is_whole and actual.size <= MAX_PRINTED_ELEMENTS:
        return Failure("mismatch", "", expected, actual, block.name)
    row, *element = map(int, np.unravel_index(ratios.argmax(), ratios.shape))
    location = [block.name, f"row {row + (block.rows.start or 0)}"]
    index: tuple[int, ...] = (row,)
    if actual[row].size > MAX_PRINTED_ELEMENTS:
        index = (row, *element)
        wrong_count = (ratios[row] > 1).sum()
        location += [f"index {', '.join(map(str, element))}", f"{wrong_count:,} wrong in this row"]
    values = (np.asarray(array[index]) for array in (expected, actual))
    return Failure("mismatch", "", next(values), next(values), ", ".join(filter(None, location)))


def _check_dtypes(case: OpInput, outputs: Sequence[np.ndarray], dtype: np.dtype) -> Failure | None:
    for _, actual, expected in case.pair_with_expected(tuple(outputs), case.iter_expected_blocks()):
        output_dtype = case.case.get_output_dtype(dtype, expected)
        if expected.last_index is None and actual.dtype != output_dtype:
            return Failure("structure", f"The result is {actual.dtype}, not {output_dtype}.")
    return None


def find_failure(
    example: Example, case: OpInput, response: Response, dtype: np.dtype, is_inverse_cdf: bool
) -> Failure | None:
    """`dtype` is that in which the function received the logits of `case`."""
    try:
        if not response.outputs:
            raise ValueError("it returns None")
        if case.function == "sample" and not example.tests_conventions:
            errors = sampling.iter_sample_errors(case, response.outputs, is_inverse_cdf)
            return next(
                (Failure("mismatch", f"In row {row}, {text}.") for row, text in errors), None
            )
        dtype_failure = (
            _check_dtypes(case, response.outputs, dtype) if example.tests_bounds else None
        )
        mismatches = (
            _describe_mismatch(block, example.row_count)
            for block in _iter_blocks(example, case, response)
            if (block.error_ratios > 1).any()
        )
        return next(chain(filter(None, [dtype_failure]), mismatches), None)
    except (ValueError, TypeError) as error:  # the result has the wrong shape or structure
        text = str(error)
        return Failure("structure", f"{text[:1].upper()}{text[1:]}.")
