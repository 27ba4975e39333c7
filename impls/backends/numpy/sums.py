"""Row sums that are accurate along any axis, and need no temporary as long as a row."""

from collections.abc import Callable, Iterator

import numpy as np

BLOCK_SIZE = 2**16
"""The number of elements that are processed at a time."""


def split_columns(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield matching slices of `arrays` along their last axis, of about `BLOCK_SIZE` elements."""
    first = arrays[0]
    if first.size <= BLOCK_SIZE:
        yield arrays
        return
    step = max(1, BLOCK_SIZE * first.shape[-1] // first.size)
    for start in range(0, first.shape[-1], step):
        yield tuple(array[..., start : start + step] for array in arrays)


def sum_rows(terms: np.ndarray) -> np.ndarray:
    """Sum the last axis to within an ULP or two. Along a strided axis, `np.sum` is not pairwise."""
    if terms.itemsize < 8:
        return np.add.reduce(terms, -1, np.float64, keepdims=True).astype(terms.dtype)
    while (length := terms.shape[-1]) > 4:
        half = length // 2
        folded = terms[..., :half] + terms[..., half : 2 * half]
        if length % 2:
            folded[..., -1] += terms[..., -1]
        terms = folded
    return np.add.reduce(terms, -1, keepdims=True)


def sum_terms(
    compute_terms: Callable[..., tuple[np.ndarray, ...]], *arrays: np.ndarray
) -> list[np.ndarray]:
    """Return the row sums of each array in `compute_terms(*arrays)`, computed slice by slice."""
    partial_sums = [[*map(sum_rows, compute_terms(*slices))] for slices in split_columns(*arrays)]
    if len(partial_sums) == 1:
        return partial_sums[0]
    return [sum_rows(np.concatenate(sums, -1)) for sums in zip(*partial_sums, strict=True)]
