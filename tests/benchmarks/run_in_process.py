"""Run asv benchmarks in one process. asv would start one for each parameter combination."""

import importlib
import json
import sys
from functools import partial
from itertools import product

from benchmarks.checkout.bench.harness import subprocesses


def run_benchmark(name, params):
    module_name, class_name, method_name = name.split(".")
    benchmark = getattr(importlib.import_module(f"benchmarks.{module_name}"), class_name)()
    benchmark.params = params
    cache = [benchmark.setup_cache()] if hasattr(benchmark, "setup_cache") else []
    for parameters in product(*params):
        if hasattr(benchmark, "setup"):
            benchmark.setup(*cache, *parameters)
        yield name, parameters, getattr(benchmark, method_name)(*cache, *parameters)


if __name__ == "__main__":
    subprocesses.measure_under_contention = partial(
        subprocesses.measure_under_contention, duration=0.01
    )
    runs = json.loads(sys.argv[1])
    print(json.dumps([result for run in runs for result in run_benchmark(*run)]))
