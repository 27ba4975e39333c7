"""Judge a sampler by its support, by the index of each draw, or by its distribution."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..accuracy import Expected, compute_error_to_bound_ratio, to_float64
from ..op_input import OpInput
from ..reference import filter_sampling_weights
from .errors import Failure
from .operands import LARGEST_FLOAT32_DRAW
from .tolerance import (
    Block,
    Conditioning,
    compute_error_ratios,
    compute_magnitudes,
    get_relative_tolerance,
)

FALSE_ALARM_RATE = 1e-6
"""An upper bound on the probability that a correct sampler fails a run."""
_MAX_TEST_COUNT = 1e6
"""A run counts far fewer events than this, each of which it tests on two sides."""
_LOG_THRESHOLD = np.log(2 * _MAX_TEST_COUNT / FALSE_ALARM_RATE)
_NEGLIGIBLE_MASS = 1e-16
"""A run draws fewer than 1e8 samples, so none comes from elements with this total probability."""
_BIN_COUNT = 16
_MAX_LENGTH_FOR_PAIRS = 64
_DRAW_PARAMETERS = ("rng", "num_samples", "return_log_prob")
"""The parameters of `sample` that do not affect its distribution."""


class _Distribution:
    """The probabilities of some rows, given that a filter's threshold is inexact."""

    @np.errstate(all="ignore")
    def __init__(self, dtype: np.dtype, x: np.ndarray, **options: Any) -> None:
        self.tolerance = get_relative_tolerance(dtype, x.shape[-1])
        weights, self.is_possible = filter_sampling_weights(x, self.tolerance, **options)
        weights = weights * self.is_possible
        self.probabilities = weights / weights.sum(-1, keepdims=True)
        self.is_certain = self.is_possible
        if options.keys() & {"top_k", "top_p", "min_p"}:
            is_certain = filter_sampling_weights(x, -self.tolerance, **options)[1]
            # A filter that sorts may drop some of the elements that tie with the last one kept.
            is_last = x == np.where(is_certain, x, np.inf).min(-1, keepdims=True)
            self.is_certain = is_certain & (~is_last | (is_last.sum(-1, keepdims=True) == 1))
        self.uncertain_mass = (self.probabilities * ~self.is_certain).sum(-1)


def _iter_distributions(case: OpInput) -> Iterator[tuple[slice, _Distribution]]:
    for rows, arguments in case.iter_argument_blocks():
        options = {name: value for name, value in arguments.items() if name not in _DRAW_PARAMETERS}
        yield rows, _Distribution(case.x.dtype, **options)


def iter_mask_blocks(case: OpInput, outputs: Sequence[np.ndarray]) -> Iterator[Block]:
    """Compare the result of `sampling_mask` with the support that a sampler may have."""
    expected_blocks = (
        (0, rows, Expected(item.is_certain, np.ones(()), last_index=item.is_possible))
        for rows, item in _iter_distributions(case)
    )
    for rows, actual, expected in case.pair_with_expected(tuple(outputs), expected_blocks):
        ratios = compute_error_to_bound_ratio(actual, expected)
        nearest = np.clip(to_float64(actual), to_float64(expected.value), expected.last_index)
        yield Block("", rows, nearest, actual, ratios)


def _reshape_draws(case: OpInput, array: np.ndarray) -> np.ndarray:
    """Return `(num_samples, rows)`. Like `torch.multinomial`, one draw may keep the axis."""
    assert case.axis is not None
    shape = np.moveaxis(case.x, case.axis, -1).shape[:-1]
    if count := case.options.get("num_samples"):
        shapes = [(*shape, count)]
    else:
        shapes = [shape, np.expand_dims(np.empty(shape), case.axis).shape]
    if array.shape not in shapes:
        raise ValueError(f"the result has shape {array.shape}, not {shapes[0]}")
    return to_float64(array).reshape(-1, count or 1).T


def get_indices(case: OpInput, outputs: Sequence[np.ndarray]) -> np.ndarray:
    """Return the indices as `(num_samples, rows)`."""
    output_count = 2 if case.options.get("return_log_prob") else 1
    if len(outputs) != output_count:
        raise ValueError(f"expected {output_count} output(s), got {len(outputs)}")
    return _reshape_draws(case, outputs[0])


@np.errstate(all="ignore")
def _find_wrong_log_probs(
    case: OpInput, rows: slice, actual: np.ndarray, y: np.ndarray, uncertain_mass: np.ndarray
) -> np.ndarray:
    """`y` holds the probabilities of the samples. One that underflows is not judged."""
    log_y = np.log(y)
    # Dropping the uncertain elements raises the others' probabilities.
    nearest = np.clip(actual, log_y, log_y - np.log1p(-np.minimum(uncertain_mass, 1)))
    conditioning = Conditioning(case.row_length, compute_magnitudes(case)[rows], 1)
    expected = Expected(np.where(np.isnan(actual), log_y, nearest), np.maximum(1, abs(log_y)))
    is_wrong = compute_error_ratios(actual, expected, case.x.dtype, conditioning) > 1
    return is_wrong & (y >= np.finfo(y.dtype).tiny)


