"""Classification datasets: two that scikit-learn bundles, and synthetic ones of other types."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy import ndarray
from numpy.random import Generator

if TYPE_CHECKING:
    from scipy.sparse import sparray

type Dataset = tuple[ndarray | sparray, ndarray]
"""Features and labels."""


def sample_labels(
    rng: Generator, x: ndarray, class_count: int, bias: ndarray | float = 0.0
) -> ndarray:
    """Sample labels for the features `x` from a random softmax model."""
    logits = (x - x.mean(0)) @ rng.standard_normal((x.shape[1], class_count))
    logits *= 3 / (logits.std() or 1)
    labels = (logits + bias + rng.gumbel(size=logits.shape)).argmax(1)
    return np.unique(labels, return_inverse=True)[1]


def _make_gaussian(rng: Generator, row_count: int, feature_count: int, class_count: int) -> Dataset:
    x = rng.standard_normal((row_count, feature_count))
    return x, sample_labels(rng, x, class_count)


def _make_imbalanced(
    rng: Generator, row_count: int, feature_count: int, class_count: int, dtype: str
) -> Dataset:
    """About 4% of the rows are positive."""
    x = rng.standard_normal((row_count, feature_count))
    return x.astype(dtype), sample_labels(rng, x, class_count, np.array([0, -8]))


def _make_tabular(rng: Generator, row_count: int, feature_count: int, class_count: int) -> Dataset:
    """Correlated, unscaled numeric columns, one one-hot category, and imbalanced classes."""
    numeric_count = feature_count // 4
    numeric = rng.standard_normal((row_count, numeric_count))
    numeric = numeric @ rng.standard_normal((numeric_count, numeric_count))
    numeric /= numeric.std(0)
    frequencies = np.geomspace(1, 0.002, feature_count - numeric_count)
    category = rng.choice(len(frequencies), row_count, p=frequencies / frequencies.sum())
    one_hot = np.eye(len(frequencies))[category]
    labels = sample_labels(rng, np.hstack([numeric, one_hot]), class_count, -np.arange(class_count))
    numeric[:, ::3] = np.exp(numeric[:, ::3])
    unscaled = (numeric + rng.uniform(0, 10, numeric_count)) * np.geomspace(1, 1000, numeric_count)
    return np.hstack([unscaled, one_hot]), labels


def _make_pixels(rng: Generator, row_count: int, feature_count: int, class_count: int) -> Dataset:
    """float32 in [0, 1], mostly 0. Adjacent features correlate, and outer ones are rarely set."""
    labels = rng.integers(class_count, size=row_count)
    positions, modes = np.linspace(0, np.pi, feature_count), np.arange(1, feature_count // 4)
    amplitudes = rng.standard_normal((row_count, len(modes)))
    amplitudes += 0.3 * rng.standard_normal((class_count, len(modes)))[labels]
    intensity = amplitudes @ (np.sin(np.outer(modes, positions)) / modes[:, None] ** 0.5)
    return (intensity / intensity.std() - 0.5).clip(0, 1).astype(np.float32), labels


def _make_word_counts(
    rng: Generator, row_count: int, feature_count: int, class_count: int
) -> Dataset:
    """100 Zipf-distributed words per row. 5% of them follow a ranking specific to the class."""
    from scipy import sparse

    labels = rng.integers(class_count, size=row_count)
    frequencies = 1 / np.arange(1, feature_count + 1)
    ranks = rng.choice(feature_count, (row_count, 100), p=frequencies / frequencies.sum())
    rankings = np.array([rng.permutation(feature_count) for _ in range(class_count)])
    words = np.where(rng.random(ranks.shape) < 0.05, rankings[labels[:, None], ranks], ranks)
    indices = np.arange(row_count).repeat(ranks.shape[1]), words.ravel()
    counts = sparse.csr_array((np.ones(words.size), indices), shape=(row_count, feature_count))
    return counts, labels


def _make_tf_idf(rng: Generator, row_count: int, feature_count: int, class_count: int) -> Dataset:
    from sklearn.feature_extraction.text import TfidfTransformer

    counts, labels = _make_word_counts(rng, row_count, feature_count, class_count)
    return TfidfTransformer().fit_transform(counts), labels


def _make_clusters(
    rng: Generator,
    row_count: int,
    feature_count: int,
    class_count: int,
    redundant_fraction: float = 1 / 3,
    dtype: str = "float64",
) -> Dataset:
    """scikit-learn's `make_classification`, with two clusters for each class.

    A third of the features are informative and correlated, `redundant_fraction` of them are exact
    linear combinations of those, and the rest are noise.
    """
    from sklearn.datasets import make_classification

    x, labels = make_classification(
        row_count,
        feature_count,
        n_informative=feature_count // 3,
        n_redundant=round(redundant_fraction * feature_count),
        n_classes=class_count,
        random_state=int(rng.integers(2**32)),
    )
    return x.astype(dtype, copy=False), labels


class _SyntheticDataset(NamedTuple):
    generate: Callable[[Generator, int, int, int], Dataset]
    row_count: int
    feature_count: int
    class_count: int


_SKLEARN_LOADERS = {"digits": "load_digits", "breast-cancer": "load_breast_cancer"}
_SYNTHETIC = {
    "binary": _SyntheticDataset(partial(_make_imbalanced, dtype="float64"), 100_000, 50, 2),
    "binary-float32": _SyntheticDataset(partial(_make_imbalanced, dtype="float32"), 100_000, 50, 2),
    "tall": _SyntheticDataset(_make_gaussian, 100_000, 50, 10),
    "many-classes": _SyntheticDataset(_make_gaussian, 20_000, 128, 200),
    "raw-table": _SyntheticDataset(_make_tabular, 80_000, 54, 7),
    "pixels": _SyntheticDataset(_make_pixels, 20_000, 400, 10),
    "words": _SyntheticDataset(_make_word_counts, 20_000, 40_000, 16),
    "binary-tf-idf": _SyntheticDataset(_make_tf_idf, 50_000, 40_000, 2),
    "clusters": _SyntheticDataset(_make_clusters, 90_000, 60, 7),
    "clusters-float32": _SyntheticDataset(
        partial(_make_clusters, redundant_fraction=0.01, dtype="float32"), 30_000, 384, 12
    ),
    "clusters-binary": _SyntheticDataset(_make_clusters, 100_000, 90, 2),
    "clusters-many-classes": _SyntheticDataset(_make_clusters, 20_000, 100, 40),
    "clusters-small": _SyntheticDataset(_make_clusters, 5000, 30, 4),
}
NAMES = (*_SKLEARN_LOADERS, *_SYNTHETIC)


def load_dataset(name: str, row_multiplier: int = 1) -> Dataset:
    """`row_multiplier` applies only to synthetic datasets."""
    if name in _SKLEARN_LOADERS:
        from sklearn import datasets

        return getattr(datasets, _SKLEARN_LOADERS[name])(return_X_y=True)
    generate, row_count, feature_count, class_count = _SYNTHETIC[name]
    return generate(
        np.random.default_rng(0), row_multiplier * row_count, feature_count, class_count
    )


def iter_resized_datasets(seed: int) -> Iterator[tuple[str, Dataset]]:
    """Yield the synthetic datasets with new values, and sizes scaled by 1/1.5 to 1.5.

    Binary datasets stay binary.
    """
    for index, (name, (generate, *sizes)) in enumerate(_SYNTHETIC.items()):
        rng = np.random.default_rng([seed, index])
        sizes = [size if size == 2 else round(size * 1.5 ** rng.uniform(-1, 1)) for size in sizes]
        yield name, generate(rng, *sizes)
