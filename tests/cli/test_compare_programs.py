"""`compare --programs`, on minimal models."""

from pathlib import Path

import pytest

from impls.bench.programs import hmm, models
from tests.bench.saved_results import read_entries


@pytest.fixture(autouse=True)
def minimal_programs(monkeypatch, no_torch_compile):
    decoder = models.make_decoder((2, 5, 8), head_count=2, block_count=1, class_count=7)
    monkeypatch.setitem(models.MODELS, "attention", decoder)
    monkeypatch.setitem(models.MODELS, "mlp", models.make_mlp(6, 4, 3, 10))
    monkeypatch.setattr(hmm, "STATE_COUNTS", (3,))


def get_statuses(entries, kind):
    return {entry["status"] for entry in entries.values() if entry["kind"] == kind}


def test_training_gives_the_same_losses_with_impls_and_without(run_cli, framework):
    arguments = "--programs", "attention", "mlp", "--inside", framework, "--json=out.json"
    output = run_cli("compare", *arguments)
    attention, mlp = read_entries("programs")
    for entries in (attention, mlp):
        assert get_statuses(entries, "backend") == get_statuses(entries, "peer") == {"ok"}
        assert all(entry["median"] for entry in entries.values())
    assert run_cli("report", "out.json", "--json=copy.json", "--html=page.html").endswith(output)
    assert Path("copy.json").read_text() == Path("out.json").read_text()
    assert "Whole programs" in Path("page.html").read_text("utf-8")


@pytest.mark.parametrize(("name", "function"), [("attention", "softmax"), ("mlp", "cross_entropy")])
def test_wrong_gradient_changes_the_loss(run_cli, framework, halve_gradient, name, function):
    halve_gradient(function)
    run_cli("compare", "--programs", name, "--inside", framework, "--json=out.json", status=1)
    [entries] = read_entries("programs")
    assert (get_statuses(entries, "backend"), get_statuses(entries, "peer")) == ({"wrong"}, {"ok"})


def test_all_hmm_versions_give_the_same_likelihood(run_cli):
    run_cli("compare", "--programs", "hmm", "--json=out.json")
    [entries] = read_entries("programs")
    assert get_statuses(entries, "backend") == get_statuses(entries, "peer") == {"ok"}


def test_missing_framework_is_skipped_unless_requested(run_cli, mock_missing_packages):
    mock_missing_packages("torch", "jax", "optax")
    assert "no program" in run_cli("compare", "--programs", "mlp", status=2)
    assert "pip install torch" in run_cli("compare", "--programs", "--inside=torch", status=2)
