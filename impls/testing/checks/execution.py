"""Make one call of the function under test, with its backward pass if requested."""

import random
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from ..op_input import OpInput, UnsupportedError
from . import streams
from .arrays import Array, GuardedArray, Layout, get_library, poison_free_memory, to_numpy
from .calling import Convention, Function, flatten_outputs
from .errors import CallError, Failure, summarize_error
from .gradients import DIFFERENTIATED_ARGUMENTS
from .operands import make_cotangent

type Scenario = Literal[
    "single", "reused input", "later call", "filled memory", "late input", "busy streams"
]


@dataclass(frozen=True)
class Request:
    convention: Convention
    case: OpInput
    layouts: tuple[Layout, Layout] = ("contiguous", "contiguous")
    """That of the first argument, and that of every other array, including the cotangents."""
    has_backward: bool = False
    scenario: Scenario = "single"
    decoy: OpInput | None = None
    """For a scenario with a second call: other values in the same shapes."""
    seed: int = 0


class Response(NamedTuple):
    outputs: list[np.ndarray]
    cotangents: list[np.ndarray]
    """One for each floating-point output."""
    gradients: dict[str, np.ndarray]
    modified_names: list[str]


class _Call:
    """The arguments of one call, in the library's array type."""

    def __init__(self, function: Function, request: Request, case: OpInput) -> None:
        self._function, self._request, self._case = function, request, case
        self._convention = request.convention
        self._arguments = self._convention.get_arguments(case, request.seed)
        first_layout, layout = request.layouts
        layout = "contiguous" if layout == "broadcast" else layout  # it would change the values
        self.buffers = {
            name: self._store(value, layout if index else first_layout)
            for index, (name, value) in enumerate(self._arguments.items())
            if isinstance(value, np.ndarray)
        }
        self.differentiated = [name for name in DIFFERENTIATED_ARGUMENTS if name in self.buffers]

    def _store(self, values: np.ndarray, layout: Layout) -> GuardedArray:
        return GuardedArray(values, layout, self._convention.library, self._convention.device)

    def overwrite_values(self, case: OpInput) -> None:
        arguments = self._convention.get_arguments(case)
        for name, buffer in self.buffers.items():
            buffer.overwrite_values(np.asarray(arguments[name]))

    def poison_outputs(self) -> None:
        x = self._case.x
        poison_free_memory([x.nbytes, x.nbytes // self._case.row_length], self._convention.device)

    def run_forward(self, **replacements: Array) -> list[Array]:
        arrays = {name: buffer.array for name, buffer in self.buffers.items()} | replacements
        call = self._convention.bind(self._function, self._case, self._arguments | arrays)
        self.poison_outputs()
        return flatten_outputs(call())

    def run_with_autodiff(self) -> tuple[list[Array], Callable[[list[Array]], Sequence[Array]]]:
        """Return the outputs, and the VJP of those that are floating-point."""
        inputs = {name: self.buffers[name].array for name in self.differentiated}
        if self._convention.library == "jax":

            def run_traced(*arrays: Array) -> tuple[list[Array], list[Array]]:
                outputs = self.run_forward(**dict(zip(inputs, arrays, strict=True)))
                return list(filter(_is_float, outputs)), outputs

            _, vjp, outputs = sys.modules["jax"].vjp(run_traced, *inputs.values(), has_aux=True)
            return outputs, vjp
        torch = sys.modules["torch"]
        leaves = [tensor.requires_grad_() for tensor in inputs.values()]
        with torch.enable_grad():
            outputs = self.run_forward()
        if get_library(outputs[0]) != "torch" or not outputs[0].requires_grad:
            raise UnsupportedError("its result has no backward pass")

        def compute_vjp(cotangents: list[Array]) -> Sequence[Array]:
            floats = list(filter(_is_float, outputs))
            return torch.autograd.grad(
                floats, leaves, cotangents, retain_graph=True, materialize_grads=True
            )

        return outputs, compute_vjp

    def store_cotangent(self, output: np.ndarray, index: int) -> GuardedArray:
        name = f"the cotangent of output {index}"
        self.buffers[name] = self._store(make_cotangent(output, index), self._request.layouts[1])
        return self.buffers[name]

    def find_modified(self) -> list[str]:
        return [k for k, buffer in self.buffers.items() if k != "out" and buffer.is_modified()]


def _is_float(array: Array) -> bool:
    return "float" in str(array.dtype)


def _copy_to_numpy(arrays: Sequence[Array]) -> list[np.ndarray]:
    return [to_numpy(array).copy() for array in arrays]


@contextmanager
def _fill_empty_tensors() -> Iterator[None]:
    """In its deterministic mode, PyTorch fills the result of `torch.empty` with NaN."""
    torch = sys.modules["torch"]
    previous_mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(previous_mode)


def _seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _run_forward(function: Function, request: Request) -> Response:
    scenario, decoy = request.scenario, request.decoy or request.case
    has_warmup = scenario in ("reused input", "late input", "busy streams")
    call = _Call(function, request, decoy if has_warmup else request.case)
    outputs = call.run_forward()
    if has_warmup:
        _copy_to_numpy(outputs)  # waits for the device
        call.overwrite_values(request.case)
    if scenario == "reused input":
        outputs = call.run_forward()
    elif scenario == "later call":
        _Call(function, request, decoy).run_forward()
    elif scenario == "late input":
        x = next(iter(call.buffers.values())).array
        outputs = streams.run_with_late_input(call.run_forward, x)
    elif scenario == "busy streams":
        outputs = streams.run_with_busy_streams(call.run_forward)
    arrays = _copy_to_numpy(outputs)
    if "out" in call.buffers:
        arrays[0] = to_numpy(call.buffers["out"].array)
    return Response(arrays, [], {}, call.find_modified())


def _run_backward(function: Function, request: Request, is_probe: bool) -> Response:
    call = _Call(function, request, request.case)
    try:
        outputs, compute_vjp = call.run_with_autodiff()
    except Exception as error:
        if is_probe:  # it converts its input to NumPy, for example
            raise UnsupportedError("its result has no backward pass") from error
        raise
    arrays = _copy_to_numpy(outputs)
    buffers = [call.store_cotangent(*pair[::-1]) for pair in enumerate(filter(_is_float, arrays))]
    cotangents = [buffer.values.copy() for buffer in buffers]
    run_vjp = partial(compute_vjp, [buffer.array for buffer in buffers])
    if request.decoy:  # another forward pass or an earlier backward pass may change saved state
        _Call(function, request, request.decoy).run_with_autodiff()
        if request.scenario == "reused input":
            run_vjp()
    call.poison_outputs()
    gradients = dict(zip(call.differentiated, _copy_to_numpy(run_vjp()), strict=True))
    return Response(arrays, cotangents, gradients, call.find_modified())


def execute_request(
    load_function: Callable[[], Function], request: Request, is_probe: bool = False
) -> Response:
    """Raise `CallError` if the function raises, or `UnsupportedError` if it lacks a feature."""
    function, convention = load_function(), request.convention
    if request.case.function == "sample" and convention.random_source != "draws":
        _seed_global_generators(request.seed)
    fills_tensors = request.scenario == "filled memory" and convention.library == "torch"
    try:
        with (
            np.errstate(all="ignore"),
            warnings.catch_warnings(action="ignore"),
            convention.enable_dtype(request.case.x.dtype),
            _fill_empty_tensors() if fills_tensors else nullcontext(),
        ):
            if request.has_backward:
                return _run_backward(function, request, is_probe)
            return _run_forward(function, request)
    except UnsupportedError:
        raise
    except (Exception, SystemExit) as error:
        message = f"It raises {summarize_error(error)}"
        if isinstance(error, NotImplementedError):
            raise CallError(Failure("rejection", message)) from None
        # After an error in a kernel, every later CUDA call in this process fails too.
        is_fatal = convention.device != "cpu" and "illegal" in str(error).lower()
        raise CallError(Failure("crash" if is_fatal else "exception", message)) from None
