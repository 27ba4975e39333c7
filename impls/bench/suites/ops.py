"""The default suite of `compare`: each selected op on each selected input."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, product
from typing import NamedTuple

import numpy as np

import impls

from ...testing import OPS, OpInput, UnsupportedError, get_case, make_op_input
from ...testing.cases import SEGMENT_OPS
from ...testing.segments import SIZE_DISTRIBUTIONS
from ..cases import datasets, fit, forward_backward, segments, shapes
from ..cases import linear as linear_cases
from ..cases.user_data import read_logits
from ..harness.benchmark import Benchmark
from ..harness.implementation import Implementation
from ..harness.packages import require_dtypes, require_packages
from ..harness.workload import Shape, Workload, format_shape
from ..implementations import estimators, frameworks, linear, peers, registry, rooflines
from .selection import Selection
from .suite import Benchmarks, Skipped, Suite

GRID_OPS = ("softmax", "log_softmax", "logsumexp", "softmax_vjp", "cross_entropy_and_grad")
FRAMEWORK_OPS = ("softmax", forward_backward.SOFTMAX_OP, "cross_entropy_and_grad")
_FEATURE_OPS = (*linear_cases.OPS, fit.OP)
"""The ops whose input is features, not logits."""
_LOGIT_OPS = (*OPS, "sample+top_p+log_prob", "sample+top_p+num_samples")
_AUTODIFF_OPS = (*forward_backward.OPS, *segments.AUTODIFF_OPS, *linear_cases.AUTODIFF_OPS)
ALL_OPS = (*_LOGIT_OPS, *forward_backward.OPS, *segments.OPS, *_FEATURE_OPS)
WORKLOAD_NAMES = (*shapes.NAMED, *segments.WORKLOADS, *datasets.NAMES)


def _get_ops(selection: Selection) -> list[str]:
    if selection.ops:
        return list(dict.fromkeys(selection.ops))
    ops = GRID_OPS if selection.is_any_grid and not selection.inside else ("softmax",)
    return list(dict.fromkeys([*ops, *(FRAMEWORK_OPS if selection.frameworks else ())]))


def _validate_selection(selection: Selection, ops: Sequence[str]) -> None:
    if selection.inside:
        if fit.OP in ops:
            raise ValueError("--op fit runs on NumPy arrays, and cannot be used with --inside")
        needed = [peers.FRAMEWORK_PACKAGES[framework] for framework in selection.frameworks]
        require_packages("--inside", [package for packages in needed for package in packages])
    elif selection.frameworks:
        require_packages("--peers", peers.PACKAGES)
    elif autodiff_ops := [op for op in ops if op in _AUTODIFF_OPS]:
        raise ValueError(f"--op {autodiff_ops[0]} needs --peers or --inside")
    if selection.candidates and ops[0] in _FEATURE_OPS:
        raise ValueError(
            f"--candidate is a function of logits, and cannot be used with --op {ops[0]}"
        )
    validate_dtype(selection)


def validate_dtype(selection: Selection) -> None:
    if selection.file and selection.dtype:
        raise ValueError(f"{selection.file} has a dtype of its own, and takes no --dtype")
    require_dtypes([selection.dtype])


def _validate_axis(axis: int, shape: Shape) -> int:
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"--axis {axis} is out of range for shape {shape}")
    return axis


def get_workloads(selection: Selection) -> list[tuple[str, Workload]]:
    """Return the selected workloads, each with its name or ""."""
    if selection.shapes:
        dtype, axis = selection.dtype or "float32", selection.axis
        workloads = [
            Workload(shape, dtype, _validate_axis(axis, shape)) for shape in selection.shapes
        ]
    elif selection.is_grid:
        workloads = shapes.GRID
    elif selection.odd_grid_seed is not None:
        workloads = shapes.make_odd_grid(selection.odd_grid_seed)
    else:
        names = selection.workloads or shapes.NAMED
        return [(name, workload) for name, workload in shapes.NAMED.items() if name in names]
    return [("", workload) for workload in workloads]


def _iter_arrays(selection: Selection) -> Iterator[tuple[str, np.ndarray, int | None]]:
    """Yield the name, values and axis of each selected input."""
    if selection.file:
        x = read_logits(selection.file)
        yield selection.file.name, x, _validate_axis(selection.axis, x.shape)
        return
    for name, workload in get_workloads(selection):
        if selection.dtype in (None, workload.dtype):
            yield name, workload.make_logits(), workload.axis


def get_logit_implementations(selection: Selection) -> list[Implementation]:
    """Return the backends, contrib modules, candidates and CPU peers for the selected ops."""
    return selection.get_implementations(
        [op for op in _get_ops(selection) if op in (*_LOGIT_OPS, *SEGMENT_OPS)] or ["softmax"]
    )


def _select_outside_frameworks(selection: Selection, case: OpInput) -> list[Implementation]:
    implementations = [
        implementation
        for implementation in get_logit_implementations(selection)
        if registry.has_function(implementation.name, case.function)
    ]
    if "jax" in selection.get_backend_names():
        if selection.with_peers:
            implementations.append(frameworks.wrap_jax_backend())
        if get_case(case.function).gradient_of and case.op == case.function:
            implementations.append(frameworks.wrap_jax_grad())
    if selection.with_peers and case.has_segments:
        implementations += peers.make_segment_peers()
    if selection.with_peers or selection.with_size_sweep or "out" in case.options:
        implementations.append(rooflines.make_host_copy())
    return implementations


def _make_benchmark(selection: Selection, case: OpInput, name: str) -> Benchmark:
    is_inside_only = selection.inside or case.op in _AUTODIFF_OPS
    implementations = [] if is_inside_only else _select_outside_frameworks(selection, case)
    for framework in selection.frameworks:
        implementations += peers.make_framework_implementations(framework)
    # Eager PyTorch and jax.nn are peers both inside and outside the frameworks.
    by_name = {implementation.name: implementation for implementation in implementations}
    return Benchmark(case, list(by_name.values()), name)


def _iter_logit_benchmarks(selection: Selection, ops: Sequence[str]) -> Benchmarks:
    for name, x, axis in _iter_arrays(selection):
        for op in ops:
            try:
                if op in _AUTODIFF_OPS:
                    case: OpInput = forward_backward.make_forward_backward_case(op, x, axis)
                else:
                    case = make_op_input(op, x, axis)
            except UnsupportedError as reason:
                yield Skipped(f"{op} is skipped on {name or x.shape}: {reason}")
                continue
            yield _make_benchmark(selection, case, name)


def _iter_segment_benchmarks(selection: Selection, ops: Sequence[str]) -> Benchmarks:
    if selection.file or selection.shapes:
        for (_, x, axis), name, op in product(_iter_arrays(selection), SIZE_DISTRIBUTIONS, ops):
            yield _make_benchmark(selection, segments.make_segment_case(op, x, axis, name), name)
        return
    dtype, seed = selection.dtype or "float32", selection.odd_grid_seed or 0
    for name, op in product(selection.workloads or segments.DEFAULT_WORKLOADS, ops):
        if name in segments.WORKLOADS:
            yield _make_benchmark(selection, segments.make_named_case(op, name, dtype, seed), name)


def validate_layer_shapes(selection: Selection, op: str) -> None:
    if selection.file or selection.workloads or any(len(shape) != 3 for shape in selection.shapes):
        raise ValueError(f"--op {op} takes its sizes as --shape ROWSxFEATURESxCLASSES")


def _iter_linear_benchmarks(selection: Selection, ops: Sequence[str]) -> Benchmarks:
    validate_layer_shapes(selection, ops[0])
    layer_shapes = [linear_cases.LayerShape(*shape) for shape in selection.shapes]
    if selection.odd_grid_seed is not None:
        layer_shapes = linear_cases.make_odd_layer_shapes(selection.odd_grid_seed)
    backend_names = [] if selection.inside else selection.get_backend_names()
    outside = [linear.wrap_backend(name) for name in backend_names]
    if "numba" in backend_names:
        outside += linear.make_numba_baselines()
    inside = [*chain(*map(linear.make_framework_implementations, selection.frameworks))]
    for op in ops:
        implementations = inside if op in _AUTODIFF_OPS else outside + inside
        for shape in layer_shapes or linear_cases.LAYER_SHAPES:
            case = linear_cases.make_linear_case(op, shape, selection.dtype or "float32")
            yield Benchmark(case, implementations, case.name)


def _iter_fit_cases(selection: Selection) -> Iterator[tuple[str, OpInput]]:
    if selection.file or selection.shapes:
        for name, x, _ in _iter_arrays(selection):
            yield name or format_shape(x.shape), fit.make_fit_case_from_features(x)
    elif selection.odd_grid_seed is not None:
        for name, dataset in datasets.iter_resized_datasets(selection.odd_grid_seed):
            yield name, fit.make_fit_case(dataset)
    else:
        for name in datasets.NAMES:
            if not selection.workloads or name in selection.workloads:
                yield name, fit.make_fit_case(datasets.load_dataset(name))


def _iter_fit_benchmarks(selection: Selection, ops: Sequence[str]) -> Benchmarks:
    _ = impls.SoftmaxRegression  # raises ImportError with an install hint without scikit-learn
    implementations = list(map(estimators.wrap_softmax_regression, selection.get_backend_names()))
    for name, case in _iter_fit_cases(selection):
        yield Benchmark(case, [*implementations, estimators.wrap_sklearn()], name)


class _OpFamily(NamedTuple):
    """Ops that share their inputs and implementations."""

    ops: Sequence[str]
    iter_benchmarks: Callable[[Selection, Sequence[str]], Benchmarks]


_OP_FAMILIES = [
    _OpFamily([fit.OP], _iter_fit_benchmarks),
    _OpFamily(linear_cases.OPS, _iter_linear_benchmarks),
    _OpFamily(segments.OPS, _iter_segment_benchmarks),
    _OpFamily([*_LOGIT_OPS, *forward_backward.OPS], _iter_logit_benchmarks),
]


def _iter_benchmarks(selection: Selection) -> Benchmarks:
    ops = _get_ops(selection)
    _validate_selection(selection, ops)
    for family in _OP_FAMILIES:
        if family_ops := [op for op in ops if op in family.ops]:
            yield from family.iter_benchmarks(selection, family_ops)


def iter_size_sweep(selection: Selection) -> Iterator[Benchmark]:
    """Yield the benchmarks for the chart of softmax's speed against size."""
    for workload in shapes.SIZE_SWEEP:
        case = make_op_input("softmax", workload.make_logits())
        yield Benchmark(case, _select_outside_frameworks(selection, case))


SUITE = Suite("comparisons", _iter_benchmarks, "there was nothing to time for {ops}")
