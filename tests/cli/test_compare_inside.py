"""`compare` on tensors and under `jax.jit`."""

import threading
from pathlib import Path

import pytest

from impls.bench.cases import forward_backward as autodiff_cases
from impls.bench.harness.names import FRAMEWORK_PEERS
from impls.bench.suites.ops import FRAMEWORK_OPS
from tests.bench.saved_results import read_entries

NAMES = {
    "torch": ["impls (tensors)", "impls (torch.compile)", "torch", "torch.compile", "oneDNN"],
    "jax": ["impls (jax.jit)", "jax.nn", "jax.nn (custom JVP)"],
}


@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.usefixtures("no_torch_compile")
def test_only_the_implementations_of_the_framework_run(run_cli, framework, axis):
    output = run_cli("compare", "x.npy", "--axis", axis, "--inside", framework, "--json=out.json")
    comparisons, names = read_entries(), NAMES[framework]
    assert [list(entries) for entries in comparisons] == [names] * len(FRAMEWORK_OPS)
    for entries in comparisons:
        assert {entry["status"] for entry in entries.values()} <= {"ok", "skipped"}
        assert all(entries[name]["median"] for name in names[:-1])
    assert any(entries[names[-1]]["median"] for entries in comparisons)  # it has only one op
    assert "winner" not in output.lower()
    assert run_cli("report", "out.json", "--json=copy.json", "--html=page.html").endswith(output)
    assert Path("copy.json").read_text() == Path("out.json").read_text()


@pytest.mark.usefixtures("installed_peers", "no_torch_compile")
def test_peers_adds_the_gradient_ops_without_affecting_the_winner(run_cli):
    output = run_cli("compare", "x.npy", "--peers", "--backend=numba", "--json=out.json")
    forward, forward_backward, loss = read_entries()
    assert set(forward_backward) == {*NAMES["torch"], *NAMES["jax"]} < set(forward) <= set(loss)
    assert forward["oneDNN"]["status"] == "ok"
    assert "Winner: numba, fastest on 2 of 2" in output
    assert all(f"{name}: its time" in output for name in FRAMEWORK_PEERS)


@pytest.mark.usefixtures("no_torch_compile")
def test_each_backward_pass_has_correct_peers(run_cli, framework):
    ops = [f"--op={op}" for op in autodiff_cases.OPS[1:]]
    run_cli("compare", "x.npy", "--axis=0", "--inside", framework, *ops, "--json=out.json")
    names = NAMES[framework]
    statuses = [[entry["status"] for entry in entries.values()] for entries in read_entries()]
    assert statuses == [["ok"] * (len(names) - 1) + ["skipped"]] * len(ops)


def test_torch_compile_runs_the_backward_pass_and_leaves_no_thread(run_cli):
    initial_threads = set(threading.enumerate())
    run_cli("compare", "x.npy", "--inside=torch", "--op=softmax_and_vjp", "--json=out.json")
    [entries] = read_entries()
    assert entries["impls (torch.compile)"]["status"] == entries["torch.compile"]["status"] == "ok"
    assert set(threading.enumerate()) <= initial_threads


@pytest.mark.usefixtures("no_torch_compile")
def test_wrong_gradient_is_not_timed_and_gives_status_1(run_cli, framework, halve_gradient):
    halve_gradient("softmax")
    output = run_cli("compare", "x.npy", "--inside", framework, "--json=out.json", status=1)
    name = NAMES[framework][0]
    forward, forward_backward, _ = (entries[name] for entries in read_entries())
    assert forward["status"] == "ok"
    assert (forward_backward["status"], forward_backward["median"]) == ("wrong", None)
    assert f"{name} wrong on x.npy, softmax_and_vjp" in output


@pytest.mark.parametrize("option", ["--backend=numba", "--op=fit", "--chart=chart.svg"])
def test_conflicting_option_gives_a_one_line_error(run_cli, option):
    [line] = run_cli("compare", "x.npy", "--inside=jax", option, status=2).splitlines()
    assert "--inside" in line
