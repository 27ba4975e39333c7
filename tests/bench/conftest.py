import sys

import numpy as np
import pytest

from impls.bench.harness import timing
from tests.support import make_random_logits


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    """No test depends on how long a call takes, so one sample of one call is enough."""
    monkeypatch.setattr(timing, "ROUND_COUNT", 1)
    monkeypatch.setattr(timing, "SAMPLES_PER_ROUND", 1)
    monkeypatch.setattr(timing, "WARMUP_SECONDS", 0)
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-7)
    monkeypatch.setattr(timing, "wait_for_idle_threads", lambda: None)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """A temporary working directory that holds x.npy."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    np.save("x.npy", make_random_logits((6, 5)))
    return tmp_path
