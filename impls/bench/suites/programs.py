"""The suite of `compare --programs`: whole programs, with impls and without."""

from dataclasses import replace

from ..harness.benchmark import Benchmark
from ..harness.packages import find_missing, format_install_hint, require_packages
from ..implementations.peers import FRAMEWORK_PACKAGES
from ..programs import training_steps
from ..programs.models import MODELS
from .selection import Selection
from .suite import Benchmarks, Skipped, Suite

ROUND_MULTIPLIERS = dict.fromkeys([*MODELS, "hmm"], 3) | {"mlp": 20}
"""For each program. The loss is a tiny part of the MLP's step, so its ratio needs more rounds."""


def _scale_round_count(benchmark: Benchmark) -> Benchmark:
    multiplier = ROUND_MULTIPLIERS[benchmark.case.op]
    return replace(benchmark, round_count=multiplier * benchmark.round_count)


def _iter_benchmarks(selection: Selection) -> Benchmarks:
    names = selection.programs or list(ROUND_MULTIPLIERS)
    if model_names := [name for name in MODELS if name in names]:
        for framework in dict.fromkeys(selection.inside or FRAMEWORK_PACKAGES):
            if selection.inside:
                require_packages("--inside", FRAMEWORK_PACKAGES[framework])
            elif missing := find_missing(FRAMEWORK_PACKAGES[framework]):
                yield Skipped(f"{framework} is skipped. {format_install_hint(missing)}")
                continue
            for name in model_names:
                yield _scale_round_count(training_steps.make_benchmark(name, framework))
    if "hmm" in names and not selection.inside:
        from ..programs import hmm  # imports numba

        yield from map(_scale_round_count, hmm.iter_benchmarks())


SUITE = Suite("programs", _iter_benchmarks, "there was no program to time")
