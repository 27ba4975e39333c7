import os
import pickle
import signal
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import impls
from impls.bench.cases import linear, shapes
from impls.bench.harness.load import LoadMeter
from impls.bench.harness.names import FRAMEWORK_PEERS
from impls.bench.harness.workload import Workload
from impls.bench.implementations.backends import list_cpu_backends
from impls.bench.implementations.registry import CONTRIB_NAMES
from impls.testing import OPS
from tests.bench.saved_results import read_entries
from tests.support import make_random_logits


def read_statuses():
    return {entry["status"] for entries in read_entries() for entry in entries.values()}


def test_last_line_imports_the_winner(run_cli):
    output = run_cli("compare", "x.npy", "--json", "out.json")
    [entries] = read_entries()
    assert list(entries) == [*list_cpu_backends(), *CONTRIB_NAMES]
    assert all(entry["status"] == "ok" and entry["first_call"] > 0 for entry in entries.values())
    namespace = {}
    exec(output.splitlines()[-1].strip(), namespace)
    winner = min(entries, key=lambda name: entries[name]["median"])
    module = import_module(f"impls.{winner}") if winner in CONTRIB_NAMES else impls.backend(winner)
    assert namespace["softmax"] == module.softmax


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, -1])
def test_every_op_is_checked_and_correct(run_cli, axis):
    run_cli("compare", "x.npy", "--axis", axis, "--json", "out.json", *(f"--op={op}" for op in OPS))
    comparisons = read_entries()
    assert len(comparisons) == len(OPS)
    for entries in comparisons:
        assert {entries[name]["status"] for name in entries.keys() - CONTRIB_NAMES} == {"ok"}
    assert "jit(jax.grad)" in comparisons[OPS.index("cross_entropy_and_grad")]


def test_shape_option(run_cli):
    options = "--axis=1", "--dtype=float64", "--backend=numpy"
    output = run_cli("compare", "--shape=2x3x4", "--shape=5 x 2", *options)
    assert "softmax: 2 x 3 x 4 float64, axis 1" in output and "softmax: 5 x 2 float64" in output
    assert "out of range" in run_cli("compare", "--shape=5", *options, status=2)


def test_dtype_filters_the_grid(run_cli, monkeypatch):
    monkeypatch.setattr(shapes, "GRID", [Workload((2, 3)), Workload((4, 5), "float64")])
    output = run_cli("compare", "--grid", "--dtype=float64", "--backend=numpy")
    assert "4 x 5 float64" in output and "2 x 3" not in output


def test_fit(run_cli):
    run_cli("compare", "--op=fit", "--workload=breast-cancer", "--backend=numba", "--json=out.json")
    [entries] = read_entries()
    assert read_statuses() == {"ok"}
    default_tol = 1e-4
    assert entries["numba"]["error"] <= entries["scikit-learn"]["error"] * (1 + default_tol)


def test_gpu_backend_is_omitted_by_default(run_cli, monkeypatch):
    monkeypatch.setattr(impls.backends, "CPU_NAMES", ("numpy",))
    run_cli("compare", "x.npy", "--json=out.json")
    assert list(read_entries()[0]) == ["numpy", *CONTRIB_NAMES]
    assert "numba" not in run_cli("show", "1", "2")
    assert impls.fastest(np.ones((2, 3))) is impls.backend("numpy")


def test_load_is_stored_and_warned_about(run_cli, monkeypatch):
    monkeypatch.setattr(LoadMeter, "read_load", lambda meter: 0.5)
    output = run_cli("compare", "x.npy", "--backend=numpy", "--json=out.json")
    assert "Warning: the machine was loaded" in output and "page faults" in output
    assert "took up to 50%" in run_cli("report", "out.json", "--html=page.html")
    assert "took up to 50%" in Path("page.html").read_text()


def test_python_backend_is_skipped_with_a_note_on_large_input(run_cli):
    output = run_cli("compare", "--workload=vocabulary", "--backend=python", "--backend=numpy")
    assert "python skipped: too slow at this size" in output


@pytest.mark.parametrize(
    "x",
    [
        np.float32(3),
        np.arange(6, dtype=np.int8),
        make_random_logits((3, 4), ">f8").T,
        make_random_logits((2, 3, 4), np.float16),
        np.array([[np.nan, 0], [np.inf, 0], [-np.inf, -np.inf], [1e30, 0]]),
    ],
    ids=["scalar", "integers", "big-endian", "float16", "special"],
)
def test_unusual_arrays(run_cli, x):
    np.save("x.npy", x)
    run_cli("compare", "x.npy", "--json", "out.json")
    assert {read_entries()[0][name]["status"] for name in list_cpu_backends()} == {"ok"}


