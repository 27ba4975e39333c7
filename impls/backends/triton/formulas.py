"""Each op on rows along the last axis: a kernel launch, or else PyTorch operations around one.

A function takes the working dtype, and the op's operands by name, outputs included. It passes those
that it does not name to a kernel, so an operand that neither knows raises a `TypeError`.
"""

from math import inf, nan

import torch

from impls.backends.triton.kernels import cross_entropy as loss_kernels
from impls.backends.triton.kernels import divergence, divergence_vjp, sampling, vjp
from impls.backends.triton.kernels import log_probs as log_probs_kernels
from impls.backends.triton.kernels import softmax as softmax_kernels
from impls.backends.triton.launch import RowOp, run_row_op, run_sampling_kernel
from impls.core.tensor_namespace import TensorNamespace
from impls.core.types import Array
from impls.ops.targets import compute_mean_denominator, wrap_to_int64

type Operands = dict[str, Array]
"""Tensors that broadcast to the first, or numbers. A per-row tensor has a last axis of length 1."""

_XP = TensorNamespace(torch)
_NORMALIZER = (
    softmax_kernels.Operands,
    softmax_kernels.reduce_block,
    softmax_kernels.merge_partials,
)
_SOFTMAX = RowOp(*_NORMALIZER, softmax_kernels.write_softmax)
_LOG_SOFTMAX = RowOp(*_NORMALIZER, softmax_kernels.write_log_softmax)
_LOGSUMEXP = RowOp(*_NORMALIZER, softmax_kernels.write_logsumexp)
_SOFTMAX_VJP = RowOp(
    vjp.Operands, vjp.reduce_softmax_block, vjp.merge_partials, vjp.write_gradient, register_count=2
)
_LOG_SOFTMAX_VJP = _SOFTMAX_VJP._replace(reduce=vjp.reduce_log_softmax_block)
_LABEL_LOSS = RowOp(
    loss_kernels.Operands,
    loss_kernels.reduce_label_block,
    loss_kernels.merge_label_partials,
    loss_kernels.write_label_loss,
)
_SOFT_LOSS = RowOp(
    loss_kernels.Operands,
    loss_kernels.reduce_soft_block,
    loss_kernels.merge_soft_partials,
    loss_kernels.write_soft_loss,
    register_count=4,
)
_TARGET_MASS = RowOp(
    loss_kernels.MassOperands,
    loss_kernels.reduce_mass_block,
    None,
    loss_kernels.write_mass,
    register_count=2,
    sums_blocks=True,
)
_LOG_PROBS = RowOp(
    log_probs_kernels.Operands,
    log_probs_kernels.reduce_block,
    log_probs_kernels.merge_partials,
    log_probs_kernels.write_results,
)
_LOG_PROBS_VJP = _LOG_PROBS._replace(write=log_probs_kernels.write_gradient, register_count=2)
_DIVERGENCE = RowOp(
    divergence.Operands,
    divergence.reduce_block,
    divergence.merge_partials,
    divergence.write_divergence,
    register_count=4,
    sums_blocks=True,
)
_DIVERGENCE_VJP = RowOp(
    divergence.Operands,
    divergence_vjp.reduce_block,
    divergence_vjp.merge_partials,
    divergence_vjp.write_gradient,
    register_count=4,
)
_DIVERGENCE_OTHER_VJP = _DIVERGENCE._replace(
    write=divergence_vjp.write_other_gradient, sums_blocks=False
)


def softmax(dtype: torch.dtype, **operands: Array) -> None:
    run_row_op(_SOFTMAX, operands, dtype)


def log_softmax(dtype: torch.dtype, **operands: Array) -> None:
    run_row_op(_LOG_SOFTMAX, operands, dtype)


def logsumexp(dtype: torch.dtype, result: torch.Tensor, **operands: Array) -> None:
    if "b" in operands or "sign" in operands:
        _compute_signed_logsumexp(result, **operands)
    else:
        run_row_op(_LOGSUMEXP, operands | {"logsumexp": result}, dtype)


def softmax_vjp(dtype: torch.dtype, **operands: Array) -> None:
    run_row_op(_SOFTMAX_VJP, operands, dtype)


def log_softmax_vjp(dtype: torch.dtype, log_y: torch.Tensor, **operands: Array) -> None:
    run_row_op(_LOG_SOFTMAX_VJP, {"y": log_y, **operands}, dtype)


def cross_entropy(dtype: torch.dtype, **operands: Array) -> None:
    """The operand `scale` is None for a mean. A 0-d `losses` receives the sum over rows."""
    x, total = operands["x"], operands["losses"]
    if operands.pop("scale") is None:
        operands["denominator"] = _compute_denominator(operands, dtype)
    if not total.ndim:
        operands["losses"] = x.new_empty((*x.shape[:-1], 1), dtype=dtype)
    has_plain_labels = "labels" in operands and "label_smoothing" not in operands
    run_row_op(
        _LABEL_LOSS if has_plain_labels else _SOFT_LOSS, _add_label_operands(operands), dtype
    )
    if not total.ndim and total.dtype is dtype:
        torch.sum(operands["losses"], None, out=total)
    elif not total.ndim:
        total.copy_(operands["losses"].sum())


def _add_label_operands(operands: Operands) -> Operands:
    ignore_index = wrap_to_int64(operands.get("ignore_index"))
    return operands | {"ignore_index": ignore_index, "class_count": operands["x"].shape[-1]}


