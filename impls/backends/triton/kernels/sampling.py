"""`sample` and `sampling_mask`, without a sort.

A program scans its rows several times, mostly from the cache.

`top_k` and `top_p` each keep the logits at or above a cutoff: the largest value at which the count
or the mass of those logits reaches a target. A scan measures that at several pivots, and so narrows
a bracket around the cutoff. A long row's candidates are soon few, and are copied aside.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from impls.backends.triton.kernels.arithmetic import (
    INF,
    find_row_max,
    sum_rows,
    view_as_integer,
)
from impls.backends.triton.kernels.blocks import (
    Block,
    Geometry,
    Operand,
    gather_column,
    load_per_row,
    locate_block,
    locate_rows,
    scatter_column,
    store_elements,
)
from impls.backends.triton.kernels.online import (
    Scale,
    is_possible,
    load_logits,
    load_scale,
    make_scale,
    shift_logits,
)
from impls.core import spec

_INVALID_INDEX = tl.constexpr(spec.INVALID_INDEX)
_BLOCKS_PER_SUM = tl.constexpr(32)
"""How many vectors a thread adds in the working dtype, before they join a float64 sum."""
_COARSE_SCAN_COUNT = tl.constexpr(2)
_COARSE_RANGE = tl.constexpr(16.0)
"""How far below the maximum the coarse scans look, in units of the temperature."""


class Operands(NamedTuple):
    x: Operand
    where: Operand | None
    temperature: Operand | None
    top_k: Operand | None
    top_p: Operand | None
    min_p: Operand | None
    draws: Operand | None
    """Like `indices` and `log_probs`, it has `num_samples` columns."""
    num_samples: int
    indices: Operand | None
    log_probs: Operand | None
    mask: Operand | None
    candidates: Operand | None
    """Scratch memory for a long row. A block then has one row, and there are 8 pivots."""
    candidate_capacity: int
    DTYPE: tl.constexpr


class Rows(NamedTuple):
    tile: tl.tensor
    max: tl.tensor
    scale: Scale


class Filter(NamedTuple):
    """What the options keep of each row."""

    cutoff: tl.tensor
    min_weight: tl.tensor
    is_valid: tl.tensor
    is_greedy: tl.tensor
    """Whether the temperature is 0. Then `cutoff` is the maximum, and only the first one counts."""


@triton.jit
def sample_kernel(operands: Operands, geometry: Geometry) -> None:
    block = locate_block(operands.x, geometry, tl.program_id(0), 0)
    rows, row_filter = _filter_rows(operands, geometry, block)
    total = _sum_weights(operands, geometry, rows, row_filter)
    for draw_index in range(operands.num_samples):
        column = tl.cast(draw_index, tl.int64)
        draws = gather_column(operands.draws, block, column, block.is_row)
        target = tl.where(row_filter.is_greedy, 0.0, draws) * total
        indices = _invert_distribution(operands, geometry, rows, row_filter, target)
        is_valid = row_filter.is_valid & (draws >= 0) & (draws < 1) & (indices >= 0)
        indices = tl.where(is_valid, indices, _INVALID_INDEX)
        scatter_column(operands.indices, block, column, indices, block.is_row)
        if operands.log_probs is not None:
            x = gather_column(operands.x, block, indices, is_valid)
            log_probs = shift_logits(x, rows.max, rows.scale).z - tl.log(total.to(x.dtype))
            log_probs = tl.where(row_filter.is_greedy, 0.0, log_probs)
            log_probs = tl.where(is_valid, log_probs, float("nan"))
            scatter_column(operands.log_probs, block, column, log_probs, block.is_row)


@triton.jit
def mask_kernel(operands: Operands, geometry: Geometry) -> None:
    block = locate_block(operands.x, geometry, tl.program_id(0), 0)
    rows, row_filter = _filter_rows(operands, geometry, block)
    can_keep = row_filter.is_valid
    for split in range(geometry.split_count):
        part = locate_block(operands.x, geometry, rows.tile, split)
        x = load_logits(operands.x, operands.where, part)
        is_kept = can_keep & is_possible(x, rows.max) & _apply_filter(x, rows, row_filter)[0]
        if operands.temperature is not None:
            first_lanes = -find_row_max(-tl.where(is_kept, part.lanes, geometry.BLOCK_COLUMNS))
            is_kept &= ~row_filter.is_greedy | (part.lanes == first_lanes)
            can_keep &= ~row_filter.is_greedy | (first_lanes == geometry.BLOCK_COLUMNS)
        store_elements(operands.mask, part, is_kept)


@triton.jit
def _filter_rows(operands: Operands, geometry: Geometry, block: Block) -> tl.tuple:
    """Return the `Rows` and the `Filter` of this program, whose first block is `block`."""
    tile = tl.program_id(0)
    row_max, row_min, has_nan = _find_range(operands, geometry, tile)
    is_valid, is_greedy = ~has_nan, tl.zeros(row_max.shape, tl.int1)
    cutoff = tl.full(row_max.shape, -INF, row_max.dtype)

    if operands.temperature is None:
        scale = load_scale(None, block, row_max.dtype)
    else:
        temperature = load_per_row(operands.temperature, block)
        is_valid &= (temperature >= 0) & (temperature < INF)
        is_greedy = temperature == 0
        cutoff = tl.where(is_greedy, row_max, cutoff)
        scale = make_scale(tl.where(is_greedy, 1.0, temperature), row_max.dtype)
    rows = Rows(tile, row_max, scale)

    if operands.top_k is not None:
        k = load_per_row(operands.top_k, block)
        is_valid &= (k >= 0) & (k < INF)
        is_enabled = (k > 0) & (k < geometry.row_length)
        cutoff = _raise_cutoff(operands, geometry, rows, row_min, cutoff, k, is_enabled, False)
    if operands.top_p is not None:
        top_p = load_per_row(operands.top_p, block)
        is_valid &= (top_p >= 0) & (top_p <= 1)
        target = top_p * _compute_measure(operands.x, operands.where, geometry, rows, cutoff, True)
        cutoff = _raise_cutoff(operands, geometry, rows, row_min, cutoff, target, top_p < 1, True)
    min_weight = tl.zeros(row_max.shape, row_max.dtype)
    if operands.min_p is not None:
        min_p = load_per_row(operands.min_p, block)
        is_valid &= (min_p >= 0) & (min_p <= 1)
        min_weight = min_p.to(row_max.dtype)
    return rows, Filter(cutoff, min_weight, is_valid, is_greedy)


@triton.jit
def _find_range(operands: Operands, geometry: Geometry, tile: tl.tensor) -> tl.tuple:
    """Return each row's maximum, its least unmasked logit, and whether it has a NaN."""
    SHAPE: tl.constexpr = (geometry.BLOCK_ROWS, geometry.BLOCK_COLUMNS)
    maxima, minima = tl.full(SHAPE, -INF, operands.DTYPE), tl.full(SHAPE, INF, operands.DTYPE)
    for split in range(geometry.split_count):
        x = load_logits(operands.x, operands.where, locate_block(operands.x, geometry, tile, split))
        maxima = tl.maximum(maxima, x, tl.PropagateNan.ALL)
        minima = tl.minimum(minima, tl.where(x == -INF, INF, x))
    has_nan = sum_rows((maxima != maxima).to(tl.int32)) > 0
    return find_row_max(maxima), -find_row_max(-minima), has_nan


