"""Array code for `softcap`, which replaces each logit with `softcap * tanh(x / softcap)`."""

from math import inf

from impls.core.namespace import ArrayNamespace
from impls.core.types import Array


def cap_logits(
    xp: ArrayNamespace, x: Array, softcap: float | None, *masks: Array | None
) -> tuple[Array, Array | float]:
    """Return the masked and capped logits in at least float32, and their derivatives."""
    x = xp.widen(x)
    for mask in masks:
        x = x if mask is None else xp.where(mask, x, -inf)
    if softcap is None:
        return x, 1.0
    u = xp.where(x == -inf, 0, x) / softcap
    # Unlike 1 - tanh(u)^2, this does not cancel where the cap saturates, nor does its autodiff.
    decay = xp.exp(-2 * abs(u))
    tanh = xp.where(abs(u) < 1, xp.tanh(u), xp.sign(u) * (1 - 2 * decay / (1 + decay)))
    return xp.where(x == -inf, -inf, softcap * tanh), 4 * decay / (1 + decay) ** 2
