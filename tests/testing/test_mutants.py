"""The checks fail every mutant in float32 alone, and pass the same kernels without a bug."""

import pytest

from impls.testing import FUNCTIONS, assert_conforms, linear, segments
from impls.testing.checks import runner
from tests.testing import reported_bugs, segment_mutants  # noqa: F401  # they register models
from tests.testing.mutants import MODELS

MUTANTS = [(name, bug) for name, (_, _, bugs) in MODELS.items() for bug in bugs]


@pytest.fixture(autouse=True)
def no_shrinking(monkeypatch):
    monkeypatch.setattr(runner, "shrink_example", lambda check, *failing_call: failing_call)


@pytest.mark.parametrize(("name", "bug"), MUTANTS)
def test_mutant_fails(name, bug):
    op, make_function, _ = MODELS[name]
    with pytest.raises(AssertionError, match=r"^FAIL") as error:
        assert_conforms(make_function(bug), op, dtypes=["float32"])
    first_failure = str(error.value).split("\n\n")[1]
    assert "It raises" not in first_failure  # the bug is silent: the model itself is not broken


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.large)])
def test_model_without_a_bug_passes(name, quick):
    op, make_function, _ = MODELS[name]
    assert assert_conforms(make_function(None), op, dtypes=["float32"], quick=quick).case_count


def test_every_op_has_mutants():
    assert {op for op, _, _ in MODELS.values()} == {
        *FUNCTIONS,
        *segments.FUNCTIONS,
        *linear.FUNCTIONS,
    }
    assert len(MUTANTS) >= 40
