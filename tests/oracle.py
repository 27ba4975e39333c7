"""The formulas in mpmath, for one row. They share no code with `impls`."""

import mpmath
import numpy as np

mp = mpmath.mp.clone()
mp.dps = 400  # 1 + 1e-308 must not round to 1


def to_mpf(row):
    return [mp.mpf(float(value)) for value in row]


def to_float64(values):
    return np.array(values, dtype=object).astype(np.float64)


def softmax(row, temperature=1.0):
    x = to_mpf(row)
    row_max = max(x)
    terms = [mp.exp((value - row_max) / temperature) for value in x]
    total = mp.fsum(terms)
    return [term / total for term in terms]


def log_softmax(row, temperature=1.0):
    return [mp.log(p) for p in softmax(row, temperature)]


def logsumexp(row, b=None):
    """Return the logarithm of the sum's absolute value, and the sum's sign."""
    b = to_mpf([1] * len(row) if b is None else b)
    total = mp.fsum(factor * mp.exp(value) for factor, value in zip(b, to_mpf(row), strict=True))
    return mp.log(abs(total)), mp.sign(total)


def jacobian(row, temperature=1.0):
    y = softmax(row, temperature)
    return [[p * ((i == j) - q) / temperature for j, q in enumerate(y)] for i, p in enumerate(y)]


def softmax_vjp(row, g, temperature=1.0):
    return [mp.fdot(jacobian_row, to_mpf(g)) for jacobian_row in jacobian(row, temperature)]


def log_softmax_vjp(row, g, temperature=1.0):
    g = to_mpf(g)
    pairs = zip(g, softmax(row, temperature), strict=True)
    return [(value - p * mp.fsum(g)) / temperature for value, p in pairs]


def cross_entropy(row, target):
    """Return the loss and its gradient, for a `target` that is already smoothed and weighted."""
    loss = -mp.fdot(to_mpf(target), log_softmax(row))
    return loss, [-value for value in log_softmax_vjp(row, target)]


def entropy(row, temperature=1.0):
    return -mp.fsum(p * mp.log(p) for p in softmax(row, temperature))


def kl_divergence(row, other, temperature=1.0):
    pairs = zip(softmax(row, temperature), softmax(other, temperature), strict=True)
    return mp.fsum(p * mp.log(p / q) for p, q in pairs)
