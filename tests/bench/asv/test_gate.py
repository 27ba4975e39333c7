import re
import sys
from contextlib import nullcontext
from math import nan

import numpy as np
import pytest

from impls.bench.asv import gate, install, paired
from impls.bench.asv.gate import find_coverage_gaps, find_regressions
from impls.bench.asv.paired import PairedResult
from impls.bench.asv.stored import BenchmarkId, StoredValue
from impls.testing import FUNCTIONS
from tests.bench.git import run_git
from tests.support import ROOT

OVERFLOW = BenchmarkId("correctness.Overflow.track_overflow", ("forward", "float32", "numba"))
CONTROL = OVERFLOW._replace(parameters=("forward", "float32", "naive"))
ERROR = BenchmarkId("correctness.Accuracy.track_worst_error", ("softmax", "float32", "numba"))
TEXTBOOK = OVERFLOW._replace(parameters=("forward", "float32", "contrib.textbook"))
VALID_RESULTS = {OVERFLOW: StoredValue(0), CONTROL: StoredValue(200)}


@pytest.mark.parametrize(
    ("benchmark_id", "before", "after", "is_regression"),
    [
        (OVERFLOW, 0, 0, False),
        (OVERFLOW, 0, 1, True),
        (OVERFLOW, 200, 201, True),
        (CONTROL, 200, 201, False),
        (ERROR, 2.0, 2.3, False),
        (ERROR, 2.0, 3.0, True),
        (ERROR, 900, 2.0, False),
        # NaN is a skipped benchmark, and None a failed one.
        (ERROR, 2.0, nan, True),
        (ERROR, 2.0, None, True),
        (ERROR, nan, None, True),
        (ERROR, nan, nan, False),
        (ERROR, nan, 2.0, False),
        (OVERFLOW, nan, 0, False),
        (OVERFLOW, nan, 5, True),
    ],
)
def test_regression_criteria(benchmark_id, before, after, is_regression):
    base, head = {benchmark_id: StoredValue(before)}, {benchmark_id: StoredValue(after)}
    assert find_regressions(base, head) == [benchmark_id] * is_regression


def test_run_with_a_coverage_gap_does_not_pass():
    assert not list(find_coverage_gaps(VALID_RESULTS))
    assert list(find_coverage_gaps({}))
    assert list(find_coverage_gaps(VALID_RESULTS | {CONTROL: StoredValue(0)}))
    assert list(find_coverage_gaps(VALID_RESULTS | {OVERFLOW: StoredValue(nan)}))


def test_contrib_module_may_lack_a_dtype_but_must_be_measured():
    float16 = TEXTBOOK._replace(parameters=("forward", "float16", "contrib.textbook"))
    results = VALID_RESULTS | {float16: StoredValue(nan)}
    assert not list(find_coverage_gaps(results | {TEXTBOOK: StoredValue(0)}))
    assert list(find_coverage_gaps(results | {TEXTBOOK: StoredValue(nan)}))


class FakeWorker:
    """A benchmark's name is HEAD's slowdown on it. Each process has its own random bias."""

    def __init__(self, is_head, rng, bias_stddev):
        self.is_head, self.rng, self.bias_stddev = is_head, rng, bias_stddev

    def send_request(self, request, name=None):
        if request == "sample":
            return self.seconds * self.rng.lognormal(0, 0.05)
        slowdown = float(name) if self.is_head else 1
        self.seconds = self.rng.lognormal(0, self.bias_stddev) * slowdown
        return "ready"


def test_slowdown_is_distinguished_from_noise(monkeypatch):
    def simulate_verdicts(slowdown, bias_stddev, count):
        rng = np.random.default_rng(0)
        monkeypatch.setattr(
            paired,
            "start_worker",
            lambda is_head: nullcontext(FakeWorker(is_head, rng, bias_stddev)),
        )
        results = [PairedResult(str(slowdown)) for _ in range(count)]
        paired.run_paired_benchmarks([False, True], results, lambda text: None)
        return [result.verdict for result in results]

    assert set(simulate_verdicts(1.15, 0.03, 100)) == {"slower"}
    assert simulate_verdicts(1.10, 0.015, 100).count("slower") >= 95
    assert set(simulate_verdicts(1, 0.03, 300)) == {"ok"}
    assert "slower" not in simulate_verdicts(1, 0.3, 100)


