"""Models of the segment functions. Like most, they reduce axis 0 and have no `axis` parameter."""

from functools import partial

import torch

from tests.testing.mutants import register_model


def compute_segments(name, bug, x, ids, num_segments):
    if bug == "ids assumed sorted":
        ids = ids.cummax(0).values
    if bug == "num_segments ignored":
        num_segments = int(ids.max()) + 1
    shape, indices = (num_segments, *x.shape[1:]), ids.view(-1, *[1] * (x.ndim - 1)).expand_as(x)
    initial = 0 if bug == "max starts at 0" else -torch.inf
    maxima = x.new_full(shape, initial).scatter_reduce(0, indices, x.detach(), "amax")
    if bug == "segments share a maximum":
        maxima = maxima.amax(0).expand(shape)
    z = x - maxima[ids]
    totals = x.new_zeros(shape).index_add(0, ids, z.exp())
    totals = totals.detach() if bug == "sum without a gradient" else totals
    if name == "logsumexp":
        result = maxima + totals.log()
        return result.where(totals > 0, 0) if bug == "empty segments give 0" else result
    return z.exp() / totals[ids] if name == "softmax" else z - totals.log()[ids]


@register_model(
    "segment_softmax", "ids assumed sorted", "max starts at 0", "segments share a maximum"
)
def make_segment_softmax(bug):
    return partial(compute_segments, "softmax", bug)


@register_model("segment_log_softmax", "sum without a gradient")
def make_segment_log_softmax(bug):
    return partial(compute_segments, "log_softmax", bug)


@register_model("segment_logsumexp", "empty segments give 0", "num_segments ignored")
def make_segment_logsumexp(bug):
    return partial(compute_segments, "logsumexp", bug)