@triton.jit
def _compute_measure(
    logits: Operand,
    where: Operand,
    geometry: Geometry,
    rows: Rows,
    pivots: tl.tensor,
    IS_MASS: tl.constexpr,
) -> tl.tensor:
    """Return the count or the mass of the logits at or above `pivots`, in float64.

    `pivots` has a value for each row, or several for a single row.
    """
    PIVOT_COUNT: tl.constexpr = pivots.shape[0] if len(pivots.shape) > 0 else 1
    VECTOR_COUNT: tl.constexpr = geometry.BLOCK_COLUMNS // geometry.VECTOR
    totals = tl.zeros(pivots.shape, tl.float64)
    for start in range(0, geometry.split_count, _BLOCKS_PER_SUM):
        sums = tl.zeros((PIVOT_COUNT, VECTOR_COUNT), pivots.dtype)
        for split in range(start, tl.minimum(start + _BLOCKS_PER_SUM, geometry.split_count)):
            x = load_logits(logits, where, locate_block(logits, geometry, rows.tile, split))
            weights = shift_logits(x, rows.max, rows.scale).terms if IS_MASS else 1.0
            terms = tl.where(x >= pivots, weights, 0.0).to(pivots.dtype)
            sums += tl.sum(terms.reshape(PIVOT_COUNT, VECTOR_COUNT, geometry.VECTOR), 2)
        totals += sum_rows(sums.to(tl.float64))
    return totals


