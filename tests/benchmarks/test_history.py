"""asv continues a result's history only while its name, parameters and version are unchanged."""

import pytest

from tests.bench.saved_results import ASV_FILE, STORED, read_json

RELEASED = read_json(STORED / "asv-benchmarks.json")
"""The suite of commit 78e6e66 as asv discovers it, with SOFTMAX_BENCH_DEVICE=cpu."""


def assert_values_kept(old_params, new_params):
    """A new backend, function or contrib module may add values, which ends no history."""
    for old_values, new_values in zip(old_params, new_params, strict=True):
        assert [value for value in new_values if value in old_values] == old_values


@pytest.mark.parametrize("name", RELEASED)
def test_released_benchmark_is_unchanged(suite, name):
    expected, actual = RELEASED[name], suite[name]
    assert actual | {"params": None} == expected | {"params": None}
    assert_values_kept(expected["params"], actual["params"])


def test_results_of_the_first_release_continue(suite):
    for name, (_, params, version, *_) in read_json(ASV_FILE)["results"].items():
        assert suite[name]["version"] == version
        if not name.startswith("device."):  # its sizes depend on the device
            assert_values_kept(params, suite[name]["params"])
