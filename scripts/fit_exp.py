"""Computes the coefficients of exp in `impls/backends/numba/ir/elementary.py`.

usage: python scripts/fit_exp.py

Each polynomial is the minimax fit of exp(r) by relative error on |r| <= ln(2) / 2. Its leading
coefficients are fixed at 1, so that exp(0) is exact. Lawson's algorithm finds it: solve a weighted
least-squares problem on Chebyshev points, multiply each weight by its point's error, and repeat.

To resolve errors below float64's epsilon, the unknown is the difference from the Taylor polynomial,
and the target is that polynomial's remainder, summed as a series.
"""

from math import factorial, log

import numpy as np

FITS = {
    # (bits, name): (degree, number of leading coefficients fixed at 1)
    (32, "precise"): (6, 2),
    (32, "fast"): (5, 1),
    (64, "precise"): (11, 2),
    (64, "fast"): (10, 1),
}
RADIUS = log(2) / 2
POINT_COUNT = 300
ITERATION_COUNT = 1000


def fit_exp(degree: int, fixed_count: int) -> tuple[np.ndarray, float]:
    """Return the coefficients, lowest power first, and their relative error before rounding."""
    nodes = np.cos(np.pi * (np.arange(POINT_COUNT) + 0.5) / POINT_COUNT)
    r, powers = RADIUS * nodes, np.arange(fixed_count, degree + 1)
    basis = nodes[:, None] ** powers / np.exp(r)[:, None]
    target = sum(r**power / factorial(power) for power in range(degree + 1, 30)) / np.exp(r)
    weights = np.ones(POINT_COUNT)
    for _ in range(ITERATION_COUNT):
        correction = np.linalg.lstsq(basis * weights[:, None] ** 0.5, target * weights**0.5)[0]
        errors = abs(basis @ correction - target)
        weights *= errors / (weights @ errors)
    coefficients = np.array([1 / factorial(power) for power in range(degree + 1)])
    coefficients[powers] += correction / RADIUS**powers
    return coefficients, errors.max()


def main() -> None:
    for (bits, name), (degree, fixed_count) in FITS.items():
        coefficients, error = fit_exp(degree, fixed_count)
        print(f"float{bits}, {name}: degree {degree}, relative error {error:.1e}")
        print(f"    {tuple(coefficients.tolist())}")


if __name__ == "__main__":
    main()
