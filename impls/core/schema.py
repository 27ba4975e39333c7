"""`OpSchema`: the declaration of an op, from which every layer derives how to handle it."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from impls.core.dtypes import FLOAT32
from impls.core.namespace import ArrayNamespace
from impls.core.spec import BATCH, SEGMENTS, CallShapes, Operand, OperandLayout, OpSpec
from impls.core.types import Arguments, Array, Axes, Shape

type Gradients = Iterator[tuple[str, Array]]
"""Pairs of a parameter's name and the gradient with respect to it."""


class Parameter:
    """One parameter of an op. Its argument passes these steps, and each may raise:

    1. `is_canonical` and `convert` canonicalize its type.
    2. `add_to_spec` adds it to the spec, once for each call signature. It may read an array's dtype
       and rank, whether a float is 0 or 1, and any other option's value.
    3. `check_shape` runs on every call.
    4. `check_values` runs on every call whose values can be read without synchronizing.
    """

    promotes = False
    """Whether it affects the result's dtype or rank. It is then declared before the others."""
    is_internal = False
    """Whether only derivative rules pass it, so that the public signature omits it."""
    is_size = False
    """Whether it is an integer that, like an array's sizes, is not part of a call's signature."""

    def __init__(self, name: str, dims: str = "") -> None:
        self.name = name
        self.dims = tuple(dims.split())
        """An array's named dimensions, in the order that they have for `axis=-1`."""

    def is_canonical(self, value_type: type, is_array: bool) -> bool:
        """Return whether `value_type` is canonical. `is_array` is the adapter's verdict on it."""
        raise NotImplementedError

    def convert(self, value: Any) -> Any:
        raise NotImplementedError

    def add_to_spec(self, builder: OpSpecBuilder, value: Any) -> None:
        raise NotImplementedError

    def check_shape(self, shape: Shape, operand: Operand, shapes: CallShapes) -> None:
        """Raise if the array `operand` may not have `shape`."""

    def check_values(self, value: Any, operand: Operand, shapes: CallShapes) -> Any:
        """Return `value`, clamped if necessary."""
        return value


class Output(NamedTuple):
    name: str
    dims: str
    empty_value: float = 0.0
    """Its value for an empty row."""
    only_if: str | None = None
    """The parameter that requests it: a flag, or for a gradient a tuple of names."""
    gradient_of: str | None = None
    """The parameter whose gradient it is, and whose dtype it keeps."""
    dtype: np.dtype | None = None
    """If it does not hold floats."""


class GradientFusion(NamedTuple):
    """Replaces a loss that is being differentiated with an op that also returns its gradients."""

    op_name: str
    """Its parameters start with those of the loss, and its first output is the loss."""
    get_extra_arguments: Callable[[ArrayNamespace, Arguments, Collection[str]], Arguments | None]
    """Takes the loss's arguments and the names that need gradients. None means not to fuse."""


@dataclass(frozen=True, eq=False)
class OpSchema:
    name: str
    parameters: Sequence[Parameter]
    """In the order of the public signature. The op reduces rows of the first."""
    outputs: Sequence[Output]
    vjp: Callable[..., Gradients] | None = None
    """The derivative rule, as `impls.core.autodiff` describes it. None if there is none."""
    kernel_name: str | None = None
    """The name under which backends implement the op, if it differs from `name`."""
    prepass: str | None = None
    """The kernel that computes the denominator of a mean."""
    decomposition: Callable[..., Sequence[Array]] | None = None
    """Computes the outputs with other ops, from a namespace and the arguments. It runs where the
    backend has no kernel for a call, and may leave `out` for its caller to fill."""
    fusion: GradientFusion | None = None
    call_batched: Callable[..., Sequence[Array]] | None = None
    """Replaces the plain call that `vmap` makes after it folds its axis into the batch."""
    check_results: Callable[[np.ndarray, Arguments], None] | None = None
    """Raises if the op's last output, where it can be read, marks an invalid row."""
    is_internal: bool = False
    """Whether only derivative rules and decompositions call it, so that it has no function."""

    @property
    def is_linear(self) -> bool:
        """Whether its first argument holds the input of a linear layer, instead of logits."""
        return self.parameters[0].dims[-1] == "features"

    @cached_property
    def positions(self) -> dict[str, int]:
        return {parameter.name: position for position, parameter in enumerate(self.parameters)}

    def find_parameters[P](self, parameter_type: type[P]) -> dict[int, P]:
        """Return the parameters of a type, by position."""
        parameters = enumerate(self.parameters)
        return {
            i: parameter for i, parameter in parameters if isinstance(parameter, parameter_type)
        }

    def get_layout(self, dims: Sequence[str]) -> OperandLayout:
        """Classify named dimensions by their relation to the first parameter's."""
        row = self.parameters[0].dims[-1]
        layouts = {
            (BATCH, row): OperandLayout.PER_ELEMENT,
            (BATCH,): OperandLayout.PER_ROW,
            (BATCH, "1"): OperandLayout.ROW_PARAMETER,
            (BATCH, row, row): OperandLayout.PAIRWISE,
            (row,): OperandLayout.PER_CLASS,
            (BATCH, "k"): OperandLayout.TOP_K,
            (BATCH, SEGMENTS): OperandLayout.TOP_K,
        }
        other = OperandLayout.ROW_VECTOR if BATCH in dims else OperandLayout.SHARED
        return layouts.get(tuple(dims), other)

    def get_outputs(self, arguments: Arguments) -> list[Output]:
        """Return the outputs that `arguments` request, in the order of the results."""

        def is_requested(output: Output) -> bool:
            if output.only_if is None:
                return True
            request = arguments[self.positions[output.only_if]]
            if output.gradient_of is None:
                return bool(request)
            argument = arguments[self.positions[output.gradient_of]]
            return output.gradient_of in request and argument is not None

        return [output for output in self.outputs if is_requested(output)]

    def parse_arguments(self, arguments: Arguments) -> OpSpecBuilder:
        """Validate the signature of canonical `arguments`. A `ShapeDtype` may replace an array."""
        builder = OpSpecBuilder(self, self.get_outputs(arguments))
        for parameter in sorted(self.parameters, key=lambda parameter: not parameter.promotes):
            parameter.add_to_spec(builder, arguments[self.positions[parameter.name]])
        return builder

    def infer_spec(self, arguments: Arguments) -> OpSpec:
        return self.parse_arguments(arguments).build()