def iter_sample_errors(
    case: OpInput, outputs: Sequence[np.ndarray], is_inverse_cdf: bool
) -> Iterator[tuple[int, str]]:
    """Yield the index of each wrong row, and what is wrong with its sample."""
    indices, all_draws = get_indices(case, outputs), _reshape_draws(case, case.arguments[1])
    for rows, distribution in _iter_distributions(case):
        samples, draws, y = indices[:, rows], all_draws[:, rows], distribution.probabilities
        is_in_range = (samples >= 0) & (samples < case.row_length) & (samples % 1 == 0)
        selection = np.arange(len(y)), np.where(is_in_range, samples, 0).astype(np.intp)
        is_extreme = (draws == 0) | (draws >= LARGEST_FLOAT32_DRAW)
        is_negligible = y[selection] * case.row_length < _NEGLIGIBLE_MASS
        errors = {
            "is out of range": ~is_in_range,
            "is masked or filtered out": ~distribution.is_possible[selection],
            "has probability {probability:.3g}": is_negligible & ~is_extreme,
        }
        upper = y.cumsum(-1)[selection]
        lower = upper - y[selection]
        fields = {"probability": y[selection], "lower": lower, "upper": upper, "draw": draws}
        if is_inverse_cdf:
            tolerance = distribution.tolerance + 2 * distribution.uncertain_mass
            message = "belongs to draws from {lower:.6g} to {upper:.6g}, not to {draw:.9g}"
            errors[message] = (draws < lower - tolerance) | (draws > upper + tolerance)
        if len(outputs) > 1:
            log_probs = fields["log_prob"] = _reshape_draws(case, outputs[1])[:, rows]
            message = "has probability {probability:.6g}, whose logarithm is not {log_prob:.6g}"
            errors[message] = _find_wrong_log_probs(
                case, rows, log_probs, y[selection], distribution.uncertain_mass
            )
        for index in map(tuple, np.argwhere(np.any(list(errors.values()), 0))):
            message = next(text for text, is_wrong in errors.items() if is_wrong[index])
            message = message.format(**{name: array[index] for name, array in fields.items()})
            yield rows.start + index[1], f"index {samples[index]:.10g} {message}"


@np.errstate(all="ignore")
def _compute_surprise(
    counts: np.ndarray, probabilities: np.ndarray, trial_count: int, tolerance: float, slack: float
) -> np.ndarray:
    """Return minus the logarithm of the Chernoff bound on a count at least this extreme.

    The bound holds for independent trials whose mean probability is within the tolerances.
    """
    rate, margin = counts / trial_count, probabilities * tolerance + slack + _NEGLIGIBLE_MASS
    nearest = np.clip(rate, probabilities - margin, probabilities + margin)
    pairs = (rate, nearest), (1 - rate, 1 - nearest)
    return trial_count * np.sum([np.where(p > 0, p * np.log(p / q), 0) for p, q in pairs], 0)


def _iter_events(
    y: np.ndarray, samples: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray, int]]:
    """Yield a description of some events, their counts and probabilities, and the trial count."""
    index = np.broadcast_to(np.arange(y.shape[-1]), y.shape)
    is_short = y.shape[-1] <= _BIN_COUNT
    with np.errstate(divide="ignore"):
        exponents = np.minimum(-np.log2(y), 2 * _BIN_COUNT).astype(np.intp)
    binnings = {
        "Index {}" if is_short else f"An index that is {{}} modulo {_BIN_COUNT}": index
        % _BIN_COUNT,
        f"An index in part {{}} of {_BIN_COUNT} of the row": index * _BIN_COUNT // y.shape[-1],
        "An element with a probability near 2^-{}": exponents,
        "An element with a probability of 2^-{} or less": exponents,
    }
    for description, bins in binnings.items():
        probabilities = np.bincount(bins.ravel(), y.ravel()) / len(y)
        drawn_bins = bins[np.arange(len(y)), samples].ravel()
        counts = np.bincount(drawn_bins, minlength=len(probabilities))
        if description.endswith("less"):
            counts, probabilities = counts[::-1].cumsum()[::-1], probabilities[::-1].cumsum()[::-1]
        yield f"{description} is drawn", counts, probabilities, samples.size
    # Disjoint pairs are independent trials, and expose random numbers that are reused.
    first, second = samples[: len(samples) // 2 * 2].reshape(-1, 2, len(y)).swapaxes(0, 1)
    match_probability = np.atleast_1d((y * y).sum(-1).mean())
    yield (
        "Two draws give the same index",
        np.atleast_1d((first == second).sum()),
        match_probability,
        first.size,
    )
    for lag in 2 ** np.arange(
        (len(y) // 2).bit_length() if y.shape[-1] <= _MAX_LENGTH_FOR_PAIRS else 0
    ):
        rows = np.flatnonzero(np.arange(len(y) - lag) // lag % 2 == 0)
        is_match = samples[:, rows] == samples[:, rows + lag]
        match_probability = np.atleast_1d((y[rows] * y[rows + lag]).sum(-1).mean())
        yield (
            f"Rows i and i + {lag} give the same index",
            np.atleast_1d(is_match.sum()),
            match_probability,
            is_match.size,
        )


def check_distribution(case: OpInput, indices: Sequence[np.ndarray]) -> Failure | None:
    """Test the results of at least two draws from the same logits. All must be in the support."""
    distributions = [distribution for _, distribution in _iter_distributions(case)]
    y = np.concatenate([distribution.probabilities for distribution in distributions])
    slack = 2 * np.concatenate([item.uncertain_mass for item in distributions]).mean()
    tolerance = 2 * distributions[0].tolerance
    for description, counts, probabilities, trial_count in _iter_events(
        y, np.array(indices, np.intp)
    ):
        surprise = _compute_surprise(counts, probabilities, trial_count, tolerance, slack)
        if surprise[worst := surprise.argmax()] > _LOG_THRESHOLD:
            message = (
                f"{description.format(worst)} {counts[worst]:,} times in {trial_count:,}, "
                f"and about {probabilities[worst] * trial_count:,.0f} are expected."
            )
            return Failure("mismatch", message)
    return None
