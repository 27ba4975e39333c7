"""`compare --calls`."""

from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pytest

import impls
from impls.bench.cases import calls, shape_sequences
from tests.bench.saved_results import read_entries, read_json


@pytest.fixture(autouse=True)
def small_suite(monkeypatch):
    monkeypatch.setattr(calls, "SHAPES", {"small": (6, 5)})
    sequence = shape_sequences.ShapeSequence("middling", [(2, 5), (3, 5), (4, 5)], [(5, 5)])
    monkeypatch.setattr(shape_sequences, "SEQUENCES", {"a short sequence": lambda: sequence})


def compute_speedup(entries):
    peers = [entry for entry in entries.values() if entry["kind"] == "peer" and entry["median"]]
    return min(peer["median"] for peer in peers) / entries["impls"]["median"]


@pytest.mark.usefixtures("installed_peers")
def test_every_call_is_checked_and_timed_against_a_peer(run_cli):
    output = run_cli("compare", "--calls", "--json=out.json")
    comparisons = read_entries("calls")
    assert len(comparisons) == len(calls.CALLS) + 1
    statuses = {entry["status"] for entries in comparisons for entry in entries.values()}
    assert statuses == {"ok", "skipped"}
    speedups = [*map(compute_speedup, comparisons)]
    [summary] = [line.split() for line in output.splitlines() if line.startswith("Over all")]
    assert float(summary[4].rstrip("x.")) == pytest.approx(geometric_mean(speedups), rel=0.06)
    assert float(summary[7].rstrip("x")) == pytest.approx(min(speedups), rel=0.06)
    assert run_cli("report", "out.json", "--json=copy.json", "--html=page.html").endswith(output)
    assert Path("copy.json").read_text() == Path("out.json").read_text()
    assert all(name in Path("page.html").read_text("utf-8") for name in calls.CALLS)
    # Every key that the first release requires is present.
    report = read_json("out.json")
    assert report["format"] == 1
    assert [report[key] for key in ("comparisons", "sizes", "accuracy", "overflow")] == [[]] * 4


def test_wrong_call_is_not_timed_and_gives_status_1(run_cli, monkeypatch):
    monkeypatch.setattr(impls, "softmax", lambda x, **options: np.zeros_like(x))
    monkeypatch.setattr(calls, "CALLS", {"plain": calls.CALLS["softmax, axis=None"]})
    output = run_cli("compare", "--calls", "--json=out.json", status=1)
    results = [entries["impls"] for entries in read_entries("calls")]
    assert [(entry["status"], entry["median"]) for entry in results] == [("wrong", None)] * 2
    assert "impls wrong on plain" in output


def test_op_filters_the_calls(run_cli):
    run_cli("compare", "--calls", "--op=log_softmax_vjp", "--json=out.json")
    assert len(read_entries("calls")) == 1
    assert "no call of log_softmax" in run_cli("compare", "--calls", "--op=log_softmax", status=2)
    assert "--backend" in run_cli("compare", "--calls", "--backend=numpy", status=2)
