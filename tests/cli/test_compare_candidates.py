"""`compare --candidate`."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest

from impls.bench.conformance import verdicts
from tests.bench.saved_results import read_entries, read_json

NAIVE = "candidates:naive_softmax"


@pytest.fixture(autouse=True)
def quick_verdicts(monkeypatch):
    monkeypatch.setattr(verdicts, "SETTINGS", replace(verdicts.SETTINGS, is_quick=True))


@pytest.fixture
def run_compare(run_cli, user_modules):
    return partial(run_cli, "compare", "x.npy", "--backend=python", "--json=out.json")


def test_candidates_are_checked_before_they_are_ranked(run_compare):
    expected = {"overwrite_input": "wrong", "shifted_softmax": "ok", "naive_softmax": "wrong"}
    expected |= {"return_uniform": "wrong", "return_wrong_shape": "wrong"}
    expected |= dict.fromkeys(["raise_error", "exit_process", "absent"], "failed")
    output = run_compare(*(f"--candidate=candidates:{name}" for name in expected), status=1)
    [entries] = read_entries()
    assert {name: entries[f"candidates:{name}"]["status"] for name in expected} == expected
    timed = [name for name, entry in entries.items() if entry["median"]]
    assert timed == ["python", "candidates:shifted_softmax"]
    assert "RuntimeError: [red]broken" in output
    overflow = {result["name"]: result for result in read_json("out.json")["overflow"]}
    assert overflow[NAIVE]["highest"] == pytest.approx(87.86, abs=0.01)


@pytest.mark.parametrize(
    "op",
    [
        "softmax",
        "softmax+temperature",
        "log_softmax",
        "logsumexp",
        "jacobian",
        "cross_entropy",
        "cross_entropy_and_grad",
    ],
)
def test_overflowing_candidate_is_unranked_in_compare_and_report(run_compare, run_cli, op):
    reference = f"candidates:naive_{op.partition('+')[0]}"
    compare_output = run_compare(f"--op={op}", f"--candidate={reference}", status=1)
    entry = read_entries()[0][reference]
    assert entry["median"] is None and entry["status"] == "wrong"
    for output in (compare_output, run_cli("report", "out.json", status=1)):
        assert f"fails `check {reference} --op {op} --dtype float32`" in output
        assert "Winner: python" in output and "from candidates" not in output


def test_overflowing_candidate_is_unranked_even_if_saved_as_the_winner(run_compare, run_cli):
    run_compare(f"--candidate={NAIVE}", status=1)
    report = read_json("out.json")
    report["comparisons"][0]["entries"][1].update(status="ok", note="", median=1e-9)
    Path("out.json").write_text(json.dumps(report))
    assert "Winner: python" in run_cli("report", "out.json", status=1)


def test_candidate_implements_only_the_function_of_the_first_op(run_compare):
    reference, ops = "candidates:shifted_softmax", ["softmax", "logsumexp", "softmax+temperature"]
    run_compare(f"--candidate={reference}", *(f"--op={op}" for op in ops))
    assert [entries[reference]["status"] for entries in read_entries()] == ["ok", "skipped", "ok"]


def test_naive_formula_is_correct_as_naive_softmax(run_compare):
    run_compare("--op=naive_softmax", f"--candidate={NAIVE}")
    assert read_entries()[0][NAIVE]["status"] == "ok"


@pytest.mark.parametrize("option", ["--op=fit", "--device=cpu"])
def test_candidate_is_never_silently_ignored(run_compare, option):
    assert "--candidate" in run_compare(option, f"--candidate={NAIVE}", status=2)


@pytest.mark.parametrize("name", ["softmax_cached_by_id", "softmax_cached_by_shape"])
def test_caching_candidate_is_not_ranked(run_compare, name):
    output = run_compare(f"--candidate=faulty_softmax:{name}", status=1)
    assert "and is not ranked" in output and "Winner: python" in output


def test_candidate_is_checked_again_after_timing(run_compare):
    source = "from itertools import count\nfrom candidates import *\ncalls = count()\n"
    source += "def f(x):\n    return shifted_softmax(x) * (x.shape != (6, 5) or not next(calls))"
    Path("correct_once.py").write_text(source)
    assert "not after being timed" in run_compare("--candidate=correct_once:f", status=1)


def test_candidate_that_fails_only_on_other_shapes_is_not_ranked(run_compare, monkeypatch):
    monkeypatch.setattr(verdicts, "SETTINGS", replace(verdicts.SETTINGS, is_quick=False))
    source = (
        "from candidates import *\ndef f(x):\n    return shifted_softmax(x) * (x.shape[1] != 256)"
    )
    Path("one_length.py").write_text(source)
    assert "(row lengths), and is not ranked" in run_compare("--candidate=one_length:f", status=1)


def test_candidate_that_crashes_does_not_end_the_comparison(run_compare):
    Path("crash.py").write_text("import ctypes\ndef f(x):\n    ctypes.string_at(0)")
    assert "Winner: python" in run_compare("--candidate=crash:f", status=1)


@pytest.mark.parametrize(
    ("op", "dtype", "name"),
    [
        ("cross_entropy", "float32", "compute_row_losses"),
        ("softmax", "float64", "softmax_in_float32"),
        ("sample", "float32", "sample_by_gumbel_max"),
    ],
)
@pytest.mark.usefixtures("user_modules")
def test_candidate_that_check_accepts_is_ranked(run_cli, op, dtype, name):
    options = "--shape=6x5", "--backend=numpy", f"--op={op}", f"--dtype={dtype}", "--json=out.json"
    run_cli("compare", *options, f"--candidate=candidates:{name}")
    assert read_entries()[0][f"candidates:{name}"]["median"]


def test_contrib_module_can_win_and_is_omitted_for_an_op_that_it_lacks(run_cli):
    arguments = ["compare", "x.npy", "--backend=contrib.textbook"]
    assert "from impls.contrib.textbook import softmax" in run_cli(*arguments)
    assert "textbook" not in run_cli(*arguments, "--backend=numpy", "--op=entropy")
