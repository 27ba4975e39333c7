"""Classification problems for the estimator's tests."""

import numpy as np
from scipy import sparse
from sklearn.preprocessing import scale

ILL_CONDITIONED_FEATURES = {
    "cauchy": lambda rng, shape: rng.standard_cauchy(shape) ** 3,
    "lognormal": lambda rng, shape: rng.lognormal(0, 4, shape),
    "pareto": lambda rng, shape: rng.pareto(0.4, shape),
    "scales": lambda rng, shape: rng.normal(0, np.logspace(-8, 8, shape[1]), shape),
    "offsets": lambda rng, shape: rng.normal(np.logspace(0, 6, shape[1]), 1, shape),
    "collinear": lambda rng, shape: rng.normal(rng.normal(0, 1e4, (shape[0], 1)), 1, shape),
}


def load_standardized(load):
    X, y = load(return_X_y=True)
    return scale(X), y


def add_labels(X, class_count):
    """Return `X` with noisy labels that depend on the features, but little on their outliers."""
    rng = np.random.default_rng(1)
    scores = scale(np.arcsinh(X)) @ rng.standard_normal((X.shape[1], class_count))
    return X, (scores + rng.gumbel(size=scores.shape)).argmax(1)


def make_word_counts(document_count, word_count, class_count):
    rng = np.random.default_rng(0)
    y = rng.integers(class_count, size=document_count)
    word_indices = rng.zipf(1.2, (document_count, 30))
    word_indices[:, :2] += 7 * y[:, None]
    indices = np.arange(document_count).repeat(30), word_indices.ravel() % word_count
    X = sparse.csr_array((np.ones(word_indices.size), indices), shape=(document_count, word_count))
    return X, y
