"""`report` on two sources, and `report --history`."""

import json
import re
from pathlib import Path

import pytest

from impls.bench.asv.history import detect_steps
from impls.bench.harness.machine import encode_version
from tests.bench.git import run_git
from tests.bench.saved_results import ASV_FILE, REPORT_FILE, STORED, read_json

SPEED, OVERFLOW = "speed.Workloads.time_softmax", "correctness.Overflow.track_overflow"
SUBJECTS = [*"abcd", "<b>Slow down</b>", *"fg", "Overflow", "i"]


@pytest.fixture
def commits(workspace):
    """Hashes of measured commits. Commit 4 upgrades numba and doubles a time, and 7 overflows."""
    run_git("init", "-q")
    Path(".asv/results/vm").mkdir(parents=True)
    hashes = []
    for index, subject in enumerate(SUBJECTS):
        run_git("commit", "--allow-empty", "-qm", subject)
        hashes.append(run_git("rev-parse", "HEAD"))
        run = read_json(ASV_FILE) | {"commit_hash": hashes[-1], "date": -index}
        run["results"][SPEED][0][2] *= 1 + (index >= 4)
        run["results"][OVERFLOW][0][2] = 7 * (index >= 7)
        numba_version = encode_version("0.68.1" if index >= 4 else "0.68.0")
        run["results"]["environment.Versions.track_version"] = [[numba_version], [["'numba'"]], "1"]
        run["results"]["system.Load.track_load"] = [[0.5 * (index == 4)], [], "1"]
        Path(f".asv/results/vm/{hashes[-1][:8]}-env.json").write_text(json.dumps(run))
    return hashes


def test_history_lists_each_step_with_its_package_upgrades(run_cli, commits):
    _, newer, older = run_cli("report", "--history").split("Steps at ")
    assert newer.startswith(f"{commits[7][:8]} Overflow")
    assert re.search(r"WORSE .*track_overflow\('forward', 'float16', 'numba'\) +0 +7", newer)
    assert older.startswith(commits[4][:8]) and "numba went from 0.68.0 to 0.68.1" in older
    assert re.search(r"WORSE .*'1 x 3 float32', 'numba'.* 2.00x \+/- 0\.\d\d", older)
    assert f"load was 50% when {commits[4][:8]} was measured" in older and "load was" not in newer
    assert (newer + older).count("WORSE") == 2


@pytest.mark.parametrize(
    ("series", "spread", "expected_indices"),
    [
        ([1.0] * 5 + [1.2] * 5, 0.02, [5]),
        ([1.0] * 5 + [1.2] * 5, 0.3, []),
        ([1.0] * 5 + [1.2] * 5, None, [5]),
        ([1.0, 2.0], 0.02, [1]),
        ([1.0, 2.0], None, []),
    ],
)
def test_step_must_exceed_a_known_uncertainty(series, spread, expected_indices):
    steps = detect_steps(series, [spread] * len(series))
    assert [step.commit_index for step in steps] == expected_indices


def test_step_marker_links_to_its_commit(run_cli, commits, browser_page):
    Path("asv.conf.json").write_text('{"show_commit_url": "https://example.org/commit/"}')
    run_cli("report", "--history", "--html=page.html")
    page, requested_urls = browser_page, []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(Path("page.html").resolve().as_uri())
    assert requested_urls == [page.url] and page.locator("b, script").count() == 0
    assert page.locator("figure svg").count() == 6
    markers = [figure.locator("a").last for figure in page.locator("figure:has(a)").all()]
    for marker, commit in zip(markers, [commits[4], commits[7]], strict=True):
        marker.click()
        url = page.locator("section:target h2 a").get_attribute("href")
        assert url == f"https://example.org/commit/{commit}"


def test_history_reads_results_of_the_first_release(run_cli):
    assert "no step" in run_cli("report", "--history", "--results", STORED / "asv", "--html=p.html")


def test_two_commits_are_compared(run_cli, commits):
    output = run_cli("report", "HEAD~8", "HEAD", "--html=page.html")
    assert re.search(r"numba +0.68.0 +0.68.1 +differs", output)
    assert re.search(r"float16 +numba +0 +7", output)
    time_rows = output.partition("─\n three-logits")[2] or output.partition("three-logits")[2]
    assert re.search(r"numba .* 2.00x", time_rows.splitlines()[0])
    assert "2.00x" in Path("page.html").read_text()
    assert re.search(r"numba +0.68.1", run_cli("report", commits[-1], status=0))


def test_two_files_are_compared(run_cli):
    report = read_json(REPORT_FILE)
    report["comparisons"][0]["entries"][0].update(status="wrong", median=None)
    Path("later.json").write_text(json.dumps(report))
    output = run_cli("report", REPORT_FILE, "later.json")
    assert output.count("WRONG") == 1 and "The geometric mean is 1.00x" in output


@pytest.mark.parametrize(
    "arguments", [["a", "b", "c"], ["--history", "a"], ["--history", "--json=out.json"]]
)
def test_invalid_arguments_give_a_one_line_error(run_cli, arguments):
    assert len(run_cli("report", *arguments, status=2).splitlines()) == 1
