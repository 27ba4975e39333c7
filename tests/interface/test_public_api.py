"""The package's import, signatures, pickles and `repr`."""

import inspect
import pickle
import re
from importlib import resources

import numpy as np
import pytest

import impls
from impls.ops import OP_SCHEMAS
from tests.support import ROOT, run_python

PUBLIC_NAMES = [name for name, schema in OP_SCHEMAS.items() if not schema.is_internal]


def test_import_loads_no_optional_library():
    loaded_modules = run_python("import sys, impls; print(*sys.modules)").split()
    assert not {"numba", "jax", "scipy", "sklearn", "rich", "dask"} & set(loaded_modules)


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_each_signature_matches_its_schema_and_the_docs(backend, name):
    function = getattr(backend, name)
    parameters = inspect.signature(function).parameters
    declared = [item.name for item in OP_SCHEMAS[name].parameters if not item.is_internal]
    assert list(parameters) == declared
    assert getattr(impls, name).__func__ is function.__func__
    assert name in impls.__all__ and "Args:" in function.__doc__

    [documented_signature] = re.findall(
        rf"^{name}\((.*)\)$", (ROOT / "docs/api.md").read_text(), re.MULTILINE
    )
    documented = inspect.signature(eval(f"lambda {documented_signature}: None")).parameters
    assert [(item.name, item.kind, item.default) for item in parameters.values()] == [
        (item.name, item.kind, item.default) for item in documented.values()
    ]


def test_every_public_method_has_a_schema():
    public = {name for name in vars(impls.Backend) if not name.startswith("_")}
    assert public == set(PUBLIC_NAMES)


def test_the_package_is_marked_as_typed():
    assert resources.files("impls").joinpath("py.typed").is_file()


def test_backends_and_their_functions_pickle(backend):
    backend.softmax(np.zeros(2))
    assert pickle.loads(pickle.dumps(backend)) is backend
    assert b"impls." not in pickle.dumps(backend.softmax)  # only the documented path
    assert pickle.loads(pickle.dumps(backend.softmax)) == backend.softmax


def test_a_function_pickled_by_the_first_release_loads():
    stored = b"c__builtin__\ngetattr\n(cimpls.interface.backend\n_named\n(Vauto\ntRVsoftmax\ntR."
    assert pickle.loads(stored) == impls.softmax


def test_repr_of_a_top_level_function_evaluates():
    [expression] = re.findall(r"impls\.backend\(.*\)", repr(impls.softmax))
    assert eval(expression).softmax == impls.softmax
