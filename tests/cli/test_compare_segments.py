"""`compare` on the segment functions."""

import numpy as np
import pytest

from impls.bench.cases import segments
from impls.bench.implementations import frameworks, peers
from impls.testing.segments import SIZE_DISTRIBUTIONS, draw_ids
from tests.bench.saved_results import read_entries
from tests.support import make_random_logits


@pytest.mark.usefixtures("installed_peers")
@pytest.mark.parametrize(("shape", "axis"), [((40,), 0), ((2, 40, 3), -2)])
@pytest.mark.parametrize("op", segments.OPS)
def test_each_peer_is_correct_and_each_output_is_checked(op, shape, axis):
    case = segments.make_segment_case(op, make_random_logits(shape), axis, "short-segments")
    assert (np.diff(case.arguments[1]) < 0).any() == ("unsorted" in op)
    implementations = [frameworks.wrap_on_tensors(), *peers.make_cpu_peers()[1:3]]
    if op not in segments.AUTODIFF_OPS:
        implementations += peers.make_segment_peers()
    for implementation in implementations:
        result = implementation.evaluate(case)
        assert case.check(result)[1], implementation.name
    arrays = result if isinstance(result, tuple) else (result,)
    for index, array in enumerate(arrays):
        assert not case.check((*arrays[:index], np.zeros_like(array), *arrays[index + 1 :]))[1]


@pytest.mark.usefixtures("installed_peers", "no_torch_compile")
def test_a_shape_is_timed_with_every_distribution(run_cli):
    arguments = ["--shape=30", "--peers", "--backend=numba", "--backend=jax", "--json=out.json"]
    run_cli("compare", "--op=segment_softmax", *arguments)
    comparisons = read_entries()
    assert len(comparisons) == len(SIZE_DISTRIBUTIONS)
    for entries in comparisons:
        assert {entry["status"] for entry in entries.values()} == {"ok", "skipped"}
        for name in ("numba", "numpy (reduceat)", "torch.compile", "jax.nn", "impls (jax.jit)"):
            assert entries[name]["status"] == "ok"


def test_the_odd_grid_has_a_row_for_each_workload(run_cli, monkeypatch):
    for name, (distribution, workload) in segments.WORKLOADS.items():
        small = workload._replace(shape=(30, *workload.shape[1:]))
        monkeypatch.setitem(segments.WORKLOADS, name, (distribution, small))
    output = run_cli("compare", "--op=segment_softmax+unsorted", "--odd-grid=1", "--backend=numba")
    assert all(name in output for name in segments.DEFAULT_WORKLOADS)


@pytest.mark.parametrize(
    ("distribution", "mean_size"),
    [("short-segments", 5), ("long-segments", 100), ("singletons", 1), ("mostly-empty", 0.25)],
)
def test_mean_segment_sizes(distribution, mean_size):
    assert np.bincount(draw_ids(distribution, 20_000)).mean() == pytest.approx(mean_size, rel=0.05)
