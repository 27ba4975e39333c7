"""The benchmark loop, with timers that return known values."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import groupby

import pytest

import impls
from impls.bench.cases.shape_sequences import SEQUENCES, ShapeSequence
from impls.bench.harness import timing
from impls.bench.harness.benchmark import Benchmark
from impls.bench.harness.implementation import Implementation
from impls.testing import make_op_input
from tests.support import make_random_logits


def make_recorder(name, log):
    """Return a correct softmax that appends its name and input shape to `log`."""

    def softmax(x):
        log.append((name, x.shape))
        return impls.backend("numpy").softmax(x)

    return Implementation(name, "backend", lambda case: partial(softmax, case.x))


def test_rounds_are_interleaved_and_timed_by_the_given_timer():
    log, seconds = [], {"a": iter([9, 1, 9, 2, 9, 6]), "b": iter([9, 5] * 3)}

    def read_scripted_time(call, count):
        call()
        return next(seconds[log[-1][0]]) / 1000  # alternately the warmup and the sample

    implementations = [make_recorder(name, log) for name in "ab"]
    case, steps = make_op_input("softmax", make_random_logits((2, 3))), []
    benchmark = Benchmark(case, implementations, round_count=3, timer=read_scripted_time)
    a, b = benchmark.run(lambda: steps.append(None)).entries
    assert (a.median, a.spread, b.median, b.spread) == pytest.approx((0.002, 1.25, 0.005, 0))
    assert [name for name, _ in groupby(name for name, _ in log)] == [*"ab"] * 4
    assert len(steps) == benchmark.step_count


def test_exception_during_timing_fails_only_that_implementation():
    def bind_single_use(case):
        results = [impls.backend("numpy").softmax(case.x)]
        return results.pop

    implementations = [Implementation("once", "backend", bind_single_use), make_recorder("ok", [])]
    case = make_op_input("softmax", make_random_logits((2, 3)))
    failed, timed = Benchmark(case, implementations, round_count=2).run().entries
    assert (failed.status, failed.median) == ("failed", None) and "IndexError" in failed.note
    assert timed.status == "ok" and timed.median > 0


def test_timed_shapes_of_the_sequences_are_unique():
    sequences = [make_sequence() for make_sequence in SEQUENCES.values()]
    counts = Counter()
    for sequence in sequences:
        counts.update(sequence.timed_shapes + sequence.warmup_shapes)
    assert {counts[shape] for sequence in sequences for shape in sequence.timed_shapes} == {1}


@pytest.fixture
def sequence_benchmark():
    """A sequence whose timer charges one second per logit, and the log of its calls."""
    log = []

    def count_logits(call, count):
        start = len(log)
        call()
        return sum(math.prod(shape) for _, shape in log[start:])

    sequence = ShapeSequence("small", [(1, n) for n in range(1, 12)], [(3,)])
    benchmark = sequence.make_benchmark([make_recorder("", log)])
    return replace(benchmark, round_count=3, timer=count_logits), log


def get_timed_lengths(log):
    return sorted(shape[1] for _, shape in log if shape != (3,))


def test_sequence_runs_once_and_reports_the_mean(sequence_benchmark):
    benchmark, log = sequence_benchmark
    [measurement] = benchmark.run().entries
    assert get_timed_lengths(log) == [*range(1, 12)]
    assert measurement.median == 6


def test_gate_rounds_partition_the_sequence(sequence_benchmark):
    benchmark, log = sequence_benchmark
    rounds = [min(samples) for samples in benchmark.make_gate_sampler()]
    assert get_timed_lengths(log) == [*range(1, 12)]
    assert len(rounds) == timing.GATE_ROUND_COUNT and rounds[:4] == [5, 6, 7, 4]
