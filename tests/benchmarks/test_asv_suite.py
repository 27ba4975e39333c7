"""Run the asv suite on this checkout, without storing results."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from ast import literal_eval
from pathlib import Path

import jax

from impls.bench.asv.stored import BenchmarkId, find_run
from impls.bench.harness.names import is_contrib
from impls.testing.accuracy import MAX_ULPS
from tests.bench.git import run_git
from tests.support import ROOT, make_environment

ONE_OF_EACH_TYPE = [
    "correctness.Spread.track_error('float32', 3.0, 'numpy')",
    "costs.Import.timeraw_import",
    "costs.Memory.track_working_memory('logsumexp', 'numpy')",
    "speed.Workloads.time_softmax('1 x 3 float32', 'numpy')",
]


def run_module(*arguments, directory, **variables):
    environment = make_environment(
        SOFTMAX_BENCH_DEVICE="cpu",
        ASV_PYTHONPATH=ROOT,
        OPENBLAS_NUM_THREADS=1,  # its idle threads spin
        # asv gets its own HOME, but shares the compilation caches.
        XDG_CACHE_HOME=os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"),
        JAX_COMPILATION_CACHE_DIR=jax.config.jax_compilation_cache_dir or "",
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0,
        **variables,
    )
    command = [sys.executable, "-m", *arguments]
    process = subprocess.run(
        command, cwd=directory, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout[-4000:] + process.stderr[-4000:]
    return process.stdout


def run_under_asv(directory):
    """Run `ONE_OF_EACH_TYPE` in a new repository. Return asv's benchmark names and results."""
    for name in ("benchmarks", "impls"):
        shutil.copytree(ROOT / name, directory / name)
    shutil.copy(ROOT / "asv.conf.json", directory)
    run_git("-C", directory, "init", "-q")
    run_git("-C", directory, "commit", "--allow-empty", "-m", "test")
    patterns = [f"--bench=^{re.escape(name)}" for name in ONE_OF_EACH_TYPE]
    for arguments in (
        ["machine", "--yes"],
        ["check", "--python=same"],
        ["run", "--python=same", "--quick", "--show-stderr", "--set-commit-hash=HEAD", *patterns],
    ):
        run_module("asv", *arguments, directory=directory, HOME=directory)
    names = json.loads((directory / ".asv/results/benchmarks.json").read_text()).keys()
    return names - {"version"}, find_run(directory / ".asv/results").results


def select_grids(name, params):
    """Return the values of each parameter, for each run of a benchmark.

    A correctness benchmark runs every implementation once, and its other parameters on numpy.
    tests/bench/conformance/test_overflow.py has the remaining overflow probes. Any other benchmark
    runs one combination.
    """
    if name.startswith("correctness."):
        *others, implementations = params
        first_values = [["float32"] if "float32" in values else values[:1] for values in others]
        return [[*others, ["numpy"]], [*first_values, implementations]]
    if name.startswith("costs.Decoding."):
        return [[[1]]]  # its cache is empty, so each further length would compile a kernel
    if name.startswith("costs.FirstCall."):
        return [[["numpy"], ["cached"]]]
    return [[["numba"] if "numba" in values else values[:1] for values in params]]


def assert_value_is_valid(key, value):
    implementation = str(key.parameters[-1]) if key.parameters else ""
    if is_contrib(implementation) and math.isnan(value):
        return  # it need not have every function
    assert math.isfinite(value) and value >= 0, key
    assert value <= MAX_ULPS or key.name.startswith("environment."), key
    if key.name.endswith(".track_overflow"):
        assert value > 100 if implementation == "naive" else value == 0, key


def test_asv_stores_a_benchmark_of_each_type(suite, tmp_path):
    names, stored = run_under_asv(tmp_path)
    assert names == suite.keys()
    results = {key: value.number for key, value in stored.items() if value.number is not None}
    assert {key.name for key in results} == {name.partition("(")[0] for name in ONE_OF_EACH_TYPE}
    for key, value in results.items():
        assert_value_is_valid(key, value)


def test_every_benchmark_runs(suite):
    names = suite.keys() - ONE_OF_EACH_TYPE
    runs = [
        (name, grid)
        for name in sorted(names)
        for grid in select_grids(name, [[*map(literal_eval, row)] for row in suite[name]["params"]])
    ]
    output = run_module("tests.benchmarks.run_in_process", json.dumps(runs), directory=ROOT)
    results = json.loads(output.splitlines()[-1])
    assert {name for name, _, _ in results} == names
    for name, parameters, value in results:
        if ".track_" in name:
            assert_value_is_valid(BenchmarkId(name, tuple(parameters)), value)
