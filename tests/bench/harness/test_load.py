from types import SimpleNamespace

import pytest

from impls.bench.harness import load


@pytest.mark.parametrize(
    ("interval", "own_seconds", "expected"), [(10, 12, 0.0), (10, 2, 0.5), (0.01, 0, None)]
)
def test_load_is_the_cpu_time_of_other_processes(monkeypatch, interval, own_seconds, expected):
    clock = SimpleNamespace(monotonic=lambda: 0, process_time=lambda: 0)
    cpu = SimpleNamespace(user=0, steal=0, idle=0)
    monkeypatch.setattr(load, "time", clock)
    monkeypatch.setattr(load.psutil, "cpu_times", lambda percpu: [cpu, cpu])
    monkeypatch.setattr(load.os, "sched_getaffinity", lambda pid: {0, 1}, raising=False)
    meter = load.LoadMeter()
    clock.monotonic, clock.process_time = lambda: interval, lambda: own_seconds
    cpu.user, cpu.steal, cpu.idle = 5, 1, 4
    assert meter.read_load() == expected
