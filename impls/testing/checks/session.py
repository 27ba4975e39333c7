"""Run examples on one function, in the current process or a child process."""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ..accuracy import to_float64
from ..op_input import OpInput, UnsupportedError
from . import sampling
from .arrays import to_numpy
from .calling import Convention, Function, call_probe, detect_convention
from .comparison import find_failure
from .errors import CallError, Failure
from .examples import Example
from .execution import Request, Response, execute_request
from .isolation import Executor
from .tolerance import get_precision

type FunctionLoader = Callable[[], Function]
"""It runs in the executor's process, so it must be picklable for a child process."""


def find_precision(
    function: Function, convention: Convention, probes: Sequence[OpInput]
) -> np.dtype | None:
    """Return the precision of the result for the dtype of `probes`, or None if it rejects all."""
    for probe in probes:
        with suppress(Exception, SystemExit):
            output = to_numpy(call_probe(function, convention, probe))
            return get_precision(probe.x.dtype, output.dtype)
    return None


def _call_with_function[T](
    procedure: Callable[..., T], load_function: FunctionLoader, *arguments: object
) -> T:
    return procedure(load_function(), *arguments)


def _is_torch_imported() -> bool:
    return bool(sys.modules.get("torch"))


def _widen_floats(case: OpInput) -> OpInput:
    def widen_value(value: object) -> object:
        is_float32 = isinstance(value, np.ndarray) and value.dtype == np.float32
        return np.asarray(value, np.float64) if is_float32 else value

    options = {name: widen_value(value) for name, value in case.options.items()}
    return replace(case, arguments=tuple(map(widen_value, case.arguments)), options=options)


def _has_soft_targets(example: Example) -> bool:
    """Return True for soft targets that the user did not ask for by naming a variant."""
    target = example.case.get_named_inputs().get("target")
    return target is not None and target.ndim == example.x.ndim and "+" not in example.op


def _make_zero_targets(x: np.ndarray, axis: int) -> dict[str, object]:
    return {"target": np.zeros_like(x)}