@dataclass
class OpSpecBuilder:
    """Collects what each parameter contributes to an `OpSpec`."""

    schema: OpSchema
    outputs: list[Output]
    ndim: int = 0
    axes: Axes = ()
    dtype: np.dtype = FLOAT32
    working_dtype: np.dtype = FLOAT32
    keepdims: bool = False
    k: int = 1
    needs_axis: bool = False
    """Whether a 0-d input must first become a row of one element."""
    needs_last_axis: bool = False
    """Whether the reduced axis must first be moved to the end."""
    needs_segment_count: bool = False
    """Whether `num_segments` must first be computed from the ids."""
    needs_prepass: bool = False
    sums_rows: bool = False
    label_dtype: np.dtype | None = None
    inputs: list[Operand] = field(default_factory=list)
    output_positions: dict[str, int] = field(default_factory=dict)
    """For each output that the caller provides, the position of that argument."""
    casts: dict[int, np.dtype | type] = field(default_factory=dict)
    """The arguments that need another dtype, by position. The call is redispatched with them."""
    generator_position: int | None = None
    """An argument that is a seed or a key, so that uniform samples must first replace it."""
    depends_on_sizes: bool = False
    """Whether the outcome holds only for these sizes, and so must not be cached."""

    def add_array(
        self, parameter: Parameter, dtype: np.dtype, dims: Sequence[str] = (), **fields: Any
    ) -> None:
        """Make an argument an input. `dims` and `fields` override what `parameter` declares."""
        dims = tuple(dims or parameter.dims)
        self.add_input(parameter, self.schema.get_layout(dims), dtype, dims=dims, **fields)

    def add_input(
        self, parameter: Parameter, layout: OperandLayout, dtype: np.dtype, **fields: Any
    ) -> None:
        operand = Operand(parameter.name, layout, dtype, self.schema.positions[parameter.name])
        self.inputs.append(operand._replace(**fields))

    def add_cast(self, parameter: Parameter, dtype: np.dtype | type) -> None:
        self.casts[self.schema.positions[parameter.name]] = dtype

    def get_output_dtype(self, output: Output) -> np.dtype:
        if output.dtype is not None:
            return output.dtype
        dtypes = (operand.dtype for operand in self.inputs if operand.name == output.gradient_of)
        return next(dtypes, self.dtype)

    def build(self) -> OpSpec:
        schema = self.schema
        return OpSpec(
            schema.kernel_name or schema.name,
            self.ndim,
            self.axes,
            self.dtype,
            self.working_dtype,
            tuple(self.inputs),
            tuple(map(self._build_output, self.outputs)),
            self.keepdims,
            schema.prepass if self.needs_prepass else None,
            schema.name,
        )

    def _build_output(self, output: Output) -> Operand:
        dims = tuple(output.dims.split())
        layout = self.schema.get_layout(dims)
        is_summed = self.sums_rows and layout is OperandLayout.PER_ROW
        return Operand(
            output.name,
            OperandLayout.TOTAL if is_summed else layout,
            self.get_output_dtype(output),
            self.output_positions.get(output.name),
            output.empty_value,
            is_output=True,
            length=self.k,
            dims=dims,
        )
