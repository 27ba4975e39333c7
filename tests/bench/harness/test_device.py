"""The CUDA branches of the device timers, against a mock of `torch.cuda` with a known clock."""

from types import SimpleNamespace

import pytest

from impls.bench.harness import device

torch = pytest.importorskip("torch")


def test_events_enclose_the_calls_but_not_the_delay(monkeypatch):
    stream = []  # the milliseconds of each enqueued kernel

    class MockEvent:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            self.time, self.is_complete = sum(stream), False

        def synchronize(self):
            self.is_complete = True

        def elapsed_time(self, end):
            assert end.is_complete
            return end.time - self.time

    monkeypatch.setattr(torch.cuda, "Event", MockEvent)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: stream.append(1000))
    for count in (3, 5000):
        stream.clear()
        assert device.measure_event_time("cuda", lambda: stream.append(2), count) == 0.002
        assert stream[0] == 1000


def test_queued_calls_are_awaited_once(monkeypatch):
    log = []
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: log.append("wait"))
    device.measure_queued_time("cuda", lambda: log.append("call"), 40)
    assert log == ["call"] * 40 + ["wait"]


@pytest.mark.parametrize(("input_bytes", "expected"), [(2**29, 1), (30e6, 7), (4, 1024)])
def test_input_sets_exceed_the_l2_cache(monkeypatch, input_bytes, expected):
    properties = SimpleNamespace(L2_cache_size=50e6)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    assert device.count_input_sets("cuda", input_bytes) == expected


def test_working_memory_excludes_the_inputs_and_the_results(monkeypatch):
    peaks = [10**9]
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 1000)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", peaks.clear)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: max(peaks))

    def allocate_results():
        peaks.append(1500)
        return torch.zeros(()), torch.zeros(49)

    assert device.measure_working_bytes(allocate_results) == 300
