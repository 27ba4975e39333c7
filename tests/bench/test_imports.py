"""asv loads `impls.bench` from the checkout, beside an older installed `impls`."""

import ast
from importlib.util import resolve_name

import pytest

from tests.support import ROOT, run_python

NEVER_IMPORTED_UNDER_ASV = {"fastest.py", "fma_peak.py"}


def iter_imports(path):
    """Yield each imported name as an absolute path, and whether it was written as relative."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((alias.name, False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{module}.{alias.name}", node.level > 0) for alias in node.names)


@pytest.mark.parametrize("directory", ["impls/bench", "benchmarks"])
def test_library_internals_are_not_imported(directory):
    paths = [*(ROOT / directory).rglob("*.py")]
    violations = [
        (path.name, name)
        for path in paths
        if path.name not in NEVER_IMPORTED_UNDER_ASV
        for name, is_relative in iter_imports(path)
        if name.startswith("impls.")
        and not (is_relative and name.startswith(("impls.bench.", "impls.testing.")))
    ]
    assert paths and not violations


def test_asv_suite_imports_without_msgspec():
    """The environment of a commit that predates that dependency does not have it."""
    source = """
        import sys
        sys.modules["msgspec"] = None
        from benchmarks import correctness, costs, device, environment, gate_worker, scale
        print(*sys.modules)
    """
    modules = {name.rpartition(".")[2] + ".py" for name in run_python(source).split()}
    assert "results.py" in modules and not modules & NEVER_IMPORTED_UNDER_ASV
