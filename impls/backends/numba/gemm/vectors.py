"""Loops and horizontal sums over SIMD vectors, for the matrix products."""

from collections.abc import Iterator, Sequence

from impls.backends.numba.codegen import cpu
from impls.backends.numba.codegen.control_flow import emit_if, emit_loop
from impls.backends.numba.codegen.values import (
    Value,
    ValueLike,
    make_prefix_mask,
    maximum,
    minimum,
    shuffle_lanes,
    split_vector,
)

type Span = tuple[Value, Value]
"""A half-open range: `(start, stop)`."""


def make_tail_mask(count: Value, bits: int, lanes: int) -> Value:
    """Return a mask whose first `count` lanes are set, for a `count` of any size."""
    return make_prefix_mask(minimum(lanes, count), lanes, bits)


def iterate_vectors(
    start: ValueLike, stop: Value, bits: int
) -> Iterator[tuple[Value, Value | None]]:
    """Loop over the index of each full vector, and then of the tail with its mask."""
    lanes = cpu.get_lane_count(bits)
    full_stop = stop & -lanes
    for index in emit_loop(start, full_stop, lanes):
        yield index, None
    with emit_if(maximum(start, full_stop) < stop):
        yield full_stop, make_tail_mask(stop - full_stop, bits, lanes)


def sum_horizontally(vectors: Sequence[Value]) -> Value:
    """Return a vector whose lane i is the sum of `vectors[i]`, padded to a power-of-two length.

    Every sum uses the same tree of additions, so it does not depend on the other vectors.
    """
    lanes, distance = vectors[0].lanes, 1
    count = 1 << (len(vectors) - 1).bit_length()
    vectors = [*vectors, *vectors][:count]
    while distance < lanes:
        # Alternate runs of `distance` lanes receive the sums of `a` and of `b`.
        own = [lane + lanes * bool(lane & distance) for lane in range(lanes)]
        opposite = [lane ^ distance for lane in own]
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [shuffle_lanes(a, b, own) + shuffle_lanes(a, b, opposite) for a, b in pairs]
        distance *= 2
    return split_vector(vectors[0], count)[0]
