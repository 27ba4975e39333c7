import re

import pytest


def test_failures_come_first_and_equal_rows_are_merged(run_cli):
    output = run_cli("overflow", "--dtype=float32", "--dtype=float64")
    lines = [" ".join(line.split()) for line in output.splitlines()]
    first = next(index for index, line in enumerate(lines) if line.startswith("naive"))
    # The sum of the three terms, e^v (2 + 1/e), overflows at v = 88.723 - 0.862.
    assert re.match(r"naive float32 WRONG: 234 of 384 \S+ to 87.861 WRONG: 0 nan", lines[first])
    assert lines[first + 2] == "python, numpy, numba, jax all none any ok ok ok ok"
    assert "contrib.textbook" in output
    assert "Overflow: 492 failed probes" in output
    assert "naive, in float32: softmax([[100.0]]) gives [[nan]], not [[1.0]]." in output


@pytest.mark.usefixtures("user_modules")
def test_range_is_qualified_if_only_batches_fail(run_cli):
    candidate = "--candidate=faulty_softmax:softmax_with_global_max"
    output = run_cli("overflow", "--dtype=float32", "--backend=numpy", candidate, status=1)
    assert "any, in a short row alone" in output
    assert re.search(r"global_max, in float32: softmax\(\[\[\S+\], \[\S+\]\]\) gives", output)


@pytest.mark.usefixtures("user_modules")
@pytest.mark.parametrize(("name", "status"), [("shifted_softmax", 0), ("naive_softmax", 1)])
def test_exit_status_reflects_the_candidate(run_cli, name, status):
    options = ["--backend=numpy", "--dtype=float32", f"--candidate=candidates:{name}"]
    assert f"candidates:{name}" in run_cli("overflow", *options, status=status)
