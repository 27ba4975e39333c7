"""The pure Python backend: `math` and lists, one row at a time. Read this one first."""

import math
import operator
from bisect import bisect_right
from collections.abc import Callable, Iterable
from inspect import signature
from itertools import accumulate
from math import exp, inf, nan
from operator import gt

import numpy as np

from impls.backends import rows
from impls.core.backend import BackendImplementation, accepts_operands
from impls.core.spec import INVALID_INDEX, Operand, OperandLayout, OpSpec
from impls.core.types import Array, OpFunction, unpack_results
from impls.ops.divergence_terms import HUGE, SERIES_LIMIT, compute_huge_term, evaluate_series

type Row = list[float]
type Mask = list[bool] | None


def softmax(
    x: Row, output_names: set[str], where: Mask = None, temperature: float = 1.0
) -> tuple[Row, float | None]:
    x = _apply_mask(x, where)
    log_total = _logsumexp(x, temperature) if "logsumexp" in output_names else None
    return _softmax(x, temperature), log_total


def log_softmax(
    x: Row, output_names: set[str], where: Mask = None, temperature: float = 1.0
) -> tuple[Row, float | None]:
    x = _apply_mask(x, where)
    log_total = _logsumexp(x, temperature) if "logsumexp" in output_names else None
    return _log_softmax(x, temperature), log_total


def _softmax(x: Row, temperature: float) -> Row:
    terms = [exp(z) for z in _shift_logits(x, temperature)]
    total = _sum_exactly(terms) or 1.0  # a fully masked row gives zeros
    return [term / total for term in terms]


def _log_softmax(x: Row, temperature: float) -> Row:
    shifted = _shift_logits(x, temperature)
    log_total = _logsumexp_shifted(shifted)
    return [z - log_total for z in shifted]


def _logsumexp(x: Row, temperature: float) -> float:
    return max(x) / temperature + _logsumexp_shifted(_shift_logits(x, temperature))


def _logsumexp_shifted(shifted: Row) -> float:
    # The largest term is 1. Subtracting it before rounding keeps the digits of the small ones.
    return math.log1p(_sum_exactly([-1.0, *map(exp, shifted)])) if max(shifted) != -inf else 0.0


def naive_softmax(x: Row, round_to_dtype: Callable[[float], float]) -> Row:
    terms = [round_to_dtype(_exp_or_inf(value)) for value in x]
    total = round_to_dtype(_sum_exactly(terms))
    return [term / total if total else nan for term in terms]


def logsumexp(
    x: Row, output_names: set[str], where: Mask = None, b: Row | None = None
) -> tuple[float, float]:
    """Return the logarithm of abs(sum(b * exp(x))), and the sign of that sum."""
    b = b or [1.0] * len(x)
    x = _apply_mask(_apply_mask(x, where), [factor != 0 for factor in b])
    terms = [factor * exp(z) for factor, z in zip(b, _shift_logits(x), strict=True) if z != -inf]
    total = _sum_exactly(terms)
    if math.isnan(total):
        return nan, nan
    if total == 0:
        return max(x) - inf, 0.0
    sign = math.copysign(1.0, total)
    if sign < 0 and "sign" not in output_names:
        return nan, sign
    if 0.5 < abs(total) < 2:
        return max(x) + math.log1p(sign * _sum_exactly([-sign, *terms])), sign
    return max(x) + math.log(abs(total)), sign


def jacobian(x: Row, where: Mask = None, temperature: float = 1.0) -> list[Row]:
    """Row i is the VJP of the i-th unit vector."""
    y, indices = _softmax(_apply_mask(x, where), temperature), range(len(x))
    return [softmax_vjp(y, [float(i == j) for j in indices], temperature) for i in indices]


def softmax_vjp(y: Row, g: Row, temperature: float = 1.0) -> Row:
    # In a confident row, the top class's g cancels against the mean. A second iteration subtracts
    # the rounding error of the first, which is that class's whole gradient.
    for _ in range(2):
        mean = _sum_exactly(p * value for p, value in zip(y, g, strict=True) if p)
        g = [value - mean for value in g]
    return [p * value / temperature if p else 0.0 for p, value in zip(y, g, strict=True)]


