"""Models of bugs from the issue trackers of kernel libraries. Each is correct without its bug."""

import numpy as np
import torch

from tests.testing.mutants import compute_softmax, register_model, sum_rows


@register_model(
    "softmax",
    "threads beyond the row length exit",
    "lanes merged without rescaling",
    "inactive lanes read as 0",
    "unaligned head not summed",
)
def make_warp_softmax(bug):
    def softmax(x):
        row_count, length = x.shape
        row_max = x.max(-1, keepdims=True)
        if bug == "inactive lanes read as 0" and length < 32:
            row_max = np.maximum(row_max, 0)
        terms = summands = np.exp(x - row_max)
        if bug == "lanes merged without rescaling" and length > 32:
            lane_max = np.stack([x[:, lane::32].max(-1) for lane in range(32)], -1)
            summands = np.exp(x - lane_max[:, np.arange(length) % 32])
        if bug == "unaligned head not summed" and length > 2048:
            summands = terms * (np.arange(length) >= -np.arange(row_count)[:, None] * length % 4)
        y = terms / sum_rows(summands)
        if bug == "threads beyond the row length exit":  # a warp for each row, four in a block
            y[np.arange(row_count) % 4 * 32 >= length] = 0
        return y

    return softmax


@register_model("cross_entropy_and_grad", "targets assumed to sum to 1")
def make_soft_target_loss(bug):
    def cross_entropy_and_grad(x, target, reduction="mean"):
        t = target if target.ndim == 2 else target[:, None] == np.arange(x.shape[-1])
        count, z = len(x) if reduction == "mean" else 1, x - x.max(-1, keepdims=True)
        losses = -np.where(t == 0, 0, t * (z - np.log(sum_rows(np.exp(z))))).sum(-1) / count
        grad = (compute_softmax(x) * (1 if bug else sum_rows(t)) - t) / count
        return losses if reduction == "none" else losses.sum(), grad

    return cross_entropy_and_grad


@register_model("linear_cross_entropy", "dw scaled by the first row's cotangent")
def make_linear_row_losses(bug):
    def compute_losses(x, w, target, reduction="mean"):
        def compute_loss(x, w):
            return torch.nn.functional.cross_entropy(x @ w.T, target, reduction=reduction)

        if not bug or reduction != "none":
            return compute_loss(x, w)
        total = compute_loss(x.detach(), w).sum()
        return compute_loss(x, w.detach()) + (total - total.detach()) * (torch.arange(len(x)) == 0)

    return compute_losses


@register_model(
    "sample",
    "top_p=0 keeps nothing",
    "top_k=0 keeps one element",
    "top_p without sorting",
    "noise of 0 selects a masked element",
)
def make_exponential_race_sampler(bug):
    def sample(x, top_k=None, top_p=1.0):
        y = compute_softmax(x.astype(float))
        if top_k or (top_k == 0 and bug == "top_k=0 keeps one element"):
            y = y * (x >= np.sort(x)[:, -min(max(top_k, 1), x.shape[-1])][:, None])
        if top_p < 1:
            order = np.argsort(-x * (bug != "top_p without sorting"), kind="stable")
            ranked = np.take_along_axis(y, order, -1) / sum_rows(y)
            is_kept = ranked.cumsum(-1) - ranked < top_p
            is_kept[:, 0] |= bug != "top_p=0 keeps nothing"
            np.put_along_axis(y, order, ranked * is_kept, -1)
        noise = np.random.exponential(size=x.shape)
        if bug == "noise of 0 selects a masked element":  # as from a 24-bit uniform number
            noise[noise < 2**-24] = 0
        return (y / noise).argmax(-1)

    return sample
