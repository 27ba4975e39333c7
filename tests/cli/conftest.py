import os
import shutil
from pathlib import Path

import jax
import pytest

import impls
from impls.bench.harness import packages
from impls.bench.implementations import peers, torch_binding
from impls.cli import main
from tests.bench.conftest import short_timing, workspace  # noqa: F401


@pytest.fixture
def run_cli(workspace, capsys):  # noqa: F811
    """Run the command, assert its exit status, and return stdout (stderr for status 2)."""

    def run_command(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        captured = capsys.readouterr()
        return captured.err if status == 2 else captured.out

    return run_command


@pytest.fixture
def user_modules(workspace):  # noqa: F811
    """Copy the modules `candidates` and `faulty_softmax` into the working directory."""
    for name in ("candidates.py", "faulty_softmax.py"):
        shutil.copy(Path(__file__).with_name(name), workspace)


@pytest.fixture
def no_torch_compile(monkeypatch):
    """torch.compile takes seconds for each graph, so only one test runs it."""
    monkeypatch.setattr(torch_binding, "compile_static", lambda call: call)


@pytest.fixture
def installed_peers():
    if missing := packages.find_missing(peers.PACKAGES):
        pytest.skip(f"needs {missing}")


@pytest.fixture(params=peers.FRAMEWORK_PACKAGES)
def framework(request):
    if missing := packages.find_missing(peers.FRAMEWORK_PACKAGES[request.param]):
        pytest.skip(f"needs {missing}")
    return request.param


@pytest.fixture
def mock_missing_packages(monkeypatch):
    def patch_find_spec(*names):
        monkeypatch.setattr(packages, "find_spec", lambda name: None if name in names else name)

    return patch_find_spec


@pytest.fixture
def halve_gradient(monkeypatch):
    """Patch a top-level function so that its value is correct and its gradient is halved."""

    def patch_function(name):
        original = getattr(impls, name)

        def wrapper(x, *operands, **options):
            constant = x.detach() if hasattr(x, "detach") else jax.lax.stop_gradient(x)
            return original((x + constant) / 2, *operands, **options)

        monkeypatch.setattr(impls, name, wrapper)

    return patch_function


@pytest.fixture
def browser_page():
    chromium = shutil.which("chromium")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    assert chromium
    from playwright.sync_api import sync_playwright  # `make test-gpu` must run without it

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page()
