"""Whole programs in which softmax is one part, each written with impls and without."""
