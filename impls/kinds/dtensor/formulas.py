"""The row ops on a shard of the classes, from the op on that shard and per-row statistics.

A class's probability is its probability within its shard, times that of the shard. The latter is
the softmax of the shards' logsumexps. Each per-row result is this rank's term of a sum over shards.
"""

from collections.abc import Callable
from functools import partial
from math import inf

import torch

from impls.kinds.dtensor.sharding import LocalArguments, ShardedCall
from impls.ops.softcap import cap_logits
from impls.ops.targets import compute_row_weights

ABSENT_LABEL = -1
"""The local label of a row that is ignored, or whose class is on another rank."""


class _LogitShard:
    """Masks and caps this rank's logits, and shifts them by each row's global maximum."""

    def __init__(
        self, call: ShardedCall, arguments: LocalArguments, x: torch.Tensor, is_log: bool = False
    ) -> None:
        self.call, self.ops = call, call.xp.ops
        self.axes = axes = (1,) if call.schema.is_linear else call.spec.axes
        self.temperature = arguments.get("temperature", 1.0)
        is_kept = arguments.get("is_kept")
        masks = arguments.get("where"), None if is_kept is None else is_kept.unsqueeze(axes[0])
        x = x.to(torch.promote_types(x.dtype, call.working_dtype))
        self.capped = x = cap_logits(call.xp, x, arguments.get("softcap"), *masks)[0]
        values = x.detach()
        local_max = values.amax(axes, True) if x.numel() else values.sum(axes, True) - inf
        self.row_max = call.gather_statistics(local_max).amax(0)
        self.shifted = x - self.row_max.masked_fill(self.row_max == -inf, 0)
        with torch.no_grad():  # elements of +inf share the probability, and keep their gradient
            self.shifted.masked_fill_(values == inf, 0)
        self.normalized, log_total = (self.ops.log_softmax if is_log else self.ops.softmax)(
            self.shifted, axes, temperature=self.temperature, return_logsumexp=True
        )
        self.shard_logits = call.gather_statistics(log_total)
        """`(shards, *batch)`. Their softmax along axis 0 is the probability of each shard."""

    def compute_logsumexp(self) -> torch.Tensor:
        offset = self.call.xp.replace_inf_with_zero(self.row_max) / self.temperature
        offset = offset.masked_fill(self.row_max == inf, inf).squeeze(self.axes)
        return self.ops.logsumexp(self.shard_logits, 0) + offset

    def count_once(self, result: torch.Tensor) -> torch.Tensor:
        """Make a term of a result that every rank has. All ranks keep the same autograd graph."""
        return result.masked_fill(result.new_full((), self.call.shard_index, dtype=torch.bool), 0)

    def compute_entropy(self) -> torch.Tensor:
        local_entropy = self.ops.entropy(self.shifted, self.axes, temperature=self.temperature)
        probability = self.ops.softmax(self.shard_logits, 0)[self.call.shard_index]
        return probability * local_entropy + self.count_once(self.ops.entropy(self.shard_logits, 0))

    def compute_row_weights(
        self, target: torch.Tensor, weight: torch.Tensor | None
    ) -> torch.Tensor:
        x, has_labels = self.shifted, target.ndim != self.shifted.ndim
        class_axis = None if has_labels else self.axes[0]
        return compute_row_weights(self.call.xp, target, class_axis, weight, ABSENT_LABEL, x.dtype)

    def compute_losses(self, target: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
        """Add the cross-entropy within the shard to that of the choice of the shard."""
        has_labels = target.ndim != self.shifted.ndim
        if target.requires_grad:  # the target of a masked class has no gradient
            target = torch.where(self.shifted == -inf, target.detach(), target)
        local_losses = self.ops.cross_entropy(
            self.shifted,
            target,
            self.axes[0],
            weight=weight,
            ignore_index=ABSENT_LABEL if has_labels else None,
            reduction="none",
            temperature=self.temperature,
        )
        shard_target = torch.zeros_like(self.shard_logits)
        shard_target[self.call.shard_index] = self.compute_row_weights(target, weight)
        shard_losses = self.ops.cross_entropy(self.shard_logits, shard_target, 0, reduction="none")
        return local_losses + shard_losses


def _normalize(is_log: bool, call: ShardedCall, arguments: LocalArguments) -> list[torch.Tensor]:
    shard = _LogitShard(call, arguments, arguments["x"], is_log)
    normalize = shard.ops.log_softmax if is_log else shard.ops.softmax
    fraction = normalize(shard.shard_logits, 0)[call.shard_index].reshape(shard.row_max.shape)
    out = shard.normalized + fraction if is_log else shard.normalized * fraction
    if out.requires_grad:  # the gradient of an element with probability 0 is ignored
        masked_value = -inf if is_log else 0
        out = out.masked_fill(out == masked_value, masked_value)
    if arguments["return_logsumexp"]:
        return [out, shard.count_once(shard.compute_logsumexp())]
    return [out]


def _compute_logsumexp(call: ShardedCall, arguments: LocalArguments) -> list[torch.Tensor]:
    shard = _LogitShard(call, arguments, arguments["x"])
    result = shard.count_once(shard.compute_logsumexp())
    return [result.reshape(shard.row_max.shape) if arguments["keepdims"] else result]


def _compute_entropy(call: ShardedCall, arguments: LocalArguments) -> list[torch.Tensor]:
    return [_LogitShard(call, arguments, arguments["x"]).compute_entropy()]


def _compute_log_probs(call: ShardedCall, arguments: LocalArguments) -> list[torch.Tensor]:
    shard = _LogitShard(call, arguments, arguments["x"])
    log_probs = 0 - shard.compute_losses(arguments["target"], None)
    return [log_probs, shard.compute_entropy()] if arguments["return_entropy"] else [log_probs]


def _compute_cross_entropy(call: ShardedCall, arguments: LocalArguments) -> list[torch.Tensor]:
    shard = _LogitShard(call, arguments, arguments["x"])
    target, weight, smoothing = (arguments[key] for key in ("target", "weight", "label_smoothing"))
    losses = (1 - smoothing) * shard.compute_losses(target, weight) if smoothing < 1 else 0
    if smoothing:
        is_unmasked = shard.capped != -inf
        class_count = call.gather_statistics(is_unmasked.sum(shard.axes, True)).sum(0)
        uniform = is_unmasked.to(call.working_dtype) / class_count.clamp(min=1)
        losses = losses + smoothing * shard.compute_losses(uniform, weight)
    if z_loss := arguments["z_loss"]:
        factor, log_total = (
            z_loss * shard.compute_row_weights(target, weight),
            shard.compute_logsumexp(),
        )
        terms = factor * call.xp.replace_inf_with_zero(log_total) ** 2
        losses = losses + terms.masked_fill(log_total.isinf() & (factor != 0), inf)
    return [losses]


def _compute_divergence(call: ShardedCall, arguments: LocalArguments) -> list[torch.Tensor]:
    """In float32, the rounding of the shifts and of the logsumexps would exceed a small result."""
    logits = torch.broadcast_tensors(arguments["x"], arguments["other"])
    p, q = (_LogitShard(call, arguments, x.double()) for x in logits)
    local = p.ops.kl_divergence(p.shifted, q.shifted, p.axes, temperature=p.temperature)
    within_shards = call.gather_statistics(local)
    terms = p.ops.softmax(p.shard_logits, 0) * call.xp.replace_inf_with_zero(within_shards)
    result = terms.sum(0) + p.ops.kl_divergence(p.shard_logits, q.shard_logits, 0)
    is_infinite = ((within_shards == inf).any(0) | (result == inf)) & ~result.isnan()
    return [p.count_once(result.masked_fill(is_infinite, inf))]  # such a row has no gradient


type Formula = Callable[[ShardedCall, LocalArguments], list[torch.Tensor]]

FORMULAS: dict[str, Formula] = {
    "softmax": partial(_normalize, False),
    "log_softmax": partial(_normalize, True),
    "logsumexp": _compute_logsumexp,
    "entropy": _compute_entropy,
    "log_probs": _compute_log_probs,
    "cross_entropy": _compute_cross_entropy,
    "kl_divergence": _compute_divergence,
}
