"""Applies an op's derivative rule, in reverse mode and in forward mode, for PyTorch and JAX.

A rule is a generator function for the vector-Jacobian product (VJP). It is written with other ops,
so it runs on their kernels and can be differentiated again. Its parameters are, in this order:

1. `xp`, an `ArrayNamespace`.
2. `grad_<output>` for each differentiable output. None stands for zeros.
3. The arguments and outputs that it reads, by name. Only these are saved for the backward pass.
   One that the call lacks is None, so two ops can share a rule.
4. Optionally `needs_grad`, the names of the parameters whose gradients are requested.

A rule that needs the whole call instead has the parameters `xp` and `call`, a `BackwardCall`.

It yields `(parameter name, gradient)` pairs, and is stopped once the requested ones have come.
A gradient may be left in a broadcast shape and in any float dtype.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from inspect import signature
from itertools import compress
from operator import is_none, itemgetter
from typing import Any, NamedTuple

from impls.core.namespace import ArrayNamespace
from impls.core.schema import Gradients, OpSchema
from impls.core.types import Arguments, Array, DType, Shape

type ResultType = tuple[Shape, DType]

ABSENT = -1
"""The index of the None that `collect_values` appends."""


def collect_values(arguments: Arguments, outputs: Sequence[Array]) -> tuple[Any, ...]:
    """Return the sequence that `Derivative.saved_indices` refers to."""
    return (*arguments, *outputs, None)


def make_tuple_getter(indices: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    """Return `itemgetter(*indices)`, but one that always gives a tuple."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1 or None) if indices else slice(0))


class BackwardCall(NamedTuple):
    """Its mappings are by name, in the order of the schema."""

    schema: OpSchema
    grad_outputs: dict[str, Array | None]
    arguments: dict[str, Any]
    gradients: dict[str, Array]
    """Those that the forward pass has returned for `wrt`, by the name of their argument."""
    needs_grad: Sequence[str]

    def make_vjp_arguments(self, vjp: OpSchema) -> Arguments:
        """`vjp` is an op that takes this call's arguments, `grad_<output>` and optionally `wrt`."""
        values = {f"grad_{name}": gradient for name, gradient in self.grad_outputs.items()}
        values |= self.arguments | {"wrt": tuple(self.needs_grad)}
        return [*map(values.get, vjp.positions)]


def differentiate_function(
    xp: ArrayNamespace,
    function: Callable[..., Sequence[Array]],
    arguments: dict[str, Any],
    needs_grad: Sequence[str],
    grad_outputs: Iterable[Array | None],
) -> Gradients:
    """Use the library's own autodiff on `function`, which takes `arguments` positionally."""

    def compute_outputs(*primals: Array) -> list[Array]:
        return list(function(*(arguments | dict(zip(needs_grad, primals, strict=True))).values()))

    outputs, apply_vjp = xp.vjp(compute_outputs, *[arguments[name] for name in needs_grad])
    cotangents = [
        xp.zeros_like(output) if gradient is None else xp.astype(gradient, output.dtype)
        for output, gradient in zip(outputs, grad_outputs, strict=True)
    ]
    yield from zip(needs_grad, apply_vjp(cotangents), strict=True)


def differentiate_decomposition(xp: ArrayNamespace, call: BackwardCall) -> Gradients:
    assert call.schema.decomposition
    function = partial(call.schema.decomposition, xp)
    return differentiate_function(
        xp, function, call.arguments, call.needs_grad, call.grad_outputs.values()
    )


def _apply_to_call(
    schema: OpSchema,
    output_names: Sequence[str],
    gradient_names: Sequence[str],
    xp: ArrayNamespace,
    *values: Any,
) -> Gradients:
    """Group `values` into the fields of a `BackwardCall`, and apply the rule of `schema`."""
    assert schema.vjp
    remaining = iter(values)
    grad_outputs, arguments, gradients = (
        {name: next(remaining) for name in names}
        for names in (output_names, schema.positions, gradient_names)
    )
    return schema.vjp(xp, BackwardCall(schema, grad_outputs, arguments, gradients, values[-1]))


