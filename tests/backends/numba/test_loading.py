"""The numba backend loads however it is installed, set up or interrupted."""

import compileall
import shutil
from pathlib import Path

import pytest

import impls
from tests.support import run_python

ON_NUMBA = """
    from tests.backends.numba.subprocess_helpers import *
    from impls.backends import registry
    assert registry.get_default_name() == "numba" and check_softmax()
    print(impls.__file__)
"""


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("has_source", [False, True])
def test_from_a_zip_file_and_without_source(tmp_path, is_zipped, has_source):
    site = tmp_path / "site"
    shutil.copytree(Path(impls.__file__).parent, site / "impls", ignore=lambda *_: ["__pycache__"])
    if not has_source:
        compileall.compile_dir(site, legacy=True, quiet=1, ddir="")
        for source in list(site.rglob("*.py")):
            source.unlink()
    path = shutil.make_archive(site, "zip", site) if is_zipped else site
    output = run_python(f"    import sys; sys.path.insert(0, {str(path)!r})" + ON_NUMBA)
    assert output.startswith(str(path))


def test_with_numbas_jit_disabled(tmp_path):
    run_python(ON_NUMBA, NUMBA_DISABLE_JIT=1, NUMBA_CACHE_DIR=tmp_path)


@pytest.mark.parametrize(
    "module", ["llvmlite.binding.ffi", "numba.core.cpu", "impls.backends.numba.schedules"]
)
def test_a_call_succeeds_after_sigint_in_the_first_call(tmp_path, module):
    interrupted = f"""
    import signal, sys, numpy, impls
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    pending = [{module!r}]
    def interrupt(event, arguments):
        if event == "exec" and pending and pending[0] in sys.modules:
            pending.clear()
            signal.raise_signal(signal.SIGINT)
    sys.addaudithook(interrupt)
    try:
        impls.softmax(numpy.zeros((70, 1000), "float32"))
    except KeyboardInterrupt:
        print("interrupted")
    """
    # The explicit layer makes the call import numba.
    output = run_python(
        interrupted + ON_NUMBA, NUMBA_CACHE_DIR=tmp_path, NUMBA_THREADING_LAYER="default"
    )
    assert output.startswith("interrupted")