class Session:
    """The state of the checks of one op."""

    def __init__(
        self,
        executor: Executor,
        load_function: FunctionLoader,
        probes: Sequence[Example],
        device: str,
    ) -> None:
        self._executor, self._load_function = executor, load_function
        self._explicit_options = probes[0].case.options.keys()
        plain_cases = [replace(probe, op=probe.function).case for probe in probes]
        self.convention: Convention = self._run(detect_convention, plain_cases, device)
        self.convention.get_arguments(probes[0].case)  # raises if it lacks the op's option
        self._backward_convention: Convention | None = None
        self._inverse_cdf_by_options: dict[frozenset[str], bool] = {}
        self._input_dtype = probes[0].x.dtype
        self.allows_mutation = False
        """Set once a modified input has been reported."""

    @property
    def is_differentiable(self) -> bool:
        return self._backward_convention is not None

    def select_dtype(self, probes: Sequence[Example]) -> np.dtype | None:
        """Prepare for the dtype of `probes`. Return the precision in which to make examples."""
        self._input_dtype, self._backward_convention = probes[0].x.dtype, None
        self._inverse_cdf_by_options.clear()
        cases = [replace(probe, op=probe.function).case for probe in probes]
        return self._run(find_precision, self.convention, cases)

    def detect_backward(self, probe: Example) -> None:
        """Set `is_differentiable`. Raise `CallError` if the backward pass raises."""
        convention = self.convention
        if convention.library == "numpy" and self._executor.run(_is_torch_imported):
            convention = replace(convention, library="torch")  # it may take tensors as well
        if convention.library != "numpy":
            with suppress(UnsupportedError):
                request = Request(convention, self._prepare(probe.case), has_backward=True)
                self._executor.run(partial(execute_request, self._load_function, request, True))
                self._backward_convention = convention

    def check(self, example: Example) -> Failure | None:
        """Raise `UnsupportedError` if the function cannot be called with `example`."""
        case = self.convention.add_default_reduction(example.case)
        # `**kwargs` is no evidence that a function implements an option.
        if (
            example.case.options.keys()
            - self._explicit_options
            - {*self.convention.parameter_names}
        ):
            raise UnsupportedError("has no such option")
        try:
            if _has_soft_targets(example) and not self._supports_soft_targets(example):
                raise UnsupportedError("takes only labels")
            is_inverse_cdf = case.function == "sample" and self._is_inverse_cdf(example)
            if example.tests_conventions and case.function == "sample" and not is_inverse_cdf:
                raise UnsupportedError("chooses its own index")
            indices: list[np.ndarray] = []
            for seed in range(example.seed, example.seed + example.call_count):
                seeded = example if seed == example.seed else replace(example, seed=seed)
                case = self.convention.add_default_reduction(seeded.case)
                response = self.execute(seeded)
                if response.modified_names and not self.allows_mutation:
                    names = " and ".join(response.modified_names)
                    return Failure("mutation", f"It writes to {names}, or just outside it.")
                if failure := find_failure(
                    seeded, case, response, self._input_dtype, is_inverse_cdf
                ):
                    return failure
                if example.call_count > 1:
                    indices.extend(sampling.get_indices(case, response.outputs))
        except CallError as error:
            return error.failure
        return sampling.check_distribution(case, indices) if indices else None

    def matches_axis(self, example: Example, axis: int) -> bool:
        """Return True if the result for `example` is the correct one along `axis`."""
        case = replace(self.convention.add_default_reduction(example.case), axis=axis)
        return not find_failure(example, case, self.execute(example), self._input_dtype, False)

    def _supports_soft_targets(self, example: Example) -> bool:
        """Probe with zeros, which a kernel that reads them as labels still finds in range."""
        probe = Example(example.op, example.x, example.axis, (_make_zero_targets,))
        try:
            outputs = self.execute(probe).outputs
        except CallError as error:
            if error.failure.is_fatal:
                raise
            return False
        return bool(outputs) and not outputs[0].any()

    def _is_inverse_cdf(self, example: Example) -> bool:
        """Return True if it maps draws to indices as impls does. Any other mapping is valid too."""
        if self.convention.random_source != "draws":
            return False
        key = frozenset(example.case.options)
        if key not in self._inverse_cdf_by_options:
            row = np.array([0, 0.5, -0.25, 0.75, 0.25, -0.5], example.x.dtype)
            probe = Example(example.op, np.tile(row, (64, 1)), factories=example.factories)
            self._inverse_cdf_by_options[key] = False
            try:
                response = self.execute(probe)
            except CallError as error:
                if error.failure.is_fatal:
                    raise
            else:
                failure = find_failure(probe, probe.case, response, self._input_dtype, True)
                self._inverse_cdf_by_options[key] = not failure
        return self._inverse_cdf_by_options[key]

    def execute(self, example: Example) -> Response:
        convention = self._backward_convention if example.has_backward else self.convention
        if convention is None:
            raise UnsupportedError("its result has no backward pass")
        decoy = None
        if example.scenario not in ("single", "filled memory"):
            other_x = (np.roll(to_float64(example.x), 1) / 2 + 1).astype(example.x.dtype)
            decoy = self._prepare(replace(example, x=other_x, seed=example.seed + 1).case)
        request = Request(
            convention,
            self._prepare(example.case),
            example.layouts,
            example.has_backward,
            example.scenario,
            decoy,
            example.seed,
        )
        return self._executor.run(partial(execute_request, self._load_function, request))

    def _prepare(self, case: OpInput) -> OpInput:
        """A function that returns float32 for float64 gets values that are exact in float32."""
        return case if case.x.dtype == self._input_dtype else _widen_floats(case)

    def _run[T](self, procedure: Callable[..., T], *arguments: object) -> T:
        call = partial(_call_with_function, procedure, self._load_function, *arguments)
        return self._executor.run(call)
