"""The ids of the segment functions, and their references, which are made from the dense ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .accuracy import Expected, HighPrecisionArray
from .inputs import Arguments

FUNCTIONS = ("segment_softmax", "segment_log_softmax", "segment_logsumexp")

SIZE_DISTRIBUTIONS: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    # Like the degrees of a graph: half of the segments have one element, and a few have thousands.
    "heavy-tailed": lambda rng, count: np.minimum(rng.zipf(1.8, count), 10_000),
    "short-segments": lambda rng, count: rng.poisson(5, count),
    "long-segments": lambda rng, count: rng.poisson(100, count),
    "one-segment": lambda rng, count: np.append(count * 99 // 100, rng.poisson(5, count)),
    "singletons": lambda rng, count: np.ones(count, int),
    "mostly-empty": lambda rng, count: (
        np.arange(10 * count) % 20 // 19 * rng.poisson(5, 10 * count)
    ),
}
"""Each draws the sizes of consecutive segments that have at least about `count` elements."""


def draw_ids(distribution: str, element_count: int, seed: int = 0) -> np.ndarray:
    """Return sorted ids. The last segment is truncated."""
    sizes = SIZE_DISTRIBUTIONS[distribution](np.random.default_rng(seed), element_count + 8)
    return sizes.cumsum().searchsorted(np.arange(element_count), "right").astype(np.int64)


def shuffle_ids(ids: np.ndarray) -> np.ndarray:
    return np.random.default_rng(1).permutation(ids)


def _make_id_arguments(ids: np.ndarray) -> Arguments:
    """The last segment is empty, which an implementation that ignores `num_segments` misses."""
    return {"segment_ids": ids, "num_segments": int(ids.max()) + 2}


def draw_id_arguments(
    distribution: str, is_sorted: bool, x: np.ndarray, axis: int, seed: int = 0
) -> Arguments:
    ids = draw_ids(distribution, x.shape[axis], seed)
    return _make_id_arguments(ids if is_sorted else shuffle_ids(ids))


def _draw_default_ids(length: int) -> np.ndarray:
    """One segment has just over half of the elements. An empty one and short ones follow."""
    short_ids = draw_ids("short-segments", (length - 1) // 2)
    return np.append(np.zeros(length // 2 + 1, np.int64), 2 + short_ids)


def make_operands(x: np.ndarray, axis: int) -> Arguments:
    return {"x": x, **_make_id_arguments(_draw_default_ids(x.shape[axis]))}


def make_unsorted_ids(x: np.ndarray, axis: int) -> Arguments:
    return _make_id_arguments(shuffle_ids(_draw_default_ids(x.shape[axis])))


def _apply_to_segments(
    function: Callable[..., Expected], segment_ids: np.ndarray, arguments: dict[str, Any]
) -> tuple[list[Expected], list[np.ndarray]]:
    """Call `function` once for each size, with one row for each segment of each row.

    Also return, for each call, a matrix with the indices of one segment in each row.
    """
    order = np.argsort(segment_ids, kind="stable")
    _, starts, sizes = np.unique(segment_ids[order], return_index=True, return_counts=True)
    groups = [order[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]

    def select_rows(value: Any, indices: np.ndarray) -> Any:
        return (
            value[:, indices].reshape(-1, indices.shape[1]) if getattr(value, "ndim", 0) else value
        )

    results = [
        function(**{name: select_rows(value, indices) for name, value in arguments.items()})
        for indices in groups
    ]
    return results, groups


def _gather_results(results: Sequence[Expected], row_count: int, indices: np.ndarray) -> Expected:
    """Reshape each result to `row_count` rows, concatenate the columns, and take `indices`."""

    def gather(parts: Sequence[Any]) -> Any:
        columns = [np.moveaxis(part.reshape(row_count, -1), 1, 0) for part in parts]
        return np.moveaxis(np.concatenate(columns)[indices], 0, 1)

    return Expected(
        gather([result.value for result in results]),
        gather([result.scale for result in results]),
        gather([np.broadcast_to(result.eps_count, result.scale.shape) for result in results]),
    )


def make_elementwise_reference(function: Callable[..., Expected]) -> Callable[..., Expected]:
    """For a `function` whose result and array arguments all have the shape of `x`."""

    def map_segments(
        x: HighPrecisionArray, segment_ids: np.ndarray, num_segments: int, **options: object
    ) -> Expected:
        results, groups = _apply_to_segments(function, segment_ids, {"x": x, **options})
        return _gather_results(results, x.shape[0], np.argsort(np.concatenate(groups, axis=None)))

    return map_segments


def make_reduction_reference(function: Callable[..., Expected]) -> Callable[..., Expected]:
    def reduce_segments(
        x: HighPrecisionArray, segment_ids: np.ndarray, num_segments: int
    ) -> Expected:
        results, groups = _apply_to_segments(function, segment_ids, {"x": x})
        ids = np.concatenate([segment_ids[indices[:, 0]] for indices in groups])
        result_indices = np.full(num_segments, len(ids))
        result_indices[ids] = np.arange(len(ids))
        empty_result = function(np.where(False, x[:, :1], -np.inf))  # in the precision of x
        return _gather_results([*results, empty_result], x.shape[0], result_indices)

    return reduce_segments
