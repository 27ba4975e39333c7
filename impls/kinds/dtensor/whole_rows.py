"""Runs any op on a rank that holds all the classes of its rows."""

from collections.abc import Sequence

import torch

from impls.core.types import unpack_results
from impls.kinds import get_private_handler
from impls.kinds import torch as plain_tensors
from impls.kinds.dtensor.means import compute_mean_scale
from impls.kinds.dtensor.sharding import LocalArguments, ShardedCall


def compute_outputs(call: ShardedCall, arguments: LocalArguments) -> Sequence[torch.Tensor]:
    # This handler skips `check_results`, which runs on the global results.
    handler = get_private_handler(plain_tensors.ADAPTER, call.backend_name, call.schema.name)
    reduction, scale = arguments.get("reduction", "none"), None
    if reduction != "none":  # a 16-bit loss is rounded after the sum over ranks
        arguments = arguments | {"reduction": "sum", "dtype": call.spec.working_dtype}
    if reduction == "mean":
        scale = compute_mean_scale(call, arguments)
        if "loss_scale" in arguments:  # an unscaled float16 gradient of `w` could overflow
            arguments["loss_scale"], scale = scale, None
    outputs = unpack_results(handler([*arguments.values()]))
    return outputs if scale is None else [output * scale for output in outputs]