def test_only_a_large_ratio_gets_the_extended_retest():
    def make_noisy_result(ratio):
        return PairedResult("", [(1, ratio), (1, ratio), (1, 0.6)] * (paired.MAX_RETEST_PAIRS // 3))

    assert make_noisy_result(1.06).is_finished and not make_noisy_result(1.18).is_finished


def run_scripted_pairs(monkeypatch, ratios_by_name):
    """Run benchmarks whose ratios repeat. Return the results, and the names in measured order."""
    names = []

    def add_fake_pair(result, *workers):
        ratios = ratios_by_name[result.name]
        result.pairs.append((1, ratios[len(result.pairs) % len(ratios)]))
        names.append(result.name)

    monkeypatch.setattr(paired, "start_worker", nullcontext)
    monkeypatch.setattr(paired, "_measure_pair", add_fake_pair)
    results = [*map(PairedResult, ratios_by_name)]
    paired.run_paired_benchmarks([0, 1], results, lambda text: None)
    return results, names


def test_timeout_applies_only_after_two_batches(monkeypatch):
    monkeypatch.setattr(paired, "_TIMEOUT_SECONDS", -1)
    monkeypatch.setattr(paired, "_EXTENDED_TIMEOUT_SECONDS", -1)
    ratios = {"slower": [1.2], "suspected": [0.6, 1.2, 1.2], "noisy": [0.6, 1.08, 1.08]}
    results, _ = run_scripted_pairs(monkeypatch, ratios)
    outcomes = [(result.verdict, len(result.pairs)) for result in results]
    assert outcomes == [("slower", 10), ("unclear", 10), ("unclear", 10)]
    slower, suspected = gate.find_speed_failures(results)
    assert slower.startswith("slower takes 1.20") and "suspected is unclear at 1.20" in suspected


def test_suspected_slowdown_gets_the_remaining_time_first(monkeypatch):
    ratios = {"noisy": [0.6, 1.08, 1.08], "suspected": [0.6, 1.2, 0.6, 1.2, 1.2]}
    _, names = run_scripted_pairs(monkeypatch, ratios)
    assert names[20:] == ["suspected"] * 50 + ["noisy"] * 20


def test_identical_code_passes_when_the_ordinary_timeout_has_passed(monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(
        paired, "start_worker", lambda is_head: nullcontext(FakeWorker(is_head, rng, 0.15))
    )
    monkeypatch.setattr(paired, "_TIMEOUT_SECONDS", -1)

    def count_failures():
        results = [PairedResult("1") for _ in range(200)]
        paired.run_paired_benchmarks([False, True], results, lambda text: None)
        return len([*gate.find_speed_failures(results)])

    assert count_failures() == 0
    monkeypatch.setattr(paired, "_EXTENDED_TIMEOUT_SECONDS", -1)
    assert count_failures() > 0


def test_slowdown_is_retested_before_it_fails():
    result = PairedResult("", [(1, 2.0)] * paired.PAIR_BATCH_SIZE)
    assert result.verdict == "unclear"
    result.pairs *= 2
    assert result.verdict == "slower"


@pytest.mark.parametrize(
    ("setup_statuses", "verdict"),
    [
        (("ready", "skipped"), "broken"),
        (("skipped", "TypeError: no"), "broken"),
        (("skipped", "ready"), "added"),
        (("skipped", "skipped"), "skipped"),
    ],
)
def test_verdict_when_a_revision_cannot_run_the_benchmark(setup_statuses, verdict):
    assert PairedResult("", setup_statuses=setup_statuses).verdict == verdict


def test_real_workers_time_the_asv_benchmarks(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(paired, "MAX_PAIRS", 1)
    with paired.start_worker(sys.executable) as worker:
        gated = {
            name for name in worker.send_request("list") if re.search(gate.SPEED_PATTERN, name)
        }
    for function in FUNCTIONS:
        assert any(f"({function!r}, '32 x 10 float32', 'numba')" in name for name in gated)
    names = [
        "speed.Workloads.time_softmax('1 x 3 float32', 'contrib.textbook')",
        "speed.NewShapes.track_mean_time('softmax, a row growing to 5000')",
        "speed.Functions.time_call('entropy', '32 x 10 float32', 'contrib.textbook')",
    ]
    assert set(names) <= gated
    results = [*map(PairedResult, names)]
    paired.run_paired_benchmarks([sys.executable] * 2, results, lambda text: None)
    assert [len(result.pairs) for result in results] == [1, 1, 0]
    assert results[0].ratio > 0 and results[2].verdict == "skipped"


def test_error_in_a_shallow_clone_says_how_to_deepen_it(workspace, monkeypatch, capsys):
    run_git("init", "-q", "full")
    for _ in range(2):
        run_git("-C", "full", "commit", "--allow-empty", "-qm.")
    run_git("clone", "-q", "--depth=1", (workspace / "full").as_uri(), "shallow")
    monkeypatch.chdir("shallow")
    with pytest.raises(SystemExit):
        gate.main(["HEAD~1"])
    assert "git fetch --unshallow" in capsys.readouterr().err


def test_packages_of_an_earlier_commit_are_removed():
    installed = {"pip": "26", "numba": "0.68.0", "tbb": "2023", "numpy": "2.5"}
    required = {"numba": "0.68.1", "numpy": "2.5", "rich": "15"}
    assert install.plan_changes(installed, required) == (["tbb"], ["numba==0.68.1", "rich==15"])
