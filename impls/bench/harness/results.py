"""The result schema. Field names are the keys of JSON format 1, and must not change."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Annotated, Any, Literal

from .names import FRAMEWORK_PEERS, TOP_LEVEL_VARIANTS, is_contrib
from .workload import DTYPES, Workload


def _make_constraint(**bounds: Any) -> object:
    # `type` aliases are evaluated on first use, so only reading a file imports msgspec. The asv
    # environment of an old commit does not have it.
    import msgspec

    return msgspec.Meta(**bounds)


# The bounds are far beyond any real value. They keep ratios and logarithmic axes finite.
_MAX_COUNT = 2**62
type Positive = Annotated[float, _make_constraint(ge=1e-15, le=1e15)]
type NonNegative = Annotated[float, _make_constraint(ge=0, le=1e30)]
type Finite = Annotated[float, _make_constraint(ge=-sys.float_info.max, le=sys.float_info.max)]
type Count = Annotated[int, _make_constraint(ge=0, le=_MAX_COUNT)]
type Length = Annotated[int, _make_constraint(ge=1, le=_MAX_COUNT)]
type DtypeName = Annotated[str, _make_constraint(pattern=rf"^({'|'.join(DTYPES)})\Z")]

type Category = Literal["backend", "candidate", "variant", "peer", "limit"]
"""A variant is a backend that is called in another way. A limit is a roofline, such as a copy."""
type Status = Literal["ok", "wrong", "failed", "skipped"]


@dataclass
class Measurement:
    """The result of one implementation on one case. Times are in seconds."""

    name: str
    kind: Category
    status: Status = "ok"
    note: str = ""
    median: Positive | None = None
    spread: NonNegative | None = None
    """The interquartile range of the samples, divided by their median."""
    first_call: NonNegative | None = None
    error: Finite | None = None
    """The maximum error in ULP. For a fit, the objective; for a program, the loss."""
    page_faults: NonNegative | None = None
    """The number of page faults per call."""
    working_bytes: Count | None = None
    """On a GPU, the peak memory that a call allocates beyond its results."""

    @property
    def is_ranked(self) -> bool:
        return self.kind in ("backend", "candidate")

    @property
    def should_be_timed(self) -> bool:
        """An incorrect peer is still timed: that can only lower the reported speedup."""
        return self.status == "ok" or (self.status == "wrong" and self.kind == "peer")

    @property
    def is_faulty(self) -> bool:
        return self.status in ("wrong", "failed")


@dataclass
class Comparison:
    """The results of several implementations on one case."""

    op: str
    name: str
    shape: list[Length]
    dtype: DtypeName
    axis: int | None
    bytes_moved: Count
    entries: Sequence[Measurement]
    load: NonNegative | None = None
    """The fraction of the CPU time that other processes took during the rounds."""

    def __post_init__(self) -> None:
        if not 1 <= len(self.shape) <= 64 or self.size > _MAX_COUNT:
            raise ValueError("shape must have 1 to 64 axes and at most 2**62 elements")

    @property
    def workload(self) -> Workload:
        return Workload(tuple(self.shape), self.dtype, self.axis)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def input_bytes(self) -> int:
        return self.size * self.workload.itemsize

    @property
    def has_ranked_entries(self) -> bool:
        return any(entry.is_ranked for entry in self.entries)

    def get_entry(self, name: str) -> Measurement | None:
        return next((entry for entry in self.entries if entry.name == name), None)

    def get_median(self, name: str) -> float | None:
        return entry.median if (entry := self.get_entry(name)) else None

    def get_winner(self) -> Measurement | None:
        """Return the fastest backend or candidate whose result is correct."""
        return _get_fastest(
            entry for entry in self.entries if entry.is_ranked and entry.status == "ok"
        )

    def get_fastest_peer(self, of: str = "") -> Measurement | None:
        """Return the fastest peer, correct or not, from the same framework if `of` runs in one."""
        names = FRAMEWORK_PEERS.get(of)
        peers = (entry for entry in self.entries if entry.kind == "peer")
        return _get_fastest(peer for peer in peers if names is None or peer.name in names)

    def compute_speedup(self, name: str, baseline: str | None = None) -> float | None:
        """Return the time of `baseline`, by default the fastest peer, over the time of `name`."""
        if baseline is None and (peer := self.get_fastest_peer(name)):
            baseline = peer.name
        seconds = self.get_median(name)
        baseline_seconds = self.get_median(baseline) if baseline else None
        return baseline_seconds / seconds if seconds and baseline_seconds else None

    def mark_overflow_failures(self, overflow: Sequence[OverflowResult]) -> None:
        """Mark as wrong each ranked entry that failed an overflow probe in this dtype."""
        failure_counts = Counter[str]()
        for result in overflow:
            if result.dtype == self.dtype:
                failure_counts[result.name] += result.failed_probes
        for entry in self.entries:
            if entry.is_ranked and entry.status == "ok" and (count := failure_counts[entry.name]):
                entry.status = "wrong"
                entry.note = f"failed {count} overflow probes, and is not ranked"


def _get_fastest(entries: Iterable[Measurement]) -> Measurement | None:
    timed = (entry for entry in entries if entry.median)
    return min(timed, key=lambda entry: entry.median or 0, default=None)


def compute_speedups(
    comparisons: Iterable[Comparison], name: str, baseline: str | None = None
) -> list[float]:
    """Return the speedup of `name` in each comparison in which both sides were timed."""
    speedups = (comparison.compute_speedup(name, baseline) for comparison in comparisons)
    return list(filter(None, speedups))


def compute_mean_speedup(
    comparisons: Iterable[Comparison], name: str, baseline: str | None = None
) -> float | None:
    speedups = compute_speedups(comparisons, name, baseline)
    return geometric_mean(speedups) if speedups else None


@dataclass
class ErrorCurve:
    """The maximum error of softmax in ULP, against the standard deviation of the logits."""

    name: str
    dtype: str
    spreads: list[Positive]
    """The standard deviations."""
    errors: list[NonNegative]

    def __post_init__(self) -> None:
        if not self.spreads or len(self.spreads) != len(self.errors):
            raise ValueError("spreads and errors must have the same length, of at least 1")


@dataclass
class OverflowResult:
    """The overflow probes of one implementation in one dtype."""

    name: str
    dtype: DtypeName
    failed_probes: Count
    highest: Finite | None = None
    """The largest logit for which a single row is still correct."""
    lowest: Finite | None = None
    special: dict[str, str] = field(default_factory=dict)
    """The formatted output for each special row."""
    probes: Count | None = None
    """The total number of probes. Set only if one failed."""
    example: str | None = None
    """A minimal failing call."""


@dataclass
class Report:
    machine: dict[str, str]
    comparisons: list[Comparison] = field(default_factory=list)
    sizes: list[Comparison] = field(default_factory=list)
    accuracy: list[ErrorCurve] = field(default_factory=list)
    overflow: list[OverflowResult] = field(default_factory=list)
    calls: list[Comparison] = field(default_factory=list)
    """The `name` of each is "call: size"."""
    programs: list[Comparison] = field(default_factory=list)
    """The `op` of each is the program, and `name` its framework or its number of states."""

    def mark_overflow_failures(self, overflow: Sequence[OverflowResult]) -> None:
        for comparison in (*self.comparisons, *self.sizes):
            comparison.mark_overflow_failures(overflow)

    @property
    def has_failure(self) -> bool:
        """True if a candidate or a top-level call is faulty, or no ranked entry is correct."""
        for comparison in (*self.calls, *self.programs):
            if any(entry.is_ranked and entry.is_faulty for entry in comparison.entries):
                return True
        for entry in (entry for comparison in self.comparisons for entry in comparison.entries):
            # A contrib module is included by default, and need not handle infinities.
            is_user_candidate = entry.kind == "candidate" and not is_contrib(entry.name)
            if entry.is_faulty and (is_user_candidate or entry.name in TOP_LEVEL_VARIANTS):
                return True
        ranked = [comparison for comparison in self.comparisons if comparison.has_ranked_entries]
        return bool(ranked) and not any(comparison.get_winner() for comparison in ranked)
