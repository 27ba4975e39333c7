"""Every command that takes a candidate accepts a file path in place of a module name."""

import sys
from pathlib import Path

import pytest

from impls.bench.harness.results import Comparison, Measurement, Report
from impls.bench.reports import summary
from tests.bench.saved_results import read_entries
from tests.cli.test_compare_candidates import quick_verdicts  # noqa: F401
from tests.support import run_python

SOFTMAX = """
import numpy as np

def softmax(x):
    terms = np.exp(x - x.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)
"""
UNIFORM = "def softmax(x):\n    return x * 0 + 1 / x.shape[-1]\n"

FILES = {
    "work/mine.py": SOFTMAX,
    "work/sub/mine.py": SOFTMAX,
    "work/sub/relative.py": "from .mine import softmax",
    "work/src/kernels/__init__.py": "from kernels.core import softmax",
    "work/src/kernels/core.py": SOFTMAX,
    "work/src/kernels/api.py": "from .core import softmax",
    "home/mine.py": SOFTMAX,
    "other/mine.py": SOFTMAX,
    "other/random.py": SOFTMAX,
    "other/sibling.py": "from mine import softmax",
    "my project-1.0/fast-softmax.v2.py": SOFTMAX,
    "run 12:30/mine.py": SOFTMAX,
}
REFERENCES = [
    "{root}/other/mine.py:softmax",
    "{root}/other/mine.py::softmax",
    "{root}/other/mine:softmax",
    "{root}/other/random.py:softmax",
    "{root}/other/sibling.py:softmax",
    "{root}/my project-1.0/fast-softmax.v2.py:softmax",
    "{root}/run 12:30/mine.py:softmax",
    "../other/mine.py:softmax",
    "~/mine.py:softmax",
    "mine.py:softmax",
    "./mine.py:softmax",
    "sub/mine.py:softmax",
    "sub/relative.py:softmax",
    "src/kernels/api.py:softmax",
    "src/kernels/:softmax",
]


def write_files(root, sources):
    for name, source in sources.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(source)


@pytest.fixture(autouse=True)
def root(workspace, monkeypatch):
    """A directory tree of candidates, with `work` as the working directory."""
    write_files(workspace, FILES)
    monkeypatch.chdir(workspace / "work")
    monkeypatch.setenv("HOME", str(workspace / "home"))
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    known_modules = set(sys.modules)
    yield workspace
    for name in set(sys.modules) - known_modules:
        if name.partition(".")[0] in ("mine", "sub", "kernels", "sibling", "helper"):
            del sys.modules[name]


@pytest.mark.parametrize(
    "reference", [*REFERENCES, "{root}/other/mine.py", "{root}/run 12:30/mine.py"]
)
def test_check_accepts_a_path(run_cli, root, reference):
    output = run_cli("check", reference.format(root=root), "--dtype=float32", "--shape=7x3")
    assert "PASS: " in output


@pytest.mark.parametrize("reference", REFERENCES[::4])
def test_compare_accepts_a_path(run_cli, root, reference):
    reference = reference.format(root=root)
    options = "--shape=6x5", "--backend=numpy", "--json=out.json"
    run_cli("compare", *options, f"--candidate={reference}")
    assert read_entries()[0][reference]["status"] == "ok"


def test_overflow_accepts_a_path(run_cli, root):
    reference = f"{root}/other/mine.py:softmax"
    options = "--backend=numpy", "--dtype=float32", f"--candidate={reference}"
    assert reference in run_cli("overflow", *options)


@pytest.mark.parametrize("reference", REFERENCES)
def test_import_line_of_a_winning_path_runs(root, reference):
    winner = Measurement(reference.format(root=root), "candidate", median=1.0)
    report = Report({}, [Comparison("softmax", "", [1, 3], "float32", -1, 0, [winner])])
    line = summary.format_verdict(report).splitlines()[-1].strip()
    assert run_python(f"{line}\nimport numpy\nprint(softmax(numpy.zeros(2)))") == "[0.5 0.5]\n"


def test_equal_module_names_in_two_directories_stay_distinct(run_cli, root):
    for directory, source in (("old", SOFTMAX), ("new", UNIFORM)):
        write_files(root / directory, {"mine.py": "from helper import *", "helper.py": source})
    references = [f"../{directory}/mine.py:softmax" for directory in ("old", "new")]
    options = [f"--candidate={reference}" for reference in references]
    run_cli("compare", "--shape=6x5", "--backend=numpy", "--json=out.json", *options, status=1)
    assert [read_entries()[0][reference]["status"] for reference in references] == ["ok", "wrong"]


def test_missing_file_is_named(run_cli, root):
    path = Path(root, "other", "absent.py")
    [line] = run_cli("check", f"{path}:softmax", status=2).splitlines()
    assert f"{path} does not exist" in line
