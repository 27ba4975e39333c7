import pytest

from impls.backends.triton.planner import Limits
from tests.backends.triton.tensors import DEVICE

SMALL_LIMITS = Limits(64, 1024, 2048, thread_size=32, max_merge_size=2)


@pytest.fixture
def small_limits(monkeypatch):
    """In the interpreter, smaller limits give a row the same number of blocks in less time."""
    if DEVICE == "cpu":
        monkeypatch.setattr("impls.backends.triton.launch.LIMITS", SMALL_LIMITS)
        monkeypatch.setattr("impls.backends.triton.launch.SAMPLE_LIMITS", SMALL_LIMITS)