@triton.jit
def _raise_cutoff(
    operands: Operands,
    geometry: Geometry,
    rows: Rows,
    row_min: tl.tensor,
    cutoff: tl.tensor,
    target: tl.tensor,
    is_enabled: tl.tensor,
    IS_MASS: tl.constexpr,
) -> tl.tensor:
    """Return the largest value, from `cutoff` up, at which the measure reaches `target`."""
    low = _to_key(cutoff)
    high = tl.where(is_enabled & (rows.max > cutoff), _to_key(rows.max), low)
    if operands.candidates is None:
        low = _bisect_bracket(
            operands.x, operands.where, geometry, rows, low, high, target, IS_MASS, 1
        )
    else:
        # Pivots that are evenly spaced as values, not as keys, discard the most elements.
        reach = _COARSE_RANGE / (rows.scale.prescale * rows.scale.natural)
        bottom = tl.maximum(rows.max - reach, row_min)
        for _ in range(_COARSE_SCAN_COUNT):
            start, end = tl.maximum(bottom, _from_key(low)), _from_key(high)
            pivots = _to_key(start + (end - start) * (tl.arange(0, 8)[:, None] * 0.125))
            low, high = _narrow_bracket(
                operands.x, operands.where, geometry, rows, low, high, pivots, target, IS_MASS
            )
        count, measure_above = _copy_candidates(operands, geometry, rows, low, high, IS_MASS)
        if count <= operands.candidate_capacity:
            split_count = (count + geometry.BLOCK_COLUMNS - 1) // geometry.BLOCK_COLUMNS
            low = _bisect_bracket(
                operands.candidates,
                None,
                Geometry(
                    geometry.batch_shape, count, split_count, 1, geometry.BLOCK_COLUMNS, 4, True
                ),
                rows,
                low,
                high,
                target - measure_above,
                IS_MASS,
                8,
            )
        else:
            low = _bisect_bracket(
                operands.x, operands.where, geometry, rows, low, high, target, IS_MASS, 8
            )
    return _from_key(low)


@triton.jit
def _to_key(value: tl.tensor) -> tl.tensor:
    """Return integers in the order of the floats `value`."""
    return _flip_negative_bits(view_as_integer(value))


@triton.jit
def _from_key(key: tl.tensor) -> tl.tensor:
    return _flip_negative_bits(key).to(
        tl.float64 if key.dtype == tl.int64 else tl.float32, bitcast=True
    )


@triton.jit
def _flip_negative_bits(bits: tl.tensor) -> tl.tensor:
    return tl.where(bits < 0, bits ^ ((1 << (bits.dtype.primitive_bitwidth - 1)) - 1), bits)


@triton.jit
def _bisect_bracket(
    logits: Operand,
    where: Operand,
    geometry: Geometry,
    rows: Rows,
    low: tl.tensor,
    high: tl.tensor,
    target: tl.tensor,
    IS_MASS: tl.constexpr,
    PIVOT_COUNT: tl.constexpr,
) -> tl.tensor:
    """Narrow the keys from `low` to `high` until one is left."""
    while _has_any(low < high):
        if PIVOT_COUNT == 1:
            pivots = low + ((high >> 1) - (low >> 1))
        else:
            step = tl.maximum((high >> 3) - (low >> 3), 1)
            pivots = low + step * tl.arange(0, PIVOT_COUNT)[:, None]
        low, high = _narrow_bracket(
            logits, where, geometry, rows, low, high, pivots, target, IS_MASS
        )
    return low


@triton.jit
def _has_any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0 if len(flags.shape) > 0 else flags


