"""Logits and masks that expose the bugs of tiled, online and vectorized kernels.

Each function fills a matrix of any shape. Row `i` gets pattern `i + phase`, cyclically.
"""

import numpy as np

from ..accuracy import get_finfo

PATTERN_COUNT = 7
"""The number of rows after which `make_block_patterns` and `make_block_masks` repeat."""


def make_noise(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def get_overflow_gap(dtype: np.dtype) -> float:
    """Return a difference of logits whose exponential overflows the working dtype."""
    return 800.0 if dtype.itemsize == 8 else 120.0


def make_small_logits(shape: tuple[int, ...], seed: int = 0) -> np.ndarray:
    """Return logits near 0, so that a missing shift fails only the checks that target it."""
    return make_noise(shape, seed) - 2


def make_dominant_rows(
    shape: tuple[int, ...], dtype: np.dtype, indices: np.ndarray | list[int]
) -> np.ndarray:
    """A maximum that misses the element at a row's index overflows, and a sum that does is 0."""
    x = make_noise(shape) - get_overflow_gap(dtype)
    x[np.arange(len(x)), np.resize(indices, len(x))] = -3
    return x


def make_block_patterns(shape: tuple[int, ...], dtype: np.dtype, phase: int = 0) -> np.ndarray:
    """Return rows whose results depend on every block, and on the order in which blocks merge."""
    x, length = make_noise(shape), shape[-1]
    ramp, gap = np.linspace(0, 1, length), get_overflow_gap(dtype)
    negative, last, rising, first, middle, falling, wide = (
        x[(index - phase) % PATTERN_COUNT :: PATTERN_COUNT] for index in range(PATTERN_COUNT)
    )
    # Both ends hold a large share of the sum, and padding with 0 would outweigh all of it.
    negative[:, [0, -1]] += np.log(length)
    negative -= 30
    for rows, index in (last, -1), (first, 0), (middle, length * 3 // 5):
        rows -= gap
        rows[:, index] = -3
    rising[...] = rising / 4 + 12 * ramp - 6
    falling -= 0.6 * gap * ramp  # down to the smallest normal probabilities
    wide *= 3
    return x


def make_rising_rows(shape: tuple[int, ...], dtype: np.dtype, phase: int = 0) -> np.ndarray:
    """Return rows whose running maximum rises in every block, by steps from tiny to overflowing."""
    heights = [0.01, 1, 5, 30, 2 * get_overflow_gap(dtype), -5, -2 * get_overflow_gap(dtype)]
    height = np.resize(np.roll(heights, -phase), shape[0])[:, None]
    x = height * np.linspace(0, 1, shape[-1]) + make_noise(shape) * np.minimum(abs(height) / 50, 1)
    return x - x.max(-1, keepdims=True) + 1


def make_wide_rows(shape: tuple[int, ...], dtype: np.dtype, phase: int = 0) -> np.ndarray:
    """Return rows whose probabilities are spread evenly over the dtype's exponents."""
    depth = -np.log(float(get_finfo(dtype).tiny)) * 1.2
    return 2 - depth * np.random.default_rng(phase).random(shape)


def make_tied_rows(shape: tuple[int, ...], dtype: np.dtype, phase: int = 0) -> np.ndarray:
    """Return rows with several maxima, and constant rows."""
    x = np.minimum(np.round(make_noise(shape, phase)), 1)
    x[phase % 3 :: 3] = 0
    return x


def make_offset_rows(shape: tuple[int, ...], dtype: np.dtype, phase: int = 0) -> np.ndarray:
    offsets = np.roll([0, -1000, 1000, -20, 100, -100, 20], -phase)
    return 3 * make_noise(shape) + np.resize(offsets, shape[0])[:, None]


def make_block_masks(shape: tuple[int, ...], phase: int = 0) -> np.ndarray:
    """Return masks that are False over whole blocks or lanes, and True somewhere in each row."""
    length = shape[-1]
    index, largest_block = np.arange(length), 1 << (length - 1).bit_length() >> 1
    masks = [
        index >= largest_block,  # left padding that covers the first block of any size
        index <= length // 3,
        (index <= length // 8) | (index >= length * 7 // 8),
        index == length - 1,
        index % 4 == (length - 1) % 4,
        index >= length // 3,
        index == 0,
    ]
    return np.array(masks)[(np.arange(shape[0]) + phase) % PATTERN_COUNT]