def _compute_denominator(operands: Operands, dtype: torch.dtype) -> torch.Tensor | float:
    weight = operands.get("weight")
    if (labels := operands.get("labels")) is not None:
        options = (weight, operands.get("ignore_index"), torch.float64)
        denominator = compute_mean_denominator(_XP, labels, None, *options)
        return float(denominator) if type(denominator) is int else denominator
    probabilities = operands["probabilities"]
    masses = probabilities.new_empty((*probabilities.shape[:-1], 1), dtype=torch.float64)
    values = {"probabilities": probabilities, "weight": weight, "result": masses}
    run_row_op(_TARGET_MASS, values, dtype)
    return masses.sum()


def log_probs(dtype: torch.dtype, **operands: Array) -> None:
    run_row_op(_LOG_PROBS, _add_label_operands(operands), dtype)


def log_probs_vjp(dtype: torch.dtype, **operands: Array) -> None:
    run_row_op(_LOG_PROBS_VJP, _add_label_operands(operands), dtype)


def entropy(dtype: torch.dtype, result: torch.Tensor, **operands: Array) -> None:
    run_row_op(_LOG_PROBS, operands | {"entropy": result}, dtype)


def kl_divergence(dtype: torch.dtype, **operands: Array) -> None:
    run_row_op(_DIVERGENCE, operands, dtype)


def kl_divergence_vjp(dtype: torch.dtype, **operands: Array) -> None:
    run_row_op(_DIVERGENCE_VJP, operands, dtype)


def kl_divergence_other_vjp(dtype: torch.dtype, **operands: Array) -> None:
    run_row_op(_DIVERGENCE_OTHER_VJP, operands, dtype)


def sample(dtype: torch.dtype, num_samples: int = 1, **operands: Array) -> None:
    run_sampling_kernel(sampling.sample_kernel, operands | {"num_samples": num_samples}, dtype)


def sampling_mask(dtype: torch.dtype, **operands: Array) -> None:
    run_sampling_kernel(sampling.mask_kernel, operands, dtype)


def naive_softmax(dtype: torch.dtype, x: torch.Tensor, out: torch.Tensor) -> None:
    terms = x.to(dtype).exp().to(x.dtype).to(dtype)
    out.copy_(terms / terms.sum(-1, True, dtype=torch.float64).to(x.dtype))


def jacobian(dtype: torch.dtype, out: torch.Tensor, **operands: Array) -> None:
    y = _run_normalizer(_SOFTMAX, operands, dtype)
    # For a confident class 1 - y would cancel, so it is the sum of the other probabilities.
    is_confident = y > vjp.CONFIDENT_PROBABILITY.value
    others = y.masked_fill(is_confident, 0).sum(-1, True, dtype=torch.float64).to(dtype)
    temperature, limits = operands.get("temperature", 1.0), torch.finfo(dtype)
    if isinstance(temperature, torch.Tensor):
        temperature = temperature.double().clamp(limits.tiny, limits.max).to(dtype)
    factors = y / temperature
    torch.mul(factors.unsqueeze(-1), 0 - y.unsqueeze(-2), out=out)
    out.diagonal(0, -2, -1).copy_(factors * torch.where(is_confident, others, 1 - y))


def top_log_probs(
    dtype: torch.dtype, k: int, log_probs: torch.Tensor, indices: torch.Tensor, **operands: Array
) -> None:
    log_y = _run_normalizer(_LOG_SOFTMAX, operands, dtype)
    x = _apply_mask(operands["x"], operands.get("where"))
    keys = x.to(dtype).masked_fill(log_y.isnan(), 0) + 0.0  # no -0
    # `topk` breaks ties arbitrarily, so it only finds the k-th largest value.
    threshold = keys.topk(k, sorted=False).values.amin(-1, True)
    is_above, is_tied = keys > threshold, keys == threshold
    is_tied &= is_tied.cumsum(-1, dtype=torch.int32) <= k - is_above.sum(-1, True)
    unordered = (is_above | is_tied).view(torch.uint8).topk(k, sorted=False).indices
    top = unordered.sort().values
    top = top.gather(-1, keys.gather(-1, top).argsort(descending=True, stable=True))
    indices.copy_(top)
    log_probs.copy_(log_y.gather(-1, top))


def _compute_signed_logsumexp(
    out: torch.Tensor,
    x: torch.Tensor,
    where: torch.Tensor | None = None,
    b: torch.Tensor | None = None,
    sign: torch.Tensor | None = None,
) -> None:
    x = _apply_mask(x, where).double()
    b = x.new_ones(()) if b is None else b.double()
    x = x.masked_fill(b == 0, -inf)
    row_max = x.amax(-1, True)
    is_max = (x == row_max) & (x != -inf)
    terms = (b * (x - row_max).exp()).masked_fill(is_max | (x == -inf), 0)
    # The terms of the maxima are summed apart, for `log1p` to keep the others.
    max_sum, remainder = torch.where(is_max, b, 0).sum(-1, True), terms.sum(-1, True)
    total = max_sum + remainder
    is_dominant = (remainder.abs() < max_sum.abs() / 2) & max_sum.isfinite()
    precise = max_sum.abs().log() + (remainder / max_sum).log1p()
    result = row_max + torch.where(is_dominant, precise, total.abs().log())
    if sign is not None:
        sign.copy_(torch.where(total.isnan(), nan, total.sign()))
    else:
        result = result.masked_fill(total < 0, nan)
    out.copy_(result)


def _run_normalizer(op: RowOp, operands: Operands, dtype: torch.dtype) -> torch.Tensor:
    out = torch.empty_like(operands["x"], dtype=dtype)
    run_row_op(op, operands | {"out": out}, dtype)
    return out


def _apply_mask(x: torch.Tensor, where: torch.Tensor | None) -> torch.Tensor:
    return x if where is None else torch.where(where, x, -inf)