def log_softmax_vjp(log_y: Row, g: Row, temperature: float = 1.0) -> Row:
    is_unmasked, y = [value != -inf for value in log_y], [*map(_exp_or_inf, log_y)]
    dx = _subtract_weighted_total(_apply_mask(g, is_unmasked, 0.0), y)
    return _apply_mask([value / temperature for value in dx], is_unmasked, 0.0)


def cross_entropy(
    x: Row,
    scale: float,
    labels: int | None = None,
    probabilities: Row | None = None,
    weight: Row | None = None,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    temperature: float = 1.0,
    where: Mask = None,
) -> tuple[float, Row]:
    """Return the loss and its gradient, both multiplied by `scale`."""
    x = _apply_mask(x, where)
    if labels is not None and labels == ignore_index:
        return 0.0, [0.0] * len(x)
    if any(map(math.isnan, x)):
        return nan, [nan] * len(x)
    mask = [value != -inf for value in x]
    target = probabilities or [float(index == labels) for index in range(len(x))]
    uniform = label_smoothing / max(sum(mask), 1)
    target = [
        ((1 - label_smoothing) * t + uniform * is_unmasked) * w
        for t, is_unmasked, w in zip(target, mask, weight or [1.0] * len(x), strict=True)
    ]
    y, log_y = _softmax(x, temperature), _log_softmax(x, temperature)
    loss = _sum_exactly(-t * log_p for t, log_p in zip(target, log_y, strict=True) if t)
    gradient = [-value * scale / temperature for value in _subtract_weighted_total(target, y)]
    return loss * scale, _apply_mask(gradient, mask, 0.0)


def mean_denominator(
    labels: int | None = None,
    probabilities: Row | None = None,
    weight: Row | None = None,
    ignore_index: int | None = None,
    **unused: object,
) -> float:
    """Return the row's contribution to the denominator of a mean loss."""
    if probabilities is not None:
        return _sum_exactly(
            map(operator.mul, probabilities, weight, strict=True) if weight else probabilities
        )
    assert labels is not None
    return 0.0 if labels == ignore_index else weight[labels] if weight else 1.0


def entropy(x: Row, where: Mask = None, temperature: float = 1.0) -> float:
    log_y = _log_softmax(_apply_mask(x, where), temperature)
    return _sum_exactly(-exp(log_p) * log_p for log_p in log_y if log_p != -inf) + 0.0


def kl_divergence(x: Row, other: Row, where: Mask = None, temperature: float = 1.0) -> float:
    """Return the sum of p log(p / q) + q - p. No term is negative, so nothing cancels."""
    x, other = _apply_mask(x, where), _apply_mask(other, where)
    if any(map(math.isnan, x + other)):
        return nan
    x_max, other_max = max(x), max(other)
    if x_max == -inf:
        return 0.0
    has_zeros = -inf in other or other_max == inf
    if has_zeros and any(map(gt, _find_support(x), _find_support(other), strict=True)):
        return inf
    z, other_z = _shift_logits(x, temperature), _shift_logits(other, temperature)
    log_total, other_log_total = _logsumexp_shifted(z), _logsumexp_shifted(other_z)
    prescale = 0.25 if temperature > 1 else 1.0  # keeps the differences of logits in range
    max_part, other_max_part = -prescale * x_max, prescale * other_max
    divisor, log_ratio, terms = prescale * temperature, log_total - other_log_total, []
    for x_i, other_i, z_i, other_z_i in zip(x, other, z, other_z, strict=True):
        log_p, log_q = z_i - log_total, other_z_i - other_log_total
        p, q = exp(log_p), exp(log_q)
        # d = log(p / q), from a difference of the logits that is rounded only once.
        gap = (
            _sum_exactly([prescale * x_i, -prescale * other_i, max_part, other_max_part]) / divisor
        )
        d = (gap if -inf < gap < inf else z_i - other_z_i) - log_ratio
        if log_p == -inf:
            terms.append(q)
        elif d > HUGE:
            half_gap = other_max / 2 - other_i / 2
            terms.append(compute_huge_term(exp(log_p / 4), half_gap, 2 / temperature))
        elif abs(d) < SERIES_LIMIT:
            terms.append(p * evaluate_series(d, 64))
        else:
            terms.append(max(0.0, p * (log_p - log_q) + (q - p)))
    return _sum_exactly(terms)


