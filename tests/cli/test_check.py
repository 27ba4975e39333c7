import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from impls.bench.conformance.checks import Subject
from impls.bench.implementations.registry import CONTRIB_NAMES
from impls.testing import FUNCTIONS, linear, segments
from impls.testing.checks import causes
from tests.support import ROOT

TORCH_MODULE = """
import torch

def softmax(x, dim):
    terms = torch.exp(x - x.amax(dim, keepdim=True))
    return terms / terms.sum(dim, keepdim=True)

def log_softmax(x, dim):
    return torch.log(softmax(x, dim))
"""
C_MODULE = """
import ctypes
import numpy as np

rows = np.ctypeslib.ndpointer(np.float32, flags="C")
kernel = ctypes.CDLL("./kernels.so").softmax
kernel.argtypes = rows, rows, ctypes.c_size_t, ctypes.c_size_t

def softmax(x):
    x = np.ascontiguousarray(x, np.float32)
    y = np.empty_like(x)
    kernel(x, y, *x.shape)
    return y
"""
UNSAFE_MODULE = """
import ctypes, os, time
from faulty_softmax import softmax_correct

def make_softmax(action, min_length):
    return lambda x: action() if x.shape[-1] >= min_length else softmax_correct(x)

crash = make_softmax(lambda: ctypes.string_at(0), 50)
crash_at_once = make_softmax(lambda: ctypes.string_at(0), 0)
hang = make_softmax(lambda: time.sleep(1000), 50)
exit_process = make_softmax(lambda: os._exit(0), 0)
"""
CORRECT = "faulty_softmax:softmax_correct"
QUICK = "--quick", "--dtype=float32"


@pytest.fixture
def run_check(run_cli, user_modules):
    return partial(run_cli, "check")


def parse_statuses(output):
    """Return each check's status in each dtype."""
    rows = [line.strip().split("  ") for line in output.splitlines() if line.startswith(" ")]
    return {row[0]: [cell.strip() for cell in row[1:] if cell] for row in rows}


def test_backend_is_checked_with_its_gradients(run_check):
    ops = "--op=logsumexp", "--op=linear_cross_entropy"
    output = run_check("--backend=numpy", "--strict", *ops, *QUICK)
    assert "PASS: numpy as linear_cross_entropy, in float32, quick" in output
    assert "gradients not tested" not in output and "2 PASS, 0 FAIL, 0 ERROR" in output


def test_the_triton_backend_passes(run_check):
    output = run_check("--backend=triton", "--strict", "--op=logsumexp", *QUICK)
    assert "PASS: triton as logsumexp" in output and "gradients not tested" not in output


def test_backend_is_checked_for_every_function_by_default():
    assert set(Subject("numpy", is_backend=True).list_ops([])) == {
        *FUNCTIONS,
        *segments.FUNCTIONS,
        *linear.FUNCTIONS,
    }


@pytest.mark.parametrize("name", CONTRIB_NAMES)
def test_each_contrib_module_is_correct(run_check, name):
    assert (
        "PASS" in parse_statuses(run_check(f"--backend={name}", "--dtype=float32"))["row lengths"]
    )


def test_other_special_values_fail_only_with_strict(run_check):
    output = run_check(CORRECT, "--quick")
    statuses = parse_statuses(output)
    assert statuses["axes"] == ["PASS"] * 3 and statuses["special values"] == ["WARN"] * 3
    assert statuses["gradients"] == ["UNSUPPORTED"] * 3
    assert re.search(r"\d+ cases, longest row 50,257, most rows \d+, gradients not tested", output)
    assert f"FAIL: {CORRECT} as softmax" in run_check(CORRECT, "--strict", *QUICK, status=1)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_c_kernel_passes_at_the_precision_that_it_returns(run_check):
    source = ROOT / "tests/testing/kernels.c"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", "kernels.so", "-lm"], check=True)
    Path("in_c.py").write_text(C_MODULE)
    output = run_check("in_c", "--dtype=float64")
    assert "longest row 262,144, most rows 70,001" in output
    assert "It returns float32 for float64 input" in output


def test_triton_kernel_passes_in_the_interpreter(run_check, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    output = run_check(ROOT / "tests/testing/triton_softmax.py", "--shape=7x100", *QUICK)
    assert parse_statuses(output)["masked rows"] == ["PASS"]


def test_failure_shows_input_expected_and_actual_values(run_check):
    options = "--op=log_softmax", "--save=inputs", *QUICK
    output = run_check("faulty_softmax:log_of_softmax", *options, status=1)
    assert parse_statuses(output)["values"] == ["PASS"] and causes.UNDERFLOW in output
    assert re.search(r"input +log_softmax\(x=\[\[\S+, \S+\]\], axis=-1\)\n +1 x 2 float32", output)
    assert re.search(r"expected +\[\[.*\d\]\]\n +actual +\[\[.*-inf", output)
    assert np.load("inputs/log_softmax-overflow-float32.npz")["x"].tolist() == [[0, -1000]]


def test_each_function_of_a_torch_module_is_checked(run_check):
    Path("on_tensors.py").write_text(TORCH_MODULE)
    output = run_check("on_tensors.py", *QUICK, status=1)
    assert "PASS: on_tensors.py as softmax" in output and "1 PASS, 1 FAIL, 0 ERROR" in output


def test_shape_replaces_every_other_shape(run_check):
    source = "from faulty_softmax import *\ndef f(x):\n    return softmax_correct(x.reshape(3, 40))"
    Path("fixed.py").write_text(source)
    assert "longest row 40, most rows 3" in run_check("fixed:f", "--shape=3x40")


@pytest.mark.parametrize(
    ("name", "message", "min_length"),
    [
        ("crash", "It crashes with SIGSEGV.", 50),
        ("crash_at_once", "It crashes with SIGSEGV.", 3),
        ("hang", "It does not return within 3 s.", 50),
        ("exit_process", "It ends the process, with exit status 0.", 3),
    ],
)
def test_crash_or_hang_is_a_failure_with_its_input(run_check, name, message, min_length):
    Path("unsafe.py").write_text(UNSAFE_MODULE)
    output = run_check(f"unsafe:{name}", "--timeout=3", *QUICK, status=1)
    assert message in output and "The checks stopped" in output
    assert int(re.findall(r"\d+ x (\d+) float32", output)[0]) >= min_length


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent:softmax"], "absent cannot be imported"),
        (["faulty_softmax:absent"], "no function called absent"),
        (["faulty_softmax"], "faulty_softmax has no softmax"),
        (["candidates:raise_error"], "ERROR: candidates:raise_error cannot be called as softmax"),
        ([CORRECT, "--op=softmax", "--op=entropy"], "one function"),
        ([CORRECT, "--op=softmax+where"], "does not support softmax+where"),
        ([CORRECT, "--op=linear_cross_entropy", "--shape=4x5"], "rows x features x classes"),
        ([CORRECT, "--timeout=0"], "timeout must be above 0"),
        ([CORRECT, "--device=cuda"], "cuda"),
        (["--backend=contrib.absent"], "there is no contrib.absent"),
    ],
)
def test_invalid_arguments_give_a_one_line_error(run_check, monkeypatch, arguments, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert message in run_check(*arguments, status=2).splitlines()[-1]
