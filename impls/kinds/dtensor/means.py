"""The factor that turns each rank's sum of losses into its term of the global mean."""

from math import prod

import torch

from impls.kinds.dtensor.sharding import LocalArguments, ShardedCall
from impls.ops.targets import compute_mean_denominator, invert_denominator


def compute_mean_scale(call: ShardedCall, arguments: LocalArguments) -> torch.Tensor:
    x, target = arguments["x"], arguments.get("target")
    if target is None:
        denominator = x.new_full((), prod(call.shapes.shape[:-1]), dtype=torch.float64)
    else:
        class_axis = call.spec.axes[0] if target.ndim == x.ndim else None
        options = (arguments["weight"], arguments["ignore_index"], call.working_dtype)
        term = compute_mean_denominator(call.xp, target, class_axis, *options)
        denominator = call.sum_over_ranks(x.new_zeros((), dtype=torch.float64) + term)
    return call.xp.astype(invert_denominator(call.xp, denominator), call.working_dtype)
