"""The checks, each of which is a named sequence of examples."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain, product
from math import prod
from typing import NamedTuple

import numpy as np

from .. import segments
from ..accuracy import get_finfo
from ..cases import get_case
from ..inputs import ArgumentFactory, make_constant_factory, make_output_buffer, make_soft_targets
from ..logits import (
    iter_magnitude_sweeps,
    make_edge_case_logits,
    make_random_logits,
    make_small_term_rows,
)
from . import operands, patterns
from .arrays import Layout
from .calling import has_reduction
from .examples import Example
from .execution import Scenario
from .patterns import PATTERN_COUNT, get_overflow_gap, make_block_patterns
from .plan import Pattern, Plan, Shape, make_ordinary_rows

type Examples = Iterator[Example]

_SMALL, _MEDIUM, _MULTI_BLOCK = (5, 3), (37, 77), (PATTERN_COUNT, 4099)
_POWERS_OF_TWO = [2**exponent for exponent in range(1, 18)]
_QUICK_LENGTHS = [1, 2, 7, 32, 33, 127, 128, 129, 1000, 1024, 1025, 4097, 50257]
_VOCABULARY_SIZES = [30522, 32000, 50257, 50304, 128256, 151936, 262144]
_OTHER_LENGTHS = [6, 10, 11, 12, 13, 14, 20, 24, 48, 80, 96, 100, 192, 384, 768, 1536, 3072, 12288]
_LAYOUTS: tuple[Layout, ...] = ("transposed", "padded rows", "strided", "misaligned", "reversed")
_COTANGENT_LAYOUTS: tuple[Layout, ...] = ("broadcast", "transposed", "strided")


def _to_shapes(lengths: Iterable[int]) -> list[Shape]:
    return [(PATTERN_COUNT, length) for length in sorted(lengths)]


def _replace_fields(examples: Iterable[Example], **changes: object) -> Examples:
    return (replace(example, **changes) for example in examples)  # type: ignore[arg-type]


def _iter_scenario(plan: Plan, scenario: Scenario) -> Examples:
    shapes = [_SMALL, _MEDIUM], [_MULTI_BLOCK]
    return _replace_fields(plan.iter_examples(make_ordinary_rows, *shapes), scenario=scenario)


def _iter_repeated_calls(plan: Plan) -> Examples:
    return _replace_fields(
        plan.iter_examples(make_ordinary_rows, [(6, 3)]), scenario="reused input"
    )


def _iter_call_sequences(plan: Plan) -> Examples:
    return chain(_iter_scenario(plan, "later call"), _iter_scenario(plan, "reused input"))


def _iter_values(plan: Plan) -> Examples:
    yield from plan.iter_examples(
        make_ordinary_rows, [_SMALL, (1, 1), _MEDIUM, (4, 4)], [(131, 1001)]
    )
    if plan.is_linear and not plan.shapes:
        feature_counts = [1, 3, 16, 33, 64, 127, 257, 768, 1030, 4100]
        shapes = [(9, count, 37) for count in feature_counts]
        yield from plan.iter_examples(make_ordinary_rows, shapes[::3], shapes)


def _iter_row_lengths(plan: Plan) -> Examples:
    lengths = [length + offset for length in _POWERS_OF_TWO for offset in (-1, 0, 1)]
    shapes = _to_shapes({*_QUICK_LENGTHS, *lengths, *_OTHER_LENGTHS, *_VOCABULARY_SIZES})
    # A kernel may split a row across threads only if there are few rows.
    shapes = _to_shapes(_QUICK_LENGTHS) if plan.is_quick else [*shapes, (1, 1027), (1, 70001)]
    return plan.iter_examples(make_block_patterns, shapes)


def _make_last_labels(x: np.ndarray, axis: int) -> dict[str, object]:
    return {"target": np.full(x.shape[:-1], x.shape[-1] - 1)}


def _iter_row_counts(plan: Plan) -> Examples:
    counts = [2, 3, 8, 17, 31, 64, 127, 256, 1023, 1025, 4099]
    shapes: list[Shape] = [(count, 5 + count % 29) for count in counts]
    shapes += [(65536, 2), (70001, 5), (1100, 1031), (66000, 33)]
    examples = plan.iter_examples(make_ordinary_rows, [(1, 9), (33, 8), (259, 6)], shapes)
    for example in examples:
        yield example
        if plan.op == "cross_entropy" and example.row_count > 1000 and plan.dtype.itemsize > 2:
            x = example.x.copy()  # in a mean, the last row would otherwise be below the tolerance
            x[-1] = -np.arange(example.row_length) * example.row_count / 10
            yield replace(example, x=x, factories=(_make_last_labels,))


def _iter_dominant_logits(plan: Plan) -> Examples:
    """Put it at every index of a short row, and around each block boundary of a long one."""

    def make_rows(shape: Shape, dtype: np.dtype, phase: int) -> np.ndarray:
        row_count, length = shape
        edges = [index + offset for index in _POWERS_OF_TWO for offset in (-1, 0) if index < length]
        edges = [length - 1, 0, length // 2, *edges, *(length - 1 - index for index in edges)]
        indices = np.append(edges, np.random.default_rng(0).integers(length, size=row_count))
        indices = np.arange(length) if row_count >= length else indices[phase:]
        return patterns.make_dominant_rows(shape, dtype, indices)

    shapes = [(8, 8), (67, 67)], [(19, 19), (259, 259), (1030, 1030), (64, 8209), (64, 40001)]
    for example in plan.iter_examples(make_rows, *shapes):
        yield example
        if plan.op == "kl_divergence" and example.row_length < 2000:
            yield replace(example, factories=(operands.make_unrelated_other,))


def _iter_rising_maxima(plan: Plan) -> Examples:
    shapes = _to_shapes([100, 4099]), _to_shapes([17, 1030, 70001])
    return plan.iter_examples(patterns.make_rising_rows, *shapes)


def _iter_tied_maxima(plan: Plan) -> Examples:
    return plan.iter_examples(patterns.make_tied_rows, _to_shapes([4, 300]), _to_shapes([5000]))


def _iter_small_probabilities(plan: Plan) -> Examples:
    return plan.iter_examples(patterns.make_wide_rows, [(37, 5), _MEDIUM], [_MULTI_BLOCK])


def _make_masked_pattern(fill_value: float, offset: float = 0, is_causal: bool = False) -> Pattern:
    def make_rows(shape: Shape, dtype: np.dtype, phase: int) -> np.ndarray:
        is_kept = (
            np.tri(shape[0], shape[1], 0, bool)
            if is_causal
            else patterns.make_block_masks(shape, phase)
        )
        return np.where(is_kept, 2 * patterns.make_noise(shape) + offset, fill_value)

    return make_rows


def _iter_masked_rows(plan: Plan) -> Examples:
    if any(name in plan.op for name in ("smoothing", "+soft", "+one_hot")):
        return  # a target on a masked class has no agreed loss
    yield from plan.iter_examples(
        _make_masked_pattern(-np.inf, is_causal=True), [(67, 67)], [(300, 300)]
    )
    shapes = _to_shapes([5, 130, 4099]), _to_shapes([1030, 70001])
    for example in plan.iter_examples(_make_masked_pattern(-np.inf), *shapes):
        yield example
        if plan.op == "kl_divergence":
            yield replace(example, factories=(operands.make_unrelated_other,))
    shapes = _to_shapes([130]), [_MULTI_BLOCK]
    yield from plan.iter_examples(_make_masked_pattern(-np.inf, offset=-200), *shapes)
    yield from plan.iter_examples(
        _make_masked_pattern(float(get_finfo(plan.dtype).min) / 2), *shapes
    )


def _iter_offset_rows(plan: Plan) -> Examples:
    return plan.iter_examples(patterns.make_offset_rows, _to_shapes([3, 77]), _to_shapes([1030]))


def _iter_overflow(plan: Plan) -> Examples:
    if plan.shapes:
        largest = float(get_finfo(plan.dtype).max)
        for offset in (largest, -largest, largest**0.5, -(largest**0.5)):
            examples = plan.iter_examples(make_ordinary_rows, [])
            yield from (
                replace(e, x=(e.x.astype(float) + offset).astype(plan.dtype)) for e in examples
            )
    else:
        yield from (Example(plan.op, x, axis) for x, axis in iter_magnitude_sweeps(plan.dtype))
        yield Example(plan.op, np.array([[0, -1000, -20]], plan.dtype))


def _iter_long_sums(plan: Plan) -> Examples:
    if not plan.shapes and plan.function != "jacobian":
        yield Example(plan.op, make_small_term_rows(plan.dtype, -1, 10_000))


def _list_option_sets(plan: Plan) -> list[tuple[ArgumentFactory, ...]]:
    return [] if "+" in plan.op else operands.list_option_sets(plan.function)


def _iter_options(plan: Plan) -> Examples:
    if "+" in plan.op or (plan.is_quick and plan.dtype.itemsize == 2):
        return
    medium = list(plan.iter_examples(make_ordinary_rows, [(23, 37)]))
    patterned = list(
        plan.iter_examples(make_block_patterns, [(PATTERN_COUNT, 130)], [_MULTI_BLOCK])
    )
    if plan.is_linear:  # it has several chunks of rows
        patterned += plan.iter_examples(make_ordinary_rows, [], [(1100, 37)])
    for factories in _list_option_sets(plan):
        yield from _replace_fields(medium + patterned, factories=factories, may_raise=True)
        if operands.make_where in factories and plan.dtype.itemsize > 2:
            # A large finite number in place of -inf does not mask anything in these rows.
            far_below = [replace(example, x=example.x - plan.dtype.type(2e9)) for example in medium]
            if len(factories) == 1 and plan.function != "sample":
                yield from _replace_fields(far_below, factories=factories, may_raise=True)
    if plan.is_linear:
        return
    variants = {**get_case(plan.op).variants}
    if plan.function.startswith("cross_entropy"):
        variants.update(get_case("cross_entropy").variants)
        variants.update(get_case("cross_entropy_and_grad").variants)
    for factory in variants.values():
        yield from _replace_fields(medium, factories=(factory,), may_raise=True)
    if plan.function.startswith("cross_entropy"):
        for factory in (make_soft_targets, operands.make_unnormalized_targets):
            yield from _replace_fields(patterned, factories=(factory,), may_raise=True)


def _iter_segment_sizes(plan: Plan) -> Examples:
    """Each distribution of sizes, sorted and unsorted. The segments have different offsets."""
    shapes: list[list[Shape]] = [[(300,)], [(3, 300), (70001,)]]
    for example in plan.iter_examples(make_ordinary_rows, *shapes):
        for distribution in segments.SIZE_DISTRIBUTIONS:
            for is_sorted in (True, False):
                factory = partial(segments.draw_id_arguments, distribution, is_sorted)
                ids = np.asarray(factory(example.x, -1)["segment_ids"])
                x = example.x + (get_overflow_gap(plan.dtype) * (ids % 3 - 1)).astype(plan.dtype)
                yield replace(example, x=x, factories=(factory,))


def _iter_axes(plan: Plan) -> Examples:
    shapes: list[Shape] = [(11, 70), (3, 9, 21), (7,)]
    large: list[Shape] = [(2, 1, 5, 3), (3, 1030, 33), (5000, 5)] if plan.dtype.itemsize > 2 else []
    for shape in plan.select_shapes(shapes, [] if plan.function == "jacobian" else large):
        for axis in range(-1 if prod(shape) > 1000 else -len(shape), len(shape)):
            if plan.function == "jacobian" and prod(shape) * shape[axis] > 2**24:
                continue
            moved_shape = (*np.delete(shape, axis), shape[axis])
            rows = plan.make_example(
                moved_shape, make_block_patterns if prod(shape) > 1000 else make_ordinary_rows
            ).x
            yield Example(plan.op, np.moveaxis(rows, -1, axis).copy(), axis, may_raise=True)


def _iter_layouts(plan: Plan) -> Examples:
    for example in plan.iter_examples(make_ordinary_rows, [(9, 36)], [_MEDIUM]):
        has_other_arrays = len(example.case.get_named_inputs()) > 1
        for layout in _LAYOUTS:
            yield replace(example, layouts=(layout, "contiguous"), may_raise=True)
            if has_other_arrays:
                yield replace(example, layouts=("contiguous", layout), may_raise=True)


def _iter_unwritten_output(plan: Plan) -> Examples:
    """A kernel that skips masked elements or ignored rows must still write their zeros."""
    examples = list(plan.iter_examples(make_ordinary_rows, [_MEDIUM], [_MULTI_BLOCK]))
    for factories in [(), *_list_option_sets(plan)]:
        if len(factories) < 2:
            yield from _replace_fields(
                examples, factories=factories, scenario="filled memory", may_raise=bool(factories)
            )
    if not (plan.is_linear or plan.can_overflow):
        masked = _iter_masked_rows(replace(plan, is_quick=True))
        yield from _replace_fields(masked, scenario="filled memory")


def _iter_streams(plan: Plan) -> Examples:
    if plan.device != "cpu":
        for example in plan.iter_examples(make_ordinary_rows, [_MEDIUM], [(4, 70001)]):
            yield from (replace(example, scenario=name) for name in ("late input", "busy streams"))


def _iter_cotangent_layouts(plan: Plan) -> Examples:
    """The backward pass of `.sum()` passes a cotangent with stride 0."""
    per_row = (make_constant_factory(reduction="none"),) if has_reduction(plan.function) else ()
    for example in plan.iter_examples(make_ordinary_rows, [(9, 36)]):
        for layout, factories in product(_COTANGENT_LAYOUTS, dict.fromkeys([(), per_row])):
            yield replace(
                example, layouts=("contiguous", layout), factories=factories, may_raise=True
            )


def _iter_gradients(plan: Plan) -> Examples:
    quick = replace(plan, is_quick=True)
    sources = [
        _iter_values(plan),
        _replace_fields(_iter_scenario(quick, "reused input"), may_raise=True),
        _iter_scenario(quick, "later call"),
        _iter_cotangent_layouts(plan),
        _iter_layouts(quick),
        _iter_axes(quick) if _has_logits(plan) else (),
        _iter_options(plan),
        _iter_unwritten_output(quick),
    ]
    if _has_shift(plan):
        sources += [_iter_masked_rows(plan), _iter_offset_rows(quick), _iter_tied_maxima(quick)]
        sources += [_iter_dominant_logits(quick), _iter_small_probabilities(quick)]
    if _has_segments(plan):
        sources.append(_iter_segment_sizes(quick))
    lengths = [50257, *(length + offset for length in _POWERS_OF_TWO[1:] for offset in (0, 1))]
    sources += [
        plan.iter_examples(make_block_patterns, _to_shapes([1, 33, 4097]), _to_shapes(lengths)),
        _iter_row_counts(plan),
    ]
    for example in chain.from_iterable(sources):
        if (plan.shapes or example.x.size < 2**21) and not _has_output_buffer(example):
            yield replace(example, has_backward=True)


def _has_output_buffer(example: Example) -> bool:
    return make_output_buffer in example.factories or example.op.endswith("+out")


def _iter_extreme_draws(plan: Plan) -> Examples:
    shapes = [(35, 5), (35, 130)], [(35, 1030), (14, 50257)]
    for pattern in (make_ordinary_rows, _make_masked_pattern(-np.inf)):
        for example in plan.iter_examples(pattern, *shapes):
            is_short = example.row_length < 200
            for options in [(), *(_list_option_sets(plan) if is_short else [])]:
                for draw in (0.0, operands.LARGEST_FLOAT32_DRAW) if len(options) < 2 else ():
                    factories = (*options, operands.make_constant_draws(draw))
                    yield replace(example, factories=factories, may_raise=bool(options))


def _iter_distributions(plan: Plan) -> Examples:
    def repeat_row(shape: Shape, dtype: np.dtype, phase: int) -> np.ndarray:
        return np.tile(1.5 * patterns.make_noise(shape[1:]), (shape[0], 1))

    def repeat_long_tail(shape: Shape, dtype: np.dtype, phase: int) -> np.ndarray:
        """A quarter of the probability is in one element."""
        row = np.linspace(-0.1, 0.1, shape[1])
        row[shape[1] // 3] = np.log(shape[1] / 3)
        return np.tile(row, (shape[0], 1))

    def make_example(shape: Shape, pattern: Pattern) -> Example:
        call_count = int(np.clip(2000 // prod(shape[:-1]), 2, 50 if plan.shapes else 8))
        return replace(plan.make_example(shape, pattern), call_count=call_count)

    for shape in plan.select_shapes([(512 if plan.is_quick else 8192, 12)]):
        for factories in _list_option_sets(plan):
            yield replace(make_example(shape, repeat_row), factories=factories, may_raise=True)
    for shape in plan.select_shapes([(2048, 7)], [(65536, 7), (4096, 130)]):
        yield make_example(shape, repeat_row)
    for shape in plan.select_shapes([], [(512, 2100), (32, 50257)]):
        yield make_example(shape, repeat_long_tail)


def _iter_rare_draws(plan: Plan) -> Examples:
    """A 24-bit random number is 0 for one in 2^24 masked elements, which must still lose."""

    def make_rows(shape: Shape, dtype: np.dtype, phase: int) -> np.ndarray:
        return np.tile(np.where(np.arange(shape[1]) % 512 == 0, 0, -np.inf), (shape[0], 1))

    if plan.dtype == np.float32 and not (plan.is_quick or plan.shapes):
        yield replace(plan.make_example((128, 8192), make_rows), call_count=48)


def _iter_special_values(plan: Plan) -> Examples:
    for shape in plan.select_shapes([_MEDIUM]):
        if shape[-1] > 1:
            yield Example(
                plan.op, make_edge_case_logits(shape, -1, plan.dtype), tests_conventions=True
            )


def _iter_error_bounds(plan: Plan) -> Examples:
    inputs = [
        (make_random_logits(shape, plan.dtype), -1)
        for shape in plan.select_shapes([_SMALL, (133, 6), _MEDIUM])
    ]
    if not plan.shapes:
        inputs += (
            [next(iter_magnitude_sweeps(plan.dtype))] if plan.function != "cross_entropy" else []
        )
        if plan.function != "jacobian" and not plan.is_quick:
            inputs += [(make_small_term_rows(plan.dtype, axis), axis) for axis in (-1, 0)]
    for x, axis in inputs:
        yield Example(plan.op, x, axis, tests_conventions=True, tests_bounds=True)


def _has_logits(plan: Plan) -> bool:
    return not plan.is_linear


def _has_shift(plan: Plan) -> bool:
    return not (plan.is_linear or plan.can_overflow)


def _has_segments(plan: Plan) -> bool:
    return plan.function in segments.FUNCTIONS


def _is_sampler(plan: Plan) -> bool:
    return plan.function == "sample"


class Check(NamedTuple):
    name: str
    iter_examples: Callable[[Plan], Iterable[Example]]
    applies_to: Callable[[Plan], bool] = lambda plan: True
    is_strict: bool = False
    """A failure is only a warning."""


CACHING_CHECK = Check("repeated calls", _iter_repeated_calls)
RARE_DRAW_CHECK = Check("rare draws", _iter_rare_draws, _is_sampler)
MUTATION_CHECK = Check(
    "unchanged input", lambda plan: plan.iter_examples(make_ordinary_rows, [_SMALL])
)
GRADIENT_CHECK = Check("gradients", _iter_gradients, lambda plan: plan.is_differentiable)
AXIS_CHECK = Check("axes", _iter_axes, _has_logits)
DRAW_CHECK = Check("extreme draws", _iter_extreme_draws, _is_sampler)
STREAM_CHECK = Check("streams", _iter_streams, lambda plan: plan.device != "cpu")
CHECKS = [
    MUTATION_CHECK,
    CACHING_CHECK,
    Check("values", _iter_values),
    Check("earlier results", _iter_call_sequences),
    Check("independent rows", _iter_offset_rows, _has_shift),
    Check("overflow", _iter_overflow, _has_shift),
    Check("small probabilities", _iter_small_probabilities, _has_shift),
    Check("tied maxima", _iter_tied_maxima, _has_shift),
    Check("rising maxima", _iter_rising_maxima, _has_shift),
    Check("masked rows", _iter_masked_rows, _has_shift),
    Check("long sums", _iter_long_sums, _has_logits),
    Check("segments", _iter_segment_sizes, _has_segments),
    Check("options", _iter_options),
    AXIS_CHECK,
    Check("layouts", _iter_layouts),
    Check("unwritten output", _iter_unwritten_output),
    STREAM_CHECK,
    DRAW_CHECK,
    Check("distribution", _iter_distributions, _is_sampler),
    GRADIENT_CHECK,
    Check("dominant logit", _iter_dominant_logits, _has_shift),
    Check("row lengths", _iter_row_lengths),
    Check("row counts", _iter_row_counts),
    RARE_DRAW_CHECK,
    Check("special values", _iter_special_values, _has_shift, is_strict=True),
    Check("tight bounds", _iter_error_bounds, _has_shift, is_strict=True),
]
