"""Values that asv stores in another form survive the round trip."""

import pytest

from impls.bench.cases import shapes
from impls.bench.harness.machine import decode_version, encode_version
from impls.bench.harness.workload import Workload


def test_workload_round_trips_through_text():
    for workload in shapes.GRID + shapes.make_odd_grid(1) + shapes.make_device_workloads("gpu"):
        assert Workload.parse(str(workload)) == workload


@pytest.mark.parametrize(
    ("version", "expected"),
    [("0.68.1", "0.68.1"), ("2.5", "2.5.0"), ("0.69.0rc1", "0.69.0 (pre-release)")],
)
def test_version_round_trips_through_a_number(version, expected):
    assert decode_version(encode_version(version)) == expected
