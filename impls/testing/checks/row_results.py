"""Compare the outputs or gradients of a function of logits with the reference."""

from collections.abc import Iterator, Sequence
from itertools import tee

import numpy as np

from .. import reference
from ..accuracy import Expected, compute_error_to_bound_ratio, to_float64
from ..op_input import OpInput
from .sampling import iter_mask_blocks
from .tolerance import Block, Conditioning, compute_error_ratios, compute_gain, compute_magnitudes

_INFORMATION_OUTPUTS = {("entropy", 0), ("kl_divergence", 0), ("log_probs", 1)}
"""The function and output index of each entropy and divergence."""


@np.errstate(all="ignore")
def _compute_rank_ratios(
    case: OpInput, rows: slice, indices: np.ndarray, expected: Expected, dtype: np.dtype
) -> np.ndarray:
    """Accept distinct indices of the largest log-probabilities, in any order among near ties."""
    arguments = {
        name: case.reshape_to_rows(np.broadcast_to(value, case.x.shape))[rows]
        for name, value in case.get_named_inputs().items()
        if name in ("x", "temperature", "where")
    }
    log_y = to_float64(reference.log_softmax(to_float64(arguments.pop("x")), **arguments).value)
    is_invalid = (indices < 0) | (indices >= case.row_length) | (indices % 1 != 0)
    is_repeated = np.zeros(indices.shape, bool)
    np.put_along_axis(is_repeated, np.argsort(indices)[:, 1:], np.diff(np.sort(indices)) == 0, -1)
    actual, best = (
        np.take_along_axis(log_y, np.where(is_invalid, 0, array).astype(np.intp), -1)
        for array in (indices, np.asarray(expected.value))
    )
    expected = Expected(best, np.maximum(1, abs(best)))
    ratios = compute_error_ratios(actual, expected, dtype, Conditioning(0))
    return np.where(is_invalid | is_repeated, np.inf, ratios)


def iter_row_blocks(
    case: OpInput,
    outputs: Sequence[np.ndarray],
    dtype: np.dtype,
    gradient_names: Sequence[str] = (),
    tests_conventions: bool = False,
    tests_bounds: bool = False,
) -> Iterator[Block]:
    """Compare at the precision of `dtype`. Raise ValueError if an output has the wrong shape."""
    if case.function == "sampling_mask" and not tests_conventions:
        yield from iter_mask_blocks(case, outputs)
        return
    magnitudes, gain = compute_magnitudes(case), compute_gain(case)
    if case.op == "softmax" and not gradient_names and "temperature" not in case.options:
        magnitudes[:] = 0  # a row must sum to 1 at any offset
    expected_blocks, indexed_blocks = tee(case.iter_expected_blocks())
    pairs = case.pair_with_expected(tuple(outputs), expected_blocks)
    for (rows, actual, expected), (index, _, _) in zip(pairs, indexed_blocks, strict=True):
        is_information = (case.function, index) in _INFORMATION_OUTPUTS and not gradient_names
        is_relative = is_information or gradient_names or case.function.endswith("_vjp")
        magnitude = magnitudes[rows].reshape(-1, *[1] * (actual.ndim - 1))
        conditioning = Conditioning(
            case.row_length, magnitude, np.inf if is_relative else 1, gain=gain
        )
        if expected.is_summed:
            row_count = len(magnitudes)
            max_unit = row_count if case.options.get("reduction") == "sum" else 1
            mean_magnitude = (magnitudes / row_count).sum()
            conditioning = Conditioning(case.row_length, mean_magnitude, max_unit, row_count)
        if tests_bounds or (tests_conventions and expected.last_index is not None):
            ratios = compute_error_to_bound_ratio(actual, expected)
        elif expected.last_index is not None:
            ratios = _compute_rank_ratios(case, rows, actual, expected, dtype)
        else:
            if is_information:  # the textbook formulas have an absolute error
                expected = Expected(expected.value, np.maximum(expected.scale, 1))
            elif is_relative and dtype == np.float16:  # a probability may have underflowed
                floor = np.finfo(dtype).tiny * expected.scale.sum(-1, keepdims=True)
                expected = expected._replace(scale=expected.scale + floor)
            ratios = compute_error_ratios(actual, expected, dtype, conditioning)
        name = f"output {index}" if len(outputs) > 1 else ""
        name = f"the gradient of {gradient_names[index]}" if gradient_names else name
        yield Block(name, rows, to_float64(expected.value), actual, ratios)