def _find_support(x: Row) -> list[bool]:
    """Return whether each element's exact probability is above 0, even if it underflows."""
    return [value == inf for value in x] if inf in x else [value != -inf for value in x]


def top_log_probs(
    x: Row, k: int, where: Mask = None, temperature: float = 1.0
) -> tuple[Row, list[int]]:
    x = _apply_mask(x, where)
    if any(map(math.isnan, x)):
        return [nan] * k, list(range(k))
    log_y, indices = _log_softmax(x, temperature), _sort_indices(x)[:k]
    return [log_y[i] for i in indices], indices


def sample(
    x: Row,
    draws: float | Row,
    output_names: set[str],
    where: Mask = None,
    temperature: float = 1.0,
    top_k: float = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    num_samples: int | None = None,
) -> tuple[Row | list[int], ...]:
    """Filter the logits, and invert their cumulative distribution at each of the `draws`."""
    x = _apply_mask(x, sampling_mask(x, where, temperature, top_k, top_p, min_p))
    y, log_y = _softmax(x, temperature or 1.0), _log_softmax(x, temperature or 1.0)
    masses = list(accumulate(y))
    # Rounding may leave the last of `masses` below a draw.
    last = max((i for i, p in enumerate(y) if p), default=INVALID_INDEX)
    indices = [
        min(bisect_right(masses, draw), last) if 0 <= draw < 1 else INVALID_INDEX
        for draw in (draws if isinstance(draws, list) else [draws])
    ]
    return ([log_y[i] for i in indices], indices) if "log_probs" in output_names else (indices,)