@triton.jit
def _narrow_bracket(
    logits: Operand,
    where: Operand,
    geometry: Geometry,
    rows: Rows,
    low: tl.tensor,
    high: tl.tensor,
    pivots: tl.tensor,
    target: tl.tensor,
    IS_MASS: tl.constexpr,
) -> tl.tuple:
    """Return the part of the bracket that one scan shows to hold the cutoff."""
    pivots = tl.minimum(tl.maximum(pivots, low + 1), high)
    is_reached = (
        _compute_measure(logits, where, geometry, rows, _from_key(pivots), IS_MASS) >= target
    )
    lows, highs = tl.where(is_reached, pivots, low), tl.where(is_reached, high, pivots - 1)
    if pivots.numel != low.numel:
        lows, highs = tl.maximum(low, tl.max(lows)), tl.minimum(high, tl.min(highs))
    return lows, tl.maximum(lows, highs)


@triton.jit
def _copy_candidates(
    operands: Operands,
    geometry: Geometry,
    rows: Rows,
    low: tl.tensor,
    high: tl.tensor,
    IS_MASS: tl.constexpr,
) -> tl.tuple:
    """Copy the logits in the bracket, if they fit. Return their count, and the measure above it."""
    buffer = locate_rows(operands.candidates, locate_block(operands.x, geometry, rows.tile, 0))
    count, sums = 0, tl.zeros((1, geometry.BLOCK_COLUMNS), tl.float64)
    tl.debug_barrier()  # an earlier search may still be reading the buffer
    for split in range(geometry.split_count):
        block = locate_block(operands.x, geometry, rows.tile, split)
        x = load_logits(operands.x, operands.where, block)
        weights = shift_logits(x, rows.max, rows.scale).terms if IS_MASS else 1.0
        sums += tl.where(x > _from_key(high), weights, 0.0)
        is_candidate = (x > _from_key(low)) & (x <= _from_key(high))
        slots = count + tl.cumsum(is_candidate.to(tl.int32), 1) - 1
        tl.store(buffer + slots, x, is_candidate & (slots < operands.candidate_capacity))
        count += tl.sum(is_candidate.to(tl.int32))
    tl.debug_barrier()
    return count, sum_rows(sums)


@triton.jit
def _apply_filter(x: tl.tensor, rows: Rows, row_filter: Filter) -> tl.tuple:
    """Return which logits pass, and the weights of all."""
    weights = shift_logits(x, rows.max, rows.scale).terms
    return (x >= row_filter.cutoff) & (weights >= row_filter.min_weight), weights


@triton.jit
def _load_weights(operands: Operands, block: Block, rows: Rows, row_filter: Filter) -> tl.tensor:
    x = load_logits(operands.x, operands.where, block)
    is_kept, weights = _apply_filter(x, rows, row_filter)
    return tl.where(is_kept, weights, 0.0).to(tl.float64)


@triton.jit
def _sum_weights(
    operands: Operands, geometry: Geometry, rows: Rows, row_filter: Filter
) -> tl.tensor:
    sums = tl.zeros((geometry.BLOCK_ROWS, geometry.BLOCK_COLUMNS), tl.float64)
    for split in range(geometry.split_count):
        block = locate_block(operands.x, geometry, rows.tile, split)
        sums += _load_weights(operands, block, rows, row_filter)
    return sum_rows(sums)


@triton.jit
def _invert_distribution(
    operands: Operands, geometry: Geometry, rows: Rows, row_filter: Filter, target: tl.tensor
) -> tl.tensor:
    """Return the last element of positive weight that starts at or below the mass `target`.

    Rounding can then never select an element that was filtered out.
    """
    chosen_split = 0
    if geometry.BLOCK_ROWS == 1:  # otherwise a block holds whole rows
        remaining, split = target, 0
        while _has_any(remaining >= 0) and split < geometry.split_count:
            block = locate_block(operands.x, geometry, rows.tile, split)
            mass = sum_rows(_load_weights(operands, block, rows, row_filter))
            if _has_any(mass > 0):
                chosen_split, target = split, remaining
            remaining -= mass
            split += 1

    block = locate_block(operands.x, geometry, rows.tile, chosen_split)
    weights = _load_weights(operands, block, rows, row_filter)
    is_candidate = (weights > 0) & (tl.cumsum(weights, 1) - weights <= target)
    lanes = find_row_max(tl.where(is_candidate, block.lanes, -1))
    return tl.where(lanes >= 0, block.origin + lanes, _INVALID_INDEX)
