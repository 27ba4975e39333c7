"""Stored results open in every later release, and the HTML page works in a real browser."""

import json
import re
from pathlib import Path

from impls.bench.cases import shapes
from tests.bench.saved_results import ASV_FILE, REPORT_FILE, STORED, read_json


def test_report_of_format_1_round_trips(run_cli):
    output = run_cli("report", REPORT_FILE, "--json=copy.json", "--html=page.html")
    assert "Winner: numba" in output
    assert read_json("copy.json") == read_json(REPORT_FILE)


def test_report_of_a_later_format_is_rejected(run_cli):
    Path("later.json").write_text('{"format": 99}')
    assert "format is 99" in run_cli("report", "later.json", status=2)


def test_stored_asv_results_convert_to_a_report(run_cli):
    output = run_cli("report", "--results", STORED / "asv", "--json=out.json", "--html=page.html")
    assert "Winner: numba" in output
    report = read_json("out.json")
    assert all(report[section] for section in ("comparisons", "sizes", "accuracy", "overflow"))
    entries = [entry for comparison in report["comparisons"][:4] for entry in comparison["entries"]]
    stored_times = read_json(ASV_FILE)["results"]["speed.Workloads.time_softmax"][0]
    expected = [seconds for seconds in stored_times if seconds > 0]
    assert [entry["median"] for entry in entries if entry["median"]] == expected


def write_partial_results(benchmark_name):
    run = read_json(ASV_FILE)
    run["results"] = {benchmark_name: run["results"][benchmark_name]}
    Path("results/vm").mkdir(parents=True)
    Path("results/vm", ASV_FILE.name).write_text(json.dumps(run))


def test_results_with_only_times_have_no_empty_column(run_cli):
    write_partial_results("speed.Workloads.time_softmax")
    output = run_cli("report", "--results=results")
    assert "The error was not measured" in output and re.search("python +not measured", output)
    assert not re.search("worst ULP|first call|page faults", output)


def test_results_without_times_say_so(run_cli):
    write_partial_results("correctness.Overflow.track_overflow")
    assert "workloads were not measured" in run_cli("report", "--results=results")


def test_commit_without_results_gives_a_one_line_error(run_cli):
    [line] = run_cli("report", "0123abc", "--results", STORED / "asv", status=2).splitlines()
    assert "no asv results for 0123abc" in line


def test_page_is_self_contained_and_escapes_user_text(run_cli, browser_page, monkeypatch):
    monkeypatch.setattr(shapes, "SIZE_SWEEP", shapes.SIZE_SWEEP[:2])
    name = "<img src=x onerror=alert(1)>&amp;.npy"
    Path("x.npy").rename(name)
    run_cli("compare", name, "--backend=numpy", "--backend=numba", "--html=page.html")

    page, requested_urls = browser_page, []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(Path("page.html").resolve().as_uri())
    assert requested_urls == [page.url]
    assert page.locator("img, script").count() == 0
    titles = page.locator("h2").all_inner_texts()
    assert titles == [
        "Which backend wins where",
        f"Overflow: {titles[1].split()[1]} failed probes",
        f"softmax: {name}, 6 x 5 float32",
        "Machine",
    ]
    speed, error = page.locator("figure svg").all()
    assert {"numba", "numpy", "copy", "GB/s"} <= set(speed.locator("text").all_text_contents())
    assert "worst error in ULP" in error.locator("text").all_text_contents()
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400
