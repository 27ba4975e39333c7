from importlib.metadata import version

import pytest


def test_version_names_the_package_and_its_dependencies(run_cli, capsys):
    with pytest.raises(SystemExit):
        run_cli("--version")
    output = " ".join(capsys.readouterr().out.split())
    assert f"softmax-impls {version('softmax-impls')}" in output
    assert f"numba {version('numba')}" in output
