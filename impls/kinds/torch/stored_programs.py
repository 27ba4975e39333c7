"""Keeps the meaning of the operators in programs that `torch.export` has already saved."""

from collections.abc import Sequence
from functools import partial

import torch

from impls.core.parameters import Out, WideResultDtype
from impls.core.schema import OpSchema
from impls.core.types import Arguments, Results, pack_results

_LOSS_DEFAULTS: dict[str, object] = {"softcap": None, "z_loss": 0.0}
_ADDED_PARAMETERS: dict[str, dict[str, object]] = {
    "cross_entropy": _LOSS_DEFAULTS,
    "cross_entropy_and_grad": _LOSS_DEFAULTS,
    "sample": {"num_samples": None, "return_log_prob": False},
}
"""The parameters that the operators in stored programs lack, with the values that they imply."""


def get_operator_name(op_name: str) -> str:
    """A changed signature gets a new name. As another overload, it can abort PyTorch at exit."""
    has_changed = op_name in _ADDED_PARAMETERS or op_name == "linear_cross_entropy"
    return f"{op_name}_v2" if has_changed else op_name


def make_dtype_explicit(
    schema: OpSchema, arguments: Arguments, keeps_16_bits: bool = False
) -> Arguments:
    """Fill in `dtype` where 16-bit input has none.

    A public call then returns float32. An operator returns the input's dtype, as it did when
    stored programs were exported, so new programs always state their dtype.
    """
    position = schema.positions.get("dtype")
    if position is None or arguments[position] is not None or arguments[0].itemsize != 2:
        return arguments
    if not isinstance(schema.parameters[position], WideResultDtype):
        return arguments
    pairs = zip(schema.parameters, arguments, strict=True)
    dtypes = {value.dtype for parameter, value in pairs if parameter.promotes and value is not None}
    if dtypes not in ({torch.float16}, {torch.bfloat16}):
        return arguments
    dtype = dtypes.pop() if keeps_16_bits else torch.float32
    return [*arguments[:position], dtype, *arguments[position + 1 :]]


def _call_linear_loss(
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    weight: torch.Tensor | None,
    target: torch.Tensor,
    label_smoothing: float,
    ignore_index: int | None,
    reduction: str,
    wrt: str,
    cotangent: torch.Tensor | None,
    backend: str,
) -> list[torch.Tensor]:
    options = (
        label_smoothing,
        ignore_index,
        reduction,
        None,
        None,
        0.0,
        None,
        wrt,
        cotangent,
        backend,
    )
    return torch.ops.impls.linear_cross_entropy_and_grad(x, w, target, bias, weight, *options)


def _call_current_operator(schema: OpSchema, overload: str, *values: object) -> Results:
    names = [parameter.name for parameter in schema.parameters if not isinstance(parameter, Out)]
    added, remaining = _ADDED_PARAMETERS[schema.name], iter(values)
    arguments = [added[name] if name in added else next(remaining) for name in names]
    operator = getattr(getattr(torch.ops.impls, get_operator_name(schema.name)), overload)
    results = operator(*arguments, *remaining)
    return pack_results(results) if isinstance(results, list) else results


def define_released_operator(
    library: torch.library.Library, schema: OpSchema, inputs: Sequence[str]
) -> None:
    """Define it if its signature has since changed. `inputs` declares the current parameters."""
    if schema.name == "linear_cross_entropy":
        library.define(
            "linear_cross_entropy(Tensor x, Tensor w, Tensor? bias, Tensor? weight, Tensor target, "
            "float label_smoothing, int? ignore_index, str reduction, str wrt, Tensor? cotangent, "
            "str backend) -> Tensor[]"
        )
        library.impl(schema.name, _call_linear_loss, "CompositeImplicitAutograd")
    if schema.name not in _ADDED_PARAMETERS:
        return
    released = ", ".join(
        item for item in inputs if item.split()[1] not in _ADDED_PARAMETERS[schema.name]
    )
    returns = ", ".join("Tensor" for output in schema.outputs if not output.only_if)
    for overload, name in {"default": schema.name, "bare": f"{schema.name}.bare"}.items():
        library.define(f"{name}({released}, str backend) -> ({returns})")
        library.impl(
            name, partial(_call_current_operator, schema, overload), "CompositeImplicitAutograd"
        )