def sampling_mask(
    x: Row,
    where: Mask = None,
    temperature: float = 1.0,
    top_k: float = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> list[bool]:
    x = _apply_mask(x, where)
    if any(map(math.isnan, x)) or max(x) == -inf:
        return [False] * len(x)
    descending = _sort_indices(x)
    if temperature == 0:
        return [index == descending[0] for index in range(len(x))]

    def mask_below(index: int) -> Row:
        return [value if value >= x[index] else -inf for value in x]

    if 0 < top_k < len(x):
        x = mask_below(descending[int(top_k) - 1])
    if top_p < 1:
        y = _softmax(x, temperature)
        masses = zip(descending, accumulate(y[i] for i in descending), strict=True)
        x = mask_below(next((i for i, mass in masses if mass >= top_p), descending[-1]))
    return _find_support(_apply_mask(x, [exp(z) >= min_p for z in _shift_logits(x, temperature)]))


def segment_softmax(
    x: Row, segment_ids: list[int], num_segments: int | None = None, temperature: float = 1.0
) -> Row:
    return _map_segments(_softmax, x, segment_ids, temperature)


def segment_log_softmax(
    x: Row, segment_ids: list[int], num_segments: int | None = None, temperature: float = 1.0
) -> Row:
    return _map_segments(_log_softmax, x, segment_ids, temperature)


def segment_logsumexp(x: Row, segment_ids: list[int], num_segments: int) -> Row:
    segments = _group_by_id(x, segment_ids)
    return [_logsumexp(segments[i], 1.0) if i in segments else -inf for i in range(num_segments)]


def _group_by_id(x: Row, segment_ids: list[int]) -> dict[int, Row]:
    segments: dict[int, Row] = {}
    for value, segment_id in zip(x, segment_ids, strict=True):
        segments.setdefault(segment_id, []).append(value)
    return segments


def _map_segments(
    normalize: Callable[[Row, float], Row], x: Row, segment_ids: list[int], temperature: float
) -> Row:
    segments = _group_by_id(x, segment_ids).items()
    results = {segment_id: iter(normalize(row, temperature)) for segment_id, row in segments}
    return [next(results[segment_id]) for segment_id in segment_ids]


def _sort_indices(x: Row) -> list[int]:
    """Return the indices of `x` by descending value, with ties in index order."""
    return sorted(range(len(x)), key=lambda i: -x[i])


def _subtract_weighted_total(g: Row, y: Row) -> Row:
    """Return g - y sum(g), in two iterations for the same reason as in `softmax_vjp`."""
    for _ in range(2):
        total = _sum_exactly(g)
        g = [value - p * total for value, p in zip(g, y, strict=True)]
    return g


def _apply_mask(x: Row, where: Mask, fill: float = -inf) -> Row:
    if where is None:
        return x
    return [value if is_kept else fill for value, is_kept in zip(x, where, strict=True)]


def _shift_logits(x: Row, temperature: float = 1.0) -> Row:
    """Return (x - max) / temperature, whose exponential cannot overflow."""
    if any(map(math.isnan, x)):
        return [nan] * len(x)
    row_max = max(x)
    if math.isinf(row_max):
        return [0.0 if value == inf else -inf for value in x]
    if temperature > 1:  # x - max can overflow although its quotient does not
        return [(value / 2 - row_max / 2) / (temperature / 2) for value in x]
    return [(value - row_max) / temperature for value in x]


def _sum_exactly(terms: Iterable[float]) -> float:
    """Return the exact sum, rounded once."""
    terms = terms if type(terms) is list else list(terms)
    try:
        return math.fsum(terms)
    except OverflowError, ValueError:  # where IEEE arithmetic gives inf or NaN
        return sum(terms)


def _exp_or_inf(value: float) -> float:
    try:
        return exp(value)
    except OverflowError:
        return inf


def _make_row_loop(spec: OpSpec) -> rows.RowFiller:
    """Return a function that converts each row to lists and back. NumPy does no arithmetic here."""
    formula = globals()[spec.kernel_name]
    # A formula may declare these parameters in addition to its operands.
    available = {
        "round_to_dtype": lambda value: float(spec.dtype.type(value)),
        "output_names": {output.name for output in spec.outputs},
    }
    extras = {name: available[name] for name in signature(formula).parameters if name in available}

    def apply_to_rows(operands: dict[str, Array]) -> None:
        def read_operand(operand: Operand, row: tuple[int, ...]) -> Row | float:
            if not operand.is_array:
                return operands[operand.name]
            values = operands[operand.name][row].tolist()
            return (
                values[0]
                if operand.layout in (OperandLayout.PER_ROW, OperandLayout.ROW_PARAMETER)
                else values
            )

        for row in np.ndindex(operands[spec.logits.name].shape[:-1]):
            inputs = {operand.name: read_operand(operand, row) for operand in spec.inputs}
            for output, result in zip(
                spec.outputs, unpack_results(formula(**inputs, **extras)), strict=False
            ):
                operands[output.name][row] = result

    return apply_to_rows


class _PythonBackend(BackendImplementation):
    def supports(self, spec: OpSpec) -> bool:
        return accepts_operands(globals().get(spec.kernel_name), spec)

    def compile(self, spec: OpSpec) -> OpFunction:
        return rows.compile_row_filler(_make_row_loop, spec)

    def multiply_matrices(self, a: np.ndarray, w: np.ndarray, framework: str) -> np.ndarray:
        columns = w.T.tolist()
        product = [
            [_sum_exactly(map(operator.mul, row, column, strict=True)) for column in columns]
            for row in a.tolist()
        ]
        return np.array(product, a.dtype).reshape(len(a), len(columns))


BACKEND = _PythonBackend()
