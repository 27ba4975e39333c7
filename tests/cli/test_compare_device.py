"""`compare --device` and `--threads`, and the script behind `make bench-gpu`, on the CPU."""

import subprocess
import sys
from itertools import groupby
from pathlib import Path

import numba
import pytest

import impls
from impls.bench.cases.device import LINEAR_OP, OPS, SAMPLE_OP, make_device_case
from impls.bench.harness.names import ON_DEVICE, ON_DEVICE_WITH_AUTOGRAD
from impls.bench.harness.workload import Workload
from impls.bench.implementations import backends
from impls.bench.implementations import device as implementations
from impls.bench.suites import threads
from tests.bench.saved_results import read_entries
from tests.support import ROOT, make_environment

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("installed_peers", "no_torch_compile")

DRY_RUN = "compare", "--device=cpu", "--json=out.json"


def get_statuses(entries):
    return {name: entry["status"] for name, entry in entries.items()}


@pytest.mark.parametrize("op", OPS)
def test_every_implementation_matches_the_reference(run_cli, op):
    output = run_cli(*DRY_RUN, f"--op={op}", "--shape=6x4x5" if op == LINEAR_OP else "x.npy")
    [entries] = read_entries()
    assert entries.pop("liger", {"status": "skipped"})["status"] == "skipped"
    assert all(entry["status"] == "ok" and entry["median"] for entry in entries.values())
    assert {ON_DEVICE, "torch", "matrix products" if op == LINEAR_OP else "copy"} <= entries.keys()
    assert f"{ON_DEVICE}: {op}" in output


def test_workload_dtype_and_exclusions_select_a_subset(run_cli):
    excluded = [f"--exclude={name}" for name in (*implementations.JAX_NAMES, "liger", "copy")]
    output = run_cli(*DRY_RUN, "--workload=launch", "--op=softmax", "--dtype=float64", *excluded)
    assert [list(entries) for entries in read_entries()] == [[ON_DEVICE, "torch", "torch.compile"]]
    assert "launch, 8 x 1024 float64" in output


def test_failing_peer_is_reported_and_the_others_are_timed(run_cli, monkeypatch):
    monkeypatch.setattr(implementations, "_sample_by_sorting", lambda x, uniforms: 1 / 0)
    output = run_cli(*DRY_RUN, "x.npy", f"--op={SAMPLE_OP}")
    assert get_statuses(read_entries()[0]) == {ON_DEVICE: "ok", "torch": "failed", "copy": "ok"}
    assert "ZeroDivisionError" in output


@pytest.mark.parametrize("select_index", [lambda x: x.argmin(-1), lambda x: x.argmax(-1) - 5])
def test_draw_outside_the_nucleus_is_wrong(run_cli, monkeypatch, select_index):
    monkeypatch.setattr(impls, "sample", lambda x, uniforms, top_p: select_index(x))
    run_cli(*DRY_RUN, "x.npy", f"--op={SAMPLE_OP}", status=1)
    assert get_statuses(read_entries()[0])[ON_DEVICE] == "wrong"


@pytest.mark.parametrize(
    ("function_name", "shape", "name"),
    [
        ("cross_entropy", "6x5", ON_DEVICE_WITH_AUTOGRAD),
        ("linear_cross_entropy", "6x4x5", ON_DEVICE),
    ],
)
def test_wrong_gradient_is_not_timed(run_cli, halve_gradient, function_name, shape, name):
    halve_gradient(function_name)
    options = f"--op={function_name}_and_grad", f"--shape={shape}", "--dtype=bfloat16"
    run_cli(*DRY_RUN, *options, *(f"--exclude={n}" for n in implementations.JAX_NAMES), status=1)
    entry = read_entries()[0][name]
    assert (entry["status"], entry["median"]) == ("wrong", None)


def test_consecutive_calls_read_different_memory(run_cli, monkeypatch):
    addresses = []

    def record_address(x):
        addresses.append(x.data_ptr())
        return x.softmax(-1)

    monkeypatch.setattr(impls, "softmax", record_address)
    run_cli(*DRY_RUN, "x.npy", "--op=softmax")
    assert addresses[0] != addresses[1] and addresses[0] == addresses[2]


def test_results_are_written_before_the_run_ends(run_cli, monkeypatch):
    def fail_on_second_case(op, shape, dtype, device):
        if shape == (3, 4):
            raise MemoryError("out of memory")
        return make_device_case(op, shape, dtype, device)

    monkeypatch.setattr("impls.bench.cases.device.make_device_case", fail_on_second_case)
    run_cli(*DRY_RUN, f"--op={SAMPLE_OP}", "--shape=2x4", "--shape=3x4", status=2)
    assert "2 x 4 float32" in run_cli("report", "out.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device=cpu", "--op=fit"], "has no --op fit"),
        (["--device=cpu", "x.npy", "--axis=0"], "only the last axis"),
        (["--device=cpu", f"--op={LINEAR_OP}", "--shape=2x3"], "ROWSxFEATURESxCLASSES"),
        (["--device=gpu"], "no CUDA device"),
        (["--workload=rows"], "need --device"),
        (["--threads", "--peers"], "takes no --peers"),
    ],
)
def test_invalid_options_give_a_one_line_error(run_cli, monkeypatch, options, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    [line] = run_cli("compare", *options, status=2).splitlines()
    assert message in line


def test_each_thread_count_applies_only_to_its_own_calls(run_cli, monkeypatch):
    thread_counts, initial_count = [], numba.get_num_threads()
    numpy_backend = impls.backend("numpy")

    class RecordingBackend:
        def softmax(x, axis):
            thread_counts.append(numba.get_num_threads())
            return numpy_backend.softmax(x, axis)

    monkeypatch.setattr(backends, "load_backend", lambda name: RecordingBackend)
    monkeypatch.setattr(threads, "WORKLOADS", [Workload((2, 3))])
    output = run_cli("compare", "--threads", "--op=softmax", "--json=out.json")
    counts = [int(name.split()[1]) for name in read_entries()[0] if name != "copy"]
    assert [count for count, _ in groupby(thread_counts)] in (counts * 2, [1])
    assert numba.get_num_threads() == initial_count and "Thread scaling" in output


@pytest.mark.usefixtures("workspace")
@pytest.mark.parametrize(
    ("timeout", "status", "expected"), [(400, 0, "4 x 50257 float32"), (0, 1, "sampling timed out")]
)
def test_script_reports_each_part(timeout, status, expected):
    command = [sys.executable, ROOT / "scripts/bench_gpu.py", "--output=results", "--device=cpu"]
    process = subprocess.run(
        [*command, "--parts=sampling", f"--timeout={timeout}"],
        env=make_environment(),
        capture_output=True,
        text=True,
    )
    assert process.returncode == status and expected in process.stdout
    assert Path("results/sampling.json").exists() == (status == 0)
