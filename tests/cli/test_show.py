import re
import tracemalloc

import numpy as np
import pytest

import impls


def split_cells(output):
    return [line.split() for line in output.splitlines()]


@pytest.mark.parametrize(
    "arguments", [["1010", "1000", "990"], ["[1010,", "1000,", "990]"], ["[1010, 1000, 990]"]]
)
def test_show_prints_both_formulas(run_cli, arguments):
    rows = split_cells(run_cli("show", *arguments))
    assert ["1000.0", "inf", "nan", "-10", "4.53999e-05", "4.53979e-05"] in rows
    assert ["990.0", *["2.06106e-09"] * 4] in rows
    assert ["y0", "4.53979e-05", "-4.53958e-05", "-2.06097e-09"] in rows


def test_show_does_not_allocate_the_full_jacobian(run_cli, monkeypatch):
    monkeypatch.setattr(impls, "available_backends", lambda: ["numpy"])
    monkeypatch.setattr("impls.cli.show.print_table", lambda table: None)
    run_cli("show", 1, 2)  # imports are not part of the peak
    logit_count = 3000
    tracemalloc.start()
    try:
        run_cli("show", " ".join(["1"] * logit_count))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 8 * logit_count**2 / 10


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    "x",
    [
        list(range(14)),
        [40, *range(13)],
        [np.inf, -np.inf, *range(10), np.inf, np.inf],
        [-np.inf] * 14,
        [*range(13), np.nan],
    ],
    ids=["ordinary", "confident", "infinite", "fully masked", "nan"],
)
def test_show_prints_the_corner_of_the_jacobian(run_cli, x, dtype):
    rows = split_cells(run_cli("show", *x, "--dtype", dtype))
    corner = [row[1:] for row in rows if row and re.fullmatch(r"y\d", row[0])]
    expected = impls.backend("numpy").jacobian(np.array(x, dtype))[:10, :10]
    np.testing.assert_allclose(np.array(corner, float), expected.astype(float), rtol=1e-5)


def test_show_takes_negative_numbers_and_infinities(run_cli):
    rows = split_cells(run_cli("show", "-1e3", "-inf", "-1000", "--dtype", "float32"))
    assert ["-1000.0", "0", "nan", "0", "1", "0.5"] in rows
    assert ["-inf", "0", "0", "0", "0"] in rows


@pytest.mark.parametrize(
    ("text", "dtype"),
    [
        ("1; -2; 3", "float64"),
        ("1;-2;3;", "float64"),
        ("1,-2,3", "float64"),
        ("1\t\N{MINUS SIGN}2\n3", "float64"),
        ("[[ 1. -2.  3.]]", "float64"),
        ("(1, -2, 3,)", "float64"),
        ("tensor([ 1., -2.,  3.])", "float64"),
        ("tensor([[1., -2., 3.]], device='cuda:0', grad_fn=<AddmmBackward0>)", "float64"),
        ("tensor([1., -2., 3.], dtype=torch.float16, requires_grad=True)", "float16"),
        ("array([ 1., -2.,\n        3.], dtype=float32)", "float32"),
        ("Array([1., -2., 3.], dtype=float32, weak_type=True)", "float32"),
        ("np.array([1, -2, 3])", "float64"),
        ("[np.float32(1.0), np.float32(-2.0), np.float32(3.0)]", "float64"),
    ],
)
def test_show_parses_typed_and_pasted_rows(run_cli, text, dtype):
    assert run_cli("show", text) == run_cli("show", 1, -2, 3, "--dtype", dtype)


@pytest.mark.parametrize(
    "text",
    ["1,5 2,5", "1,010 1,000", "1,5; 2,5", "1,010, 1,200", "1 200, 1 300", "1 2; 3 4", "1,000"],
)
def test_show_rejects_ambiguous_separators(run_cli, text):
    assert "ambiguous" in run_cli("show", *text.split(), status=2)


@pytest.mark.parametrize(
    "text", ["one", "[]", "[[1, 2], [3, 4]]", "(1, 2), (3, 4)", "1,,2", "tensor([1., ..., 2.])"]
)
def test_show_rejects_text_that_is_not_one_row(run_cli, text):
    assert len(run_cli("show", text, status=2).splitlines()) == 1
