"""`Adapter`: what dispatch needs to know about one array library. `impls.kinds` implements it."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from math import isnan, prod
from operator import attrgetter
from types import NoneType
from typing import Any, NamedTuple, Protocol

import numpy as np

from impls.core import loading
from impls.core.libraries import is_masked_array
from impls.core.parameters import Out
from impls.core.schema import OpSchema, Parameter
from impls.core.spec import OpSpec
from impls.core.types import Arguments, Array, Handler, OpFunction, Results, Shape

type ArgumentTypes = Sequence[type]
type AdapterSelector = Callable[[str, ArgumentTypes], Adapter]
"""Takes a backend's name and the types of a call's arguments."""


_import_numpy_random = cache(partial(loading.import_module, "numpy.random"))


def get_row_generators(rng: Any, generator_type: type, batch_shape: Shape) -> Sequence[Any]:
    """Return `rng` if it is a sequence with a generator for each row, and otherwise nothing."""
    is_sequence = isinstance(rng, list | tuple) and len(rng) > 0
    if not (is_sequence and all(isinstance(item, generator_type) for item in rng)):
        return ()
    check_generator_count(len(rng), batch_shape)
    return rng


def check_generator_count(count: int, batch_shape: Shape) -> None:
    if count != prod(batch_shape):
        raise ValueError(f"rng has {count} generators, but x has {prod(batch_shape)} rows")


class OpDispatcher(Protocol):
    """What an adapter may use of `impls.dispatch.dispatcher.Dispatcher`."""

    schema: OpSchema
    backend_name: str
    select_adapter: AdapterSelector

    def redispatch(self, arguments: Arguments) -> Results: ...

    def make_handler(self, adapter: Adapter, types: ArgumentTypes) -> Handler: ...

    def add_fast_path(self, wrap_entry: Callable[[OpFunction], OpFunction]) -> None: ...


class CompiledCall(NamedTuple):
    handler: Handler
    """Validates and runs any call that has one signature."""
    make_fast_path: Callable[[Arguments, OpFunction], OpFunction] | None = None
    """As in `impls.core.backend.KernelWithFastPath`."""


class Adapter:
    """One adapter serves every op. The defaults suit arrays that behave like NumPy's."""

    framework = "numpy"
    """For `OpSpec.framework`."""
    out_requirement = "must be a NumPy array with no mask"
    """Completes the error message for an `out` of another type."""

    def make_handler(self, dispatcher: OpDispatcher, types: ArgumentTypes) -> Handler:
        """Return the handler of calls with `types`. A wrapper of other arrays overrides this."""
        return dispatcher.make_handler(self, types)

    def compile(self, backend_name: str, spec: OpSpec, types: ArgumentTypes) -> CompiledCall:
        raise NotImplementedError

    def compile_for_numpy(self, backend_name: str, spec: OpSpec) -> OpFunction:
        """Run a backend that computes on this library's arrays on validated NumPy arrays."""
        raise TypeError(f"the {backend_name} backend does not take NumPy arrays")

    def is_canonical_array(self, value_type: type) -> bool:
        return value_type is np.ndarray

    def is_canonical_out(self, value_type: type) -> bool:
        return issubclass(value_type, np.ndarray) and not is_masked_array(value_type)

    def is_canonical(self, parameter: Parameter, value_type: type) -> bool:
        """Return whether an argument of `value_type` needs no conversion."""
        if isinstance(parameter, Out):
            return value_type is NoneType or self.is_canonical_out(value_type)
        return parameter.is_canonical(value_type, self.is_canonical_array(value_type))

    def convert(self, parameter: Parameter, value: object, x: Array) -> Any:
        """Convert an argument that is not accepted. `x` is the call's first argument."""
        if isinstance(parameter, Out):
            raise TypeError(f"{parameter.name} {self.out_requirement}, not {type(value).__name__}")
        return parameter.convert(value)

    def get_signature_reader(self, value_type: type) -> Callable[[Any], Hashable] | None:
        """Return the function that extracts what a spec depends on, or None if only the type."""
        if value_type is NoneType:
            return None
        if value_type is float:
            return {0.0: 0, 1.0: 1}.get  # None for any other value
        if hasattr(value_type, "ndim") and not issubclass(value_type, np.dtype):
            return attrgetter("dtype", "ndim")
        return repr if value_type is tuple else lambda value: value  # (True,) == (1,)

    def describe(self, value: object) -> Any:
        """Return what `Parameter.add_to_spec` sees of an argument. Arrays need NumPy dtypes."""
        return value

    def get_device(self, x: Array) -> str:
        return "cpu"

    def cast(self, value: Array | float, dtype: np.dtype | type) -> Array:
        return np.asarray(value, dtype) if isinstance(value, int | float) else value.astype(dtype)

    def permute_axes(self, array: Array, order: Sequence[int]) -> Array:
        return array.transpose(order)

    def draw_uniform(self, rng: Any, batch_shape: Shape, row_shape: Shape, x: Array) -> Array:
        """Return float64 samples from [0, 1) for a call on `x`: `row_shape` for each row."""
        shape = batch_shape + row_shape
        if any(map(isnan, shape)):
            raise ValueError("x has an unknown number of rows: call x.compute_chunk_sizes()")
        random = _import_numpy_random()
        if generators := get_row_generators(rng, random.Generator, batch_shape):
            return np.reshape([generator.random(row_shape) for generator in generators], shape)
        try:
            generator = random.default_rng(rng)
        except (TypeError, ValueError) as error:
            raise TypeError(f"rng must be a generator or a seed, not {rng!r}") from error
        return generator.random(shape)

    def read_values(self, array: Array) -> np.ndarray | None:
        """Return the values of a result, or None if it is lazy, traced or on a device."""
        return np.asarray(array)
