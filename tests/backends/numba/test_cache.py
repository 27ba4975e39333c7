"""The kernel cache serves only code that matches the source and the CPU."""

import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import impls
from impls.backends.numba.codegen import cache
from tests.support import run_python

PROGRAM = """
    import sys
    sys.path[:0] = sys.argv[1:]
    from unittest.mock import patch
    import impls
    from impls.backends.numba.codegen import jit
    with patch.object(jit, "compile_object", wraps=jit.compile_object) as compiler:
        print(impls.softmax([0.0, 0.3])[0], compiler.called)
"""
EXPECTED = pytest.approx(0.425557483188341, rel=1e-15)


def run_softmax(directory, *path, **environment):
    """Return a probability from a new process, and whether that compiled anything."""
    value, compiled = run_python(PROGRAM, *path, NUMBA_CACHE_DIR=directory, **environment).split()
    return float(value), compiled == "True"


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def test_a_later_process_compiles_nothing(tmp_path):
    assert [run_softmax(tmp_path), run_softmax(tmp_path)] == [(EXPECTED, True), (EXPECTED, False)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs the TBB or OpenMP threading layer")
def test_a_later_process_imports_neither_numba_nor_the_code_generator(tmp_path):
    program = """
        import sys, numpy as np, impls
        for shape in [(2, 1024), (128, 1024)]:
            assert (impls.softmax(np.zeros(shape)) == 2**-10).all()
        print("numba" in sys.modules, "impls.backends.numba.codegen.values" in sys.modules)
    """
    environment = {"NUMBA_CACHE_DIR": tmp_path, "NUMBA_NUM_THREADS": 2}
    outputs = [run_python(program, **environment).split() for _ in range(2)]
    assert outputs == [["False", "True"], ["False", "False"]]


def test_a_cached_description_serves_a_kernel_that_is_not_cached(tmp_path):
    """The definition is then first traced for that kernel, here the one for a row in `@njit`."""
    run_softmax(tmp_path)
    program = """
        import numba, numpy as np, impls
        print(numba.njit(lambda x: impls.softmax(x))(np.array([0.0, 0.3]))[0])
    """
    assert float(run_python(program, NUMBA_CACHE_DIR=tmp_path)) == EXPECTED


def test_importing_numba_first_does_not_change_the_entries(tmp_path):
    run_softmax(tmp_path)
    output = run_python("    import numba" + PROGRAM, NUMBA_CACHE_DIR=tmp_path)
    assert output.split()[1] == "False"


def test_numbas_config_file_is_respected(tmp_path):
    (tmp_path / ".numba_config.yaml").write_text(f"cache_dir: {tmp_path / 'configured'}")
    run_python(f"""
        import os, impls
        os.environ.pop("NUMBA_CACHE_DIR", None)
        os.chdir({str(tmp_path)!r})
        impls.softmax([0.0])
    """)
    assert list_files(tmp_path / "configured")


def test_an_edit_to_a_helper_file_takes_effect(tmp_path):
    shutil.copytree(Path(impls.__file__).parent, tmp_path / "impls")
    assert run_softmax(tmp_path / "cache", tmp_path) == (EXPECTED, True)
    helper = tmp_path / "impls/backends/numba/ir/elementary.py"
    helper.write_text(helper.read_text().replace("0.5000000000000011", "0.4000000000000011"))
    value, compiled = run_softmax(
        tmp_path / "cache", tmp_path, PYTHONPYCACHEPREFIX=tmp_path / "pyc"
    )
    assert compiled
    assert value != pytest.approx(0.4255575, rel=1e-4)


@pytest.mark.parametrize(
    ("module", "is_compiled_in"),
    [
        ("__init__.py", True),
        ("new/module.py", True),
        ("new/cli/module.py", True),
        ("cli/new.py", False),
    ],
)
def test_the_key_covers_every_module_outside_the_tools(tmp_path, module, is_compiled_in):
    shutil.copytree(Path(impls.__file__).parent, tmp_path / "impls")
    program = """
        import sys
        sys.path[:0] = sys.argv[1:]
        from impls.backends.numba.codegen import cache
        print(cache.get_symbol_name("kernel"))
    """
    path = tmp_path / "impls" / module
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write("# edited\n")
    is_changed = run_python(program, tmp_path).strip() != cache.get_symbol_name("kernel")
    assert is_changed == is_compiled_in


@pytest.mark.parametrize("statement", ["import impls", "import impls.backends.numba"])
def test_a_process_whose_source_is_edited_after_import_stores_nothing(tmp_path, statement):
    """Its kernels may mix both versions, so they belong under neither version's key."""
    shutil.copytree(Path(impls.__file__).parent, tmp_path / "impls")
    program = f"""
        import sys, time
        sys.path[:0] = sys.argv[1:]
        {statement}
        time.sleep(0.05)
        with open(impls.__file__, "a") as file:
            file.write("# edited")
        print(impls.softmax([0.0, 0.3])[0])
    """
    assert float(run_python(program, tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache")) == EXPECTED
    assert list_files(tmp_path / "cache") == []


def set_age(path, days):
    timestamp = time.time() - days * 86400
    os.utime(path, (timestamp, timestamp), follow_symlinks=False)


def create_file(path, age_days, size=1):
    path.write_bytes(bytes(size))
    set_age(path, age_days)
    return path


def test_unused_entries_are_evicted_and_other_files_are_kept(tmp_path):
    directory = tmp_path / "softmax-impls"
    directory.mkdir()
    name = "impls_" + "0" * 31  # release 0.1 named its entries and temporary files like these
    stale = [create_file(directory / f"{name}{end}", 31) for end in ("0", "0." + "a" * 32)]
    kept = [create_file(directory / f"{name}1", 29), create_file(tmp_path / f"{name}2", 99)]
    kept += [create_file(directory / other, 99) for other in ("notes.txt", f"{name}3.bak")]
    kept += [directory / f"{name}4", directory / f"{name}5"]
    kept[-2].mkdir()
    kept[-1].symlink_to(kept[1])
    for path in kept[-2:]:
        set_age(path, 99)
    assert run_softmax(tmp_path) == (EXPECTED, True)
    assert [path for path in stale + kept if path.exists()] == kept


def test_an_entry_that_is_read_is_not_evicted(tmp_path):
    run_softmax(tmp_path)
    used = list_files(tmp_path)
    for path in used:
        set_age(path, 99)
    assert run_softmax(tmp_path) == (EXPECTED, False)
    cache.evict_entries(tmp_path / "softmax-impls")
    assert list_files(tmp_path) == used


def test_the_least_recently_used_entries_are_evicted_above_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 250)
    paths = [create_file(tmp_path / f"impls_{days:032}", days, size=100) for days in range(4)]
    cache.evict_entries(tmp_path)
    assert sorted(list_files(tmp_path)) == paths[:2]


def test_another_cpu_gets_its_own_entries(tmp_path):
    run_softmax(tmp_path)
    assert run_softmax(tmp_path, NUMBA_CPU_NAME="generic") == (EXPECTED, True)


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:999] + bytes(64) + b[1063:]],
    ids=["emptied", "truncated", "overwritten"],
)
def test_a_damaged_entry_is_replaced(tmp_path, damage):
    run_softmax(tmp_path)
    for entry in list_files(tmp_path):
        entry.write_bytes(damage(entry.read_bytes()))
    assert [run_softmax(tmp_path), run_softmax(tmp_path)] == [(EXPECTED, True), (EXPECTED, False)]


def test_without_a_writable_directory(tmp_path):
    # Permissions would not stop root, but nobody can create a directory inside a file.
    (tmp_path / "file").touch()
    assert run_softmax(tmp_path / "file" / "cache") == (EXPECTED, True)


def test_nothing_is_written_into_the_installation(tmp_path):
    shutil.copytree(Path(impls.__file__).parent, tmp_path / "site" / "impls")
    before = list_files(tmp_path / "site")
    run_softmax(
        "", tmp_path / "site", HOME=tmp_path, XDG_CACHE_HOME=tmp_path, PYTHONDONTWRITEBYTECODE=1
    )
    assert list_files(tmp_path / "site") == before
    assert len(list_files(tmp_path)) > len(before)


def test_several_processes_compiling_at_once(tmp_path):
    with ThreadPoolExecutor(4) as processes:
        assert [value for value, _ in processes.map(run_softmax, [tmp_path] * 4)] == [EXPECTED] * 4
    assert run_softmax(tmp_path) == (EXPECTED, False)
