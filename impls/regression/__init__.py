"""Multiclass logistic regression, built on a backend's fused loss and gradient."""

from impls.regression.estimator import SoftmaxRegression

__all__ = ["SoftmaxRegression"]