@pytest.mark.parametrize(
    "corrupt_file",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(pickle.dumps([1.0])),
        lambda path: np.save(path, np.array([{}], object)),
        lambda path: np.save(path, ["1"]),
        lambda path: np.save(path, [1j]),
        lambda path: np.save(path, np.zeros((0, 3))),
    ],
    ids=["missing", "empty", "truncated", "pickle", "objects", "strings", "complex", "no rows"],
)
def test_invalid_file_gives_a_one_line_error(run_cli, corrupt_file):
    corrupt_file(Path("x.npy"))
    [line] = run_cli("compare", "x.npy", status=2).splitlines()
    assert "x.npy" in line


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_must_hold_one_array(run_cli, save):
    save("one.npz", logits=make_random_logits((7, 2)))
    assert "one.npz, 7 x 2 float32" in run_cli("compare", "one.npz", "--backend=numpy")
    save("two.npz", logits=make_random_logits(3), labels=[1])
    assert "several arrays: logits, labels" in run_cli("compare", "two.npz", status=2)


def write_like_torch_save(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x/data.pkl", pickle.dumps([1.0]))


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: path.write_text("1.0,2.0\n3.0,4.0\n"),
        lambda path: path.write_bytes(b"\x89HDF\r\n\x1a\n"),
        write_like_torch_save,
    ],
    ids=["csv", "hdf5", "pytorch"],
)
def test_error_for_another_file_format_suggests_numpy_save(run_cli, write_file):
    write_file(Path("logits"))
    message = run_cli("compare", "logits", status=2)
    assert "numpy.save(" in message and "magic" not in message and "pickle" not in message


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--axis=2", "out of range"),
        ("--dtype=float64", "dtype of its own"),
        ("--op=softmax_and_vjp", "needs --peers or --inside"),
        ("--backend=cuda", "unknown backend"),
        ("--json=x.npy", "overwritten"),
        ("--html=nowhere/out.html", "cannot write"),
    ],
)
def test_invalid_option_gives_a_one_line_error_and_keeps_the_input(run_cli, option, message):
    [line] = run_cli("compare", "x.npy", option, status=2).splitlines()
    assert message in line
    np.testing.assert_array_equal(np.load("x.npy"), make_random_logits((6, 5)))


@pytest.mark.slow
@pytest.mark.usefixtures("installed_peers", "no_torch_compile")
def test_peers(run_cli):
    # The peers lose too many digits on nearly equal rows.
    ops = [f"--op={op}" for op in OPS if op != "kl_divergence+close"]
    run_cli("compare", "x.npy", "--peers", "--backend=numba", "--json=out.json", *ops)
    assert read_statuses() == {"ok", "skipped"}
    for entries in read_entries():
        assert {entries[name]["status"] for name in FRAMEWORK_PEERS} == {"ok"}


@pytest.mark.parametrize(
    ("option", "packages"),
    [
        ("--peers", "scipy optax"),
        ("--inside=torch", "torch"),
        ("--dtype=bfloat16", "ml_dtypes"),
        ("--html=page.html", "matplotlib"),
    ],
)
def test_missing_packages_are_named(run_cli, mock_missing_packages, option, packages):
    mock_missing_packages(*packages.split())
    assert run_cli("compare", option, status=2).rstrip().endswith(f"pip install {packages}")


@pytest.mark.slow
@pytest.mark.usefixtures("workspace")
def test_sigint_exits_without_a_traceback_or_an_output_file():
    command = [sys.executable, "-m", "impls.cli", "compare", "--grid", "--json", "out.json"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any("Timing" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == -signal.SIGINT
    assert os.listdir() == ["x.npy"]


def test_linear_functions(run_cli):
    ops = [f"--op={op}" for op in linear.OPS if op not in linear.AUTODIFF_OPS]
    run_cli("compare", *ops, "--shape=20x8x5", "--shape=4x8x5", "--json=out.json")
    assert len(read_entries()) == 2 * len(ops)
    assert read_statuses() == {"ok"}


@pytest.mark.usefixtures("no_torch_compile")
def test_linear_functions_inside_a_framework(run_cli, framework):
    ops = [f"--op={op}" for op in linear.OPS]
    run_cli("compare", *ops, "--shape=4x8x5", "--inside", framework, "--json=out.json")
    for op, entries in zip(linear.OPS, read_entries(), strict=True):
        has_chunked_peers = op.startswith(linear.LOSS_OP) and not op.endswith("+softcap")
        chunked_statuses = ["ok" if has_chunked_peers else "skipped"] * 2
        expected = ["ok"] * 4 + chunked_statuses if framework == "torch" else ["ok"] * 2
        assert [entry["status"] for entry in entries.values()] == expected, op


@pytest.mark.parametrize("op", ["entropy_and_vjp", "linear_log_probs_and_vjp"])
def test_a_backward_pass_needs_a_framework(run_cli, op):
    assert "needs --peers or --inside" in run_cli("compare", f"--op={op}", status=2)
