import json

import pytest

from tests.support import ROOT, run_python


@pytest.fixture(scope="session")
def suite():
    """The attributes of each benchmark, as asv discovers them."""
    source = """
        import json, sys
        from asv_runner.discovery import disc_benchmarks
        keys = "version", "param_names", "params", "unit", "type"
        benchmarks = disc_benchmarks(sys.argv[1])
        print(json.dumps({b.name: {key: getattr(b, key) for key in keys} for b in benchmarks}))
    """
    return json.loads(run_python(source, ROOT / "benchmarks", SOFTMAX_BENCH_DEVICE="cpu"))
