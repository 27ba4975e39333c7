"""The overflow probes that asv tracks: the backends pass all, and the naive formula does not."""

import pytest

from impls.bench.conformance.overflow import OP_GROUPS, count_failed_probes
from impls.bench.harness.workload import DTYPES
from impls.bench.implementations.backends import wrap_backend, wrap_naive_softmax
from impls.bench.implementations.registry import CONTRIB_NAMES, get_implementation
from impls.testing import UnsupportedError, segments

GROUPS = OP_GROUPS | {"segments": segments.FUNCTIONS}

pytestmark = pytest.mark.parametrize("dtype", DTYPES)


@pytest.mark.parametrize("group", GROUPS)
def test_backend_passes_every_probe(backend, group, dtype):
    assert count_failed_probes(wrap_backend(backend.name), dtype, GROUPS[group]) == 0


@pytest.mark.parametrize("group", OP_GROUPS)
@pytest.mark.parametrize("name", CONTRIB_NAMES)
def test_contrib_module_passes_every_probe(name, group, dtype):
    try:
        assert count_failed_probes(get_implementation(name), dtype, OP_GROUPS[group]) == 0
    except UnsupportedError as error:  # it need not have every function and dtype
        pytest.skip(str(error))


@pytest.mark.parametrize("group", OP_GROUPS)
def test_naive_formula_fails_many_probes(group, dtype):
    assert count_failed_probes(wrap_naive_softmax(), dtype, OP_GROUPS[group]) > 100
