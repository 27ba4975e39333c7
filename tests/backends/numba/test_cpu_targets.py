"""Kernels stay in bounds and are correct when compiled for other CPUs."""

import platform
import subprocess
import sys

import pytest

from tests.support import ROOT, make_environment, run_python

ON_X86 = platform.machine() == "x86_64"
AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
TARGETS = {"native": {}, "generic": {"NUMBA_CPU_NAME": "generic"}} | (
    {"AVX2": AVX2} if ON_X86 else {}
)
OTHER_TARGETS = list(TARGETS)[1:]
GUARD_PAGE_PROGRAM = "from tests.backends.numba.guard_pages import *; check_all_layouts({!r}, {})"


def run_contract_tests(target, *selection):
    directory = ROOT / "tests" / "contract"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *selection]
    environment = make_environment(**TARGETS[target])
    result = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


@pytest.mark.parametrize("target", OTHER_TARGETS)
def test_known_values(target):
    run_contract_tests(target, "-k", "numba", "test_known_values.py")


@pytest.mark.large
@pytest.mark.parametrize("target", OTHER_TARGETS)
def test_the_whole_contract(target):
    run_contract_tests(target, "-k", "numba", "-n", "auto", ".")


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_every_tail_length_against_guard_pages(dtype):
    run_python(GUARD_PAGE_PROGRAM.format(dtype, [3]))


@pytest.mark.large
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_guard_pages_for_more_kernels_and_cpus(target, dtype):
    run_python(GUARD_PAGE_PROGRAM.format(dtype, [2, 5, 16]), timeout=1200, **TARGETS[target])


def test_kernels_compile_for_aarch64():
    """`make test-aarch64` runs them too."""
    run_python("from tests.backends.numba.cross_compilation import *; compile_for_aarch64()")
