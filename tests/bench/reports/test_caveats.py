import pytest

from impls.bench.harness.results import Comparison, Measurement, Report
from impls.bench.reports.caveats import list_caveats


def make_report(load=0.02, spread=0.05, page_faults=0):
    entries = [
        Measurement("numba", "backend", median=1.0, spread=spread, page_faults=0),
        Measurement("numpy", "backend", median=1.2, spread=0.05, page_faults=5000),
        Measurement("torch", "peer", median=3.0, spread=0.05, page_faults=page_faults),
        Measurement("scipy", "peer", median=9.0, spread=2.0, page_faults=5000),
    ]
    return Report({}, [Comparison("softmax", "", [2, 3], "float32", -1, 0, entries, load)])


def test_clean_measurement_has_no_warning():
    assert list_caveats(make_report()) == list_caveats(make_report(load=None)) == []


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"load": 0.45}, "other processes took up to 45% of the CPU time"),
        ({"spread": 0.4}, "too wide to rank numba and numpy on softmax, 2 x 3 float32"),
        ({"page_faults": 12289}, "--no-page-faults avoids: torch takes 12289 per call"),
    ],
)
def test_each_condition_gives_its_warning(options, expected):
    [caveat] = list_caveats(make_report(**options))
    assert expected in caveat
