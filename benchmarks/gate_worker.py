"""The worker process of the speed gate: it samples benchmarks when `bench.asv.paired` asks."""

import inspect
import json
import os
import sys
from functools import partial
from itertools import product

from . import speed
from .checkout.bench.harness.implementation import summarize_error
from .checkout.bench.harness.machine import get_installed_versions


def _find_sampler_factories():
    """Map asv's name for each benchmark and parameter combination to its sampler's factory."""
    factories = {}
    classes = inspect.getmembers(speed, lambda member: hasattr(member, "make_gate_sampler"))
    for class_name, benchmark_class in classes:
        methods = [name for name in dir(benchmark_class) if name.startswith(("time_", "track_"))]
        for method in methods:
            for parameters in product(*benchmark_class.params):
                name = f"speed.{class_name}.{method}({', '.join(map(repr, parameters))})"
                factories[name] = partial(benchmark_class().make_gate_sampler, *parameters)
    return factories


def serve_requests():
    """Answer each line of JSON on stdin with one line on stdout."""
    responses = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # keeps benchmarks' output out of responses
    factories, sampler = _find_sampler_factories(), None
    for line in sys.stdin:
        match json.loads(line):
            case ["list"]:
                response = list(factories)
            case ["versions"]:
                response = get_installed_versions()
            case ["setup", name]:
                try:
                    sampler, response = factories.pop(name)(), "ready"
                except NotImplementedError:
                    response = "skipped"
                except Exception as error:
                    response = summarize_error(error)
            case ["sample"]:
                response = min(next(sampler))  # noise only adds time
        print(json.dumps(response), file=responses)
