"""The suite of `compare --calls`: calls with options, other input types and new shapes."""

from itertools import product

from ...testing import UnsupportedError
from ..cases import calls, shape_sequences
from ..harness.benchmark import Benchmark
from ..harness.packages import find_missing, format_install_hint
from ..implementations import backends, peers
from .selection import Selection
from .suite import Benchmarks, Skipped, Suite


def _iter_benchmarks(selection: Selection) -> Benchmarks:
    ops, top_level = selection.ops, backends.wrap_top_level()
    if missing := find_missing(peers.PACKAGES):
        yield Skipped(f"Some peers are skipped. {format_install_hint(missing)}")
    # Sequences run first, before another case can use one of their shapes.
    if not ops or "softmax" in ops:
        for name, make_sequence in shape_sequences.SEQUENCES.items():
            implementations = [top_level, *peers.make_dynamic_shape_peers()]
            yield make_sequence().make_benchmark(implementations, name)
    for call_name, size_name in product(calls.CALLS, calls.SHAPES):
        name = f"{call_name}: {size_name}"
        try:
            case = calls.make_call_case(call_name, size_name)
        except UnsupportedError as reason:
            yield Skipped(f"{name} is skipped: {reason}")
            continue
        if not ops or case.op in ops or case.function in ops:
            yield Benchmark(case, [top_level, *peers.make_cpu_peers()], name)


SUITE = Suite("calls", _iter_benchmarks, "--calls has no call of {ops}")
