"""Infer how a function must be called: its array type, its parameters and its reduction."""

import inspect
import sys
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Literal, TypeGuard

import numpy as np

from ..op_input import OpInput, UnsupportedError
from .arrays import Array, GuardedArray, Library, enable_x64_for, from_numpy, get_library, to_numpy
from .errors import NotCallableError, summarize_error

type Function = Callable[..., object]
type RandomSource = Literal["draws", "generator", "seed", "global"]

_AXIS_PARAMETERS = ("axis", "dim")
_RANDOM_SOURCES: dict[str, tuple[RandomSource, ...]] = {
    **dict.fromkeys(("rng", "u", "uniforms", "draws"), ("draws", "generator", "seed")),
    **dict.fromkeys(("generator", "key", "random_state"), ("generator",)),
    "seed": ("seed",),
}
"""What a sampler's parameter of each name may take."""
_NEUTRAL_OPTIONS = {
    "temperature": 1.0,
    "label_smoothing": 0.0,
    "ignore_index": -100,
    "reduction": "mean",
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "z_loss": 0.0,
    **dict.fromkeys(("bias", "other_bias", "weight", "where", "softcap")),
}
"""For an option that has no default, the value that has no effect."""


def has_reduction(function_name: str) -> bool:
    return "cross_entropy" in function_name or function_name == "linear_kl_divergence"


def get_parameters(function: Function) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    except ValueError:  # a builtin without a signature
        return {}


@dataclass(frozen=True)
class Convention:
    """How one function is called."""

    library: Library
    device: str
    parameter_names: tuple[str, ...]
    required_names: tuple[str, ...]
    """The parameters after the operands that have no default."""
    has_var_keyword: bool
    axis_parameter: str | None
    default_axis: int | None
    reduction: str = "mean"
    """The reduction of a loss that is not given that option."""
    needs_one_hot: bool = False
    """Whether a loss takes probabilities but not labels."""
    random_source: RandomSource = "draws"
    random_parameter: str | None = None

    def enable_dtype(self, dtype: np.dtype) -> AbstractContextManager[object]:
        return enable_x64_for(dtype) if self.library == "jax" else nullcontext()

    def add_default_reduction(self, case: OpInput) -> OpInput:
        if self.reduction == "mean":
            return case
        return replace(case, options={"reduction": self.reduction} | case.options)

    def get_arguments(self, case: OpInput, seed: int = 0) -> dict[str, object]:
        """Return the arguments by name, with NumPy arrays, or raise `UnsupportedError`."""
        options = dict(case.options)
        if options.get("reduction") == self.reduction and "reduction" not in self.parameter_names:
            del options["reduction"]
        if not self.has_var_keyword and not options.keys() <= set(self.parameter_names):
            raise UnsupportedError(f"has no {case.op}")
        if self.axis_parameter:
            if case.axis != self.default_axis:  # under `jax.jit`, an explicit axis would be traced
                options[self.axis_parameter] = case.axis
        elif case.axis is None or (case.axis - case.default_axis) % case.x.ndim:
            raise UnsupportedError("has no axis parameter")
        if "dtype" in options and self.library == "torch":
            options["dtype"] = getattr(sys.modules["torch"], options["dtype"])
        neutral = {k: value for k, value in _NEUTRAL_OPTIONS.items() if k in self.required_names}
        operands = dict(zip(case.argument_names, case.arguments, strict=True))
        if self.needs_one_hot and operands["target"].ndim < case.x.ndim:
            one_hot = operands["target"][..., None] == np.arange(case.row_length)
            operands["target"] = np.moveaxis(one_hot, -1, case.axis or 0).astype(case.x.dtype)
        if case.function == "sample" and self.random_source != "draws":
            operands["rng"] = (
                self._make_generator(seed) if self.random_source == "generator" else seed
            )
        return operands | neutral | options

    def bind(self, function: Function, case: OpInput, arguments: Mapping[str, object]) -> Function:
        """Bind `arguments`, which are those of `get_arguments` in the library's array type."""
        keywords = dict(arguments)
        operands = [keywords.pop(name) for name in case.argument_names]
        if case.function == "sample":
            rng = operands.pop()
            if self.random_parameter in self.parameter_names[:2]:
                operands.insert(self.parameter_names.index(self.random_parameter), rng)
            elif self.random_parameter:
                keywords[self.random_parameter] = rng
        return partial(function, *operands, **keywords)

    def bind_views(self, function: Function, case: OpInput) -> Function:
        """Return a call that sees later writes to the arrays of `case`."""
        arguments = self.get_arguments(case)

        def bind_converted() -> Function:
            converted = {
                name: from_numpy(value, self.library, self.device)
                for name, value in arguments.items()
                if isinstance(value, np.ndarray)
            }
            return self.bind(function, case, arguments | converted)

        def convert_and_call() -> object:
            with self.enable_dtype(case.x.dtype):
                return sys.modules["jax"].block_until_ready(bind_converted()())

        return convert_and_call if self.library == "jax" else bind_converted()

    def _make_generator(self, seed: int) -> object:
        if self.library == "torch":
            return sys.modules["torch"].Generator(self.device).manual_seed(seed)
        if self.library == "jax":
            return sys.modules["jax"].random.key(seed)
        return np.random.default_rng(seed)


