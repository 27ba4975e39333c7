"""Under `torch.autocast` on CUDA, ops use the dtypes that PyTorch's own functions do."""

import torch

from impls.core.schema import OpSchema
from impls.core.types import Arguments

_FLOAT32_OP_NAMES = ("softmax", "log_softmax", "logsumexp")


def apply_autocast(schema: OpSchema, arguments: Arguments) -> Arguments | None:
    """Return the arguments that autocast calls for, or None if those are `arguments`."""
    replaced = {}
    if schema.is_linear:  # as `torch.nn.functional.linear`
        dtype = torch.get_autocast_dtype("cuda")
        for position, parameter in enumerate(schema.parameters):
            if not parameter.promotes or len(parameter.dims) < 2:  # only the products' operands
                continue
            if _is_eligible(tensor := arguments[position]) and tensor.dtype is not dtype:
                replaced[position] = tensor.to(dtype)
    elif schema.name in _FLOAT32_OP_NAMES and _is_eligible(arguments[0]):
        options = [
            position for name, position in schema.positions.items() if name in ("dtype", "out")
        ]
        if arguments[0].itemsize == 2 and all(arguments[position] is None for position in options):
            is_wide = any(getattr(value, "dtype", None) is torch.float64 for value in arguments)
            is_wide &= "b" in schema.positions
            replaced = {} if is_wide else {schema.positions["dtype"]: "float32"}
    if not replaced:
        return None
    return [replaced.get(position, value) for position, value in enumerate(arguments)]


def _is_eligible(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.itemsize < 8