class Derivative:
    """The rule of `schema`, bound to the calls that return the outputs `output_names`."""

    def __init__(self, schema: OpSchema, output_names: tuple[str, ...]) -> None:
        self._rule, self._positions = schema.vjp, schema.positions
        names = [*signature(schema.vjp).parameters][1:] if schema.vjp else []
        outputs = {name: index for index, name in enumerate(output_names)}
        output_indices = {name: len(self._positions) + index for name, index in outputs.items()}
        if names == ["call"]:
            gradients = {
                output.gradient_of: output_indices[output.name]
                for output in schema.outputs
                if output.gradient_of and output.only_if and output.name in outputs
            }
            differentiable, self._takes_needs_grad = list(output_names), True
            self._rule = partial(_apply_to_call, schema, output_names, list(gradients))
            self.saved_indices = [*self._positions.values(), *gradients.values()]
        else:
            differentiable = [name[len("grad_") :] for name in names if name.startswith("grad_")]
            self._takes_needs_grad = "needs_grad" in names
            saved_names = names[len(differentiable) : len(names) - self._takes_needs_grad]
            indices = self._positions | output_indices  # an output shadows the parameter `out`
            self.saved_indices = [indices.get(name, ABSENT) for name in saved_names]
        self.output_count = sum(name in differentiable for name in output_names)
        """How many outputs are differentiable. They come first."""
        self._get_grad_outputs = make_tuple_getter(
            [outputs.get(name, ABSENT) for name in differentiable]
        )
        self._padding = (None,) * (len(output_names) + 1)

    def compute_vjp(
        self,
        xp: ArrayNamespace,
        grad_outputs: Sequence[Array | None],
        saved: Sequence[Any],
        needs_grad: Sequence[bool],
    ) -> list[Array | None]:
        """Return a gradient for each position that `needs_grad`. Trailing `grad_outputs` may be
        omitted, and None stands for zeros on both sides."""
        gradients, remaining = [None] * len(needs_grad), needs_grad.count(True)
        grad_outputs = self._get_grad_outputs((*grad_outputs, *self._padding))
        if self._rule is None or all(map(is_none, grad_outputs)):
            return gradients
        if self._takes_needs_grad:
            saved = (*saved, [*compress(self._positions, needs_grad)])
        for name, gradient in self._rule(xp, *grad_outputs, *saved):
            if needs_grad[position := self._positions[name]]:
                gradients[position], remaining = gradient, remaining - 1
                if not remaining:
                    break
        return gradients

    def compute_jvp(
        self,
        xp: ArrayNamespace,
        tangents: Mapping[int, Array],
        saved: Sequence[Any],
        result_types: Sequence[ResultType],
    ) -> Sequence[Array]:
        """Return the tangents of the first outputs, which have `result_types`.

        `tangents` holds those of the arguments, by position. The VJP is linear in the output
        gradients, so its own VJP is the Jacobian-vector product.
        """
        if not result_types:
            return []
        needs_grad = [position in tangents for position in self._positions.values()]

        def apply_vjp(*grad_outputs: Array) -> list[Array]:
            gradients = self.compute_vjp(xp, grad_outputs, saved, needs_grad)
            return [
                xp.sum_to_shape(gradients[position], tangent.shape, tangent.dtype)
                for position, tangent in tangents.items()
            ]

        values = list(tangents.values())
        zeros = [xp.make_zeros(shape, dtype, values[0]) for shape, dtype in result_types]
        return xp.vjp(apply_vjp, *zeros)[1](values)


_get_cached_derivative = cache(Derivative)


def get_derivative(schema: OpSchema, arguments: Arguments) -> Derivative:
    output_names = tuple(output.name for output in schema.get_outputs(arguments))
    return _get_cached_derivative(schema, output_names)