def is_array_list(result: object) -> TypeGuard[list[Array]]:
    """Return True for a list of outputs, as `jax.lax.top_k` returns. Other lists are one array."""
    return isinstance(result, list) and bool(result) and get_library(result[0]) != "numpy"


def flatten_outputs(result: object) -> list[Array]:
    """Return the arrays in nested tuples, without None."""
    if isinstance(result, tuple) or is_array_list(result):
        return [array for item in result for array in flatten_outputs(item)]
    return [] if result is None else [result]


def _iter_libraries(device: str) -> Iterator[Library]:
    """Yield the libraries that have arrays on `device`. On the CPU, only those already imported."""
    jax = sys.modules.get("jax")
    if device == "cpu":
        yield "numpy"
        if sys.modules.get("torch"):
            yield "torch"
        if jax:
            yield "jax"
        return
    has_jax_device = bool(jax and jax.default_backend() == "gpu")
    if sys.modules.get("torch") and sys.modules["torch"].cuda.is_available():
        yield "torch"
    elif not has_jax_device:
        raise ValueError(f"device {device!r} needs a GPU, and a function on tensors or JAX arrays")
    if has_jax_device:
        yield "jax"


def _iter_conventions(
    function: Function, case: OpInput, library: Library, device: str
) -> Iterator[Convention]:
    """Yield each convention that the signature of `function` allows."""
    all_parameters = get_parameters(function)
    parameters = {k: value for k, value in all_parameters.items() if "VAR" not in value.kind.name}
    is_sampler = case.function == "sample"
    required = [
        name
        for name in list(parameters)[1 if is_sampler else len(case.arguments) :]
        if parameters[name].default is inspect.Parameter.empty
    ]
    unknown = [name for name in required if name not in (*_NEUTRAL_OPTIONS, *_AXIS_PARAMETERS)]
    random_parameter = None
    if is_sampler:
        names = [name for name in parameters if name in _RANDOM_SOURCES]
        random_parameter, unknown = next(iter(names + unknown), None), []
    axis = next((name for name in (*_AXIS_PARAMETERS, *unknown) if name in parameters), None)
    has_same_default = axis and parameters[axis].default == case.default_axis
    if case.function.startswith("linear"):
        axis = None
    convention = Convention(
        library,
        device,
        tuple(parameters),
        tuple(required),
        any(value.kind is value.VAR_KEYWORD for value in all_parameters.values()),
        axis,
        case.default_axis if has_same_default else None,
        random_parameter=random_parameter,
    )
    if "reduction" in parameters and parameters["reduction"].default == "sum":
        convention = replace(convention, reduction="sum")
    if not all_parameters:  # a builtin, such as `torch.softmax`
        yield replace(convention, axis_parameter="axis")
    if random_parameter:
        sources = _RANDOM_SOURCES.get(random_parameter, _RANDOM_SOURCES["rng"])
        yield from (replace(convention, random_source=source) for source in sources)
    else:
        yield replace(convention, random_source="global") if is_sampler else convention
    if case.function.startswith("cross_entropy"):
        yield replace(convention, needs_one_hot=True)


_probe_calls: list[Function] = []
"""Kept alive so that no later input reuses their addresses: a function may cache by `id`."""


def call_probe(function: Function, convention: Convention, case: OpInput) -> Array:
    """Return the first output of one call, or raise if it is not an array of numbers."""
    guarded = [
        GuardedArray(value, "contiguous", "numpy", "cpu").values
        if isinstance(value, np.ndarray)
        else value
        for value in case.arguments
    ]
    _probe_calls.append(convention.bind_views(function, replace(case, arguments=tuple(guarded))))
    with np.errstate(all="ignore"):
        result = _probe_calls[-1]()
    outputs = flatten_outputs(result)
    if not outputs or to_numpy(outputs[0]).dtype.kind in "OSU":
        raise TypeError(f"it returns {type(result).__name__}, not an array")
    return outputs[0]


def detect_convention(function: Function, probes: Sequence[OpInput], device: str) -> Convention:
    """Return the first convention with which `function` accepts one of `probes`."""
    errors: dict[Library, BaseException] = {}
    fallback = None
    for library, probe in product(_iter_libraries(device), probes):
        for convention in _iter_conventions(function, probe, library, device):
            try:
                output = call_probe(function, convention, probe)
            except (Exception, SystemExit) as error:
                errors.setdefault(library, error)
                continue
            is_per_row = np.shape(output) == probe.x.shape[:-1] != ()
            if has_reduction(probe.function) and is_per_row:
                convention = replace(convention, reduction="none")
            # A function that converts its input is better tested on the type that it returns.
            if get_library(output) in (library, "numpy"):
                return convention
            fallback = fallback or convention
    if fallback:
        return fallback
    if all(isinstance(error, NotImplementedError) for error in errors.values()):
        raise UnsupportedError(str(next(iter(errors.values()))) or "is not implemented")
    # Report each library's error: a function for tensors fails on NumPy arrays before its real bug.
    messages = {library: summarize_error(error) for library, error in errors.items()}
    if len(set(messages.values())) == 1:
        raise NotCallableError(messages.popitem()[1])
    raise NotCallableError(
        "; ".join(f"on {name} arrays, {text}" for name, text in messages.items())
    )
