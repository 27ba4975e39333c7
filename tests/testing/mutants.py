"""NumPy and PyTorch models of tiled kernels, each with one bug that a real kernel has had.

Each model takes the name of a bug, and is correct without one.
"""

from functools import partial

import numpy as np
import torch
from numpy import inf

BLOCK = 1024
GRID_LIMIT = 65535
MODELS = {}
"""For each model's name: its op, its factory and its bugs."""


def register_model(op, *bugs):
    def register(make_function):
        MODELS[make_function.__name__.removeprefix("make_")] = op, make_function, bugs
        return make_function

    return register


def sum_rows(x):
    return x.sum(-1, keepdims=True)


def reduce_online(x, bug=None):
    """Return each row's maximum and its sum of exponentials, one block at a time."""
    length = x.shape[-1]
    start_value = {"max starts at 0": 0, "max starts at -1e30": -1e30}.get(bug, -inf)
    row_max = np.full((len(x), 1), start_value, x.dtype)
    total = np.zeros_like(row_max)
    for start in range(0, length, BLOCK):
        block = x[:, start : start + BLOCK]
        tail_length = block.shape[-1]
        if tail_length < BLOCK and start:
            if bug == "tail block skipped":
                break
            if bug == "tail block overlaps":
                block = x[:, -BLOCK:]
            if bug == "tail padded with 0":
                block = np.pad(block, [(0, 0), (0, 1)])
        if bug == "last full block skipped" and start and start + BLOCK == length:
            break
        if bug == "16-bit column index" and start >= 2**16:
            block = x[:, start - 2**16 :][:, :tail_length]
        seen = block
        if bug == "max misses the vector tail" and tail_length > 8:
            seen = block[:, : tail_length // 8 * 8]
        if bug == "max misses a warp" and tail_length > 992:
            seen = block[:, :992]
        new_max = np.maximum(row_max, seen.max(-1, keepdims=True))
        if bug == "max of the first block" and start:
            new_max = row_max
        shift = new_max if bug == "masked block gives NaN" else np.where(new_max > -inf, new_max, 0)
        factor = np.exp(row_max - shift)
        if bug == "no rescaling" and start:
            factor = 1
        if bug == "small rescaling skipped":
            factor = np.where(factor > 0.9, 1, factor)
        if bug == "rescaling in base 2":
            factor = np.exp2(row_max - shift)
        row_max, total = new_max, total * factor + sum_rows(np.exp(block - shift))
        if bug == "float16 accumulator" and start:
            total = total.astype(np.float16).astype(x.dtype)
    return row_max, total


def compute_log_softmax(x, bug=None):
    row_max, total = reduce_online(x, bug)
    return x - row_max - np.log(total)


def compute_softmax(x, bug=None):
    row_max, total = reduce_online(x, bug)
    return np.exp(x - row_max) / total


def mask_logits(x, where, fill_value=-inf):
    return x if where is None else np.where(where, x, x.dtype.type(fill_value))


@register_model(
    "softmax",
    "max starts at 0",
    "max starts at -1e30",
    "tail block skipped",
    "tail block overlaps",
    "tail padded with 0",
    "last full block skipped",
    "16-bit column index",
    "max misses the vector tail",
    "max misses a warp",
    "max of the first block",
    "masked block gives NaN",
    "no rescaling",
    "small rescaling skipped",
    "rescaling in base 2",
    "float16 accumulator",
)
def make_online_softmax(bug):
    return lambda x: compute_softmax(x, bug)


@register_model(
    "softmax",
    "grid limit",
    "last row tile skipped",
    "exp clamped",
    "small terms flushed",
    "shared output buffer",
    "row stride ignored",
    "writes past the row",
    "max before the mask",
    "finite mask value",
    "max before the temperature",
    "masked elements unwritten",
)
def make_softmax_launcher(bug):
    buffers = {}

    def softmax(x, temperature=1.0, where=None):
        if bug == "row stride ignored" and x.strides[-1] == x.itemsize:
            x = np.lib.stride_tricks.as_strided(x, x.shape, (x[0].nbytes, x.itemsize))
        if bug == "writes past the row":
            np.lib.stride_tricks.as_strided(x[-1], [x.shape[-1] + 1])[-1] = 0
        masked = mask_logits(x, where, -1e9 if bug == "finite mask value" else -inf)
        row_max = (x if bug == "max before the mask" else masked).max(-1, keepdims=True)
        z = (masked - row_max) / temperature
        if bug == "max before the temperature":
            z = masked / temperature - row_max
        terms = np.exp(np.maximum(z, -50) if bug == "exp clamped" else z)
        if bug == "small terms flushed":
            terms[z < -30] = 0
        y = terms / sum_rows(terms)
        if bug == "grid limit":
            y[GRID_LIMIT:] = 0
        if bug == "last row tile skipped" and len(y) > 512:
            y[len(y) // 512 * 512 :] = 0
        if bug == "masked elements unwritten":
            tensor = torch.empty(y.shape, dtype=torch.from_numpy(y).dtype)
            np.copyto(tensor.numpy(), y, where=masked > -inf)
            return tensor.numpy()
        if bug == "shared output buffer":
            buffers.setdefault(y.shape, y)[...] = y
            return buffers[y.shape]
        return y

    return softmax


@register_model("log_softmax", "log of softmax", "epsilon in the log", "no rescaling")
def make_log_softmax(bug):
    if bug in ("log of softmax", "epsilon in the log"):
        return lambda x: np.log(compute_softmax(x) + (1e-30 if bug.startswith("eps") else 0))
    return lambda x: compute_log_softmax(x, bug)


@register_model(
    "logsumexp", "tail block skipped", "tail padded with 0", "max starts at 0", "ties counted once"
)
def make_logsumexp(bug):
    def logsumexp(x):
        row_max, total = reduce_online(x, bug)
        if bug == "ties counted once":
            total = 1 + sum_rows(np.where(x == row_max, 0, np.exp(x - row_max)))
        return (row_max + np.log(total))[:, 0]

    return logsumexp


@register_model("naive_softmax", "sum of one block")
def make_naive_softmax(bug):
    return lambda x: np.exp(x) / sum_rows(np.exp(x[:, : BLOCK if bug else None]))


@register_model("jacobian", "diagonal of one tile")
def make_jacobian(bug):
    def jacobian(x):
        y, eye = compute_softmax(x), np.eye(x.shape[-1], dtype=x.dtype)
        eye[128:] *= not bug
        return y[..., None] * (eye - y[:, None])

    return jacobian


def sum_blocks(terms, bug):
    length = terms.shape[-1]
    if bug == "last element skipped" and length > 2**16 and length % 2:
        return sum_rows(terms[:, :-1])
    return sum_rows(terms[:, : 4 * BLOCK] if bug == "sum of four blocks" else terms)


@register_model("softmax_vjp", "sum of four blocks", "last element skipped", "no temperature")
def make_softmax_vjp(bug):
    return lambda y, g, temperature=1.0: (
        y * (g - sum_blocks(y * g, bug)) / (1 if bug == "no temperature" else temperature)
    )


@register_model("log_softmax_vjp", "sum of four blocks", "last element skipped")
def make_log_softmax_vjp(bug):
    return lambda log_y, g: g - np.exp(log_y) * sum_blocks(g, bug)


def compute_loss(
    bug, x, target, weight=None, label_smoothing=0.0, ignore_index=-100, reduction="mean"
):
    length, log_y = x.shape[-1], compute_log_softmax(x, bug)
    is_active = target >= 0 if bug == "only negative labels ignored" else target != ignore_index
    labels = np.where(is_active, target, 0)
    if bug == "16-bit labels":
        labels = labels % 2**16
    weights = np.ones(length, x.dtype) if weight is None else weight
    t = np.zeros_like(x)
    t[np.arange(len(x)), labels] = 1 - label_smoothing
    padded_length = -(-length // 8) * 8 if bug == "smoothing over padding" else length
    t = (t + label_smoothing / padded_length) * weights
    count = (weights[labels] * is_active).sum()
    if bug == "mean counts ignored rows":
        count = weights[labels].sum()
    if bug == "mean ignores weights":
        count = is_active.sum()
    count = count if reduction == "mean" else 1
    losses = -(t * np.where(t == 0, 0, log_y)).sum(-1) * is_active / count
    if bug == "grid limit":
        losses[GRID_LIMIT:] = 0
    grad = np.exp(log_y) * sum_rows(t) - t
    if bug == "small gradients filtered":
        grad[abs(grad) < 2**-24] = 0
    if bug != "ignored rows have a gradient":
        grad *= is_active[:, None]
    return losses if reduction == "none" else losses.sum(), grad / count


@register_model(
    "cross_entropy",
    "16-bit labels",
    "mean counts ignored rows",
    "mean ignores weights",
    "only negative labels ignored",
    "smoothing over padding",
    "grid limit",
    "masked block gives NaN",
    "tail block overlaps",
)
def make_cross_entropy(bug):
    def cross_entropy(
        x, target, weight=None, label_smoothing=0.0, ignore_index=-100, reduction="mean"
    ):
        return compute_loss(bug, x, target, weight, label_smoothing, ignore_index, reduction)[0]

    return cross_entropy


@register_model(
    "cross_entropy_and_grad", "ignored rows have a gradient", "small gradients filtered"
)
def make_cross_entropy_and_grad(bug):
    return partial(compute_loss, bug)


@register_model("entropy", "0 times -inf", "no rescaling")
def make_entropy(bug):
    def entropy(x):
        log_y = compute_log_softmax(x, bug)
        finite = log_y if bug == "0 times -inf" else np.where(log_y == -inf, 0, log_y)
        return -(np.exp(log_y) * finite).sum(-1)

    return entropy


@register_model("kl_divergence", "shared maximum", "0 times -inf", "tail block skipped")
def make_kl_divergence(bug):
    def kl_divergence(x, other):
        log_p, log_q = compute_log_softmax(x), compute_log_softmax(other, bug)
        if bug == "shared maximum":
            z = other - x.max(-1, keepdims=True)
            log_q = z - np.log(sum_rows(np.exp(z)))
        terms = np.exp(log_p) * (log_p - log_q)
        return (terms if bug == "0 times -inf" else np.where(log_p == -inf, 0, terms)).sum(-1)

    return kl_divergence


@register_model(
    "top_log_probs", "two winners in each block", "ties repeat an index", "16-bit index"
)
def make_top_log_probs(bug):
    def top_log_probs(x, k):
        log_y = compute_log_softmax(x)
        indices = np.argsort(-x, -1)[:, :k]
        if bug == "two winners in each block" and x.shape[-1] > 3 * BLOCK:
            starts = range(0, x.shape[-1], BLOCK)
            winners = np.hstack([s + np.argsort(-x[:, s : s + BLOCK])[:, :2] for s in starts])
            order = np.argsort(-np.take_along_axis(x, winners, -1))[:, :k]
            indices = np.take_along_axis(winners, order, -1)
        if bug == "ties repeat an index":
            indices = (x[:, None] == np.take_along_axis(x, indices, -1)[..., None]).argmax(-1)
        return np.take_along_axis(
            log_y, indices, -1
        ), indices % 2**16 if bug == "16-bit index" else indices

    return top_log_probs


def filter_probabilities(x, bug, temperature, top_k, top_p):
    y = compute_softmax((x - x.max(-1, keepdims=True)).astype(float) / temperature)
    if top_k or top_p < 1:
        ranking = compute_softmax(x.astype(float)) if bug == "top_p before the temperature" else y
        order = np.argsort(-x, -1)
        ranked = np.take_along_axis(ranking, order, -1)
        if top_k:
            ranked[:, top_k + (bug == "top_k keeps one more") :] = 0
        cdf = (ranked / sum_rows(ranked)).cumsum(-1)
        previous = cdf if bug == "top_p drops the last element" else cdf - ranked / sum_rows(ranked)
        is_kept = (ranked > 0) & ((previous < top_p) | (top_p == 1))
        is_kept[:, 0] = True
        np.put_along_axis(y, order, np.take_along_axis(y, order, -1) * is_kept, -1)
    return y / sum_rows(y)


@register_model(
    "sample",
    "draw 0 selects a masked element",
    "sum below the draw",
    "falls back to the last index",
    "top_k keeps one more",
    "top_p drops the last element",
    "top_p before the temperature",
)
def make_inverse_cdf_sampler(bug):
    def sample(x, draws, temperature=1.0, top_k=0, top_p=1.0):
        y, draws = filter_probabilities(x, bug, temperature, top_k, top_p), draws[:, None]
        if bug in ("sum below the draw", "falls back to the last index"):
            indices = (y.astype(np.float32).cumsum(-1) <= draws).sum(-1)
            return indices if bug.startswith("sum") else np.minimum(indices, x.shape[-1] - 1)
        return (
            y.cumsum(-1) < draws if bug and bug.startswith("draw") else y.cumsum(-1) <= draws
        ).sum(-1)

    return sample


@register_model(
    "sample",
    "noise shared by rows",
    "noise repeats every 256 rows",
    "noise shared by blocks",
    "same noise in every call",
    "8-bit noise",
    "noise of the wrong sign",
    "top_k keeps one more",
    "top_p drops the last element",
)
def make_gumbel_sampler(bug):
    def sample(x, temperature=1.0, top_k=0, top_p=1.0):
        rng = np.random.default_rng(0) if bug == "same noise in every call" else np.random
        uniforms = rng.random(x.shape)
        period = {"noise shared by rows": 1, "noise repeats every 256 rows": 256}.get(bug, len(x))
        uniforms = uniforms[np.arange(len(x)) % period]
        if bug == "noise shared by blocks":
            uniforms = uniforms[:, np.arange(x.shape[-1]) % BLOCK]
        if bug == "8-bit noise":
            uniforms = (np.floor(uniforms * 256) + 0.5) / 256
        noise = np.log(-np.log(uniforms)) * (1 if bug == "noise of the wrong sign" else -1)
        return (np.log(filter_probabilities(x, bug, temperature, top_k, top_p)) + noise).argmax(-1)

    return sample


@register_model(
    "linear_cross_entropy_and_grad",
    "padded classes",
    "feature tail skipped",
    "dw of the last chunk",
    "mean of chunk means",
    "no bias gradient",
)
def make_linear_loss(bug):
    def linear_loss(x, w, target, bias=None, ignore_index=-100):
        loss, dx, dw, dbias = 0, [], np.zeros_like(w), np.zeros(len(w), x.dtype)
        starts, count = range(0, len(x), 512), (target != ignore_index).sum()
        width = (
            x.shape[-1] // 64 * 64 if bug == "feature tail skipped" and x.shape[-1] > 64 else None
        )
        for start in starts:
            rows, labels = x[start : start + 512], target[start : start + 512]
            logits = rows[:, :width] @ w[:, :width].T + (0 if bias is None else bias)
            if bug == "padded classes" and len(w) > BLOCK:
                logits = np.pad(logits, [(0, 0), (0, -len(w) % 256)])
            total, grad = compute_loss(
                None, logits, labels, ignore_index=ignore_index, reduction="sum"
            )
            if bug == "mean of chunk means":
                count = (labels != ignore_index).sum() * len(starts)
            grad = grad[:, : len(w)] / count
            loss, dbias = loss + total / count, dbias + grad.sum(0) * (bug != "no bias gradient")
            dw = dw * (bug != "dw of the last chunk") + grad.T @ rows
            dx.append(grad @ w)
        return loss, (np.vstack(dx), dw, None if bias is None else dbias)

    return linear_loss


@register_model(
    "softmax",
    "sum of four blocks",
    "cotangent assumed contiguous",
    "cotangent overwritten",
    "result saved in a global",
    "backward along the last axis",
    "no temperature",
)
def make_softmax_backward(bug):
    saved = {}

    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(context, x, dim, temperature):
            y = torch.softmax((x - x.amax(dim, keepdim=True)) / temperature, dim)
            context.y = saved["y"] = y.clone()
            context.options = dim, temperature
            return y

        @staticmethod
        def backward(context, g):
            y, (dim, temperature) = context.y, context.options
            if bug == "result saved in a global":
                y = saved["y"]
            if bug == "cotangent assumed contiguous" and 0 not in g.stride():
                g = g.as_strided(g.shape, y.stride())
            terms = y * g
            if bug == "sum of four blocks":
                terms = terms[..., : 4 * BLOCK]
            total = terms.sum(-1 if bug == "backward along the last axis" else dim, keepdim=True)
            difference = g.sub_(total) if bug == "cotangent overwritten" else g - total
            return y * difference / (1 if bug == "no temperature" else temperature), None, None

    return lambda x, dim=-1, temperature=1.0: Softmax.apply(x, dim, temperature)


class _SavedGradient(torch.autograd.Function):
    """Like a fused loss, it computes the gradient in the forward pass."""

    @staticmethod
    def forward(context, x, bug, target, ignore_index, reduction):
        loss, grad = compute_loss(
            bug, x.detach().numpy(), target.numpy(), None, 0.0, ignore_index, reduction
        )
        context.grad, context.bug = torch.tensor(grad, dtype=x.dtype), bug
        return torch.tensor(loss, dtype=x.dtype)

    @staticmethod
    def backward(context, g):
        g = g.reshape(-1, 1)
        g = {"cotangent ignored": 1, "cotangent of the first row": g[:1]}.get(context.bug, g)
        grad = context.grad.mul_(g) if context.bug == "saved gradient scaled" else context.grad * g
        return grad, None, None, None, None


@register_model(
    "cross_entropy",
    "cotangent ignored",
    "cotangent of the first row",
    "saved gradient scaled",
    "ignored rows have a gradient",
)
def make_loss_backward(bug):
    return lambda x, target, ignore_index=-100, reduction="mean": _SavedGradient.apply(
        x, bug, target, ignore_index, reduction
    )


@register_model("linear_cross_entropy", "no gradient of w")
def make_linear_loss_backward(bug):
    return lambda x, w, target: torch.nn.functional.cross_entropy(
        x @ (w.detach() if bug else w).T, target
    )


def cap_tensor(x, softcap, bug=None):
    if softcap is None:
        return x
    capped = softcap * torch.tanh(x / softcap)
    if bug == "cap without a derivative":
        capped = torch.where(x.isinf(), x, x + (capped - x).detach())
    return capped if bug == "cap unmasks" else capped.masked_fill(x == -inf, -inf)


def compute_log_probs(bug, x, target, temperature, softcap, ignore_index, return_entropy):
    x = cap_tensor(x, None if bug == "cap after the temperature" else softcap, bug)
    x = (x - x.detach().amax(-1, keepdim=True)) / temperature
    log_y = torch.log_softmax(
        cap_tensor(x, softcap) if bug == "cap after the temperature" else x, -1
    )
    is_kept = target != ignore_index
    log_probs = torch.where(is_kept, log_y.gather(-1, (target * is_kept)[..., None])[..., 0], 0)
    entropy = -(log_y.exp() * log_y.masked_fill(log_y.isinf(), 0)).sum(-1)
    entropy = entropy if bug == "ignored rows have an entropy" else entropy * is_kept
    if bug == "entropy without a gradient":
        entropy = entropy.detach() + 0 * log_probs
    return (log_probs, entropy) if return_entropy else log_probs


@register_model(
    "log_probs",
    "cap after the temperature",
    "cap unmasks",
    "cap without a derivative",
    "ignored rows have an entropy",
    "entropy without a gradient",
)
def make_log_probs(bug):
    def log_probs(
        x,
        target,
        temperature=1.0,
        softcap=None,
        where=None,
        ignore_index=-100,
        return_entropy=False,
    ):
        x = x if where is None else x.masked_fill(~where, -inf)
        return compute_log_probs(bug, x, target, temperature, softcap, ignore_index, return_entropy)

    return log_probs


@register_model("linear_log_probs", "ignored rows have an entropy", "entropy without a gradient")
def make_linear_log_probs(bug):
    def linear_log_probs(x, w, target, softcap=None, ignore_index=-100, return_entropy=False):
        return compute_log_probs(bug, x @ w.T, target, 1, softcap, ignore_index, return_entropy)

    return linear_log_probs


@register_model("linear_kl_divergence", "layers swapped", "one layer capped", "detached teacher")
def make_linear_kl_divergence(bug):
    def linear_kl_divergence(x, w, other_x, other_w, softcap=None):
        logits = x @ w.T
        log_p = cap_tensor(logits.detach() if bug == "detached teacher" else logits, softcap)
        log_q = cap_tensor(other_x @ other_w.T, None if bug == "one layer capped" else softcap)
        log_p, log_q = (torch.log_softmax(item, -1) for item in (log_p, log_q))
        log_p, log_q = (log_q, log_p) if bug == "layers swapped" else (log_p, log_q)
        return (log_p.exp() * (log_p - log_q)).sum(-1).mean()

    return linear_kl_divergence


@register_model("cross_entropy", "z_loss of ignored rows", "z_loss before the cap")
def make_regularized_loss(bug):
    def cross_entropy(x, target, ignore_index=-100, softcap=None, z_loss=0.0):
        capped = cap_tensor(x, softcap)
        loss = torch.nn.functional.cross_entropy(capped, target, ignore_index=ignore_index)
        if not z_loss:
            return loss
        terms = torch.logsumexp(x if bug == "z_loss before the cap" else capped, -1) ** 2
        is_counted = (target != ignore_index) | (bug == "z_loss of ignored rows")
        return loss + z_loss * terms[is_counted].mean()

    return cross_entropy


@register_model(
    "sampling_mask", "top_k keeps one more", "top_p drops the last element", "underflow drops"
)
def make_sampling_mask(bug):
    def sampling_mask(x, top_k=0, top_p=1.0):
        y = filter_probabilities(x, bug, 1, top_k, top_p)
        if bug == "underflow drops":
            return y.astype(x.dtype) > 0
        return y > 0 if top_k or top_p < 1 else x > -inf

    return sampling_mask


@register_model("sample", "unfiltered log-probability", "draws share a number")
def make_sampler_with_log_probs(bug):
    def sample(x, top_p=1.0, num_samples=None, return_log_prob=False):
        y = filter_probabilities(x, None, 1, 0, top_p)
        draws = np.random.random((len(x), num_samples or 1, 1))
        if bug == "draws share a number":
            draws[:] = draws[:, :1]
        indices = (y.cumsum(-1)[:, None] <= draws).sum(-1)
        y = compute_softmax(x) if bug == "unfiltered log-probability" else y
        results = indices, np.log(np.take_along_axis(y, indices, -1))
        results = tuple(result if num_samples else result[:, 0] for result in results)
        return results if return_log_prob else results[0]

    return sample
